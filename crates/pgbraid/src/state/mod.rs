//! A subscription's own rows in the state.

pub mod control;
pub mod downstream;
pub mod install;
mod migrate;
pub mod origin;
pub mod out_of_order;
pub mod ownership;
pub mod prepared;
pub mod rels;
pub mod retry;
pub mod settings;
pub mod stamped;
pub mod status;

use pgbraid_core::relation::Policy;
use pgbraid_core::restart::{RecentHistory, SourceIdentity};
use pgbraid_core::text::array;
use pgbraid_core::{Lsn, Problem};
use serde::Deserialize;
use settings::Tuning;

use crate::pg::{Db, Error, Kind, Result};
use settings::Settings;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Its publication and slot may or may not exist. Nothing has been copied.
    Creating,
    /// Its first tables are being copied, and the stream has not started.
    Copying,
    Following,
    /// A cutover has handed over to the target, and may not have dropped the slot yet.
    Switched,
    /// The cutover is finished. Nothing is left on the source but the fence.
    Retired,
}

impl Phase {
    pub fn is_cut_over(self) -> bool {
        matches!(self, Self::Switched | Self::Retired)
    }
}

/// Which of a subscription's two slots is meant. In the state, this is the column `lane`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub enum SlotKind {
    /// The subscription's own slot.
    #[serde(rename = "main")]
    Apply,
    /// The slot that keeps the changes to tables that are added later, until they have caught up.
    #[serde(rename = "helper")]
    TableSync,
}

impl SlotKind {
    pub fn word(self) -> &'static str {
        if self == Self::Apply { "main" } else { "helper" }
    }
}

#[derive(Debug, Clone, Deserialize)]
pub struct Subscription {
    pub name: String,
    pub token: String,
    pub phase: Phase,
    pub slot: String,
    pub publications: Vec<String>,
    pub own_publication: bool,
    pub tables: Vec<String>,
    pub excluded_tables: Vec<String>,
    pub keyless: Option<String>,
    pub append: bool,
    /// Under `--origin none`.
    pub is_local_only: bool,
    /// If it is a link of a group, the node that it reads.
    pub peer: Option<String>,
    pub source: SourceIdentity,
    pub epoch: i64,
    pub skip_lsn: Option<Lsn>,
    /// Where two-phase decoding was last switched on, unless it is off.
    pub two_phase_at: Option<Lsn>,
    pub settings: Settings,
    pub paused: bool,
    /// The number of the operator's last order.
    pub orders: i64,
    /// The position of the main lane, once its slot has one.
    pub progress: Option<Lsn>,
    pub tablesync_progress: Option<Lsn>,
    /// The end of the last stretch that was committed out of turn.
    pub overtaken_to: Option<Lsn>,
    /// Whether the copy has objects left to create.
    pub schema_pending: bool,
}

impl Subscription {
    /// Reads the subscription's row again, and fails if another daemon has taken it over.
    pub fn refresh(&mut self, target: &mut Db) -> Result<()> {
        let is_ours = |now: &Self| (&now.token, now.epoch) == (&self.token, self.epoch);
        *self = load(target, &self.name)?.filter(is_ours).ok_or_else(ownership::superseded)?;
        Ok(())
    }

    /// How the subscription's tables are bound, given the command line's values.
    pub fn policy(&self, tuning: Tuning, trusts_owners: bool) -> Policy {
        let Self { append, is_local_only, .. } = *self;
        Policy {
            append,
            is_local_only,
            merges: self.peer.is_some(),
            ..tuning.with(&self.settings).policy(trusts_owners)
        }
    }
    /// The helper's name holds the token, so it can be found again and is nobody else's.
    pub fn slot_of(&self, lane: SlotKind) -> String {
        if lane == SlotKind::Apply { self.slot.clone() } else { format!("pgbraid_helper_{}", self.token) }
    }

    /// Refuses what would make the nodes of a group differ.
    pub fn require_unlinked(&self, verb: &str) -> Result<()> {
        let problem = Problem::new(format!(
            "cannot {verb} subscription \"{}\": it links two nodes of a group",
            self.name
        ));
        let hint =
            "To renew a node, take it out with pgbraid group drop --only, empty it, and let it join again.";
        if self.peer.is_some() { Err(Kind::Refused.because(problem.hint(hint))) } else { Ok(()) }
    }

    /// The name that its slot has while that is being replaced.
    pub fn spare_slot(&self) -> String {
        format!("pgbraid_spare_{}", self.token)
    }
}

