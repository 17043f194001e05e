//! Finds everything that stands in the way of a subscription, and changes nothing.
//!
//! `pgbraid check` lists the findings, and `pgbraid run` acts on them before it creates a
//! subscription. An error stops the user, so it is kept for what would certainly fail or do harm;
//! what depends on the data or on other clients is a warning. A fault ends only the checks that
//! depend on it.

mod access;
mod capacity;
mod columns;
mod cutover;
mod existing;
mod findings;
mod fit;
mod loops;
mod omissions;
pub mod origins;
mod peer;
mod publication;
mod servers;
mod slot;
mod source_tables;
mod state;
mod target_tables;
mod types;

use pgbraid_core::Problem;
use pgbraid_core::restart::SourceNow;

use pgbraid_pq::Interrupt;

use crate::catalog::published;
use crate::options::Options;
use crate::pg::{Connections, Db, Result, Side, Target};
use crate::schema::dump;
use crate::schema::roles::{self, Extent};
use crate::source::own_publication::{self, Candidate};
use crate::source::{self, server};
pub use cutover::{drift, way_back};
use existing::Existing;
pub use existing::{require_same_choices, uncopied};
pub use findings::{Findings, merged, with_fix, with_statements};
pub use omissions::omitted;
pub use peer::{Account, Peer, ownership_statements};
use pgbraid_core::restart::ORIGIN_FILTER;
use publication::Chosen;
pub use slot::Adoption;

/// What a subscription can be created from.
pub struct CheckedPlan {
    pub now: SourceNow,
    /// The tables for its own publication.
    pub additions: Vec<Candidate>,
    pub adoption: Option<Adoption>,
    /// Whether it is to take only the changes that were made on the source itself.
    pub is_local_only: bool,
}

/// What the target knows of the subscription.
enum Standing {
    New,
    Exists(Box<Existing>),
    /// The state cannot be read, or creation was cut short. What the source has under its name may be its own.
    Unsure,
    /// The state is that of an earlier pgbraid, which a check does not migrate.
    Outdated,
}

/// The subscription that is being checked.
struct Case<'a> {
    options: &'a Options,
    standing: Standing,
    /// Whether the target lets pgbraid set `session_replication_role`.
    is_replica: bool,
    /// Whether it has `--origin none`, or takes over from a built-in subscription that has.
    is_local_only: bool,
}

impl Case<'_> {
    fn existing(&self) -> Option<&Existing> {
        if let Standing::Exists(existing) = &self.standing { Some(existing) } else { None }
    }

    fn is_new(&self) -> bool {
        matches!(self.standing, Standing::New)
    }

    fn slot(&self) -> &str {
        let chosen = self.options.create.slot.as_ref().unwrap_or(&self.options.name);
        self.existing().map_or(chosen, |existing| &existing.subscription.slot)
    }

    fn has_own_publication(&self) -> bool {
        let chosen = self.options.create.publications.is_empty();
        self.existing().map_or(chosen, |existing| existing.subscription.own_publication)
    }

    /// Whether the table with this OID on the source has its copy ahead of it.
    fn copies(&self, table: u32) -> bool {
        self.existing().map_or(!self.options.create.no_copy, |existing| !existing.copied.contains(&table))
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
    let case = Case { options, standing: Standing::New, is_replica: target.is_replica, is_local_only };
    let (source, mut target) = (Peer::of(both.source)?, Peer::of(both.target)?);
    let mut findings = Findings::default();
    findings.attempt(|findings| state::check_access(options, &mut target, findings));
    let clearance = examine(&case, Some(source), Some(target), &mut findings, interrupt);
    findings.enforce()?;
    Ok(clearance.expect("only an error cuts the checks short"))
}

/// Checks a subscription that may or may not exist, over read-only connections of its own.
pub fn inspect(mut options: Options) -> Findings {
    let (mut findings, interrupt) = (Findings::default(), Interrupt::default());
    let purpose = format!("check {}", options.name);
    let mut source = findings.note(options.source.connect(&purpose, &interrupt).and_then(read_only));
    let server = source.as_ref().map_or_else(|| options.target.clone(), |db| options.target.speaking_as(db));
    let opened = Target::open(&server, None, &purpose, &interrupt)
        .and_then(|(target, db)| Ok((target.is_replica, read_only(db)?)));
    let (is_replica, mut target) = findings.note(opened).unzip();

    let source = source.as_mut().and_then(|db| findings.note(Peer::of(db)));
    let mut target = target.as_mut().and_then(|db| findings.note(Peer::of(db)));
    let standing = target
        .as_mut()
        .and_then(|target| findings.attempt(|findings| state::standing(&options, target, findings)))
        .unwrap_or(Standing::Unsure);
    if let Standing::Exists(existing) = &standing {
        existing.apply_settings(&mut options);
    }
    let is_local_only = (target.as_mut().filter(|_| matches!(standing, Standing::New)))
        .and_then(|target| findings.note(loops::is_local_only(&options, target.db)))
        .unwrap_or(options.create.is_local_only == Some(true));
    let case = Case { options: &options, standing, is_replica: is_replica.unwrap_or(true), is_local_only };
    examine(&case, source, target, &mut findings, &interrupt);
    findings
}

fn read_only(mut db: Db) -> Result<Db> {
    db.set(&[("default_transaction_read_only", "on"), ("lock_timeout", "5s")]).map(|()| db)
}

