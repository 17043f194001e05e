//! A subscription's row in `pgbraid.subscription`.

use pgbraid_core::relation::Policy;
use pgbraid_core::restart::SourceIdentity;
use pgbraid_core::text::{TableName, array, list};
use pgbraid_core::{Lsn, Problem};
use serde::Deserialize;

use super::settings::{Settings, Tuning};
use super::{SlotKind, install, ownership};
use crate::pg::{Db, Kind, Result, Side};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// The publication and the slot may or may not exist. Nothing has been copied.
    Creating,
    /// The first tables are being copied, and the stream has not started.
    Copying,
    Following,
    /// A cutover has made the target take over, and may not have dropped the slot yet.
    Switched,
    /// The cutover is finished. Nothing is left on the source but the fence.
    Retired,
}

impl Phase {
    pub fn is_cut_over(self) -> bool {
        matches!(self, Self::Switched | Self::Retired)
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
    /// `--origin none`.
    pub is_local_only: bool,
    /// For a link of a group, the node that the subscription reads from.
    pub peer: Option<String>,
    pub source: SourceIdentity,
    pub epoch: i64,
    pub skip_lsn: Option<Lsn>,
    /// The LSN at which two-phase decoding was last switched on. `None` while it is off.
    pub two_phase_at: Option<Lsn>,
    pub settings: Settings,
    pub paused: bool,
    /// The quoted names of the tables whose differences the user has accepted.
    pub accepted: Vec<String>,
    /// The version of the user's latest request: see [`super::control`].
    #[serde(rename = "orders")]
    pub control_version: i64,
    /// The applied LSN of the apply slot, once that slot exists.
    pub progress: Option<Lsn>,
    pub tablesync_progress: Option<Lsn>,
    /// The end of the last LSN range that was committed out of order.
    #[serde(rename = "overtaken_to")]
    pub out_of_order_end: Option<Lsn>,
    /// Whether `pgbraid.schema_step` has objects left to create.
    pub schema_pending: bool,
    pub follows_schema: bool,
}

impl Subscription {
    /// Reads the subscription's row again, and fails if another daemon has taken it over.
    pub fn refresh(&mut self, target: &mut Db) -> Result<()> {
        let is_ours = |now: &Self| (&now.token, now.epoch) == (&self.token, self.epoch);
        *self = load(target, &self.name)?.filter(is_ours).ok_or_else(ownership::superseded)?;
        Ok(())
    }

    /// The policy for binding tables: the command line's values, overridden by the stored settings.
    pub fn policy(&self, tuning: Tuning, trusts_owners: bool) -> Policy {
        let Self { append, is_local_only, .. } = *self;
        Policy {
            append,
            is_local_only,
            merges: self.peer.is_some(),
            ..tuning.with(&self.settings).policy(trusts_owners)
        }
    }

    pub fn has_accepted(&self, table: &TableName) -> bool {
        !self.accepted.is_empty() && self.accepted.contains(&table.to_string())
    }

    /// The tablesync slot's name contains the token, so it can be found again and cannot be another subscription's.
    pub fn slot_of(&self, slot: SlotKind) -> String {
        if slot == SlotKind::Apply { self.slot.clone() } else { format!("pgbraid_helper_{}", self.token) }
    }

    /// Refuses, for a link of a group, a command that would make the nodes differ.
    pub fn require_not_group_link(&self, verb: &str) -> Result<()> {
        if self.peer.is_none() {
            return Ok(());
        }
        let name = &self.name;
        let problem = Problem::new(format!(
            "cannot {verb} subscription \"{name}\": it links two nodes of a group"
        ))
        .hint(
            "To rebuild a node, remove it with pgbraid group drop --only, empty its tables, and let it join again.",
        );
        Err(Kind::Refused.because(problem))
    }

    /// The name of the apply slot's copy while the slot is being replaced to end two-phase decoding.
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
                      EXISTS (SELECT FROM pgbraid.schema_step WHERE subscription = s.name AND left_out IS NULL) AS schema_pending,
                      EXISTS (SELECT FROM pgbraid.ddl WHERE subscription = s.name) AS follows_schema
               FROM pgbraid.subscription s WHERE name = $1";
    db.row(sql, &[name])
}

/// Loads the subscription, or fails with an error that lists the existing ones.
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
        [] => format!("This database has no subscriptions. Check {}.", Side::Target.flag()),
        _ => format!("Pass --name with one of: {}.", list(others)),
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
    db.query(sql, &values)?;
    if new.follows_schema {
        super::ddl::store(db, &new.name, &super::ddl::DdlState::default())
    } else {
        Ok(())
    }
}

