//! Watches both catalogs while a stream runs, since the stream announces no DDL.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::catalog::{SourceDetails, TargetTable};
use pgbraid_core::escape::printable;

use pgbraid_pq::Interrupt;

use super::roster::Roster;
use crate::context::{Both, Context, selection_of};
use crate::db::Db;
use crate::error::{Error, Kind, Result};
use crate::source::{layout, own_publication};
use crate::target::catalog::{self, Wanted};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Each pause is this many times as long as the survey before it.
const PAUSE_FACTOR: u32 = 50;

/// The descriptions that tables were bound with.
#[derive(Default)]
pub struct Bound(Mutex<Descriptions>);

/// Each by its OID on its own server.
#[derive(Default, Clone)]
struct Descriptions {
    targets: HashMap<u32, TargetTable>,
    sources: HashMap<u32, SourceDetails>,
}

impl Bound {
    fn descriptions(&self) -> MutexGuard<'_, Descriptions> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn remember(&self, table: TargetTable) {
        self.descriptions().targets.insert(table.oid, table);
    }

    pub fn remember_details(&self, source_oid: u32, details: SourceDetails) {
        self.descriptions().sources.insert(source_oid, details);
    }

    /// Whether a table no longer is as it was bound: it has a new trigger or index, say.
    fn has_changed(&self, both: &mut Both<'_>, publications: &[String]) -> Result<bool> {
        let Descriptions { targets, sources } = self.descriptions().clone();
        let wanted: Vec<_> =
            targets.values().map(|table| Wanted { oid: Some(table.oid), name: &table.name }).collect();
        let now = catalog::describe(both.target, &wanted)?;
        if let Some((table, _)) = targets.values().zip(now).find(|(table, now)| now.as_ref() != Some(table)) {
            tracing::info!("{} has changed on the target", printable(&table.name.to_string()));
            return Ok(true);
        }
        let oids: Vec<u32> = sources.keys().copied().collect();
        Ok(!oids.is_empty()
            && layout::details(both.source, &oids, publications)?
                .iter()
                .any(|(oid, now)| *now != sources[oid]))
    }
}

/// Returns when the stream should start again, because a table changed on either side.
pub fn await_change(mut context: Context, unfit: &[u32], bound: &Bound, interrupt: &Interrupt) -> Result<()> {
    let sleep = |pause| interrupt.sleep(pause).map_err(|_| Error::interrupted());
    sleep(SHORTEST_PAUSE)?;
    let purpose = format!("surveyor {}", context.name());
    let source = &mut context.options.source.connect(&purpose, interrupt)?;
    let mut both = Both { source, target: &mut context.target.connect(&purpose, interrupt)? };
    let mut warned = None;
    loop {
        let started = Instant::now();
        context.refresh(both.target)?;
        let problem = extend_publication(&context, both.source)?;
        if let Some(problem) = problem.as_ref().filter(|_| problem != warned) {
            tracing::warn!("{problem}");
        }
        warned = problem;
        let roster = Roster::survey(&context, &mut both)?;
        if roster.has_changes() || (roster.deferred.is_empty() && roster.unfit_oids() != unfit) {
            return Ok(());
        }
        if bound.has_changed(&mut both, &context.subscription.publications)? {
            return Ok(());
        }
        sleep((PAUSE_FACTOR * started.elapsed()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE))?;
    }
}

/// Adds new matching tables to the subscription's own publication, and says why some could not be.
pub fn extend_publication(context: &Context, source: &mut Db) -> Result<Option<Problem>> {
    let Some(selection) = selection_of(&context.subscription) else { return Ok(None) };
    let additions = own_publication::additions(source, context.name(), &selection)?;
    let mut problem = additions.keyless_problem();
    // One by one, so that a table which is locked or someone else's holds up no other.
    for table in additions.tables.chunks(1) {
        match own_publication::add(source, context.name(), table) {
            Err(error) if error.code.is_some() && error.kind != Kind::Interrupted => {
                problem = Some(*error.problem)
            }
            outcome => outcome?,
        }
    }
    Ok(problem)
}
