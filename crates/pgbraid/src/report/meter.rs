//! The progress of a copy or a comparison: a bar on a terminal, and a plain line now and then elsewhere.
//!
//! It counts the tables' size on the source, which the bytes that travel only approximate.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use pgbraid_core::text::{TableName, format_size, list, printable};

const LINE_EVERY: Duration = Duration::from_secs(10);
const TEMPLATE: &str =
    "{bar:24} {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}, {eta} left, {wide_msg}";

#[derive(Clone, Copy)]
pub enum Work {
    Copy,
    Comparison,
}

pub struct Meter {
    /// The verb for what is done.
    done: &'static str,
    bar: ProgressBar,
    tables: usize,
    state: Mutex<State>,
}

struct State {
    finished: usize,
    /// One entry for each load.
    under_way: Vec<String>,
    last_line: Instant,
}

/// The progress of one load. Dropping it counts the load as done.
pub struct Gauge<'a> {
    meter: &'a Meter,
    name: String,
    left: u64,
}

impl Meter {
    pub fn start(work: Work, bytes: u64, tables: usize) -> Self {
        let (doing, done) = match work {
            Work::Copy => ("copying", "copied"),
            Work::Comparison => ("comparing", "compared"),
        };
        tracing::info!("{doing} {tables} table(s), {}", format_size(bytes));
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar = super::log::bars().add(ProgressBar::new(bytes).with_style(style));
        Self {
            done,
            bar,
            tables,
            state: Mutex::new(State { finished: 0, under_way: Vec::new(), last_line: Instant::now() }),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn begin(&self, table: &TableName, bytes: u64) -> Gauge<'_> {
        let name = printable(&table.to_string());
        let mut state = self.state();
        state.under_way.push(name.clone());
        self.bar.set_message(self.summary(&state));
        Gauge { meter: self, name, left: bytes }
    }

    /// Some tables have to be read once more.
    pub fn extend(&self, bytes: u64) {
        self.bar.inc_length(bytes);
    }

    pub fn finish_tables(&self, count: usize) {
        self.state().finished += count;
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
        tracing::info!(
            "{} {} table(s) in {:.1} s",
            self.done,
            self.state().finished,
            self.bar.elapsed().as_secs_f64()
        );
    }

    fn summary(&self, state: &State) -> String {
        let names: std::collections::BTreeSet<&String> = state.under_way.iter().collect();
        format!("{}/{} tables, now {}", state.finished, self.tables, list(names))
    }

    fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        let mut state = self.state();
        if self.bar.is_hidden() && state.last_line.elapsed() >= LINE_EVERY {
            state.last_line = Instant::now();
            let [done, total, rate] =
                [self.bar.position(), self.bar.length().unwrap_or(0), self.bar.per_sec() as u64]
                    .map(format_size);
            tracing::info!(
                "{} {done} of {total}, {rate}/s, {} left, {}",
                self.done,
                HumanDuration(self.bar.eta()),
                self.summary(&state)
            );
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
        super::log::bars().remove(&self.bar);
    }
}

impl Gauge<'_> {
    pub fn add(&mut self, bytes: u64) {
        let bytes = bytes.min(self.left);
        self.left -= bytes;
        self.meter.advance(bytes);
    }
}

impl Drop for Gauge<'_> {
    fn drop(&mut self) {
        self.meter.bar.inc(self.left);
        let under_way = &mut self.meter.state().under_way;
        if let Some(at) = under_way.iter().position(|name| *name == self.name) {
            under_way.swap_remove(at);
        }
    }
}