pub fn set_phase(db: &mut Db, name: &str, phase: Phase) -> Result<()> {
    let word = format!("{phase:?}").to_lowercase();
    db.query("UPDATE pgbraid.subscription SET phase = $2 WHERE name = $1", &[name, &word]).map(drop)
}

/// Ends replication for good, if the target has all that committed before `mark`. Call it in a transaction.
///
/// The progress row is locked and its epoch raised first. So every change that a writer will ever commit comes before
/// the LSN that is recorded as the start of the reverse subscription.
pub fn switch(db: &mut Db, subscription: &Subscription, mark: Lsn, reverse: bool) -> Result<bool> {
    let Subscription { name, token, .. } = subscription;
    db.query("UPDATE pgbraid.subscription SET epoch = epoch + 1 WHERE name = $1", &[name])?;
    db.query("UPDATE pgbraid.progress SET epoch = epoch + 1 WHERE subscription = $1", &[name])?;
    let sql = "UPDATE pgbraid.subscription SET phase = 'switched', reverse_lsn = CASE WHEN $4 THEN pg_current_wal_insert_lsn() END
               WHERE name = $1 AND token = $2 AND phase = 'following'
                 AND EXISTS (SELECT FROM pgbraid.progress WHERE subscription = $1 AND lane = 'main' AND lsn >= $3)
                 AND NOT EXISTS (SELECT FROM pgbraid.member WHERE subscription = $1 AND (stage <> 'ready' OR resync IS NOT NULL))
                 AND NOT EXISTS (SELECT FROM pgbraid.prepared WHERE subscription = $1)";
    Ok(db.query(sql, &[name, token, &mark.to_string(), &reverse.to_string()])?.affected() == Some(1))
}

/// The LSN at which the reverse subscription starts, if the cutover made one.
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

/// Stores the publications and the table patterns.
pub fn set_tables(db: &mut Db, new: &Subscription) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET publications = $2, tables = $3, excluded_tables = $4, keyless = nullif($5, '') WHERE name = $1";
    let [publications, tables, excluded] = [&new.publications, &new.tables, &new.excluded_tables].map(array);
    db.query(sql, &[&new.name, &publications, &tables, &excluded, new.keyless.as_deref().unwrap_or_default()])
        .map(drop)
}

pub fn set_local_only(db: &mut Db, name: &str, is_local_only: bool) -> Result<()> {
    // Reset `quiet_from`: transactions that were skipped for their origin would look new when the history is checked.
    let sql = "WITH changed AS (
                 UPDATE pgbraid.subscription SET is_local_only = $2 WHERE name = $1 AND peer IS NULL AND is_local_only <> $2 RETURNING name)
               UPDATE pgbraid.progress SET quiet_from = lsn FROM changed WHERE subscription = name";
    db.query(sql, &[name, &is_local_only.to_string()]).map(drop)
}

pub fn set_accepted(db: &mut Db, name: &str, tables: &[TableName], is_accepted: bool) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET accepted = ARRAY(
                   SELECT unnest(accepted) EXCEPT SELECT unnest($2::text[]) UNION SELECT unnest($2::text[]) WHERE $3::bool ORDER BY 1)
               WHERE name = $1";
    db.query(sql, &[name, &array(tables), &is_accepted.to_string()]).map(drop)
}

pub fn set_skip(db: &mut Db, name: &str, commit: Lsn) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET skip_lsn = $2 WHERE name = $1";
    db.query(sql, &[name, &commit.to_string()]).map(drop)
}

pub fn set_two_phase(db: &mut Db, name: &str, lsn: Option<Lsn>) -> Result<()> {
    let sql = "UPDATE pgbraid.subscription SET two_phase_at = nullif($2, '')::pg_lsn WHERE name = $1";
    db.query(sql, &[name, &lsn.map(|lsn| lsn.to_string()).unwrap_or_default()]).map(drop)
}

/// Removes all of a subscription's state. Call it in a transaction.
pub fn remove(db: &mut Db, name: &str) -> Result<()> {
    let tables = [
        "conflict",
        "status",
        "prepared",
        "witness",
        "overtaken",
        "schema_step",
        "member",
        "shape",
        "ddl",
        "carried",
        "blocked",
        "progress",
    ];
    for table in tables {
        db.query(&format!("DELETE FROM pgbraid.{table} WHERE subscription = $1"), &[name])?;
    }
    db.query("DELETE FROM pgbraid.subscription WHERE name = $1", &[name]).map(drop)
}
