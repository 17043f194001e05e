//! Keeps the message that waits for an answer from a server, and decides when and whom to ask.
//!
//! The first change of a table needs the table's description, for example. That message is set aside, and the receiver
//! takes it again from its start when the answer has come.

use std::sync::Arc;

use bytes::Bytes;

use crate::Lsn;
use crate::apply::assembler::Lookup;
use crate::protocol::Relation;

#[derive(Debug)]
pub(super) struct Suspended {
    pub(super) message: Bytes,
    pub(super) sent_at: i64,
}

#[derive(Debug, Default)]
pub(super) struct PendingLookup {
    suspended: Option<Suspended>,
    /// The lookup, until the engine has passed it on.
    unsent: Option<Lookup>,
    /// The commit LSN of the last transaction with DDL.
    pub(super) last_ddl: Option<Lsn>,
}

impl PendingLookup {
    pub(super) fn suspend(&mut self, message: Suspended, lookup: Lookup) {
        (self.suspended, self.unsent) = (Some(message), Some(lookup));
    }

    pub(super) fn resume(&mut self) -> Option<Suspended> {
        self.unsent = None;
        self.suspended.take()
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.suspended.is_some()
    }

    /// A lookup waits until the target has committed all the DDL before it.
    pub(super) fn take(&mut self, applied: Lsn) -> Option<Lookup> {
        let is_due = self.last_ddl.is_none_or(|commit| commit < applied);
        self.unsent.take_if(|_| is_due)
    }

    /// Whether a lookup comes after DDL in the transaction with this commit LSN, so that only its writer can answer.
    pub(super) fn awaits_writer(&self, commit: Lsn) -> bool {
        self.last_ddl == Some(commit)
            && matches!(self.unsent, Some(Lookup::Relation { commit: Some(of), .. }) if of == commit)
    }

    /// The table of that lookup. Call it once the writer has every change before it.
    pub(super) fn take_for_writer(&mut self) -> Option<Arc<Relation>> {
        match self.unsent.take()? {
            Lookup::Relation { relation, .. } => Some(relation),
            Lookup::RolledBack(_) => unreachable!("a transaction with DDL is not streamed"),
        }
    }
}
