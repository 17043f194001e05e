//! Sends a large step. If it waits for the target's disk, idle writers read its rows just ahead of it.

use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use pgbraid_core::apply::Step;
use pgbraid_core::apply::read_ahead::{ReadTask, is_probe_slow, slices, split_probe};
use pgbraid_core::statement::{self, Method, Subject, encode};

use super::pipeline::{JobError, Pipeline, Purpose, StatementKey};

/// After a slow probe, steps are read ahead for this long with no further probe.
const PROBE_LASTS: Duration = Duration::from_secs(5);

/// `slow_at` is when this writer last found that the target has to read rows from its disk.
pub fn send<'job>(
    pipeline: &mut Pipeline<'_, 'job>,
    step: &'job Step,
    reads: &Sender<ReadTask>,
    slow_at: &mut Option<Instant>,
) -> Result<(), JobError> {
    let Step::Set { table, .. } = step else { unreachable!("only a set of rows is read ahead") };
    let queue = |pipeline: &mut Pipeline<'_, 'job>, part: &Step| {
        encode(part, Method::Usual, &mut |statement, _| pipeline.apply(statement, Subject::Set(table)))
    };
    let count_pages = |pipeline: &mut Pipeline<'_, 'job>| {
        let (key, purpose) = (StatementKey::PagesRead(table.id), Purpose::Ask(Subject::Set(table)));
        pipeline.cached(&key, || statement::pages_read(table), Vec::new(), purpose)?;
        pipeline.sync().map(|()| pipeline.take_answer().pop().unwrap_or_default())
    };
    let mut rest = step.clone();
    if slow_at.is_none_or(|at| at.elapsed() > PROBE_LASTS) {
        let probe;
        [probe, rest] = split_probe(rest);
        let (before, started) = (count_pages(pipeline)?, Instant::now());
        queue(pipeline, &probe)?;
        let pages = count_pages(pipeline)? - before;
        *slow_at = is_probe_slow(pages, started.elapsed()).then(Instant::now);
    }
    if slow_at.is_none() {
        return queue(pipeline, &rest);
    }
    let mut previous = None;
    for (slice, tasks) in slices(rest) {
        // The queue is full if no writer is idle, and the rows are then read when they are changed.
        tasks.into_iter().for_each(|task| reads.try_send(task).unwrap_or_default());
        if let Some(previous) = previous.replace(slice) {
            queue(pipeline, &previous).and_then(|()| pipeline.sync())?;
        }
    }
    previous.map_or(Ok(()), |last| queue(pipeline, &last))
}

/// Reads the rows in a transaction of its own. It gives up at a lock, which the large transaction itself may hold.
pub fn read<'job>(
    pipeline: &mut Pipeline<'_, 'job>,
    ReadTask { table, rows }: &'job ReadTask,
) -> Result<(), JobError> {
    let (key, purpose) = (StatementKey::ReadAhead(table.id), Purpose::Apply(Subject::Set(table)));
    pipeline.command("SELECT set_config('lock_timeout', '1', true)", purpose)?;
    pipeline.cached(&key, || statement::read_ahead(table), statement::keys(table, rows), purpose)?;
    pipeline.sync()
}
