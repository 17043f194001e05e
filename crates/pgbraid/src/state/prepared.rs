//! The subscription's prepared transactions on the target.
//!
//! Neither PREPARE TRANSACTION nor COMMIT PREPARED can update the progress row atomically, so the next commit
//! does that, and pgbraid can be killed before it. The record is the row in `pgbraid.prepared`. The row in
//! `pgbraid.witness` is written inside the prepared transaction, so it is visible only after the commit.
//!
//! | Found | Meaning | Recovery |
//! |---|---|---|
//! | prepared, no record | progress has not passed it, so the source sends it again | roll it back |
//! | a record with `commit_end`, and a witness row | committed, but progress is behind | advance progress |
//! | a record, and nothing else | rolled back, by pgbraid or manually | see how the source ends it |

use pgbraid_core::Lsn;
use pgbraid_core::protocol::Xid;
use pgbraid_core::text::literal;
use serde::Deserialize;

use super::ownership::{self, ProgressEpoch};
use super::{SlotKind, Subscription};
use crate::pg::{Db, Result, sqlstate};

/// The token is random, so no other subscription or source can produce the same GIDs.
fn prefix(subscription: &Subscription) -> String {
    format!("pgbraid:{}:{}:", subscription.name, subscription.token)
}

/// The GID on the target of the source's transaction `xid`.
pub fn gid(subscription: &Subscription, xid: Xid) -> String {
    format!("{}{xid}", prefix(subscription))
}

/// A transaction that is prepared on the target, and whose PREPARE the progress row has passed.
#[derive(Debug, Deserialize)]
pub struct PreparedRecord {
    pub xid: Xid,
    pub source_gid: String,
    pub is_committed: bool,
}

pub fn records(db: &mut Db, name: &str) -> Result<Vec<PreparedRecord>> {
    let sql = "SELECT xid, source_gid, w IS NOT NULL AS is_committed
               FROM pgbraid.prepared LEFT JOIN pgbraid.witness w USING (subscription, xid) WHERE subscription = $1 ORDER BY xid";
    db.rows(sql, &[name])
}

/// Rolls back the subscription's prepared transactions, or only those that have no record.
fn roll_back(db: &mut Db, subscription: &Subscription, keeps_recorded: bool) -> Result<()> {
    let sql = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, $1)
                 AND NOT ($2::bool AND gid IN (SELECT target_gid FROM pgbraid.prepared))";
    for gid in db.column::<String>(sql, &[&prefix(subscription), &keeps_recorded.to_string()])? {
        match db.execute(&format!("ROLLBACK PREPARED {}", literal(&gid))) {
            Err(error) if !error.has_code(sqlstate::UNDEFINED_OBJECT) => {
                return Err(error.context(format!("cannot roll back {gid}")));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Completes or undoes the step in which an earlier stream was interrupted. That stream's writers must be gone.
pub fn recover(db: &mut Db, subscription: &Subscription, epoch: &mut ProgressEpoch) -> Result<()> {
    roll_back(db, subscription, true)?;
    let sql = "DELETE FROM pgbraid.prepared p USING pgbraid.witness w
               WHERE (p.subscription, w.subscription, w.xid) = ($1, $1, p.xid) AND commit_end IS NOT NULL
               RETURNING p.xid, commit_end";
    #[derive(Deserialize)]
    struct Committed {
        xid: Xid,
        commit_end: Lsn,
    }
    db.transaction(|db| {
        ownership::assert_owner(db, subscription)?;
        for Committed { xid, commit_end } in db.rows(sql, &[&subscription.name])? {
            let sql = "DELETE FROM pgbraid.witness WHERE subscription = $1 AND xid = $2";
            db.query(sql, &[&subscription.name, &xid.to_string()])?;
            epoch.move_to(db, &subscription.name, SlotKind::Apply, commit_end)?;
        }
        Ok(())
    })
}

/// Rolls back all the subscription's prepared transactions, and deletes their records. The writers must be gone.
pub fn roll_back_all(db: &mut Db, subscription: &Subscription) -> Result<()> {
    ownership::assert_owner(db, subscription)?;
    roll_back(db, subscription, false)?;
    db.query("DELETE FROM pgbraid.prepared WHERE subscription = $1", &[&subscription.name]).map(drop)
}
