//! Checks every precondition of a subscription, and changes nothing.
//!
//! `pgbraid check` lists the findings, and `pgbraid run` acts on them before it creates a subscription. An error stops
//! the user, so only what would certainly fail or do harm is an error. What depends on the data or on other clients is
//! a warning. A failed check skips only the checks that depend on it.

mod capacity;
mod columns;
mod creation;
mod existing;
mod findings;
mod follow_schema;
mod for_cutover;
mod functions;
mod locales;
mod loops;
pub mod managed;
mod mismatches;
pub mod origins;
mod publication;
mod role;
mod servers;
mod slot;
mod source_tables;
mod state;
mod target_tables;
mod types;
mod unreplicated;

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Problem;
use pgbraid_core::restart::{ORIGIN_FILTER, SourceNow};
use pgbraid_pq::Interrupt;

use crate::catalog::candidates::Candidate;
use crate::catalog::published;
use crate::options::Options;
use crate::pg::{Connections, Db, Result, Side, Target};
use crate::schema::dump;
use crate::source::own_publication;
use crate::source::{self, server};
use existing::Existing;
pub use existing::require_same_choices;
pub use findings::{Findings, SHOWN, merged, with_fix, with_statements};
pub use follow_schema::{before_following, choose_for_clone};
pub use for_cutover::{matching_tables, reverse_subscription};
use publication::Chosen;
pub use publication::chosen_tables;
pub use role::{Account, CheckedDb, allowing_replica_role, ownership_statements, with_triggers};
pub use slot::Adoption;

/// What the checks have found out that is needed to create the subscription.
pub struct CheckedPlan {
    pub now: SourceNow,
    /// The tables for the subscription's own publication.
    pub additions: Vec<Candidate>,
    pub adoption: Option<Adoption>,
    /// The OID of the target table of each source table that matches it, and that has no row filter.
    pub matched: HashMap<u32, u32>,
    /// Whether the subscription takes only the changes that were made on the source itself.
    pub is_local_only: bool,
}

/// What the state on the target says about the subscription.
enum Stored {
    New,
    Exists(Box<Existing>),
    /// The state cannot be read, or creation was cut short. A slot or publication with the subscription's name may
    /// belong to it.
    Unknown,
    /// The state is that of an earlier pgbraid, which a check does not migrate.
    Outdated,
}

/// The subscription that is being checked.
struct Case<'a> {
    options: &'a Options,
    stored: Stored,
    /// Whether the target lets pgbraid set `session_replication_role`.
    is_replica: bool,
    /// Whether the subscription has `--origin none`, or takes over from a built-in one that has `origin = none`.
    is_local_only: bool,
    /// The target's database, if `clone` has yet to create it.
    missing_database: Option<String>,
    /// Whether the schema may be tried on the target, in a transaction that is rolled back.
    tries_schema: bool,
    /// Whether the stream may hold schema changes that the target has yet to run.
    awaits_ddl: bool,
}

impl<'a> Case<'a> {
    fn new(options: &'a Options, stored: Stored, is_replica: bool) -> Self {
        Self {
            options,
            stored,
            is_replica,
            is_local_only: false,
            missing_database: None,
            tries_schema: false,
            awaits_ddl: false,
        }
    }

    fn existing(&self) -> Option<&Existing> {
        if let Stored::Exists(existing) = &self.stored { Some(existing) } else { None }
    }

    fn is_new(&self) -> bool {
        matches!(self.stored, Stored::New)
    }

    fn slot(&self) -> &str {
        let chosen = self.options.create.slot.as_ref().unwrap_or(&self.options.name);
        self.existing().map_or(chosen, |existing| &existing.subscription.slot)
    }

    fn has_own_publication(&self) -> bool {
        let chosen = self.options.create.publications.is_empty();
        self.existing().map_or(chosen, |existing| existing.subscription.own_publication)
    }

    fn copy_workers(&self) -> usize {
        if self.options.create.no_copy { 0 } else { self.options.tuning.copy_workers }
    }

    /// Whether the table with this source OID is still to be copied.
    fn copies(&self, table: u32) -> bool {
        self.existing().map_or(!self.options.create.no_copy, |existing| !existing.copied.contains_key(&table))
    }
}

