//! Sends a job's steps. If a large one waits for the target's disk, idle writers read its rows just ahead of it.

use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use pgbraid_core::apply::read_ahead::{ReadTask, is_probe_slow, is_worth_reading_ahead, slices, split_probe};
use pgbraid_core::apply::{Job, MANY_STEPS, Step};
use pgbraid_core::statement::{self, Subject, encode, encode_as_arrays};

use super::pipeline::{JobError, Pipeline, Purpose, StatementKey};

/// After a slow probe, steps are read ahead for this long with no further probe.
const PROBE_LASTS: Duration = Duration::from_secs(5);

pub struct StepSender<'a, 'db, 'job> {
    pub pipeline: &'a mut Pipeline<'db, 'job>,
    pub reads: &'a Sender<ReadTask>,
    pub slow_at: &'a mut Option<Instant>,
}

impl<'job> StepSender<'_, '_, 'job> {
    pub fn send(&mut self, step: &'job Step, job: &Job) -> Result<(), JobError> {
        if job.steps.len() >= MANY_STEPS && !job.resolves {
            return encode_as_arrays(step, &mut |statement, subject| self.pipeline.apply(statement, subject));
        }
        let (Step::Set { table, .. }, true) = (step, job.reads_ahead && is_worth_reading_ahead(step)) else {
            return encode(step, job.resolves, &mut |statement, subject| {
                self.pipeline.apply(statement, subject)
            });
        };
        let queue = |pipeline: &mut Pipeline<'_, 'job>, part: &Step| {
            encode(part, false, &mut |statement, _| pipeline.apply(statement, Subject::Set(table)))
        };
        let mut rest = step.clone();
        if self.slow_at.is_none_or(|at| at.elapsed() > PROBE_LASTS) {
            let probe;
            [probe, rest] = split_probe(rest);
            let count_pages = |pipeline: &mut Pipeline<'_, 'job>| {
                let sql = || statement::pages_read(table);
                pipeline.cached(
                    &StatementKey::PagesRead(table.id),
                    sql,
                    Vec::new(),
                    Purpose::Ask(Subject::Set(table)),
                )?;
                pipeline.sync().map(|()| pipeline.take_answer().pop().unwrap_or_default())
            };
            let (before, started) = (count_pages(self.pipeline)?, Instant::now());
            queue(self.pipeline, &probe)?;
            let pages = count_pages(self.pipeline)? - before;
            *self.slow_at = is_probe_slow(pages, started.elapsed()).then(Instant::now);
        }
        if self.slow_at.is_none() {
            return queue(self.pipeline, &rest);
        }
        let mut previous = None;
        for (slice, tasks) in slices(rest) {
            // The queue is full if no writer is idle, and the rows are then read when they are changed.
            tasks.into_iter().for_each(|task| self.reads.try_send(task).unwrap_or_default());
            if let Some(previous) = previous.replace(slice) {
                queue(self.pipeline, &previous).and_then(|()| self.pipeline.sync())?;
            }
        }
        previous.map_or(Ok(()), |last| queue(self.pipeline, &last))
    }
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
