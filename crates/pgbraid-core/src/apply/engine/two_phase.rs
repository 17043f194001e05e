//! Tracks the transactions that are prepared on the target.
//!
//! Neither PREPARE TRANSACTION nor COMMIT PREPARED can move the progress row. The next commit does that for them, and
//! *records* them in `pgbraid.prepared`. A restart rolls back a prepared transaction that has no record, and the source
//! sends it again.
//!
//! No reader sees a prepared transaction, so one that depends on no uncommitted batch is prepared before its turn.
//! COMMIT PREPARED waits for its turn, and a later batch that touches one of the prepared rows waits for it.

use hashbrown::HashMap;

use crate::Lsn;
use crate::apply::batch::Transaction;
use crate::apply::change::{PreparedOutcome, XactEnd};
use crate::apply::schedule::Keys;
use crate::protocol::Xid;

#[derive(Debug)]
pub(super) struct PreparedXacts {
    /// The transactions that are prepared on the target, with the keys of their rows if those are few and known.
    open: HashMap<Xid, Option<Keys>>,
    /// Each PREPARE and COMMIT PREPARED that has run, and that the progress row has not passed, in the source's order.
    unrecorded: Vec<Transaction>,
}

impl PreparedXacts {
    pub(super) fn new(xids: &[Xid]) -> Self {
        Self { open: xids.iter().map(|&xid| (xid, None)).collect(), unrecorded: Vec::new() }
    }

    pub(super) fn count(&self) -> usize {
        self.open.len()
    }

    pub(super) fn keys(&self, xid: Xid) -> Option<&Keys> {
        self.open.get(&xid)?.as_ref()
    }

    /// The target has ended a transaction in the way that `last` says.
    pub(super) fn acknowledge(&mut self, last: Transaction, keys: Option<Keys>) {
        match last.close {
            XactEnd::Commit => return,
            XactEnd::Prepare(xid, _) => self.open.insert(xid, keys),
            XactEnd::Finish(xid, _) => self.open.remove(&xid),
        };
        self.unrecorded.insert(self.unrecorded.partition_point(|it| it.end < last.end), last);
    }

    /// The commands that a move of the progress row to `lsn` has to record.
    pub(super) fn unrecorded_before(&self, lsn: Lsn) -> &[Transaction] {
        &self.unrecorded[..self.unrecorded.partition_point(|it| it.end <= lsn)]
    }

    pub(super) fn forget_recorded(&mut self, lsn: Lsn) {
        self.unrecorded.retain(|it| it.end > lsn);
    }

    /// The end of a COMMIT PREPARED that readers see, and that the progress row has not passed.
    pub(super) fn visible_end(&self) -> Option<Lsn> {
        let is_visible = |it: &&Transaction| matches!(it.close, XactEnd::Finish(_, PreparedOutcome::Commit));
        self.unrecorded.iter().rfind(is_visible).map(|it| it.end)
    }
}
