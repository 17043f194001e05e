//! Switches `--follow-schema` on and off, and reads what a stream needs for it.

use pgbraid_core::ddl::{AlteredType, Reader};
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::ident;
use pgbraid_core::{Lsn, Problem};

use super::capture::{self, Presence, Triggers};
use crate::catalog::publication;
use crate::pg::{Connections, Db, Kind, Result};
use crate::source::own_publication::{self, Keyless, Selection};
use crate::source::server;
use crate::state::ddl::{self, DdlState};
use crate::state::{self, Subscription, ownership, rels};

/// The state of a subscription that follows the commands from `since` on. The triggers must be installed.
pub fn initial_state(source: &mut Db, since: Lsn) -> Result<DdlState> {
    let problem = Problem::new("the source's pgbraid.ddl_key cannot be read")
        .hint("Have its owner run this on the source:")
        .run("REFRESH MATERIALIZED VIEW pgbraid.ddl_key;");
    let key = capture::key(source)?.ok_or_else(|| Kind::Refused.because(problem))?.fingerprint();
    Ok(DdlState { since, key, position: capture::position(source)?, ..DdlState::default() })
}

/// Makes an existing subscription follow the commands from now on. Each step can be repeated.
pub fn on(both: &mut Connections<'_>, subscription: &mut Subscription) -> Result<()> {
    let name = &subscription.name;
    if subscription.own_publication {
        rels::forget_entries(both.target, name)?;
        state::set_keyless(both.target, name, Keyless::Full.word())?;
    }
    capture::subscribe(both.source, subscription)?;
    let since = server::current_lsn(both.source)?;
    ddl::store(both.target, name, &initial_state(both.source, since)?)?;
    tracing::info!("following the schema from {since}");
    subscription.refresh(both.target)
}

/// Stops following the schema. The subscription's own publication lists its tables again, so that a new table with no
/// key is not published as it is. Each step can be repeated.
pub fn off(both: &mut Connections<'_>, subscription: &mut Subscription) -> Result<()> {
    let (name, token) = (&subscription.name, &subscription.token);
    let spare = format!("pgbraid_spare_{token}");
    let is_replaced = subscription.own_publication
        && publication::of_all_tables(both.source, &subscription.publications)?.is_some();
    if is_replaced {
        rels::forget_entries(both.target, name)?;
        own_publication::remove(both.source, &spare, token)?;
        own_publication::create(both.source, &spare, token)?;
        let selection = Selection { keyless: Some(Keyless::Full), ..Selection::default() };
        let additions = own_publication::additions(both.source, &spare, &selection)?;
        own_publication::add(both.source, &spare, &additions.tables)?;
    }
    both.source.transaction(|db| {
        capture::unsubscribe(
            db,
            &Subscription { own_publication: is_replaced, ..subscription.clone() },
            Triggers::Remove,
        )?;
        if is_replaced {
            own_publication::remove(db, name, token)?;
            db.execute(&format!("ALTER PUBLICATION {} RENAME TO {}", ident(&spare), ident(name)))?;
        }
        Ok(())
    })?;
    both.target
        .transaction(|db| ownership::assert_owner(db, subscription).and_then(|()| ddl::remove(db, name)))?;
    subscription.refresh(both.target)
}

fn lost_key() -> Problem {
    Problem::new("cannot follow the schema: the source's pgbraid.ddl_key is gone, unreadable or has changed")
        .detail("Without this key, pgbraid cannot check that a schema change in the stream is genuine.")
        .hint("Compare the schemas:")
        .command("verify --schema")
        .hint("Then restart the daemon with --no-follow-schema, and once more with --follow-schema.")
}

/// The problem, if the source's commands are no longer sealed with the key that the subscription has started with.
pub fn check_key(both: &mut Connections<'_>, subscription: &Subscription) -> Result<Option<Problem>> {
    // A role that may only read the state cannot tell.
    if capture::presence(both.source)? == Presence::Denied {
        return Ok(None);
    }
    let stored = ddl::load(both.target, &subscription.name)?.key;
    Ok(capture::key(both.source)?.is_none_or(|key| key.fingerprint() != stored).then(lost_key))
}

/// What a stream needs to follow the schema.
pub struct Following {
    pub reader: Reader,
    pub altered_types: Vec<AlteredType>,
    /// How the publications hold a new table.
    pub published: Published,
}

impl Following {
    /// Call it while no writer is running.
    pub fn read(both: &mut Connections<'_>, subscription: &Subscription) -> Result<Self> {
        let name = &subscription.name;
        let DdlState { since, key, mut altered_types, .. } = ddl::load(both.target, name)?;
        let key = capture::key(both.source)?.filter(|it| it.fingerprint() == key);
        let key = key.ok_or_else(|| Kind::Blocked.because(lost_key()))?;
        let published = publication::of_all_tables(both.source, &subscription.publications)?;
        let published = published.ok_or_else(|| Kind::Blocked.because(publication::partial_problem()))?;
        if !altered_types.is_empty() {
            let sql = "SELECT max(restart_lsn) FROM pg_replication_slots WHERE slot_name = $1";
            let oldest: Option<Lsn> = both.source.value(sql, &[&subscription.slot])?;
            altered_types.retain(|it| Some(it.commit) >= oldest);
            ddl::set_altered_types(both.target, name, &altered_types)?;
        }
        Ok(Self { reader: Reader::new(key, since), altered_types, published })
    }
}
