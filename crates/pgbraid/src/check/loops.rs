//! Keeps a change from going back and forth between two databases for ever.

use pgbraid_core::Problem;
use pgbraid_core::cutover::Gate;
use pgbraid_core::restart::ORIGIN_FILTER;
use pgbraid_core::text::{array, ident, list};

use super::Findings;
use crate::catalog::{builtin, fences};
use crate::options::Options;
use crate::pg::{Connections, Db, Result};
use crate::state::install;

/// Whether a new subscription takes only the changes that were made on the source itself.
///
/// Without `--origin`, a subscription that adopts the slot of a built-in one keeps that one's `origin` option.
pub(super) fn is_local_only(options: &Options, target: &mut Db) -> Result<bool> {
    match (options.create.is_local_only, &options.create.slot) {
        (Some(given), _) => Ok(given),
        (None, Some(slot)) if options.create.no_copy && target.version() >= ORIGIN_FILTER => {
            builtin::has_origin_none(target, slot)
        }
        (None, _) => Ok(false),
    }
}

/// Refuses a subscription to tables that the source itself fills from the target. `tables` are OIDs on the source.
pub(super) fn check(both: &mut Connections<'_>, tables: &[u32], findings: &mut Findings) -> Result<()> {
    let sql = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()";
    let slots: Vec<String> = both.target.column(sql, &[])?;
    if slots.is_empty() {
        return Ok(());
    }
    let mut feeders = "SELECT subname::text, subslotname::text, srrelid FROM pg_subscription s JOIN pg_subscription_rel ON srsubid = s.oid"
        .to_owned();
    let may_read =
        "SELECT has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
                    FROM pg_class c WHERE relname = 'member' AND relnamespace = to_regnamespace('pgbraid')";
    if both.source.column::<bool>(may_read, &[])? == [true] && install::version(both.source)?.is_some() {
        feeders += " UNION ALL SELECT name, slot, to_regclass(format('%I.%I', schema_name, table_name))
                     FROM pgbraid.subscription JOIN pgbraid.member ON subscription = name WHERE phase IN ('copying', 'following')";
    }
    let sql = format!(
        "SELECT DISTINCT name FROM ({feeders}) feeder(name, slot, relid)
         WHERE slot = ANY ($1::text[]) AND relid IN (SELECT unnest($2::oid[]) UNION SELECT relid FROM unnest($2::oid[]) t, pg_partition_tree(t))"
    );
    let names: Vec<String> = both.source.column(&sql, &[&array(slots), &array(tables)])?;
    findings.refuse((!names.is_empty()).then(|| {
        Problem::new(format!(
            "the source's subscription {} fills the same tables from the target, so each change would be sent back and forth in a loop",
            list(names.iter().map(|name| ident(name)))
        ))
        .hint("Pass --origin none, and give that subscription origin = none too.")
        .hint("If the two subscriptions cannot send each other's changes back, for example because of row filters, pass --origin any.")
    }));
    Ok(())
}

/// Refuses a source that a cutover has handed over: all that it could send is the reverse subscription's changes.
pub(super) fn check_unfenced(name: &str, source: &mut Db, findings: &mut Findings) -> Result<()> {
    if fences::all(source, name)?.iter().any(|fence| fence.gate >= Gate::Sealed) {
        let problem =
            Problem::new(format!("the source was handed over by a cutover of a subscription \"{name}\""))
                .hint("Choose another --name, or let the source accept writes again:")
                .command(format!("cutover --name {name} --abort"));
        findings.refuse(problem);
    }
    Ok(())
}
