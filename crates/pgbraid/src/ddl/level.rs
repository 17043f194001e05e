//! Decides whether a reading of the source's catalog can be compared with the target's.
//!
//! The source's catalog may show commands that are still in the stream. A reading is *level* with the target once that
//! has applied all that was committed when it was taken, and none of it was DDL.

use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_pq::Interrupt;

use crate::pg::{Connections, Db, Result, wait};
use crate::source::server;
use crate::state::{self, Subscription};

const POLL: Duration = Duration::from_millis(2);

pub struct Reading<T> {
    pub value: T,
    /// The commit LSN of the last DDL that the target had applied before.
    pub last_ddl: Lsn,
    /// The source's LSN after it.
    pub lsn: Lsn,
    /// Whether the source's catalog showed that DDL. It does not while the commit waits for a synchronous standby.
    was_visible: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Level,
    /// The target has yet to reach the reading's LSN.
    Ahead,
    /// DDL came in between, so it has to be taken again.
    Outdated,
}

impl<T> Reading<T> {
    pub fn take(
        both: &mut Connections<'_>,
        subscription: &Subscription,
        read: impl FnOnce(&mut Connections<'_>) -> Result<T>,
    ) -> Result<Self> {
        let state = state::ddl::load(both.target, &subscription.name)?;
        let sql = "SELECT pg_visible_in_snapshot($1::xid8, pg_current_snapshot())";
        let was_visible =
            state.last_xid.map_or(Ok(true), |xid| both.source.value(sql, &[&xid.to_string()]))?;
        let value = read(both)?;
        Ok(Self { value, last_ddl: state.last_commit, lsn: server::mark(both.source)?, was_visible })
    }

    /// Waits for the target until `patience` is over.
    pub fn standing(
        &self,
        target: &mut Db,
        subscription: &Subscription,
        patience: Duration,
    ) -> Result<Standing> {
        let deadline = Interrupt::default().with_timeout(patience);
        wait::until(&Interrupt::default(), wait::growing(POLL), || {
            let is_reached = state::progress(target, subscription)? >= Some(self.lsn);
            let is_outdated = !self.was_visible
                || state::ddl::load(target, &subscription.name)?.last_commit != self.last_ddl;
            Ok(match (is_outdated, is_reached) {
                (true, true) => Some(Standing::Outdated),
                (false, true) => Some(Standing::Level),
                _ => deadline.is_raised().then_some(if is_outdated {
                    Standing::Outdated
                } else {
                    Standing::Ahead
                }),
            })
        })
    }
}

/// Waits until the apply slot has reached `lsn`, if the subscription follows the schema.
pub fn await_apply(
    target: &mut Db,
    subscription: &Subscription,
    lsn: Lsn,
    interrupt: &Interrupt,
) -> Result<()> {
    wait::until(interrupt, wait::growing(POLL), || {
        Ok((!subscription.follows_schema || state::progress(target, subscription)? >= Some(lsn))
            .then_some(()))
    })
}

/// Waits until the target has every command that the source has committed so far.
pub fn await_commands(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    interrupt: &Interrupt,
) -> Result<()> {
    if !subscription.follows_schema {
        return Ok(());
    }
    await_apply(both.target, subscription, server::mark(both.source)?, interrupt)
}
