//! The subscription's prepared transactions on the target.
//!
//! Neither PREPARE TRANSACTION nor COMMIT PREPARED can move the progress row with it, so each takes
//! more than one step, and a kill can come in between:
//!
//! | Found | Meaning | Remedy |
//! |---|---|---|
//! | prepared, no record | progress has not passed it, so it is sent again | roll it back |
//! | a record with `commit_end`, and its witness | committed, and progress has not followed | move progress |
//! | a record, and nothing else | rolled back, by us or by hand | the source's verdict tells which |

use pgbraid_core::Lsn;
use pgbraid_core::protocol::Xid;
use pgbraid_core::text::literal;
use serde::Deserialize;

use super::ownership::{self, ProgressEpoch};
use super::{SlotKind, Subscription};
use crate::pg::sqlstate;
use crate::pg::{Db, Result};

/// The token is random, so no other subscription and no other source has the same names.
fn prefix(subscription: &Subscription) -> String {
    format!("pgbraid:{}:{}:", subscription.name, subscription.token)
}

/// The name on the target of a transaction of the source.
pub fn gid(subscription: &Subscription, xid: Xid) -> String {
    format!("{}{xid}", prefix(subscription))
}

/// A transaction that progress has passed as prepared.
#[derive(Debug, Deserialize)]
pub struct Record {
    pub xid: Xid,
    pub source_gid: String,
    pub is_committed: bool,
}

pub fn records(db: &mut Db, name: &str) -> Result<Vec<Record>> {
    let sql = "SELECT xid, source_gid, w IS NOT NULL AS is_committed
               FROM pgbraid.prepared LEFT JOIN pgbraid.witness w USING (subscription, xid) WHERE subscription = $1 ORDER BY xid";
    db.rows(sql, &[name])
}

/// Rolls back the subscription's prepared transactions, or only those that have no record.
fn roll_back(db: &mut Db, subscription: &Subscription, spares_recorded: bool) -> Result<()> {
    let sql = "SELECT gid FROM pg_prepared_xacts WHERE database = current_database() AND starts_with(gid, $1)
                 AND NOT ($2::bool AND gid IN (SELECT target_gid FROM pgbraid.prepared))";
    for gid in db.column::<String>(sql, &[&prefix(subscription), &spares_recorded.to_string()])? {
        match db.execute(&format!("ROLLBACK PREPARED {}", literal(&gid))) {
            Err(error) if !error.has_code(sqlstate::UNDEFINED_OBJECT) => {
                return Err(error.context(format!("cannot roll back {gid}")));
            }
            _ => {}
        }
    }
    Ok(())
}

/// Completes or undoes the step that an earlier stream was cut off in. Its writers must be gone.
pub fn recover(db: &mut Db, subscription: &Subscription, claim: &mut ProgressEpoch) -> Result<()> {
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
        db.rows::<Committed>(sql, &[&subscription.name])?.into_iter().try_for_each(
            |Committed { xid, commit_end }| {
                db.query(
                    "DELETE FROM pgbraid.witness WHERE subscription = $1 AND xid = $2",
                    &[&subscription.name, &xid.to_string()],
                )?;
                claim.move_to(db, &subscription.name, SlotKind::Apply, commit_end)
            },
        )
    })
}

/// Rolls back and forgets them all. The writers must be gone.
pub fn abandon(db: &mut Db, subscription: &Subscription) -> Result<()> {
    ownership::assert_owner(db, subscription)?;
    roll_back(db, subscription, false)?;
    db.query("DELETE FROM pgbraid.prepared WHERE subscription = $1", &[&subscription.name]).map(drop)
}
