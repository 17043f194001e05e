//! Lists what the target will lack after a cutover, because replication does not cover it.

use hashbrown::HashMap;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, list};

use super::carry::waiver_for;
use super::fence::FencedTable;
use super::{Request, Waiver};
use crate::catalog::published::PublishedRelation;
use crate::catalog::unreplicated;
use crate::pg::{Db, Result};
use crate::unsent::tables::{Pair, UnsentTable};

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

/// One line for each kind that has any names.
pub fn lines<const KINDS: usize>(kinds: [(&str, String); KINDS]) -> Vec<String> {
    let found = kinds.into_iter().filter(|(_, names)| !names.is_empty());
    found.map(|(kind, names)| format!("{kind}: {names}")).collect()
}

/// What the subscription leaves behind. `unlogged` are the unlogged tables that the target lacks.
pub fn left_behind(
    unpublished: &[(u32, TableName)],
    partial: &Partial<'_>,
    unlogged: &[UnsentTable],
) -> Vec<String> {
    lines([
        ("unpublished tables", list(unpublished.iter().map(|(_, name)| name))),
        ("rows outside the row filter of", list(&partial.rows)),
        ("columns outside the column list of", list(&partial.columns)),
        ("kinds of change outside the publish list of", list(&partial.changes)),
        ("unlogged tables that the target lacks", list(unlogged.iter().map(|it| &it.relation.name))),
    ])
}

/// What the user has told the cutover not to copy. `tables` are the waived tables.
pub fn waived(source: &mut Db, request: &Request, tables: &[Pair]) -> Result<Vec<String>> {
    let omitted = unreplicated::find(source)?;
    let of = |waiver| list(tables.iter().filter(|pair| waiver_for(pair) == waiver).map(Pair::name));
    let views = omitted.materialized.iter().filter(|_| request.waives(Waiver::MaterializedViews));
    let mut found = lines([
        ("unlogged tables", of(Waiver::UnloggedTables)),
        ("rows in the tables of extensions", of(Waiver::ExtensionTables)),
        ("materialized views, which need a refresh", list(views)),
    ]);
    found.extend(
        (omitted.has_large_objects && request.waives(Waiver::LargeObjects)).then(|| "large objects".into()),
    );
    Ok(found)
}

/// What a copy of the schema leaves out. `own` are the subscription's publications.
pub fn of_server(source: &mut Db, own: &[String]) -> Result<Vec<String>> {
    let sql = "SELECT quote_ident(pubname) FROM pg_publication WHERE pubname <> ALL ($1::name[])
                 AND starts_with(obj_description(oid, 'pg_publication'), 'Kept by pgbraid ') IS NOT TRUE ORDER BY 1";
    let publications: Vec<String> = source.column(sql, &[&array(own)])?;
    let sql = "SELECT format('%I on %I', usename, srvname) FROM pg_user_mappings
               WHERE umoptions IS NULL AND NOT current_setting('is_superuser')::bool ORDER BY 1";
    let mappings: Vec<String> = source.column(sql, &[])?;
    Ok(lines([
        ("publications", list(publications)),
        ("the options of user mappings, which the role may not read", list(mappings)),
    ]))
}
