//! The settings under which pgbraid writes to the target.
//!
//! Casts, defaults, checks and triggers run in the target database's own settings, as under a built-in
//! subscription. Values must still be read as they were written, so the source is asked to write them in
//! the target's time zone and currency format.

use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::db::{Db, Server};
use super::error::{Kind, Result};
use super::sqlstate;

/// Tells one running server from any other, even from one that began as its backup.
const INSTANCE: &str = "SELECT concat(system_identifier, '/', extract(epoch FROM pg_postmaster_start_time())) FROM pg_control_system()";
/// Has a sign, groups of digits and a fraction, so two locales that write it alike read each other.
const MONEY_SAMPLE: &str = "SELECT (-1234567)::money::text";
/// They change how code writes a value, and not how ISO dates and PostgreSQL's intervals are read.
const OWN_FORMATS: [&str; 4] = ["TimeZone", "DateStyle", "IntervalStyle", "bytea_output"];

/// The target, with what was learned about it at the first connection.
#[derive(Clone)]
pub struct Target {
    server: Server,
    /// The `synchronous_commit` of a commit that must be durable.
    pub durable: String,
    /// Whether triggers and foreign keys can be switched off, as they are for a subscription.
    pub is_replica: bool,
    pub role: String,
}

/// The two servers of a subscription.
#[derive(Clone)]
pub struct Servers {
    pub source: Server,
    pub target: Target,
}

/// The source, and a connection to it.
pub struct SourceConnection<'a> {
    pub server: &'a Server,
    pub db: &'a mut Db,
}

/// What the target's database or role has set, before pgbraid's own settings.
#[derive(Deserialize)]
struct Defaults {
    #[serde(rename = "TimeZone")]
    time_zone: String,
    #[serde(rename = "DateStyle")]
    date_style: String,
    lc_monetary: String,
    synchronous_commit: String,
}

impl Target {
    /// Connects for the first time. From then on, all connections to both servers use the same formats.
    pub fn open(
        server: &Server,
        source: Option<SourceConnection<'_>>,
        purpose: &str,
        interrupt: &Interrupt,
    ) -> Result<(Self, Db)> {
        let server = source.as_ref().map_or_else(|| server.clone(), |source| server.speaking_as(source.db));
        let mut db = server.connect(purpose, interrupt)?;
        let sql = "SELECT json_object_agg(name, reset_val) FROM pg_settings
                   WHERE name IN ('TimeZone', 'DateStyle', 'lc_monetary', 'synchronous_commit')";
        let defaults: Defaults = db.value(sql, &[])?;
        // The target's own standbys are waited for if it is set up that way. In the source's own
        // cluster the synchronous standby may be pgbraid, which must not wait for itself.
        let mut is_local = defaults.synchronous_commit == "off";
        if let Some(source) = source {
            is_local |= is_one_cluster(source.db, &mut db)?;
            let formats = agree_on_formats(source.db, &mut db, &defaults)?;
            source.server.use_formats(&formats);
            server.use_formats(&formats);
        }
        let durable = if is_local { "local".into() } else { defaults.synchronous_commit };
        let is_replica = match db.set(&[("session_replication_role", "replica")]) {
            Ok(()) => true,
            Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {
                db.value("SELECT current_setting('session_replication_role') = 'replica'", &[])?
            }
            Err(error) => return Err(error),
        };
        let target = Self { server, durable, is_replica, role: db.role()? };
        target.prepare(&mut db)?;
        Ok((target, db))
    }

    /// Opens another connection, whose commits are durable.
    pub fn connect(&self, purpose: &str, interrupt: &Interrupt) -> Result<Db> {
        let mut db = self.server.connect(purpose, interrupt)?;
        self.prepare(&mut db)?;
        Ok(db)
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    fn prepare(&self, db: &mut Db) -> Result<()> {
        db.set(&[("synchronous_commit", &self.durable)])?;
        if self.is_replica {
            db.execute(
                "SELECT set_config('session_replication_role', 'replica', false) \
                 WHERE current_setting('session_replication_role') <> 'replica'",
            )?;
        }
        // Lets a backend that waits for a lock notice that pgbraid is gone. Not every platform has it.
        match db.set(&[("client_connection_check_interval", "1s")]) {
            Err(error) if error.has_code(sqlstate::INVALID_PARAMETER_VALUE) => Ok(()),
            outcome => outcome,
        }
    }
}

pub fn is_one_cluster(source: &mut Db, target: &mut Db) -> Result<bool> {
    Ok(source.value::<String>(INSTANCE, &[])? == target.value::<String>(INSTANCE, &[])?)
}

/// For how long [`use_own_formats`] holds.
#[derive(Clone, Copy)]
pub enum Span {
    Session,
    Transaction,
}

/// Goes back to the database's own formats, for statements that write rows.
pub fn use_own_formats(db: &mut Db, span: Span) -> Result<()> {
    let set = if matches!(span, Span::Session) { "SET" } else { "SET LOCAL" };
    db.execute(&OWN_FORMATS.map(|name| format!("{set} {name} TO DEFAULT;")).concat()).map(drop)
}

/// Sets on both connections the target's time zone, order of day and month, and currency format, and returns
/// them. A zone that the source does not know stays UTC, and a currency that it writes otherwise stays C.
fn agree_on_formats(
    source: &mut Db,
    target: &mut Db,
    defaults: &Defaults,
) -> Result<Vec<(&'static str, String)>> {
    let order = defaults.date_style.rsplit(", ").next().unwrap_or_default();
    let mut formats = vec![("DateStyle", format!("ISO, {order}"))];
    for (name, wanted, neutral) in
        [("TimeZone", &defaults.time_zone, "UTC"), ("lc_monetary", &defaults.lc_monetary, "C")]
    {
        let sample = |db: &mut Db| match db
            .set(&[(name, wanted)])
            .and_then(|()| db.value::<String>(MONEY_SAMPLE, &[]))
        {
            Err(error) if error.kind == Kind::Blocked => Ok(None),
            outcome => outcome.map(Some),
        };
        let is_shared = wanted == neutral
            || sample(source)?.zip(sample(target)?).is_some_and(|(ours, theirs)| ours == theirs);
        formats.push((name, if is_shared { wanted.clone() } else { neutral.into() }));
    }
    let settings: Vec<(&str, &str)> = formats.iter().map(|(name, value)| (*name, value.as_str())).collect();
    source.set(&settings).and_then(|()| target.set(&settings)).map(|()| formats)
}
