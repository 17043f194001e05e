//! Lists what the target will lack after a cutover, because replication does not cover it.

use hashbrown::HashMap;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, list};

use super::fence::FencedTable;
use crate::catalog::published::PublishedRelation;
use crate::pg::{Db, Result};

/// The published tables of which the target gets only some rows, some columns, or some kinds of change.
pub struct Partial<'a> {
    pub rows: Vec<&'a TableName>,
    pub columns: Vec<&'a TableName>,
    pub changes: Vec<&'a TableName>,
}

impl<'a> Partial<'a> {
    pub fn find(tables: &'a [Published], relations: &'a [PublishedRelation], fenced: &[FencedTable]) -> Self {
        let columns_of: HashMap<u32, _> = fenced.iter().map(|table| (table.oid, &table.columns)).collect();
        let lacks_columns = |sent: &&PublishedRelation| {
            let is_sent = |name: &String| sent.relation.columns.iter().any(|column| column.name == *name);
            columns_of.get(&sent.relation.oid).is_some_and(|columns| !columns.iter().all(is_sent))
        };
        Self {
            rows: relations.iter().filter(|it| it.filter.is_some()).map(|it| &it.relation.name).collect(),
            columns: relations.iter().filter(lacks_columns).map(|it| &it.relation.name).collect(),
            changes: tables.iter().filter(|it| it.is_partial()).map(|it| &it.name).collect(),
        }
    }
}

pub fn describe(
    source: &mut Db,
    fenced: &[FencedTable],
    partial: &Partial<'_>,
    sequences: &[TableName],
) -> Result<Vec<String>> {
    let sql = "SELECT n.nspname AS schema, c.relname AS table FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
               WHERE c.oid IN (SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'
                               EXCEPT SELECT unnest($1::oid[])
                               EXCEPT SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'e')
                 AND n.nspname NOT IN ('pgbraid', 'information_schema')
               ORDER BY c.oid";
    let published = array(fenced.iter().filter(|table| table.is_published).map(|table| table.oid));
    let (unpublished, omitted) =
        (source.rows::<TableName>(sql, &[&published])?, crate::catalog::unreplicated::find(source)?);
    let kinds = [
        ("unpublished tables", list(&unpublished)),
        ("rows outside the row filter of", list(&partial.rows)),
        ("columns outside the column list of", list(&partial.columns)),
        ("kinds of change outside the publish list of", list(&partial.changes)),
        ("unlogged tables", list(&omitted.unlogged)),
        ("materialized views, which need a refresh", list(&omitted.materialized)),
        ("sequences that the target lacks", list(sequences)),
    ];
    let found = kinds.into_iter().filter(|(_, names)| !names.is_empty());
    let lines = found.map(|(kind, names)| format!("{kind}: {names}"));
    Ok(lines.chain(omitted.has_large_objects.then(|| "large objects".into())).collect())
}