pub fn load(db: &mut Db, name: &str) -> Result<Option<Subscription>> {
    if !install::exists(db)? {
        return Ok(None);
    }
    let sql = "SELECT s.*,
                      json_build_object('system', source_system, 'database', source_database, 'timeline', source_timeline) AS source,
                      (SELECT lsn FROM pgbraid.progress WHERE subscription = s.name AND lane = 'main') AS progress,
                      (SELECT lsn FROM pgbraid.progress WHERE subscription = s.name AND lane = 'helper') AS tablesync_progress,
                      (SELECT max(end_lsn) FROM pgbraid.overtaken WHERE subscription = s.name) AS overtaken_to,
                      EXISTS (SELECT FROM pgbraid.schema_step WHERE subscription = s.name AND left_out IS NULL) AS schema_pending
               FROM pgbraid.subscription s WHERE name = $1";
    db.row(sql, &[name])
}

/// The subscription, or an error that lists the ones there are.
pub fn require(db: &mut Db, name: &str) -> Result<Subscription> {
    if let Some(subscription) = load(db, name)? {
        return Ok(subscription);
    }
    let others: Vec<String> = if install::exists(db)? {
        db.column("SELECT name FROM pgbraid.subscription ORDER BY 1", &[])?
    } else {
        Vec::new()
    };
    let hint = match others[..] {
        [] => "This database has no subscriptions. Check --target.".into(),
        _ => format!("Pass --name with one of: {}.", pgbraid_core::text::list(others)),
    };
    Err(Kind::Refused.because(Problem::new(format!("the target has no subscription \"{name}\"")).hint(hint)))
}

/// Records a new subscription as being created. Call it in a transaction.
pub fn insert(db: &mut Db, new: &Subscription) -> Result<()> {
    install::ensure(db)?;
    let sql =
        "INSERT INTO pgbraid.subscription (name, token, phase, slot, publications, own_publication, tables,
                   excluded_tables, keyless, append, source_system, source_database, source_timeline,
                   is_local_only, peer)
               VALUES ($1, $2, 'creating', $3, $4, $5, $6, $7, nullif($8, ''), $9, $10, $11, $12, $13, nullif($14, ''))";
    let values = [
        &new.name,
        &new.token,
        &new.slot,
        &array(&new.publications),
        &new.own_publication.to_string(),
        &array(&new.tables),
        &array(&new.excluded_tables),
        new.keyless.as_deref().unwrap_or_default(),
        &new.append.to_string(),
        &new.source.system,
        &new.source.database.to_string(),
        &new.source.timeline.to_string(),
        &new.is_local_only.to_string(),
        new.peer.as_deref().unwrap_or_default(),
    ];
    db.query(sql, &values).map(drop)
}

pub fn set_phase(db: &mut Db, name: &str, phase: Phase) -> Result<()> {
    let word = format!("{phase:?}").to_lowercase();
    db.query("UPDATE pgbraid.subscription SET phase = $2 WHERE name = $1", &[name, &word]).map(drop)
}

/// Ends replication for good, if the target has all that committed before `mark`. Call it in a transaction.
///
/// With the progress row locked and its epoch raised, every change that a writer will ever commit
/// comes before the position that is recorded for the way back.
pub fn switch(db: &mut Db, subscription: &Subscription, mark: Lsn, reverse: bool) -> Result<bool> {
    let name = &subscription.name;
    db.query("UPDATE pgbraid.subscription SET epoch = epoch + 1 WHERE name = $1", &[name])?;
    db.query("UPDATE pgbraid.progress SET epoch = epoch + 1 WHERE subscription = $1", &[name])?;
    let sql = "UPDATE pgbraid.subscription SET phase = 'switched', reverse_lsn = CASE WHEN $4 THEN pg_current_wal_insert_lsn() END
               WHERE name = $1 AND token = $2 AND phase = 'following'
                 AND EXISTS (SELECT FROM pgbraid.progress WHERE subscription = $1 AND lane = 'main' AND lsn >= $3)
                 AND NOT EXISTS (SELECT FROM pgbraid.member WHERE subscription = $1 AND (stage <> 'ready' OR resync IS NOT NULL))
                 AND NOT EXISTS (SELECT FROM pgbraid.prepared WHERE subscription = $1)";
    Ok(db.query(sql, &[name, &subscription.token, &mark.to_string(), &reverse.to_string()])?.affected()
        == Some(1))
}

/// Where the way back starts, if the cutover made one.
pub fn reverse_start(db: &mut Db, name: &str) -> Result<Option<Lsn>> {
    db.value("SELECT reverse_lsn FROM pgbraid.subscription WHERE name = $1", &[name])
}

pub fn set_timeline(db: &mut Db, name: &str, timeline: u32) -> Result<()> {
    let sql =
        "UPDATE pgbraid.subscription SET source_timeline = $2 WHERE name = $1 AND source_timeline <> $2";
    db.query(sql, &[name, &timeline.to_string()]).map(drop)
}

pub fn set_keyless(db: &mut Db, name: &str, keyless: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET keyless = $2 WHERE name = $1";
    db.query(sql, &[name, keyless]).map(drop)
}

