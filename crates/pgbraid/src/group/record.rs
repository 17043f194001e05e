//! Reads and writes `pgbraid.node`, in which a node's database has one row about the node itself.

use std::collections::BTreeMap;

use pgbraid_core::Lsn;
use pgbraid_core::group::{Contents, NodeRecord, NodeState};
use pgbraid_core::text::array;
use serde_json::json;

use super::GroupOptions;
use crate::pg::{Db, Result};
use crate::state::install;

pub fn load(db: &mut Db) -> Result<Option<NodeRecord>> {
    let sql = "SELECT EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('pgbraid', 'node'))";
    if install::exists(db)? && db.value(sql, &[])? { db.row("TABLE pgbraid.node", &[]) } else { Ok(None) }
}

/// Call it in a transaction.
pub fn create(db: &mut Db, config: &GroupOptions, name: &str, standing: NodeState) -> Result<()> {
    install::ensure(db)?;
    db.execute(include_str!("record.sql"))?;
    install::complete(db)?;
    let values = [&config.group.name, name, standing.word(), &array(&config.options.create.publications)];
    db.query("INSERT INTO pgbraid.node VALUES ($1, $2, $3, $4)", &values).map(drop)
}

/// Also ends the streams of the links into the node. With a third node they have to stamp and announce what they apply.
pub fn add_reader(db: &mut Db, reader: &str) -> Result<()> {
    let sql = "WITH added AS (
                   UPDATE pgbraid.node SET readers = readers || $1::text,
                          peer_keys = peer_keys || jsonb_build_object($1::text, replace(gen_random_uuid()::text, '-', ''))
                   WHERE $1 <> ALL (readers) RETURNING 1)
               UPDATE pgbraid.progress SET epoch = progress.epoch + 1 FROM added, pgbraid.subscription
               WHERE name = subscription AND peer IS NOT NULL";
    db.query(sql, &[reader]).map(drop)
}

pub fn forget(db: &mut Db, peer: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.node
               SET readers = array_remove(readers, $1), inherited = inherited - $1::text, peer_keys = peer_keys - $1::text";
    db.query(sql, &[peer]).map(drop)
}

/// Stores the LSN at which the node's slots start, and what the node held at that LSN.
pub fn set_start(
    db: &mut Db,
    born: Lsn,
    contents: Option<&Contents>,
    inherited: &BTreeMap<String, Lsn>,
) -> Result<()> {
    let sql = "UPDATE pgbraid.node SET born = $1, contents = nullif($2::jsonb, 'null'), inherited = $3";
    db.query(sql, &[&born.to_string(), &json!(contents).to_string(), &json!(inherited).to_string()]).map(drop)
}

pub fn make_member(db: &mut Db) -> Result<()> {
    db.execute("UPDATE pgbraid.node SET standing = 'member'").map(drop)
}

/// Call it in a transaction, once no table is stamped.
pub fn remove(db: &mut Db) -> Result<()> {
    db.execute("DROP TABLE pgbraid.node, pgbraid.stamped; DROP FUNCTION pgbraid.await_clock")?;
    install::remove_if_unused(db)
}
