//! Checks the settings of the two servers, and that they are two databases.

use pgbraid_core::Problem;
use pgbraid_core::restart::SourceNow;
use pgbraid_core::text::{ident, join, literal};
use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::findings::with_fix;
use super::{Case, CheckedDb, Findings};
use crate::apply::two_phase;
use crate::options::Options;
use crate::pg::{Connections, Kind, Result, Side, sqlstate};
use crate::source::server;

#[derive(Deserialize)]
struct Settings {
    keeps_all_wal: bool,
    gives_feedback: bool,
    /// The setting `synchronized_standby_slots`, which exists from PostgreSQL 17 on.
    awaited_slots: Option<String>,
    standby_slots: Vec<String>,
}

fn reload(setting: &str, value: &str) -> [String; 2] {
    [format!("ALTER SYSTEM SET {setting} = {value};"), "SELECT pg_reload_conf();".into()]
}

pub fn check_source(case: &Case<'_>, source: &mut CheckedDb<'_>, findings: &mut Findings) -> Result<()> {
    let sql = "SELECT current_setting('max_slot_wal_keep_size') = '-1' AS keeps_all_wal,
                      current_setting('hot_standby_feedback')::bool AS gives_feedback,
                      current_setting('synchronized_standby_slots', true) AS awaited_slots,
                      ARRAY(SELECT slot_name FROM pg_replication_slots
                            WHERE slot_type = 'physical' AND active AND NOT temporary ORDER BY 1) AS standby_slots";
    let settings: Settings = source.db.row(sql, &[])?.ok_or_else(|| source.db.unexpected("no row"))?;
    if settings.keeps_all_wal {
        let problem = Problem::new("max_slot_wal_keep_size is unlimited on the source")
            .detail("While pgbraid is stopped or blocked, its slot keeps WAL until the disk is full.")
            .hint(
                "Set a limit that fits in the free disk space. A subscription that falls further behind than the limit must start over.",
            );
        findings.warn(with_fix(problem, Side::Source, reload("max_slot_wal_keep_size", "'50GB'")));
    }
    if source.account.is_on_standby {
        check_standby(case, source.db.version(), &settings, findings);
    } else if settings.awaited_slots.as_deref() == Some("") && server::has_standbys(source.db)? {
        findings.warn(unawaited_standbys(&settings.standby_slots));
    }
    Ok(())
}

fn check_standby(case: &Case<'_>, version: u32, settings: &Settings, findings: &mut Findings) {
    if version < 160_000 {
        let problem = Problem::new(format!(
            "the source is a standby of PostgreSQL {}, and decoding on a standby needs 16 or later",
            version / 10_000
        ));
        return findings.refuse(problem.hint(format!("Point {} at the primary.", Side::Source.flag())));
    }
    if case.has_own_publication() {
        let problem =
            Problem::new("the source is a standby, where pgbraid cannot keep a publication of its own");
        match case.existing() {
            None => findings.refuse(problem.hint("Create one on the primary, and pass it as --publication.")),
            Some(_) => findings.warn(problem.hint("Add new tables to it on the primary.")),
        }
    }
    if !settings.gives_feedback {
        let problem = Problem::new("the source is a standby with hot_standby_feedback off")
            .detail(
                "A vacuum on the primary can invalidate the slot, and the subscription must then start over.",
            )
            .hint("The standby should also replicate from the primary through a slot: set primary_slot_name on the standby.");
        findings.warn(with_fix(problem, Side::Source, reload("hot_standby_feedback", "on")));
    }
}

fn unawaited_standbys(slots: &[String]) -> Problem {
    let problem = Problem::new("the source has physical standbys, and synchronized_standby_slots is empty")
        .detail("The target can get ahead of the standbys. If it is ahead at a failover, the subscription must start over.");
    if slots.is_empty() {
        return problem
            .hint("Create a slot for each standby that may be promoted, and list those slots in synchronized_standby_slots.");
    }
    let problem =
        problem.hint("List the slots of the standbys that may be promoted. Replication waits while one of those standbys is down.");
    with_fix(problem, Side::Source, reload("synchronized_standby_slots", &literal(&join(slots))))
}

pub fn check_two_phase(both: &mut Connections<'_>, findings: &mut Findings) -> Result<()> {
    two_phase::require_support(both)?;
    let sql = "SELECT current_setting('max_prepared_transactions')::int";
    let (wanted, found): (u32, u32) = (both.source.value(sql, &[])?, both.target.value(sql, &[])?);
    if found < wanted {
        let problem = Problem::new(format!(
            "max_prepared_transactions is {found} on the target, and {wanted} on the source"
        ))
        .detail("When the target reaches this limit, further prepared transactions are applied only when they commit.")
        .hint("Run this on the target, then restart it:");
        findings.warn(problem.run(format!("ALTER SYSTEM SET max_prepared_transactions = {wanted};")));
    }
    Ok(())
}

/// A clone has the same identifiers as its original, so only a lock shows whether both connections reach one database.
pub fn require_two_databases(both: &mut Connections<'_>) -> Result<()> {
    let sql = format!("SELECT pg_try_advisory_xact_lock({})", fastrand::i64(0..));
    let source = &mut *both.source;
    if both.target.transaction(|target| target.execute(&sql).and_then(|_| source.value(&sql, &[])))? {
        return Ok(());
    }
    Err(Kind::Refused
        .because(Problem::new("--source and --target are the same database").hint("Correct one of them.")))
}

/// Tries a replication connection, since a managed service may allow one to a role without the REPLICATION attribute.
pub fn identify(options: &Options, source: &CheckedDb<'_>, interrupt: &Interrupt) -> Result<SourceNow> {
    match options.source.connect_for_replication(&format!("pgbraid check {}", options.name), interrupt) {
        Ok(mut replication) => server::identify(&mut replication),
        // The same role has just connected normally, so the server refuses only replication.
        Err(error) if error.has_code(sqlstate::CONNECTION_REJECTED) => Err(error.map(|problem| {
            Problem { hint: Vec::new(), ..problem }
                .hint("Run this on the source:")
                .run(format!("ALTER ROLE {} REPLICATION;", ident(&source.account.login)))
        })),
        Err(error) => Err(error),
    }
}