pub fn set_local_only(db: &mut Db, name: &str, is_local_only: bool) -> Result<()> {
    // Transactions that were passed over for their origin would look like new ones when they are read again.
    let sql = "WITH changed AS (
                 UPDATE pgbraid.subscription SET is_local_only = $2 WHERE name = $1 AND peer IS NULL AND is_local_only <> $2 RETURNING name)
               UPDATE pgbraid.progress SET quiet_from = lsn FROM changed WHERE subscription = name";
    db.query(sql, &[name, &is_local_only.to_string()]).map(drop)
}

pub fn set_skip(db: &mut Db, name: &str, commit: Lsn) -> Result<()> {
    db.query("UPDATE pgbraid.subscription SET skip_lsn = $2 WHERE name = $1", &[name, &commit.to_string()])
        .map(drop)
}

pub fn set_two_phase(db: &mut Db, name: &str, position: Option<Lsn>) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET two_phase_at = nullif($2, '')::pg_lsn WHERE name = $1";
    db.query(sql, &[name, &position.map(|position| position.to_string()).unwrap_or_default()]).map(drop)
}

pub fn insert_progress(db: &mut Db, name: &str, lane: SlotKind, position: Lsn) -> Result<()> {
    let sql = "INSERT INTO pgbraid.progress (subscription, lane, lsn, quiet_from) VALUES ($1, $2, $3, $3)";
    db.query(sql, &[name, lane.word(), &position.to_string()]).map(drop)
}

/// What the main lane last passed, unless it has been compared with the source since that was started.
pub fn unchecked_history(db: &mut Db, name: &str, source_started: &str) -> Result<Option<RecentHistory>> {
    let sql = "SELECT quiet_from, CASE WHEN last_commit_lsn IS NOT NULL
                                       THEN json_build_object('lsn', last_commit_lsn, 'time', last_commit_time) END AS last_commit
               FROM pgbraid.progress WHERE subscription = $1 AND lane = 'main' AND source_started <> $2";
    db.row(sql, &[name, source_started])
}

pub fn set_history_checked(db: &mut Db, name: &str, source_started: &str) -> Result<()> {
    let sql = "UPDATE pgbraid.progress SET source_started = $2 WHERE subscription = $1 AND lane = 'main'";
    db.query(sql, &[name, source_started]).map(drop)
}

pub fn delete_progress(db: &mut Db, name: &str, lane: SlotKind) -> Result<()> {
    unblock(db, name, lane)?;
    db.query("DELETE FROM pgbraid.progress WHERE subscription = $1 AND lane = $2", &[name, lane.word()])
        .map(drop)
}

/// An error that a person must mend.
#[derive(Debug, Deserialize)]
pub struct Blocked {
    pub lane: SlotKind,
    pub commit_lsn: Option<Lsn>,
    pub error: String,
}

pub fn blocked(db: &mut Db, name: &str) -> Result<Vec<Blocked>> {
    db.rows(
        "SELECT lane, commit_lsn, error FROM pgbraid.blocked WHERE subscription = $1 ORDER BY lane DESC",
        &[name],
    )
}

pub fn block(db: &mut Db, name: &str, lane: SlotKind, error: &Error) -> Result<()> {
    let sql = "INSERT INTO pgbraid.blocked (subscription, lane, commit_lsn, error) VALUES ($1, $2, nullif($3, '')::pg_lsn, $4)
               ON CONFLICT (subscription, lane) DO UPDATE SET commit_lsn = excluded.commit_lsn, error = excluded.error";
    let commit = error.commit.map(|commit| commit.to_string()).unwrap_or_default();
    db.query(sql, &[name, lane.word(), &commit, &error.problem.to_string()]).map(drop)
}

/// Says whether the lane was blocked.
pub fn unblock(db: &mut Db, name: &str, lane: SlotKind) -> Result<bool> {
    let rows =
        db.query("DELETE FROM pgbraid.blocked WHERE subscription = $1 AND lane = $2", &[name, lane.word()])?;
    Ok(rows.affected() != Some(0))
}

/// Removes all of a subscription's state. Call it in a transaction.
pub fn remove(db: &mut Db, name: &str) -> Result<()> {
    for table in [
        "conflict",
        "status",
        "prepared",
        "witness",
        "overtaken",
        "schema_step",
        "member",
        "blocked",
        "progress",
    ] {
        db.query(&format!("DELETE FROM pgbraid.{table} WHERE subscription = $1"), &[name])?;
    }
    db.query("DELETE FROM pgbraid.subscription WHERE name = $1", &[name]).map(drop)
}

/// The main lane's position, unless the subscription has been dropped or cut over.
pub fn progress(db: &mut Db, subscription: &Subscription) -> Result<Option<Lsn>> {
    let sql = "SELECT max(lsn) FROM pgbraid.progress JOIN pgbraid.subscription ON name = subscription
               WHERE name = $1 AND token = $2 AND lane = 'main' AND phase NOT IN ('switched', 'retired')";
    db.value(sql, &[&subscription.name, &subscription.token])
}