/// Logs every finding about a new subscription, and fails if one is an error.
pub fn before_creating(
    options: &Options,
    target: &Target,
    both: &mut Connections<'_>,
    interrupt: &Interrupt,
) -> Result<CheckedPlan> {
    let is_local_only = loops::is_local_only(options, both.target)?;
    let case = Case { is_local_only, ..Case::new(options, Stored::New, target.is_replica) };
    let (source, mut target) = (CheckedDb::of(both.source)?, CheckedDb::of(both.target)?);
    let mut findings = Findings::default();
    findings.require(|findings| state::check_access(options, &mut target, findings));
    let plan = examine(&case, Some(source), Some(target), &mut findings, interrupt);
    findings.reword_for(Side::Source, both.source);
    findings.reword_for(Side::Target, both.target);
    findings.enforce()?;
    Ok(plan.expect("only an error cuts the checks short"))
}

/// Fails if a check of `clone` finds an error. The warnings are left to the checks before the subscription is created.
pub fn before_cloning(options: &Options) -> Result<()> {
    Findings { warnings: Vec::new(), ..inspect_with(options.clone(), false) }.enforce()
}

/// Checks a subscription that may or may not exist, over connections of its own that commit nothing.
pub fn inspect(options: Options) -> Findings {
    inspect_with(options, true)
}

fn inspect_with(mut options: Options, tries_schema: bool) -> Findings {
    let (mut findings, interrupt) = (Findings::default(), Interrupt::default());
    let purpose = format!("check {}", options.name);
    let mut source_db =
        findings.record_error(options.source.connect(&purpose, &interrupt).and_then(read_only));
    let missing = options
        .is_clone
        .then(|| options.target.connect_if_exists(&purpose, &interrupt).ok()?.err())
        .flatten();
    let server = match (&missing, &source_db) {
        (Some(missing), _) => missing.server.clone(),
        (None, Some(db)) => options.target.with_encoding_of(db),
        (None, None) => options.target.clone(),
    };
    let missing_database = missing.map(|it| it.name);
    let opened = Target::open(&server, None, &purpose, &interrupt)
        .and_then(|(target, db)| Ok((target.is_replica, read_only(db)?)));
    let (is_replica, mut target_db) = findings.record_error(opened).unzip();

    let mut source = source_db.as_mut().and_then(|db| findings.record_error(CheckedDb::of(db)));
    let mut target = target_db.as_mut().and_then(|db| findings.record_error(CheckedDb::of(db)));
    let stored = match (&mut target, &missing_database) {
        (_, Some(_)) => Some(Stored::New),
        (Some(target), None) => findings.require(|findings| state::read(&options, target, findings)),
        (None, None) => None,
    };
    let stored = stored.unwrap_or(Stored::Unknown);
    if let (Some(source), true) = (&mut source, options.is_clone && !matches!(stored, Stored::Exists(_))) {
        let problem = findings.record_error(choose_for_clone(&mut options, source.db));
        findings.warn(problem.flatten().filter(|_| matches!(stored, Stored::New)));
    }
    if let Stored::Exists(existing) = &stored {
        // Apply the settings that `pgbraid set` has stored, as `run` would.
        let mut settings = existing.subscription.settings.clone();
        settings.retain(|key, _| !options.explicit.contains(&key.as_str()));
        options.tuning = options.tuning.with(&settings);
        options.follow_schema = options.follow_schema.or_as(&existing.subscription);
    }
    let is_local_only = match (&mut target, &stored) {
        (Some(target), Stored::New) => findings.record_error(loops::is_local_only(&options, target.db)),
        _ => options.create.is_local_only,
    };
    let is_local_only = is_local_only.unwrap_or(false);
    let case = Case {
        is_local_only,
        missing_database,
        tries_schema,
        awaits_ddl: matches!(&stored, Stored::Exists(it) if it.subscription.follows_schema),
        ..Case::new(&options, stored, is_replica.unwrap_or(true))
    };
    examine(&case, source, target, &mut findings, &interrupt);
    for (side, db) in [(Side::Source, source_db), (Side::Target, target_db)] {
        if let Some(mut db) = db {
            findings.locate(side, &db.address());
            findings.reword_for(side, &mut db);
        }
    }
    findings
}

fn read_only(mut db: Db) -> Result<Db> {
    db.set(&[("default_transaction_read_only", "on"), ("lock_timeout", "5s")]).map(|()| db)
}

