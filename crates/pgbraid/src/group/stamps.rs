//! Starts and stops the stamping of a node's tables, and copies and prunes their stamps.

use pgbraid_core::group::time_literal;
use pgbraid_core::group::triggers::{self, Stamping};
use pgbraid_core::statement::{STAMP_TIME, stamp_table};
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, join};

use super::facts::TableFacts;
use crate::catalog::expand;
use crate::pg::{Db, Result};
use crate::state::install::{self, Objects};

/// Stamps are copied, and deleted, this many at a time.
const CHUNK: usize = 10_000;

fn stamping<'a>(node: &'a str, table: &'a TableFacts) -> Stamping<'a> {
    Stamping { oid: table.oid, name: &table.name, key: &table.key, node }
}

/// Starts to stamp a table. Call it in a transaction, whose lock on the table keeps other writers out until it ends.
pub fn start(db: &mut Db, node: &str, table: &TableFacts, is_open: bool) -> Result<()> {
    db.execute(&stamping(node, table).creation(is_open))?;
    install::revoke_default_privileges(db, Objects::New)?;
    let sql = "INSERT INTO pgbraid.stamped SELECT $1::int8, $2::int8[], pg_current_wal_insert_lsn(),
                   (SELECT conkey FROM pg_constraint WHERE (conrelid, contype) = ($1::int8::oid, 'p'))";
    db.query(sql, &[&table.oid.to_string(), &array(&table.entries)])?;
    guard(db, Some(table.oid))
}

/// Makes a table accept writes, once its node has joined.
pub fn allow_writes(db: &mut Db, node: &str, table: &TableFacts) -> Result<()> {
    db.execute(&stamping(node, table).functions(true)).map(drop)
}

/// The OIDs of the tables whose triggers are still those of state version 1.
pub fn outdated(db: &mut Db) -> Result<Vec<u32>> {
    let sql = "SELECT relation FROM pgbraid.stamped JOIN pg_trigger ON (tgrelid, tgname) = (relation::oid, 'pgbraid_stamp_update')
               WHERE strpos(tgqual::text, '{CASE') > 0";
    db.column(sql, &[])
}

/// Replaces a table's triggers and their functions, and keeps its stamps. Call it in a transaction.
pub fn renew(db: &mut Db, node: &str, table: &TableFacts) -> Result<()> {
    let stamping = stamping(node, table);
    db.execute(&(stamping.functions(true) + &stamping.triggers()))?;
    install::revoke_default_privileges(db, Objects::New)
}

/// Adds the trigger that refuses TRUNCATE where it is missing, for one table or for all. Partitions do not inherit it.
pub fn guard(db: &mut Db, only: Option<u32>) -> Result<()> {
    let roots: Vec<u32> =
        only.map_or_else(|| db.column("SELECT relation FROM pgbraid.stamped", &[]), |oid| Ok(vec![oid]))?;
    let sql = "WITH RECURSIVE {tree}
               SELECT json_build_array(root::int8, ARRAY[nspname, relname])
               FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
               WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgname = 'pgbraid_truncate')";
    let unguarded: Vec<(u32, TableName)> = db.column(&expand(sql, db), &[&array(roots)])?;
    unguarded.iter().try_for_each(|(root, table)| db.execute(&triggers::guard(*root, table)).map(drop))
}

/// Drops that trigger from partitions that have been detached.
pub fn unguard(db: &mut Db) -> Result<()> {
    let sql = "SELECT nspname AS schema, relname AS table
               FROM pgbraid.stamped JOIN pg_trigger ON tgfoid = to_regproc('pgbraid.guard_' || relation)
               JOIN pg_class c ON c.oid = tgrelid JOIN pg_namespace n ON n.oid = relnamespace
               WHERE tgname = 'pgbraid_truncate' AND c.oid <> relation::oid
                 AND relation::oid NOT IN (SELECT relid::oid FROM pg_partition_ancestors(c.oid))";
    let detached: Vec<TableName> = db.rows(sql, &[])?;
    let drop_trigger = |table| format!("DROP TRIGGER pgbraid_truncate ON {table}");
    detached.iter().try_for_each(|table| db.execute(&drop_trigger(table)).map(drop))
}

/// Stores which catalog rows publish the table now.
pub fn refresh(db: &mut Db, table: &Published) -> Result<()> {
    let sql = "UPDATE pgbraid.stamped SET entries = $2 WHERE relation = $1";
    db.query(sql, &[&table.oid.to_string(), &array(&table.entries)]).map(drop)
}

pub fn stop(db: &mut Db, oid: u32) -> Result<()> {
    db.execute(&format!("{} DELETE FROM pgbraid.stamped WHERE relation = {oid}", triggers::removal(oid)))
        .map(drop)
}

/// The OIDs of the tables that have stamps.
pub fn occupied(db: &mut Db) -> Result<Vec<u32>> {
    let sql = "SELECT relation FROM pgbraid.stamped WHERE pg_relation_size(to_regclass('pgbraid.stamp_' || relation)) > 0";
    let mut tables = Vec::new();
    for oid in db.column(sql, &[])? {
        let has_any: bool = db.value(&format!("SELECT EXISTS (SELECT FROM {})", stamp_table(oid)), &[])?;
        tables.extend(has_any.then_some(oid));
    }
    Ok(tables)
}

/// Deletes the stamps that are older than `before`, in microseconds since 2000. Locked stamps are skipped.
pub fn prune(db: &mut Db, oid: u32, before: i64) -> Result<()> {
    let (stamps, before) = (stamp_table(oid), time_literal(before));
    let sql = format!(
        "DELETE FROM {stamps} WHERE ctid = ANY (ARRAY(
             SELECT ctid FROM {stamps} s WHERE {STAMP_TIME} < {before}
             LIMIT {CHUNK} FOR UPDATE SKIP LOCKED))"
    );
    while db.execute(&sql)?.affected() == Some(CHUNK as u64) {}
    Ok(())
}

/// Replaces the stamps of table `to` with those that the donor's open transaction sees for its table with the OID
/// `from`.
pub fn copy(donor: &mut Db, from: u32, own: &mut Db, to: &TableFacts) -> Result<()> {
    let (key, stamps) = (join((0..to.key.len()).map(|place| format!("k{place}"))), stamp_table(to.oid));
    own.execute(&format!("TRUNCATE {stamps}"))?;
    donor.execute(&format!(
        "DECLARE stamps CURSOR FOR SELECT ROW({key}, {STAMP_TIME}, node, false)::text FROM {} s",
        stamp_table(from)
    ))?;
    loop {
        let rows = donor.execute(&format!("FETCH {CHUNK} stamps"))?;
        if rows.is_empty() {
            return donor.execute("CLOSE stamps").map(drop);
        }
        let rows =
            array((0..rows.len()).map(|row| donor.charset.decode(rows.get(row, 0).unwrap_or_default())));
        own.query(&format!("INSERT INTO {stamps} SELECT * FROM unnest($1::{stamps}[])"), &[&rows])?;
    }
}
