//! The reverse subscription, which has the same name and replicates from the target to the source.
//!
//! Its publication and slot are created before writes stop, so the slot also collects the last changes that pgbraid
//! itself applies. The commit point records the target's LSN, and the reverse subscription starts there. That skips
//! those changes without replication origins, and the old direction applies nothing later.
//!
//! In this file, "source" and "target" are always those of the old direction.

use hashbrown::HashSet;
use pgbraid_core::cutover::{Gate, patterns, successor};
use pgbraid_core::restart::SourceIdentity;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, ident, list};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::omissions::Partial;
use super::{fence, obstacles};
use crate::catalog::{database, expand, fences, publication};
use crate::check::{self, CheckedDb, Findings};
use crate::ddl::capture::{self, Triggers};
use crate::ddl::switch;
use crate::drift::Baseline;
use crate::options::Options;
use crate::pg::{Connections, Db, Kind, Result, Side, Target};
use crate::report::hints;
use crate::source::own_publication::{self, Keyless, Selection};
use crate::source::slot;
use crate::source::snapshot::Snapshot;
use crate::state::ddl::DdlState;
use crate::state::identity;
use crate::state::{self, Phase, SlotKind, Subscription, carried, install, origin, rels};
use crate::subscription::create;

/// The name contains the token, so it differs from the old slot's even if both databases are in one cluster.
pub fn slot_name(forward: &Subscription) -> String {
    format!("pgbraid_reverse_{}", successor(&forward.token))
}

/// The reverse subscription, apart from its source and its choice of tables.
fn outline(forward: &Subscription) -> Subscription {
    Subscription {
        token: successor(&forward.token),
        slot: slot_name(forward),
        publications: vec![forward.name.clone()],
        own_publication: true,
        is_local_only: false,
        ..forward.clone()
    }
}

/// Checks that both sides hold the same rows and columns, and that the subscription's name is free in the other
/// direction.
pub fn check_possible(
    forward: &Subscription,
    partial: &Partial<'_>,
    both: &mut Connections<'_>,
    findings: &mut Findings,
) -> Result<()> {
    let name = &forward.name;
    let impossible = |cause: String| Problem::new(format!("there can be no reverse subscription: {cause}"));
    let reason = "A reverse subscription needs both sides to hold the same rows and columns. Otherwise it would \
         overwrite or miss some data.";
    let unequal = |cause: String| impossible(cause).detail(reason).hint("Leave --reverse out.");
    findings.refuse(forward.append.then(|| unequal("the subscription was made with --append".into())));
    for (what, names) in [
        ("a row filter", &partial.rows),
        ("a column list", &partial.columns),
        ("a partial publish list", &partial.changes),
    ] {
        findings.refuse((!names.is_empty()).then(|| unequal(format!("{what} applies to {}", list(names)))));
    }
    let sql = "SELECT DISTINCT other.subscription FROM pgbraid.member ours JOIN pgbraid.member other USING (schema_name, table_name)
               JOIN pgbraid.subscription s ON s.name = other.subscription AND s.phase NOT IN ('switched', 'retired')
               WHERE ours.subscription = $1 AND other.subscription <> $1";
    let others: Vec<String> = both.target.column(sql, &[name])?;
    if !others.is_empty() {
        findings.refuse(unequal(format!("other subscriptions write to its tables: {}", list(&others))));
    }
    if publication::exists(both.target, name)?
        && !own_publication::is_ours(both.target, name, &successor(&forward.token))?
    {
        let problem = impossible(format!("the target already has a publication \"{name}\""));
        findings.refuse(problem.hint("Rename it or drop it."));
    }
    if let Some(other) = state::load(both.source, name)?.filter(|other| other.phase != Phase::Retired) {
        let problem = impossible(format!("the source is itself the target of a subscription \"{name}\""));
        findings.refuse(match other.phase {
            Phase::Switched => problem
                .hint("Finish the cutover of that subscription first:")
                .command(hints::in_other_direction("cutover")),
            _ => problem.hint("Drop that subscription first, or leave --reverse out."),
        });
    }
    Ok(())
}