fn examine(
    case: &Case<'_>,
    source: Option<Peer<'_>>,
    mut target: Option<Peer<'_>>,
    findings: &mut Findings,
    interrupt: &Interrupt,
) -> Option<CheckedPlan> {
    let options = case.options;
    if let Some(target) = &mut target {
        servers::check_target(target, findings);
        if case.is_local_only {
            findings.note(origins::require_own_backends(&options.target, target.db, interrupt));
            let sessions = options.tuning.writers.max(if options.create.no_copy {
                0
            } else {
                options.tuning.copy_workers
            });
            let shortfalls =
                findings.probe("the target's origins", |_| origins::shortfalls(target.db, sessions));
            shortfalls.into_iter().flatten().for_each(|problem| findings.refuse(problem));
        }
        findings.probe("the target's connections", |findings| {
            capacity::check_connections(case, Side::Target, target, findings)
        });
    }
    let source = &mut source?;
    if let Some(other) = &mut target {
        let both = &mut Connections { source: source.db, target: other.db };
        if options.two_phase {
            findings.attempt(|findings| servers::check_two_phase(both, findings));
        }
        // The advice for the target's tables would otherwise empty the source's.
        if findings.note(servers::require_two_databases(both)).is_none() {
            target = None;
        }
    }

    findings.note(server::require_logical(source.db));
    if options.two_phase && case.is_local_only && source.db.version() < ORIGIN_FILTER {
        let problem =
            Problem::new("--origin none and --two-phase together need a source of PostgreSQL 16 or later");
        findings.refuse(problem.hint("Leave one of them out."));
    }
    if case.is_new() {
        findings.probe("the source's fences", |findings| {
            cutover::check_unfenced(&options.name, source.db, findings)
        });
    }
    if matches!(case.standing, Standing::Outdated) {
        return None;
    }
    findings.probe("the source's settings", |findings| servers::check_source(case, source, findings));
    findings.probe("the source's connections", |findings| {
        capacity::check_connections(case, Side::Source, source, findings)
    });
    let slot = findings.note(source::slot::find(source.db, case.slot()))?;
    findings.probe("the source's slots", |findings| {
        capacity::check_replication(case, slot.is_some(), source.db, findings)
    });
    let now = findings.note(servers::identify(options, source, interrupt));
    let mut adoption = None;
    if let Some(target) = &mut target {
        let both = &mut Connections { source: source.db, target: target.db };
        if let Some(existing) = case.existing() {
            findings.attempt(|findings| existing.check(both, slot, now.as_ref(), findings))?;
        } else if case.is_new() {
            adoption = slot::check(case, slot.as_ref(), now.as_ref(), both.target, findings);
        }
    }

    if options.copy_schema {
        match dump::require_program(source.db) {
            // A subscription that exists needs it only for tables that are published later.
            Err(error) if case.existing().is_some() => findings.warn(*error.problem),
            outcome => drop(findings.note(outcome)),
        }
    }
    findings.probe("what is not replicated", |findings| omissions::check(source.db, findings));
    let chosen = findings.attempt(|findings| publication::choose(case, source, findings))?;
    if !chosen.oids.is_empty() {
        findings.attempt(|findings| examine_tables(case, &chosen, source, target.as_mut(), findings));
    }
    if let Some(target) =
        target.filter(|_| case.is_new() && !case.is_local_only && options.create.is_local_only.is_none())
    {
        let both = &mut Connections { source: source.db, target: target.db };
        findings.probe("for a loop", |findings| loops::check(both, &chosen.oids, findings));
    }
    Some(CheckedPlan { now: now?, additions: chosen.additions, adoption, is_local_only: case.is_local_only })
}

fn examine_tables(
    case: &Case<'_>,
    chosen: &Chosen,
    source: &mut Peer<'_>,
    target: Option<&mut Peer<'_>>,
    findings: &mut Findings,
) -> Result<()> {
    let generated = case.has_own_publication() && own_publication::sends_generated(source.db);
    let layouts = published::layouts(source.db, &chosen.oids, &chosen.publications, generated)
        .map_err(|error| error.context("cannot describe the source's tables"))?;
    fit::check_layouts(&layouts, findings);
    let leaves = findings.probe("the source's tables", |findings| {
        source_tables::check(case, chosen, &layouts, source, findings)
    });
    let Some(target) = target else { return Ok(()) };

    let matched = fit::check(case, &layouts, target, findings)?;
    findings.probe("what --copy-schema needs", |findings| {
        target_tables::check_creation(case, &matched.to_create, &leaves.unwrap_or_default(), target, findings)
    });
    if case.options.copy_schema && case.is_new() {
        check_roles(
            case,
            chosen,
            &matched.to_create,
            &mut Connections { source: source.db, target: target.db },
            findings,
        );
    }
    let access = findings.probe("the target's tables", |_| access::load(target.db, &matched.pairs));
    let access = access.unwrap_or_default();
    target_tables::check_privileges(case, &matched.pairs, &access, &target.account, findings);
    columns::check(case, &matched.pairs, &access, findings);
    if case.is_new() && !case.options.create.no_copy && !case.options.create.append {
        target_tables::check_empty(&matched.pairs, &access, target.db, findings)?;
    }
    Ok(())
}

fn check_roles(
    case: &Case<'_>,
    chosen: &Chosen,
    to_create: &[&published::Layout],
    both: &mut Connections<'_>,
    findings: &mut Findings,
) {
    if let Some(plan) = findings
        .note(roles::plan(both, &chosen.oids, Extent::Database))
        .filter(|plan| !plan.created.is_empty())
    {
        findings.warn(
            Problem::new(format!("--copy-schema creates role {} on the target", roles::names(&plan)))
                .detail("Each gets the source's memberships, and is NOLOGIN with no password.")
                .hint("Give those that applications connect as LOGIN and a password before a cutover."),
        );
    }
    if !case.options.trusts_owners {
        findings.note(roles::require_owners(
            both,
            &to_create.iter().map(|table| table.relation.oid).collect::<Vec<_>>(),
        ));
    }
}
