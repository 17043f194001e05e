//! Compares the tables that are suspected of drift, repairs those that it may, and records what needs the user.
//!
//! The tables stay in the stream meanwhile. The monitor has no connection while no table is suspected.

use std::time::{Duration, Instant};

use pgbraid_core::Lsn;
use pgbraid_core::drift::Finding;
use pgbraid_core::tablesync::SubscriptionRel;
use pgbraid_pq::Interrupt;

use super::drift_report::{is_comparable, is_examined};
use crate::apply::SharedState;
use crate::catalog::shapes;
use crate::options::Options;
use crate::pg::wait::{self, LogOnce};
use crate::pg::{Connections, Kind, Result, Servers};
use crate::schema::hints;
use crate::source::server;
use crate::state::{self, SlotKind, rels, suspicions};
use crate::tablesync::TableCopy;
use crate::tablesync::matching::Matches;
use crate::verify::{self, Session, VerifyOptions};

const POLL: Duration = Duration::from_millis(20);
/// A table that needs the user is compared again after pauses that double between these two, because its rows may have
/// been fixed by hand. Each pause is also at least [`RECHECK_FACTOR`] times as long as the comparison.
const FIRST_RECHECK: Duration = Duration::from_secs(2);
const LONGEST_RECHECK: Duration = Duration::from_secs(600);
const RECHECK_FACTOR: u32 = 20;
/// If a table was truncated twice within this time, its next TRUNCATE is awaited for as long.
const TRUNCATE_TIME: Duration = Duration::from_secs(2);
/// The connections that read at once on each side.
const WORKERS: usize = 2;

struct DriftMonitor<'a> {
    options: &'a Options,
    servers: &'a Servers,
    shared: &'a SharedState,
    interrupt: &'a Interrupt,
}

/// Runs until `interrupt` is raised.
pub fn watch(
    options: &Options,
    servers: &Servers,
    shared: &SharedState,
    interrupt: &Interrupt,
) -> Result<()> {
    let monitor = DriftMonitor { options, servers, shared, interrupt };
    let new_pauses = || wait::backoff(FIRST_RECHECK, LONGEST_RECHECK);
    let (mut pauses, mut recheck_at, mut warnings) = (new_pauses(), None, LogOnce::default());
    wait::until(interrupt, POLL, || {
        let started = Instant::now();
        let is_recheck = recheck_at.take_if(|at| started >= *at).is_some();
        if !std::mem::take(&mut shared.suspects().is_comparison_due) && !is_recheck {
            return Ok(None);
        }
        let mut waited = Duration::ZERO;
        let has_suspects = monitor.examine(is_recheck, &mut waited).or_else(|error| {
            if error.kind == Kind::Interrupted {
                return Err(error);
            }
            let problem = *error.context("cannot compare the tables that were altered").problem;
            if warnings.is_due(&problem) {
                tracing::warn!("{problem}");
            }
            Ok(true)
        })?;
        if !has_suspects {
            (pauses, recheck_at) = (new_pauses(), None);
        } else if recheck_at.is_none() {
            let pause =
                pauses.next().unwrap_or(LONGEST_RECHECK).max(RECHECK_FACTOR * (started.elapsed() - waited));
            recheck_at = Some(Instant::now() + pause);
        }
        Ok(None)
    })
}