/// Runs the checks that `pgbraid check` would run for the reverse subscription with these options.
pub fn check_as_subscription(
    options: &Options,
    forward: &Subscription,
    tables: &[&TableName],
    target: &mut Db,
    findings: &mut Findings,
    interrupt: &Interrupt,
) -> Result<()> {
    let oids = database::oids(target, tables.iter().copied())?;
    let family = fence::tables(target, &oids)?;
    let leaves = family.iter().filter(|table| table.is_published).map(|table| &table.name).collect();
    let has_slot = slot::find(target, &slot_name(forward))?.is_some();
    let options = &mut options.clone();
    options.follow_schema = options.follow_schema.or_as(forward);
    options.create.selection.keyless = Selection::stored(&[], &[], forward.keyless.as_deref()).keyless;
    options.create.known_slots = vec![forward.slot.clone()];
    let back = check::reverse_subscription(options, target, oids, &leaves, has_slot, interrupt);
    let explain = |problem: Problem| {
        Problem { message: format!("for the reverse subscription: {}", problem.message), ..problem }
            .detail("For that subscription, source and target are swapped: its source is the database that takes over.")
    };
    findings.warnings.extend(back.warnings.into_iter().map(explain));
    findings.errors.extend(back.errors.into_iter().map(|error| error.map(explain)));
    Ok(())
}

/// The checks of `check --reverse`, which need no subscription yet. `back` has the options of the reverse subscription.
pub fn check_ahead(forward: &Options, mut back: Options) -> Findings {
    let (mut findings, interrupt) = (Findings::default(), &Interrupt::default());
    findings.require(|findings| {
        let purpose = format!("check {}", forward.name);
        let source = &mut forward.source.connect(&purpose, interrupt)?;
        let mut is_missing = false;
        let target = &mut back.source.connect_if_exists(&purpose, interrupt)?.unwrap_or_else(|missing| {
            (back.source, is_missing) = (missing.server, true);
            missing.db
        });
        let is_current = install::version(target)? == Some(install::VERSION);
        let stored = if is_current { state::load(target, &forward.name)? } else { None };
        let mut forward = forward.clone();
        if forward.is_clone && stored.is_none() {
            check::choose_for_clone(&mut forward, source)?;
        }
        let subscription = stored.unwrap_or_else(|| create::blank(&forward, SourceIdentity::default()));
        if !subscription.own_publication {
            forward.create.publications.clone_from(&subscription.publications);
        }
        forward.create.selection = Selection::stored(
            &subscription.tables,
            &subscription.excluded_tables,
            subscription.keyless.as_deref(),
        );
        let (oids, names): (Vec<u32>, Vec<TableName>) =
            check::chosen_tables(&forward, source)?.into_iter().unzip();
        check_as_subscription(
            &back,
            &subscription,
            &names.iter().collect::<Vec<_>>(),
            target,
            findings,
            interrupt,
        )?;
        // Event triggers belong to a database, so they cannot be installed yet.
        let too_early =
            findings.errors.extract_if(.., |it| is_missing && capture::asks_for_administrator(&it.problem));
        let later = "Do this after pgbraid clone has created the new database, and before the cutover.";
        findings.warnings.extend(too_early.map(|error| error.problem.hint(later)));
        let fenced = fence::tables(source, &oids)?;
        obstacles::check_fence(&mut CheckedDb::of(source)?, &fenced, findings)?;
        // Until the target has the tables, the reverse subscription's own check cannot see this.
        if database::oids(target, &names)?.is_empty() {
            let is_replica = Target::open(&back.target, None, &purpose, interrupt)?.0.is_replica;
            let tables = check::with_triggers(source, &oids)?;
            if !is_replica && !tables.is_empty() {
                let problem = Problem::new("pgbraid may not set session_replication_role on the source")
                    .detail(format!("The reverse subscription needs that for {}.", list(tables)));
                findings.refuse(check::allowing_replica_role(problem, source, Side::Source)?);
            }
        }
        findings.locate(Side::Source, &source.address());
        Ok(())
    });
    findings
}

