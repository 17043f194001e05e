//! Switches two-phase decoding on and off between streams.
//!
//! The source sends a prepared transaction's changes once, and at its commit only its GID. So a table that is added in
//! between would miss the changes, and a transaction that was rolled back on the target could not be applied again. The
//! remedy for every such case is to end two-phase decoding, and roll back what is prepared on the target. The source
//! then sends each of those transactions whole when it commits.

use pgbraid_core::apply::Resume;
use pgbraid_core::protocol::Xid;
use pgbraid_core::restart::StreamRequest;
use pgbraid_core::text::{list, printable};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use crate::pg::{Connections, Kind, Result};
use crate::source::{continuity, slot};
use crate::state::{self, Subscription, ownership, prepared};

pub fn require_support(both: &mut Connections<'_>) -> Result<()> {
    let problem = if both.source.version() < 150_000 {
        Problem::new("--two-phase needs PostgreSQL 15 or later on the source, which runs 14")
            .hint("Leave --two-phase out: a prepared transaction is then applied when it commits.")
    } else if both.target.value("SELECT current_setting('max_prepared_transactions') = '0'", &[])? {
        let wanted: u32 =
            both.source.value("SELECT current_setting('max_prepared_transactions')::int", &[])?;
        Problem::new(
            "--two-phase needs prepared transactions on the target, where max_prepared_transactions is 0",
        )
        .hint("Run this on the target, then restart it:")
        .run(format!("ALTER SYSTEM SET max_prepared_transactions = {};", wanted.max(1)))
    } else {
        return Ok(());
    };
    Err(Kind::Refused.because(problem))
}

/// Sets both servers up for the requested stream, and returns the transactions that stay prepared on the target.
pub fn set_up(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    request: &StreamRequest<'_>,
    resume: &mut Option<Resume>,
    is_wanted: bool,
    interrupt: &Interrupt,
) -> Result<Vec<Xid>> {
    let has_all_tables = subscription.two_phase_at.is_some_and(|since| since >= request.consistent_at);
    if is_wanted
        && has_all_tables
        && slot::find(both.source, &subscription.slot)?.is_some_and(|slot| {
            slot.two_phase && resume.is_none_or(|resume| slot.confirmed <= Some(resume.from))
        })
    {
        let records = prepared::records(both.target, &subscription.name)?;
        return Ok(records.iter().map(|record| record.xid).collect());
    }
    end(both, subscription, is_wanted.then_some(request.start), interrupt)?;
    *resume = None;
    Ok(Vec::new())
}

/// Ends two-phase decoding if it is on, and records that it starts again at `restart_at`, if that is given.
///
/// The slot is changed first: as long as it decodes two-phase commits, the target must keep its prepared transactions.
pub fn end(
    both: &mut Connections<'_>,
    subscription: &Subscription,
    restart_at: Option<Lsn>,
    interrupt: &Interrupt,
) -> Result<()> {
    let records = prepared::records(both.target, &subscription.name)?;
    if let Some(record) = records.iter().find(|record| record.is_committed) {
        let problem = Problem::new(format!(
            "the source's prepared transaction '{}' was committed by hand on the target",
            record.source_gid
        ))
        .detail("Without two-phase decoding, the transaction would be applied a second time.")
        .hint(
            "Commit it on the source too, and run the daemon with --two-phase until that commit has arrived.",
        );
        return Err(Kind::Blocked.because(problem));
    }
    ownership::assert_owner(both.target, subscription)?;
    slot::end_two_phase(both.source, &subscription.slot, &subscription.spare_slot(), interrupt)?;
    // The slot now sends a folded transaction at its commit. A stream that started at its PREPARE would lose it.
    state::forget_resume(both.target, &subscription.name)?;
    if !records.is_empty() {
        // If the slot is lost, the prepared transactions may be the only copy of their changes.
        continuity::require_usable(both.source, subscription)?;
        prepared::roll_back_all(both.target, subscription)?;
        let names = printable(&list(records.iter().map(|record| format!("'{}'", record.source_gid))));
        tracing::warn!(
            "these prepared transactions were rolled back on the target, and will be applied if the source commits them: {names}"
        );
    }
    if subscription.two_phase_at != restart_at {
        both.target.transaction(|db| {
            ownership::assert_owner(db, subscription)?;
            state::set_two_phase(db, &subscription.name, restart_at)
        })?;
    }
    Ok(())
}