impl DriftMonitor<'_> {
    /// Returns whether a table is still suspected. `waited` is set to [`Session::waited`].
    fn examine(&self, includes_reported: bool, waited: &mut Duration) -> Result<bool> {
        let Options { name, source, target, trusts_owners, .. } = self.options;
        let options = VerifyOptions {
            repair: true,
            trust_table_owners: *trusts_owners,
            workers: WORKERS,
            show: 0,
            patience: None,
        };
        let session =
            &mut Session::open(source.clone(), target.clone(), name, options, self.interrupt.clone())?;
        let is_due = |rel: &SubscriptionRel| {
            is_examined(rel) || (includes_reported && is_comparable(rel) && rel.suspicion.is_some())
        };
        let suspects: Vec<SubscriptionRel> =
            rels::load(&mut session.target_db, name)?.into_iter().filter(is_due).collect();
        let outcome = self.check_definitions(session, &suspects).and_then(|matching| {
            // A comparison would wait in vain for the target to reach the source's snapshot.
            let blocked = state::blocked(&mut session.target_db, name)?;
            let is_blocked = blocked.iter().any(|it| it.slot == SlotKind::Apply && it.commit_lsn.is_some());
            if is_blocked || session.subscription.paused {
                return Ok(());
            }
            let is_hot = |rel: &&SubscriptionRel| {
                rel.target.is_some_and(|it| self.shared.suspects().is_often_truncated(it, TRUNCATE_TIME))
            };
            let (hot, others): (Vec<_>, Vec<_>) = matching.into_iter().partition(is_hot);
            self.await_truncates(session, &hot)?;
            let on_conflict = self.options.tuning.with(&session.subscription.settings).on_conflict;
            verify::suspects::examine(session, &others, on_conflict)
        });
        *waited = session.waited;
        let now = rels::load(&mut session.target_db, name)?;
        let standing =
            |rel: &SubscriptionRel| rel.suspicion.as_ref().map(|it| (it.needs_user(), rel.compared));
        let is_decided = |rel: &SubscriptionRel| {
            suspects.iter().any(|it| it.table.oid == rel.table.oid && standing(it) != standing(rel))
        };
        if now.iter().any(is_decided) {
            self.shared.suspects().decided.raise();
        }
        outcome.map(|()| now.iter().any(|rel| rel.suspicion.is_some()))
    }

    /// A TRUNCATE empties both sides, so the next one ends a table's suspicion. A table that is truncated all the time
    /// could hardly be read between two of them.
    fn await_truncates(&self, session: &mut Session, suspects: &[&SubscriptionRel]) -> Result<()> {
        if suspects.is_empty() {
            return Ok(());
        }
        let (started, lsn) = (Instant::now(), server::mark(&mut session.source_db)?);
        let is_emptied = |rel: &&&SubscriptionRel| {
            rel.target.is_some_and(|it| self.shared.suspects().is_truncated_since(it, lsn))
        };
        let emptied = wait::until(self.interrupt, POLL, || {
            let emptied: Vec<_> = suspects
                .iter()
                .filter(is_emptied)
                .filter_map(|rel| Some((rel.table.oid, rel.suspicion.as_ref()?.id)))
                .collect();
            Ok((emptied.len() == suspects.len() || started.elapsed() > TRUNCATE_TIME).then_some(emptied))
        })?;
        self.shared.suspects().is_comparison_due |= emptied.len() < suspects.len();
        suspicions::end(&mut session.target_db, &self.options.name, &emptied, lsn)
    }

    /// Decides what the catalogs can, and returns the tables whose rows have to be compared.
    fn check_definitions<'a>(
        &self,
        session: &mut Session,
        suspects: &'a [SubscriptionRel],
    ) -> Result<Vec<&'a SubscriptionRel>> {
        let both = &mut Connections { source: &mut session.source_db, target: &mut session.target_db };
        let (copy, name) =
            (TableCopy::new(self.servers, &session.subscription, self.options.copy()), &self.options.name);

        let oids: Vec<u32> = suspects.iter().map(|rel| rel.table.oid).collect();
        let mut mismatched = Matches::of(&copy, both, &oids, &[])?.mismatched;
        let shapes = shapes::all(both.target, suspects.iter().filter_map(|rel| rel.target), &[])?;
        let (mut unchanged, mut others) = (Vec::new(), Vec::new());
        for (rel, suspicion) in suspects.iter().filter_map(|rel| Some((rel, rel.suspicion.as_ref()?))) {
            let problem = match mismatched.iter_mut().find(|table| table.source_oid == rel.table.oid) {
                Some(table) => {
                    table.improve_hint(both, Some(rel));
                    std::mem::take(&mut table.problem)
                }
                None => hints::unsent_difference(both, rel)?.unwrap_or_default(),
            };
            let shape = shapes.iter().find(|it| Some(it.shape.oid) == rel.target).map(|it| &it.shape);
            if !problem.hint.is_empty() {
                let finding =
                    Finding { difference: problem.message, remedy: problem.hint, is_of_definition: true };
                suspicions::set_finding(both.target, name, rel.table.oid, suspicion.id, Some(&finding))?;
                continue;
            }
            if suspicion.finding.as_ref().is_some_and(|finding| finding.is_of_definition) {
                suspicions::set_finding(both.target, name, rel.table.oid, suspicion.id, None)?;
            }
            if shape
                .is_some_and(|it| suspicion.needs_no_comparison(|name, missing| it.fills_in(name, missing)))
            {
                unchanged.push((rel.table.oid, suspicion.id));
            } else {
                others.push(rel);
            }
        }
        // No row was compared, so this says nothing about a change that has not been noticed yet.
        suspicions::end(both.target, name, &unchanged, Lsn::default()).map(|()| others)
    }
}
