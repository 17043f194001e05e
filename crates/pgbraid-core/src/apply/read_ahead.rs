//! Divides a large step, so that idle writers can read its rows into the target's cache just before they are changed.
//!
//! One backend has to apply a transaction, and it waits for one disk read at a time. Reading ahead changes no row and
//! takes no row lock, so nothing depends on whether it happens.

use std::sync::Arc;
use std::time::Duration;

use super::change::{Row, Step, Verb};
use super::key_order::sort_by_key;
use crate::relation::{Locator, Table};

/// This many rows at the start of a step, the *probe*, are timed to find out whether the target has to read them from
/// its disk.
const PROBE_ROWS: usize = 128;
/// The time per row that suggests reads from the disk. A row that is in the cache takes about a fifth of this.
const DISK_TIME_PER_ROW: Duration = Duration::from_micros(50);
/// A large step is applied in *slices* of this many rows, and reading stays one slice ahead. The pages of two slices
/// have to fit even into a small cache.
const SLICE_ROWS: usize = 512;
/// One idle writer reads this many rows at a time. It takes no job meanwhile.
const TASK_ROWS: usize = 32;
/// The queue of read tasks has room for two slices. A task further back would run too late to help.
pub const QUEUED_READS: usize = 2 * SLICE_ROWS / TASK_ROWS;

/// Rows for an idle writer to read.
#[derive(Debug)]
pub struct ReadTask {
    pub table: Arc<Table>,
    pub rows: Vec<Row>,
}

/// Whether the step is large, and its rows are independent and can be found with no code of the table's owner.
pub fn is_worth_reading_ahead(step: &Step) -> bool {
    matches!(step, Step::Set { table, verb: Verb::Insert | Verb::Update | Verb::Delete, rows }
        if rows.len() >= SLICE_ROWS && matches!(table.locator, Locator::Unique(_)) && table.access.role().is_none())
}

/// Divides a step that [`is_worth_reading_ahead`] into a probe and the rest.
pub fn split_probe(step: Step) -> [Step; 2] {
    let Step::Set { table, verb, mut rows } = step else { unreachable!("only a set of rows is read ahead") };
    let probe = Step::Set { table: Arc::clone(&table), verb, rows: rows.drain(..PROBE_ROWS).collect() };
    [probe, Step::Set { table, verb, rows }]
}

/// Whether a probe has waited for the disk. It must both be slow and miss shared buffers: a busy CPU is slow too, and a
/// missed page may come from the kernel's cache.
pub fn is_probe_slow(pages_read: i32, time: Duration) -> bool {
    pages_read >= PROBE_ROWS as i32 / 8 && time > PROBE_ROWS as u32 * DISK_TIME_PER_ROW
}

/// Divides a set of rows into slices, each with the tasks that read its rows.
pub fn slices(step: Step) -> Vec<(Step, Vec<ReadTask>)> {
    let Step::Set { table, verb, mut rows } = step else { unreachable!("only a set of rows is read ahead") };
    sort_by_key(&table, verb, &mut rows);
    let task = |rows: &[Row]| ReadTask { table: Arc::clone(&table), rows: rows.to_vec() };
    let slice = |rows: &[Row]| {
        (
            Step::Set { table: Arc::clone(&table), verb, rows: rows.to_vec() },
            rows.chunks(TASK_ROWS).map(task).collect(),
        )
    };
    rows.chunks(SLICE_ROWS).map(slice).collect()
}