/// Creates the publication and the slot, unless an earlier attempt has done so.
pub fn prepare(
    options: &Options,
    forward: &Subscription,
    tables: &[Published],
    target: &mut Db,
    interrupt: &Interrupt,
) -> Result<()> {
    let sorted = |tables: &[Published]| {
        let mut names: Vec<TableName> = tables.iter().map(|table| table.name.clone()).collect();
        names.sort();
        names
    };
    let (name, slot, wanted) = (&forward.name, slot_name(forward), sorted(tables));
    if slot::find(target, &slot)?.is_some_and(|slot| !slot.invalidated)
        && sorted(&publication::tables(target, std::slice::from_ref(name))?) == wanted
    {
        return Ok(());
    }
    discard(target, forward, interrupt)?;
    if forward.follows_schema {
        capture::subscribe(target, &outline(forward))?;
    } else {
        own_publication::create(target, name, &successor(&forward.token))?;
        for table in identities_to_add(target, forward, tables)? {
            identity::set_full(target, &table)?;
        }
        own_publication::add_as_roots(target, name, &wanted)?;
    }
    let doing = "It was creating a slot on the target, which waits for that server's open transactions.";
    let snapshot = Snapshot::take(&options.source, interrupt).map_err(|error| match error.kind {
        Kind::Interrupted => error.map(|problem| problem.detail(doing)),
        _ => error,
    })?;
    slot::copy(target, &snapshot.slot, &slot)
}

/// Removes what [`prepare`] has made.
pub fn discard(target: &mut Db, forward: &Subscription, interrupt: &Interrupt) -> Result<()> {
    slot::remove(target, &slot_name(forward), interrupt)?;
    if forward.follows_schema && own_publication::is_ours(target, &forward.name, &successor(&forward.token))?
    {
        capture::unsubscribe(target, &outline(forward), Triggers::KeepForRetry)?;
    }
    own_publication::remove(target, &forward.name, &successor(&forward.token))?;
    identity::restore(target)
}

/// The target's tables that need `REPLICA IDENTITY FULL` to be published, if the user has allowed that.
fn identities_to_add(
    target: &mut Db,
    forward: &Subscription,
    tables: &[Published],
) -> Result<Vec<TableName>> {
    if forward.keyless.as_deref() != Some(Keyless::Full.word()) {
        return Ok(Vec::new());
    }
    let oids = database::oids(target, tables.iter().map(|table| &table.name))?;
    let family = fence::tables(target, &oids)?;
    let leaves: HashSet<&TableName> = family.iter().filter(|it| it.is_published).map(|it| &it.name).collect();
    let keyless = own_publication::additions(target, "", &Selection::default())?.could_be_full;
    Ok(keyless.into_iter().filter(|name| leaves.contains(name)).collect())
}

pub fn require_prepared(target: &mut Db, forward: &Subscription) -> Result<()> {
    let slot = slot_name(forward);
    if slot::find(target, &slot)?.is_some_and(|slot| !slot.invalidated)
        && own_publication::is_ours(target, &forward.name, &successor(&forward.token))?
    {
        return Ok(());
    }
    let message =
        format!("the reverse subscription has lost its publication or its slot \"{slot}\" on the target");
    Err(Kind::Fatal.because(Problem::new(message)))
}

/// The state that the reverse subscription starts with.
pub struct Reverse {
    subscription: Subscription,
    tables: Vec<Published>,
    baseline: Baseline,
    ddl: Option<DdlState>,
}

