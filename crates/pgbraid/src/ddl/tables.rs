//! Reads, empties and loads the target's tables around a command.

use std::sync::Arc;

use hashbrown::HashMap;
use pgbraid_core::apply::Description;
use pgbraid_core::ddl::{Contents, TableFacts};
use pgbraid_core::protocol::Relation;
use pgbraid_core::relation::{Policy, SourceDetails, Table, TargetTable, bind_alike};
use pgbraid_core::schema::SchemaStep;
use pgbraid_core::statement::staging;
use pgbraid_core::tablesync::{CopyMode, SubscriptionRel, SyncState};
use pgbraid_core::text::array;
use serde::Deserialize;

use crate::catalog::target::{self, Wanted};
use crate::catalog::unvalidated;
use crate::pg::{Db, Kind, Result};
use crate::schema::steps;
use crate::state::{Subscription, rels};
use crate::{load, privilege};

/// The rows that go into one write of a COPY.
const ROWS_AT_ONCE: usize = 1000;

/// Describes a table of the stream as this transaction sees it.
pub fn describe(db: &mut Db, subscription: &str, relation: &Relation) -> Result<Description> {
    let Some(rel) = rels::load_some(db, subscription, &[relation.oid])?.pop() else {
        return Ok(Description::default());
    };
    let target = target::describe(db, &[Wanted { oid: rel.target, name: &rel.table.name }])?.pop().flatten();
    let details =
        target.as_ref().map(|target| SourceDetails::mirroring(relation, target)).unwrap_or_default();
    Ok(Description { target, details, filter: Some(rel.filter(SyncState::Ready)), name: rel.table.name })
}

/// Binds a table for rows that have all its stored columns.
pub fn bind_whole(target: &TargetTable, policy: Policy) -> Result<Arc<Table>> {
    let names = target.columns.iter().filter(|column| !column.generated).map(|column| &*column.name);
    bind_alike(target, names, policy).map(Arc::new).map_err(|problem| Kind::Blocked.because(problem))
}

/// Has a table copied from its start. It is emptied if all its rows came from the source, and is otherwise merged.
/// Call it in a transaction, while no tablesync is running.
pub fn empty_for_copy(
    db: &mut Db,
    subscription: &Subscription,
    policy: Policy,
    rel: &SubscriptionRel,
    has_own_data: bool,
) -> Result<()> {
    let (name, oids) = (&subscription.name, &[rel.table.oid]);
    let has_only_loads = rel.copy == Some(CopyMode::Fresh);
    let is_kept = !has_only_loads && (has_own_data || rel.copy.is_some_and(CopyMode::merges));
    if is_kept || (has_only_loads && rel.loads.is_empty()) {
        return rels::mark_outdated(db, name, oids);
    }
    if let Some(target) =
        target::describe(db, &[Wanted { oid: rel.target, name: &rel.table.name }])?.pop().flatten()
    {
        let table = bind_whole(&target, policy)?;
        if has_only_loads { load::undo(db, &table, &rel.loads)? } else { load::clear(db, &table)? }
    }
    rels::mark_emptied(db, name, oids)
}

/// Adds the rows that came with a command.
pub fn load(
    db: &mut Db,
    target: &TargetTable,
    facts: &TableFacts,
    contents: &Contents,
    policy: Policy,
) -> Result<()> {
    let rows = contents.rows.as_deref().unwrap_or_default();
    let names = facts.columns.iter().filter(|column| !column.is_generated).map(|column| &*column.name);
    let table = bind_alike(target, names, policy).map_err(|problem| Kind::Blocked.because(problem))?;
    let charset = db.charset;
    let produce = &mut |write: &mut dyn FnMut(&[u8]) -> Result<()>| {
        rows.chunks(ROWS_AT_ONCE)
            .try_for_each(|rows| write(&charset.encode(&rows.iter().map(|row| &*row.0).collect::<String>())))
    };
    db.with_settings(&[("lc_monetary", Some("C"))], |db| match () {
        () if rows.is_empty() => Ok(()),
        () if table.stored().next().is_none() => load::insert_blank(db, &table, contents.count),
        () if load::takes_copy(&table) => load::copy(db, &table, produce),
        () => {
            db.execute(&staging::create_staging(&table))?;
            load::stage(db, produce)?;
            load::insert_staged(db, &table)?;
            db.execute(staging::DROP_STAGED).map(drop)
        }
    })
}

/// Takes a table's rows out, and keeps them in a temporary table with this number. Returns their columns.
pub fn set_rows_aside(
    db: &mut Db,
    target: &TargetTable,
    policy: Policy,
    number: usize,
) -> Result<Vec<String>> {
    let table = bind_whole(target, policy)?;
    let query = |sql: &str, width| privilege::select(&table.access, sql, &vec!["text"; width]);
    db.execute(&staging::create_staging(&table))?;
    load::guarded(db, &table, |db| db.execute(&staging::stage_own_rows(&table, query)))?;
    db.execute(&format!("ALTER TABLE pg_temp.pgbraid_staged RENAME TO pgbraid_aside_{number}"))?;
    load::clear(db, &table)?;
    Ok(table.stored().map(|at| table.columns[at].name.clone()).collect())
}

