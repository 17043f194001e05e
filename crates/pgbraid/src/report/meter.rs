//! Shows the progress of a copy or a comparison: as a bar on a terminal, and otherwise as an occasional log line.
//!
//! The total is the tables' size on the source, which the transferred bytes only approximate.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use parking_lot::Mutex;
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
    /// "copied" or "compared".
    done: &'static str,
    bar: ProgressBar,
    tables: usize,
    state: Mutex<State>,
}

struct State {
    finished: usize,
    /// The table of each [`Gauge`]. A table that is read in several page ranges is listed several times.
    in_progress: Vec<String>,
    last_line: Instant,
}

/// The progress of one table or page range. Dropping the gauge counts its remaining bytes as done.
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
        let state = State { finished: 0, in_progress: Vec::new(), last_line: Instant::now() };
        Self { done, bar, tables, state: Mutex::new(state) }
    }

    pub fn begin(&self, table: &TableName, bytes: u64) -> Gauge<'_> {
        let name = printable(&table.to_string());
        let mut state = self.state.lock();
        state.in_progress.push(name.clone());
        self.bar.set_message(self.summary(&state));
        Gauge { meter: self, name, left: bytes }
    }

    /// Adds to the total, for tables that have to be read again.
    pub fn extend(&self, bytes: u64) {
        self.bar.inc_length(bytes);
    }

    pub fn finish_tables(&self, count: usize) {
        self.state.lock().finished += count;
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
        let (tables, seconds) = (self.state.lock().finished, self.bar.elapsed().as_secs_f64());
        tracing::info!("{} {tables} table(s) in {seconds:.1} s", self.done);
    }

    fn summary(&self, state: &State) -> String {
        let names: std::collections::BTreeSet<&String> = state.in_progress.iter().collect();
        format!("{}/{} tables, now {}", state.finished, self.tables, list(names))
    }

    fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        let mut state = self.state.lock();
        if self.bar.is_hidden() && state.last_line.elapsed() >= LINE_EVERY {
            state.last_line = Instant::now();
            let (bar, verb, summary) = (&self.bar, self.done, self.summary(&state));
            let [done, total, rate] =
                [bar.position(), bar.length().unwrap_or(0), bar.per_sec() as u64].map(format_size);
            tracing::info!(
                "{verb} {done} of {total}, {rate}/s, {} left, {summary}",
                HumanDuration(bar.eta())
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
        let in_progress = &mut self.meter.state.lock().in_progress;
        if let Some(at) = in_progress.iter().position(|name| *name == self.name) {
            in_progress.swap_remove(at);
        }
    }
}