fn examine(
    case: &Case<'_>,
    source: Option<CheckedDb<'_>>,
    mut target: Option<CheckedDb<'_>>,
    findings: &mut Findings,
    interrupt: &Interrupt,
) -> Option<CheckedPlan> {
    let options = case.options;
    if options.create.must_exist && case.is_new() {
        let problem = Problem::new(format!(
            "there is no subscription \"{}\" in this direction",
            options.name
        ))
        .hint(
            "--direction chooses a subscription that exists, such as the one that cutover --reverse creates.",
        )
        .hint("To create a subscription, leave --direction out.");
        findings.refuse(problem);
        return None;
    }
    if let Some(target) = &mut target {
        if target.account.is_on_standby {
            let problem = Problem::new("the target is a standby, which accepts no writes");
            findings.refuse(
                problem
                    .hint(format!("Point {} at the primary, or promote the standby.", Side::Target.flag())),
            );
        }
        if case.is_local_only {
            findings.record_error(origins::require_own_backends(&options.target, target.db, interrupt));
            let sessions = options.tuning.writers.max(case.copy_workers());
            let shortfalls = findings.check_or_warn("the target's origins", |_| {
                origins::shortfalls(target.db, sessions, "the target")
            });
            shortfalls.into_iter().flatten().for_each(|problem| findings.refuse(problem));
        }
        findings.check_or_warn("the target's connections", |findings| {
            capacity::check_connections(case, Side::Target, target, findings)
        });
    }
    let source = &mut source?;
    // Another database of the target's server tells only what that server can create.
    let mut server = target.take_if(|_| case.missing_database.is_some());
    if let Some(other) = &mut target {
        let both = &mut Connections { source: source.db, target: other.db };
        if options.two_phase {
            findings.require(|findings| servers::check_two_phase(both, findings));
        }
        // In one database, following the advice to empty the target's tables would empty the source's.
        if findings.record_error(servers::require_two_databases(both)).is_none() {
            target = None;
        }
    }

    findings.record_error(server::require_logical(source.db));
    if options.two_phase && case.is_local_only && source.db.version() < ORIGIN_FILTER {
        let problem =
            Problem::new("--origin none and --two-phase together need a source of PostgreSQL 16 or later");
        findings.refuse(problem.hint("Leave one of them out."));
    }
    if case.is_new() {
        findings
            .check_or_warn("the source's fences", |it| loops::check_unfenced(&options.name, source.db, it));
    }
    if matches!(case.stored, Stored::Outdated) {
        return None;
    }
    findings.check_or_warn("the source's settings", |findings| servers::check_source(case, source, findings));
    findings.check_or_warn("the source's connections", |findings| {
        capacity::check_connections(case, Side::Source, source, findings)
    });
    let slot = findings.record_error(source::slot::find(source.db, case.slot()))?;
    findings.check_or_warn("the source's slots", |findings| {
        capacity::check_replication(case, slot.is_some(), source.db, findings)
    });
    let now = findings.record_error(servers::identify(options, source, interrupt));
    let mut adoption = None;
    if server.is_some() && slot.is_some() && options.create.slot.is_none() {
        let problem = Problem::new(format!("the source already has a slot \"{}\"", case.slot()));
        findings.refuse(problem.hint("Choose another --name. If nothing needs that slot any more, drop it."));
    }
    if let Some(target) = &mut target {
        let both = &mut Connections { source: source.db, target: target.db };
        if let Some(existing) = case.existing() {
            findings.require(|findings| existing.check(both, slot, now.as_ref(), findings))?;
        } else if case.is_new() {
            let outcome = slot::check(case, slot.as_ref(), now.as_ref(), both.target, findings);
            adoption = findings.record_error(outcome).flatten();
        }
    }

    if options.copy_schema {
        match dump::require_program(source.db) {
            // An existing subscription needs `pg_dump` only for tables that are published later.
            Err(error) if case.existing().is_some() => findings.warn(*error.problem),
            outcome => drop(findings.record_error(outcome)),
        }
    }
    if options.follows_schema() {
        let existing = case.existing().map(|it| &it.subscription);
        findings.require(|findings| follow_schema::check(options, existing, source, findings));
        if let Some(target) = &mut target {
            let both = &mut Connections { source: source.db, target: target.db };
            findings.check_or_warn("the roles", |findings| follow_schema::check_roles(both, findings));
        }
    }
    findings.check_or_warn("what is not replicated", |findings| {
        unreplicated::check(source.db, options.follows_schema(), findings)
    });
    let chosen = findings.require(|findings| publication::choose(case, source, findings))?;
    if let Some(target) = server.as_mut().or(target.as_mut()) {
        examine_database(
            case,
            &chosen.oids,
            &mut Connections { source: source.db, target: target.db },
            findings,
            interrupt,
        );
    }
    let matched =
        findings.require(|findings| examine_tables(case, &chosen, source, target.as_mut(), findings));
    let may_loop = case.is_new() && !case.is_local_only && options.create.is_local_only.is_none();
    if may_loop && let Some(target) = target {
        let both = &mut Connections { source: source.db, target: target.db };
        findings.check_or_warn("for a loop", |findings| loops::check(both, &chosen.oids, findings));
    }
    Some(CheckedPlan {
        now: now?,
        additions: chosen.additions,
        matched: matched?,
        adoption,
        is_local_only: case.is_local_only,
    })
}