impl Reverse {
    /// The reverse subscription will add the same new tables that the old direction would have added. Unpublished
    /// tables that the target already has are excluded.
    pub fn describe(both: &mut Connections<'_>, forward: &Subscription) -> Result<Self> {
        let tables = match forward.own_publication {
            true => forward.tables.clone(),
            false => patterns_like(both.source, &forward.publications)?,
        };
        let selection = Selection::stored(&tables, &forward.excluded_tables, None);
        let others = own_publication::additions(both.target, &forward.name, &selection)?;
        let others = others.tables.iter().map(|table| &table.name).chain(&others.keyless);
        let others = patterns(others.filter(|_| !forward.follows_schema));
        let sql = "SELECT system_identifier::text AS system, oid::int8 AS database,
                          ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::int8 AS timeline
                   FROM pg_control_system(), pg_database WHERE datname = current_database()";
        let source: SourceIdentity =
            both.target.row(sql, &[])?.ok_or_else(|| both.target.unexpected("no row"))?;
        let excluded_tables = [forward.excluded_tables.clone(), others].concat();
        let subscription = Subscription { tables, excluded_tables, source, ..outline(forward) };
        let ddl =
            forward.follows_schema.then(|| switch::initial_state(both.target, Lsn::default())).transpose()?;
        let tables = publication::tables(both.target, &subscription.publications)?;
        Ok(Self { baseline: Baseline::read(both.target, &subscription, &tables)?, tables, subscription, ddl })
    }

    /// Lets the reverse subscription through the fence, and stores its state in the source. The state of an earlier
    /// subscription of this name that was cut over is replaced.
    pub fn store(
        &self,
        Connections { source, target }: &mut Connections<'_>,
        forward: &Subscription,
        start: Lsn,
    ) -> Result<()> {
        let name = &forward.name;
        // What the cutover has copied is the same on both sides, so a rollback may overwrite it.
        let copied = carried::load(target, name)?;
        if let Some(mut fence) =
            fences::find(source, name, &forward.token)?.filter(|it| it.gate == Gate::Sealed)
        {
            fence.shift(source, Gate::Reversed)?;
        }
        source.transaction(|db| {
            match state::load(db, name)? {
                Some(known) if known.token == self.subscription.token => return Ok(()),
                Some(known) if known.phase == Phase::Retired => {
                    origin::remove_all(db, name).and_then(|()| state::remove(db, name))?
                }
                _ => {}
            }
            state::insert(db, &self.subscription)?;
            state::insert_progress(db, name, SlotKind::Apply, start)?;
            rels::admit_copied(db, name, &self.tables, Lsn::default())?;
            self.baseline.store(db, name)?;
            carried::add_fenced(db, name, &copied)?;
            self.ddl.iter().try_for_each(|it| state::ddl::store(db, name, it))?;
            state::set_phase(db, name, Phase::Following)
        })
    }
}

/// The patterns for `--table` that select the same tables as these publications.
fn patterns_like(source: &mut Db, publications: &[String]) -> Result<Vec<String>> {
    let chosen = "(SELECT oid FROM pg_publication WHERE pubname = ANY ($1::name[]))";
    let names = &array(publications);
    let sql = format!("SELECT EXISTS (SELECT FROM pg_publication WHERE puballtables AND oid IN {chosen})");
    if source.value(&sql, &[names])? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT n.nspname AS schema, c.relname AS table FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE c.oid IN (SELECT prrelid FROM pg_publication_rel WHERE prpubid IN {chosen})"
    );
    let listed: Vec<TableName> = source.rows(&sql, &[names])?;
    let sql = format!(
        "SELECT nspname FROM pg_namespace WHERE oid IN (SELECT pnnspid FROM {{schemas}} s WHERE pnpubid IN {chosen})"
    );
    let schemas: Vec<String> = source.column(&expand(&sql, source), &[names])?;
    let whole_schemas = schemas.iter().map(|schema| format!("{}.*", ident(schema)));
    Ok(patterns(&listed).into_iter().chain(whole_schemas).collect())
}
