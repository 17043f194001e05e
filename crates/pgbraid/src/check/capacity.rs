//! Checks that the servers have room for pgbraid's connections, walsenders and slots.
//!
//! Other clients come and go, so a lack of connections is an error only if the limit itself is too low.

use pgbraid_core::Problem;
use pgbraid_core::text::ident;
use serde::Deserialize;

use super::findings::with_fix;
use super::{Case, CheckedDb, Findings};
use crate::catalog::connections::{Scope, limits};
use crate::pg::{Db, Result, Side};

/// A copy of tables needs two slots: it makes a temporary one, and then a permanent one from that.
const SLOTS_FOR_A_COPY: usize = 2;
/// One walsender for the apply slot, and one for the tablesync slot.
const SENDERS: usize = 2;

/// The number of connections without which nothing is applied, and the most that the daemon opens.
fn connections(case: &Case<'_>, side: Side) -> (usize, usize) {
    let options = case.options;
    let copiers = if case.existing().is_some() { 0 } else { case.copy_workers() };
    match side {
        // Needed: control and the walsender. Also the source monitor, and the catalog watcher or the copy workers.
        Side::Source => (2, 3 + copiers.max(1)),
        // Needed: control, the lease and the writers. Also the catalog watcher and the deadlock check. The copy workers
        // end before the writers start.
        Side::Target => (2 + options.tuning.writers, 2 + copiers.max(options.tuning.writers + 2)),
    }
}

pub fn check_connections(
    case: &Case<'_>,
    side: Side,
    peer: &mut CheckedDb<'_>,
    findings: &mut Findings,
) -> Result<()> {
    let (least, wanted) = connections(case, side);
    for limit in limits(peer.db, &case.options.name)? {
        let (allowed, free) = (limit.allowed(), limit.free());
        if free >= wanted {
            continue;
        }
        let enough = limit.reserved + limit.used + wanted;
        let of = |kind: &str, name: &str| {
            let object = format!("{kind} {}", ident(name));
            let sql = format!("ALTER {} {} CONNECTION LIMIT {enough};", kind.to_uppercase(), ident(name));
            (format!("the connection limit of {object}"), sql, "")
        };
        let (what, sql, afterwards) = match limit.scope {
            Scope::Server => {
                let sql = format!("ALTER SYSTEM SET max_connections = {enough};");
                ("max_connections".into(), sql, "Then restart it.")
            }
            Scope::Role => of("role", &peer.account.login),
            Scope::Database => of("database", &peer.account.database),
        };
        let problem = Problem::new(format!(
            "{what} leaves {free} connection(s) on the {side}, and pgbraid opens up to {wanted}"
        ));
        let fewer = if side == Side::Source { "--copy-workers" } else { "--writers or --copy-workers" };
        let problem = with_fix(problem, side, [sql]).hint(afterwards).hint(format!("Or lower {fewer}."));
        findings.add(allowed < least, problem);
    }
    Ok(())
}

pub fn check_replication(
    case: &Case<'_>,
    has_slot: bool,
    source: &mut Db,
    findings: &mut Findings,
) -> Result<()> {
    #[derive(Deserialize)]
    struct Usage {
        slots: usize,
        slots_used: usize,
        senders: usize,
        senders_used: usize,
    }
    let sql = "SELECT current_setting('max_replication_slots')::int AS slots,
                      (SELECT count(*) FROM pg_replication_slots) AS slots_used,
                      current_setting('max_wal_senders')::int AS senders,
                      (SELECT count(*) FROM pg_stat_replication WHERE application_name <> $1) AS senders_used";
    let usage: Usage = source.row(sql, &[&case.options.name])?.ok_or_else(|| source.unexpected("no row"))?;
    let raise = |problem: Problem, setting: &str, value: usize| {
        let sql = format!("ALTER SYSTEM SET {setting} = {value};");
        problem.hint("Run this on the source, then restart it:").run(sql)
    };

    let makes_slot = !has_slot && case.existing().is_none();
    let (free, wanted) =
        (usage.slots.saturating_sub(usage.slots_used), SLOTS_FOR_A_COPY + usize::from(makes_slot));
    if free < wanted {
        let is_certain = makes_slot && free < SLOTS_FOR_A_COPY;
        let detail = match is_certain {
            true => "pgbraid needs two free slots to start, and keeps one.",
            false => "Besides its own, pgbraid needs two free slots whenever a table joins or is resynced.",
        };
        let problem = Problem::new(format!("the source has {free} free replication slot(s)"))
            .detail(detail)
            .hint("Drop the slots that nothing needs, or make room for more.");
        findings.add(is_certain, raise(problem, "max_replication_slots", usage.slots_used + wanted));
    }
    let free = usage.senders.saturating_sub(usage.senders_used);
    if free < SENDERS {
        let problem = Problem::new(format!("the source has {free} free walsender(s)"))
            .detail("pgbraid needs one, and another whenever a table joins or is resynced.");
        findings.add(usage.senders == 0, raise(problem, "max_wal_senders", usage.senders_used + SENDERS));
    }
    Ok(())
}
