//! Brings the target's materialized views and planner statistics up to date. Neither can be written, only computed.

use hashbrown::HashSet;
use pgbraid_core::schema::refresh;
use pgbraid_core::text::{TableName, list, printable};
use serde::Deserialize;

use super::sums::{self, Relation};
use crate::pg::{Connections, Db, Error, Kind, Result, sqlstate};

#[derive(Deserialize)]
struct View {
    #[serde(flatten)]
    relation: Relation,
    is_populated: bool,
    file: u32,
}

/// Each view comes after those that it reads.
fn views(db: &mut Db) -> Result<Vec<View>> {
    let sql = "WITH RECURSIVE reads(oid, relation, depth) AS (
                 SELECT oid, oid, 0 FROM pg_class WHERE relkind = 'm' AND relnamespace IS DISTINCT FROM to_regnamespace('pgbraid')
                 UNION
                 SELECT reads.oid, refobjid, depth + 1 FROM reads JOIN pg_rewrite r ON ev_class = relation AND ev_type = '1'
                 JOIN pg_depend ON (classid, objid, refclassid) = (r.tableoid, r.oid, 'pg_class'::regclass) WHERE refobjid <> relation AND depth < 100)
               SELECT c.oid::int8, ARRAY[nspname, relname] AS name, '' AS condition, relispopulated AS is_populated, relfilenode::int8 AS file,
                      ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum) AS columns
               FROM (SELECT oid, max(depth) AS depth FROM reads GROUP BY oid) c JOIN pg_class USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
               ORDER BY depth, c.oid";
    db.rows(sql, &[])
}

/// Refreshes each view that is populated on the source, unless the target's has the same rows.
/// `seen` has the files of the source's views at the earlier calls. A view that still has its file is passed over.
pub fn refresh_differing(
    both: &mut Connections<'_>,
    seen: &mut HashSet<u32>,
    trusts_owners: bool,
) -> Result<()> {
    let mut ours = views(both.source)?;
    ours.retain(|view| seen.insert(view.file));
    if ours.is_empty() {
        return Ok(());
    }
    for theirs in views(both.target)? {
        let name = &theirs.relation.name;
        let Some(ours) = ours.iter().find(|it| it.relation.name == *name && it.is_populated) else {
            continue;
        };
        let is_equal = theirs.is_populated
            && match sums::of_both(
                (both.source, &ours.relation),
                (both.target, &theirs.relation),
                trusts_owners,
            ) {
                Err(error) if error.kind == Kind::Blocked => false,
                outcome => outcome.map(|[ours, theirs]| ours == theirs)?,
            };
        if !is_equal {
            tracing::info!("refreshing {}", printable(&name.to_string()));
            both.target
                .execute(&refresh(&format!("SELECT {}", theirs.relation.oid)))
                .map_err(|error| explain(error.context(format!("cannot refresh {name}"))))?;
        }
    }
    Ok(())
}

fn explain(error: Error) -> Error {
    let hint = "The rows of a materialized view cannot be copied; they can only be computed by a refresh. Fix \
         the data on the source, so that the view can be refreshed there.";
    if error.has_code(sqlstate::UNIQUE_VIOLATION) { error.map(|problem| problem.hint(hint)) } else { error }
}

/// Analyzes the relations that have no statistics, or have changed by a tenth since. A failure is only logged.
pub fn analyze_stale(db: &mut Db) -> Result<()> {
    let sql = "WITH stale AS (
                 SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'm') AND relpersistence <> 't'
                   AND CASE WHEN reltuples <= 0 THEN pg_relation_size(oid) > 0
                            ELSE pg_stat_get_mod_since_analyze(oid) > 50 + reltuples / 10
                                 OR pg_relation_size(oid) / current_setting('block_size')::int > 1 + relpages * 1.1 END)
               -- Autovacuum never analyzes a partitioned table. Analyzing one includes its partitions.
               SELECT nspname AS schema, relname AS table FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
               WHERE c.oid IN (SELECT coalesce(pg_partition_root(oid), oid) FROM stale
                               UNION SELECT oid FROM pg_class WHERE relkind = 'p' AND NOT relispartition AND reltuples < 0)
                 AND nspname <> 'pgbraid' AND pg_has_role(relowner, 'USAGE') ORDER BY c.oid";
    let tables: Vec<TableName> = db.rows(sql, &[])?;
    if !tables.is_empty() {
        tracing::info!("analyzing {}", printable(&list(&tables)));
    }
    for table in tables {
        match db.execute(&format!("SET LOCAL synchronous_commit = off; ANALYZE (SKIP_LOCKED) {table}")) {
            Err(error) if error.kind == Kind::Blocked => {
                tracing::warn!("{}", error.context(format!("cannot analyze {table}")).problem)
            }
            outcome => drop(outcome?),
        }
    }
    Ok(())
}
