//! The subscription's tables in the state. Each call is one statement, however many tables it covers.

use pgbraid_core::Lsn;
use pgbraid_core::membership::{Member, Published, Stage};
use pgbraid_core::sql::array;

use crate::db::Db;
use crate::error::Result;

const GIVEN: &str = "unnest($2::int8[], $3::text[], $4::text[], $5::text[], $6::bool[]) g(oid, schema, name, entries, partial)";

pub fn load(db: &mut Db, subscription: &str) -> Result<Vec<Member>> {
    let sql = "SELECT json_build_object('oid', source_oid, 'name', json_build_object('schema', schema_name, 'table', table_name),
                                        'entries', entries, 'partial', partial) AS table,
                      stage, dirty, start_lsn AS start, left_lsn AS left, resync
               FROM pgbraid.member WHERE subscription = $1 ORDER BY source_oid";
    db.rows(sql, &[subscription])
}

fn with_tables(db: &mut Db, sql: &str, subscription: &str, tables: &[Published]) -> Result<()> {
    if tables.is_empty() {
        return Ok(());
    }
    let column = |each: &dyn Fn(&Published) -> String| array(tables.iter().map(each));
    let values = [
        subscription,
        &column(&|table| table.oid.to_string()),
        &column(&|table| table.name.schema.clone()),
        &column(&|table| table.name.table.clone()),
        &column(&|table| array(&table.entries)),
        &column(&|table| table.partial.to_string()),
    ];
    db.query(sql, &values).map(drop)
}

/// Adds tables, or starts them over. With `dirty`, their rows on the target go before the copy.
pub fn admit(db: &mut Db, subscription: &str, tables: &[Published], stage: Stage, dirty: bool) -> Result<()> {
    remove(db, subscription, &tables.iter().map(|table| table.oid).collect::<Vec<_>>())?;
    let sql = format!(
        "INSERT INTO pgbraid.member (subscription, source_oid, schema_name, table_name, entries, partial, stage, dirty)
         SELECT $1, oid, schema, name, entries::int8[], partial, '{}', {dirty} FROM {GIVEN}",
        stage.word()
    );
    with_tables(db, &sql, subscription, tables)
}

pub fn refresh(db: &mut Db, subscription: &str, tables: &[Published]) -> Result<()> {
    let sql = format!(
        "UPDATE pgbraid.member SET schema_name = g.schema, table_name = g.name, entries = g.entries::int8[], partial = g.partial
         FROM {GIVEN} WHERE subscription = $1 AND source_oid = g.oid"
    );
    with_tables(db, &sql, subscription, tables)
}

/// Runs an UPDATE or DELETE on the rows of these tables. `$3` and on are `more`.
fn change(db: &mut Db, head: &str, subscription: &str, oids: &[u32], more: &[&str]) -> Result<()> {
    if oids.is_empty() {
        return Ok(());
    }
    let sql = format!("{head} WHERE subscription = $1 AND source_oid = ANY ($2::int8[])");
    db.query(&sql, &[&[subscription, &array(oids)], more].concat()).map(drop)
}

pub fn remove(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    change(db, "DELETE FROM pgbraid.member", subscription, oids, &[])
}

pub fn mark_left(db: &mut Db, subscription: &str, oids: &[u32], position: Lsn) -> Result<()> {
    change(db, "UPDATE pgbraid.member SET left_lsn = $3", subscription, oids, &[&position.to_string()])
}

/// The tables hold, or are about to hold, rows of an unfinished copy.
pub fn mark_dirty(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    change(db, "UPDATE pgbraid.member SET stage = 'waiting', dirty = true", subscription, oids, &[])
}

/// Moves tables to a stage. They hold everything that commits before `start`.
pub fn advance(db: &mut Db, subscription: &str, oids: &[u32], stage: Stage, start: Lsn) -> Result<()> {
    let head = "UPDATE pgbraid.member SET stage = $3, dirty = false, start_lsn = greatest(start_lsn, $4)";
    change(db, head, subscription, oids, &[stage.word(), &start.to_string()])
}

pub fn request_resync(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    change(db, "UPDATE pgbraid.member SET resync = true", subscription, oids, &[])
}

/// Lets the copy of waiting tables replace the rows that it finds. A table that has just been copied stays as it is.
pub fn allow_clearing(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    change(db, "UPDATE pgbraid.member SET dirty = (stage = 'waiting')", subscription, oids, &[])
}

/// The user has removed what an earlier copy left in these tables.
pub fn mark_clean(db: &mut Db, subscription: &str, oids: &[u32]) -> Result<()> {
    change(db, "UPDATE pgbraid.member SET dirty = false", subscription, oids, &[])
}

pub fn are_all_ready(db: &mut Db, subscription: &str) -> Result<bool> {
    let sql = "SELECT NOT EXISTS (SELECT FROM pgbraid.member WHERE subscription = $1 AND (stage <> 'ready' OR resync))";
    db.value(sql, &[subscription])
}

/// The OIDs of the members at a stage.
pub fn at_stage(members: &[Member], stage: Stage) -> Vec<u32> {
    members.iter().filter(|member| member.stage == stage).map(|member| member.table.oid).collect()
}
