//! The source's data that logical decoding never sends.

use pgbraid_core::Problem;
use pgbraid_core::text::{TableName, list};
use serde::Deserialize;

use super::Findings;
use super::findings::with_statements;
use crate::pg::{Db, Result};

#[derive(Deserialize)]
pub struct Omitted {
    pub unlogged: Vec<TableName>,
    pub materialized: Vec<TableName>,
    pub has_large_objects: bool,
}

pub fn omitted(source: &mut Db) -> Result<Omitted> {
    let sql = "WITH unsent AS (
                   SELECT c.oid, c.relkind, json_build_object('schema', n.nspname, 'table', c.relname) AS name
                   FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
                   WHERE c.relkind = 'm' OR (c.relkind = 'r' AND c.relpersistence = 'u')
               )
               SELECT ARRAY(SELECT name FROM unsent WHERE relkind = 'r' ORDER BY oid) AS unlogged,
                      ARRAY(SELECT name FROM unsent WHERE relkind = 'm' ORDER BY oid) AS materialized,
                      EXISTS (SELECT FROM pg_largeobject_metadata) AS has_large_objects";
    source.row(sql, &[])?.ok_or_else(|| source.unexpected("no row"))
}

pub fn check(source: &mut Db, findings: &mut Findings) -> Result<()> {
    let omitted = omitted(source)?;
    if !omitted.unlogged.is_empty() {
        findings.warn(with_statements(
            Problem::new(format!("unlogged tables are not replicated: {}", list(&omitted.unlogged)))
                .hint("For those that should be, run this on the source. It locks and rewrites them:"),
            omitted.unlogged.iter().map(|table| format!("ALTER TABLE {table} SET LOGGED;")),
        ));
    }
    if !omitted.materialized.is_empty() {
        findings.warn(
            Problem::new(format!("materialized views are not replicated: {}", list(&omitted.materialized)))
                .hint("Refresh them on the target once pgbraid wait returns, and whenever the source's are."),
        );
    }
    if omitted.has_large_objects {
        findings
            .warn(Problem::new("large objects are not replicated, and the source has some").hint(
                "Copy them with pg_dump when writes have stopped, or keep such data in bytea columns.",
            ));
    }
    Ok(())
}
