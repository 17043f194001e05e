//! Connects to the target, with the settings under which pgbraid writes there.
//!
//! Casts, defaults, checks and triggers run under the target database's own settings, as with a built-in subscription.
//! The target must still read each value as the source meant it, so the source is asked to write values in the target's
//! time zone and currency format.

use pgbraid_pq::Interrupt;
use serde::Deserialize;

use super::server::{Options, borrowed};
use super::{Db, Kind, Result, Server, sqlstate};

/// Identifies a running server. The start time tells it from a server that was restored from its backup.
const INSTANCE: &str = "SELECT concat(system_identifier, '/', extract(epoch FROM pg_postmaster_start_time())) FROM pg_control_system()";
/// The sample has a sign, digit groups and a fraction, so two locales that print it alike can read each other's values.
const MONEY_SAMPLE: &str = "SELECT (-1234567)::money::text";
/// These settings change how triggers and casts print a value, but not how the source's dates and intervals are read.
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

#[derive(Clone)]
pub struct Servers {
    pub source: Server,
    pub target: Target,
}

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
        let server =
            source.as_ref().map_or_else(|| server.clone(), |source| server.with_encoding_of(source.db));
        let mut db = server.connect(purpose, interrupt)?;
        let sql = "SELECT json_object_agg(name, reset_val) FROM pg_settings
                   WHERE name IN ('TimeZone', 'DateStyle', 'lc_monetary', 'synchronous_commit')";
        let defaults: Defaults = db.value(sql, &[])?;
        // Commits wait for the target's standbys if its settings say so. But if the target is in the source's cluster,
        // the synchronous standby may be pgbraid, which must not wait for itself.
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
        target.configure(&mut db)?;
        Ok((target, db))
    }

    /// Opens another connection, whose commits are durable.
    pub fn connect(&self, purpose: &str, interrupt: &Interrupt) -> Result<Db> {
        let mut db = self.server.connect(purpose, interrupt)?;
        self.configure(&mut db)?;
        Ok(db)
    }

    pub fn server(&self) -> &Server {
        &self.server
    }

    fn configure(&self, db: &mut Db) -> Result<()> {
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

/// Sets the target's time zone, date order and currency format on both connections, and returns these settings. The
/// fallback is UTC if the source does not know the zone, and C if it prints the currency differently.
fn agree_on_formats(source: &mut Db, target: &mut Db, defaults: &Defaults) -> Result<Options> {
    let order = defaults.date_style.rsplit(", ").next().unwrap_or_default();
    let mut formats = vec![("DateStyle", format!("ISO, {order}"))];
    for (name, wanted, neutral) in
        [("TimeZone", &defaults.time_zone, "UTC"), ("lc_monetary", &defaults.lc_monetary, "C")]
    {
        let sample = |db: &mut Db| match db.set(&[(name, wanted)]).and_then(|()| db.value(MONEY_SAMPLE, &[]))
        {
            Err(error) if error.kind == Kind::Blocked => Ok(None::<String>),
            outcome => outcome.map(Some),
        };
        let is_shared = wanted == neutral
            || sample(source)?.zip(sample(target)?).is_some_and(|(ours, theirs)| ours == theirs);
        formats.push((name, if is_shared { wanted.clone() } else { neutral.into() }));
    }
    source.set(&borrowed(&formats))?;
    target.set(&borrowed(&formats))?;
    Ok(formats)
}
