//! Watches both catalogs while a stream runs, since the stream announces no DDL.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::catalog::TargetTable;
use pgbraid_core::escape::printable;
use pgbraid_core::sql::TableName;
use pgbraid_pq::Interrupt;

use super::roster::Roster;
use crate::context::{Both, Context, selection_of};
use crate::db::Db;
use crate::error::{Error, Kind, Result};
use crate::source::own_publication;
use crate::target::catalog;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Each pause is this many times as long as the survey before it.
const PAUSE_FACTOR: u32 = 50;

/// The description that each table was bound with.
#[derive(Default)]
pub struct Bound(Mutex<HashMap<TableName, TargetTable>>);

impl Bound {
    pub fn remember(&self, name: TableName, table: TargetTable) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).insert(name, table);
    }

    /// A table that no longer is as it was bound: it has a new trigger or index, say.
    fn find_changed(&self, target: &mut Db) -> Result<Option<TableName>> {
        let bound = self.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let names: Vec<&TableName> = bound.keys().collect();
        let now = catalog::describe(target, &names)?;
        Ok(names
            .into_iter()
            .zip(now)
            .find(|(name, now)| now.as_ref() != bound.get(*name))
            .map(|(name, _)| name.clone()))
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
        if let Some(name) = bound.find_changed(both.target)? {
            tracing::info!("{} has changed on the target", printable(&name.to_string()));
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
