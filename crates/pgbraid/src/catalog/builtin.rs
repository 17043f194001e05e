//! Reads the built-in subscription on the target whose slot pgbraid is to adopt.

use pgbraid_core::text::{TableName, ident, literal};
use pgbraid_core::{Lsn, Problem};
use serde::Deserialize;

use crate::pg::{Db, Kind, Result};

#[derive(Debug, Deserialize)]
pub struct BuiltinTable {
    pub name: TableName,
    is_ready: bool,
    /// The LSN at which the table's tablesync ended.
    pub synced: Option<Lsn>,
}

#[derive(Debug, Deserialize)]
pub struct BuiltinSubscription {
    oid: u32,
    name: String,
    is_running: bool,
    pub tables: Vec<BuiltinTable>,
}

/// The subscription that uses this slot, if any. Fails unless it is stopped and has left no unfinished work.
pub fn find(db: &mut Db, slot: &str) -> Result<Option<BuiltinSubscription>> {
    let sql = "SELECT s.oid::int8, s.subname AS name,
                      s.subenabled OR EXISTS (SELECT FROM pg_stat_subscription w WHERE w.subid = s.oid AND w.pid IS NOT NULL)
                          AS is_running,
                      ARRAY(SELECT json_build_object('name', json_build_object('schema', n.nspname, 'table', c.relname),
                                                     'is_ready', r.srsubstate = 'r', 'synced', r.srsublsn)
                            FROM pg_subscription_rel r JOIN pg_class c ON c.oid = r.srrelid
                            JOIN pg_namespace n ON n.oid = c.relnamespace WHERE r.srsubid = s.oid) AS tables
               FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid AND d.datname = current_database()
               WHERE coalesce(s.subslotname, s.subname) = $1";
    let Some(builtin) = db.row::<BuiltinSubscription>(sql, &[slot])? else { return Ok(None) };
    let name = ident(&builtin.name);
    let refuse =
        |cause: String| Problem::new(format!("cannot adopt slot \"{slot}\": subscription {name} {cause}"));
    if builtin.is_running {
        let problem =
            refuse("is still running".into()).hint("Run this on the target, and let its worker exit:");
        return Err(Kind::Refused.because(problem.run(format!("ALTER SUBSCRIPTION {name} DISABLE;"))));
    }
    if let Some(table) = builtin.tables.iter().find(|table| !table.is_ready) {
        let problem = refuse(format!("has not finished copying {}", table.name))
            .hint("Enable that subscription until all its tables are ready, then disable it.");
        return Err(Kind::Refused.because(problem));
    }
    let sql =
        "SELECT gid FROM pg_prepared_xacts WHERE starts_with(gid, 'pg_gid_' || $1 || '_') ORDER BY prepared";
    let prepared: Vec<String> = db.column(sql, &[&builtin.oid.to_string()])?;
    if !prepared.is_empty() {
        let problem = refuse("has left prepared transactions".into())
            .hint("Roll them back on the target. If the source commits one of them later, pgbraid reads that transaction again:");
        let rollbacks = prepared.iter().map(|gid| format!("ROLLBACK PREPARED {};", literal(gid)));
        return Err(Kind::Refused.because(rollbacks.fold(problem, Problem::run)));
    }
    Ok(Some(builtin))
}

/// Whether the subscription that uses this slot has `origin = none`. That option exists from PostgreSQL 16 on.
pub fn has_origin_none(db: &mut Db, slot: &str) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_subscription s JOIN pg_database d ON d.oid = subdbid
                              WHERE datname = current_database() AND coalesce(subslotname, subname) = $1
                                AND lower(suborigin) = 'none')";
    db.value(sql, &[slot])
}

impl BuiltinSubscription {
    /// The end LSN of the last transaction that the subscription applied. This can be ahead of its slot.
    pub fn applied(&self, db: &mut Db) -> Result<Option<Lsn>> {
        let sql = "SELECT max(remote_lsn) FROM pg_replication_origin_status WHERE external_id = 'pg_' || $1";
        db.value(sql, &[&self.oid.to_string()]).map_err(|error| {
            error.context(format!("cannot tell how far subscription {} has applied", ident(&self.name))).map(|problem| {
                problem
                    .hint("Have a superuser run this on the target. Compare the result with the slot's LSN, and pass the higher one as --start-lsn:")
                    .run(format!("SELECT remote_lsn FROM pg_replication_origin_status WHERE external_id = 'pg_{}';", self.oid))
            })
        })
    }
}