/// Checks the target's database as a whole. `tables` are the OIDs of the published tables.
fn examine_database(
    case: &Case<'_>,
    tables: &[u32],
    both: &mut Connections<'_>,
    findings: &mut Findings,
    interrupt: &Interrupt,
) {
    findings.check_or_warn("the locales", |findings| locales::check(case, tables, both, findings));
    if let Some(name) = &case.missing_database {
        findings.require(|findings| creation::check_database(both.target, name, findings));
        target_tables::check_roles(case, tables, &[], both, findings);
        findings.check_or_warn("the source's triggers", |findings| {
            let affected = with_triggers(both.source, tables)?;
            target_tables::warn_of_triggers(case, &affected.iter().collect::<Vec<_>>(), both.target, findings)
        });
    }
    if !(case.options.copy_schema && case.is_new()) {
        return;
    }
    findings
        .check_or_warn("the extensions", |findings| creation::check_extensions(case, tables, both, findings));
    findings.check_or_warn("the source's functions", |findings| {
        functions::check(both.source, Side::Source, tables, findings)
    });
    if case.tries_schema && findings.errors.is_empty() {
        findings.check_or_warn("the schema on the target", |findings| {
            creation::try_schema(case, tables, both, findings, interrupt)
        });
    }
}

/// Returns [`CheckedPlan::matched`].
fn examine_tables(
    case: &Case<'_>,
    chosen: &Chosen,
    source: &mut CheckedDb<'_>,
    target: Option<&mut CheckedDb<'_>>,
    findings: &mut Findings,
) -> Result<HashMap<u32, u32>> {
    if chosen.oids.is_empty() {
        return Ok(HashMap::new());
    }
    let generated = case.has_own_publication() && own_publication::sends_generated(source.db);
    let mut relations = published::relations(source.db, &chosen.oids, &chosen.publications, generated)
        .map_err(|error| error.context("cannot describe the source's tables"))?;
    // These tables are going to have REPLICA IDENTITY FULL.
    let keyless: HashSet<u32> =
        chosen.additions.iter().filter(|it| !it.has_identity).map(|it| it.oid).collect();
    relations.iter_mut().for_each(|it| it.key_is_unsent &= !keyless.contains(&it.relation.oid));
    mismatches::check_source_faults(&relations, findings);
    let leaves = findings.check_or_warn("the source's tables", |findings| {
        source_tables::check(case, chosen, &relations, source, findings)
    });
    let Some(target) = target else { return Ok(HashMap::new()) };

    let mut matched = mismatches::check(case, &relations, source.db, target, findings)?;
    findings.check_or_warn("what --copy-schema needs", |findings| {
        target_tables::check_creation(case, &matched.to_create, &leaves.unwrap_or_default(), target, findings)
    });
    if case.options.copy_schema && case.is_new() {
        let both = &mut Connections { source: source.db, target: target.db };
        target_tables::check_roles(case, &chosen.oids, &matched.to_create, both, findings);
    }
    // If the privileges cannot be read, the checks below skip what depends on them.
    findings.check_or_warn("the target's tables", |_| matched.read_privileges(target.db));
    target_tables::check_privileges(case, &matched, &target.account, findings);
    if !case.awaits_ddl {
        columns::check(case, &matched, findings);
    }
    let tables: Vec<u32> = matched.pairs.iter().map(|pair| pair.table.oid).collect();
    findings.check_or_warn("the target's functions", |findings| {
        functions::check(target.db, Side::Target, &tables, findings)
    });
    if case.is_new() && !case.options.create.no_copy && !case.options.create.append {
        target_tables::check_empty(&matched, target.db, findings)?;
    }
    let unfiltered = matched.pairs.iter().filter(|pair| pair.published.filter.is_none());
    Ok(unfiltered.map(|pair| (pair.published.relation.oid, pair.table.oid)).collect())
}