/// Undoes [`set_rows_aside`].
pub fn put_rows_back(
    db: &mut Db,
    target: &TargetTable,
    columns: &[String],
    policy: Policy,
    number: usize,
) -> Result<()> {
    let table = bind_alike(target, columns.iter().map(String::as_str), policy)
        .map_err(|it| Kind::Blocked.because(it))?;
    db.execute(&format!("ALTER TABLE pg_temp.pgbraid_aside_{number} RENAME TO pgbraid_staged"))?;
    load::insert_staged(db, &table)?;
    db.execute(staging::DROP_STAGED).map(drop)
}

/// Whether a table, or a domain of its columns, has a `NOT VALID` check.
pub fn has_unvalidated_check(db: &mut Db, table: u32) -> Result<bool> {
    let names = unvalidated::names(db)?;
    Ok(!names.is_empty() && !unvalidated::on_tables(db, &[table], &names)?.is_empty())
}

/// Has the materialized view that this transaction has left unpopulated filled once every table has its rows.
pub fn fill_view_later(db: &mut Db, subscription: &str) -> Result<()> {
    let sql = "SELECT json_build_array(oid::regclass::text, oid::text) FROM pg_class WHERE relkind = 'm' AND NOT relispopulated
                 AND oid IN (SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'AccessExclusiveLock') ORDER BY oid";
    let views: Vec<(String, String)> = db.column(sql, &[])?;
    let step =
        |((name, oid), id): (&(String, String), u32)| SchemaStep { id, ..SchemaStep::filling(name, oid) };
    steps::store(db, subscription, &views.iter().zip(1..).map(step).collect::<Vec<_>>()).map(drop)
}

/// What is compared with a command's facts.
#[derive(Deserialize)]
pub struct Columns {
    pub oid: u32,
    /// The highest column number, including those of dropped columns.
    pub last_number: i16,
    pub columns: Vec<Column>,
}

#[derive(Deserialize)]
pub struct Column {
    pub number: i16,
    pub name: String,
    pub type_name: String,
    pub missing: Option<String>,
}

/// The columns of each of these tables that exists, in the same formats as the source's facts.
pub fn columns(db: &mut Db, wanted: &[Wanted<'_>]) -> Result<Vec<Option<Columns>>> {
    if wanted.is_empty() {
        return Ok(Vec::new());
    }
    let sql = "SELECT (SELECT json_build_array(c.oid::int8, relnatts, ARRAY(
                         SELECT json_build_array(attnum, attname, format_type(atttypid, atttypmod), array_to_string(attmissingval, ''))
                         FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped))
                       FROM pg_class c WHERE relkind IN ('r', 'p') AND c.oid = coalesce(nullif(wanted.oid, 0), (
                         SELECT named.oid FROM pg_class named JOIN pg_namespace n ON n.oid = relnamespace
                         WHERE (nspname, relname) = (wanted.schema, wanted.name))))
               FROM unnest($1::oid[], $2::name[], $3::name[]) wanted(oid, schema, name)";
    let oids = array(wanted.iter().map(|it| it.oid.unwrap_or_default()));
    let values = [
        &*oids,
        &array(wanted.iter().map(|it| &it.name.schema)),
        &array(wanted.iter().map(|it| &it.name.table)),
    ];
    db.with_settings(&[("TimeZone", Some("UTC")), ("lc_monetary", Some("C"))], |db| db.column(sql, &values))
}

/// How many rows this transaction has written to each subscribed table, by the table's OID on the target.
pub fn rows_written(db: &mut Db, subscription: &str) -> Result<HashMap<u32, u64>> {
    // A table that was written to is locked, and those are far fewer than the subscribed ones.
    let sql = "SELECT json_build_array(relation::int8, pg_stat_get_xact_tuples_inserted(relation) + pg_stat_get_xact_tuples_updated(relation)
                                                       + pg_stat_get_xact_tuples_deleted(relation))
               FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock' AND relation::int8 >= 16384
                 AND relation IN (SELECT target::oid FROM pgbraid.member WHERE subscription = $1)";
    Ok(db.column(sql, &[subscription])?.into_iter().collect())
}

/// The labels of an enum, by their OIDs, each with the OID of the enum.
pub fn labels(db: &mut Db, type_name: &str) -> Result<Vec<(u32, String)>> {
    db.column("SELECT json_build_array(enumtypid::int8, enumlabel) FROM pg_enum WHERE enumtypid = to_regtype($1) ORDER BY oid", &[type_name])
}
