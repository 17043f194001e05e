//! Reduces the changes of one table to one net change per row.
//!
//! The contract: if the steps succeed, the changes would have succeeded one by one, as far as
//! keys go, and left the same rows. Three cases break the obvious "keep the last version":
//!
//! * `pgoutput` omits a TOASTed value that an update left unchanged, so each column keeps the
//!   latest value actually sent.
//! * Rows are followed through key changes, so the target's own columns stay with their row. Two
//!   rows that trade keys cannot be updated in any order, and are rewritten together.
//! * A key that comes and goes leaves no change, but would have collided with a row that only the
//!   target has, so its absence is checked.
//!
//! A history that makes no sense for a unique key, such as two inserts, is not collapsed.

use std::sync::Arc;

use hashbrown::HashTable;

use super::change::{Change, Effect, Row, Step, Verb};
use crate::protocol::{Cell, Tuple};
use crate::relation::{Locator, Strategy, Table};

/// A table's work, divided by whether it must wait for earlier batches to commit.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Work {
    /// Steps on rows that no uncommitted earlier batch touches.
    pub early: Vec<Step>,
    /// The rest.
    pub tail: Vec<Step>,
}

/// One key, and what the batch knows about it.
struct Slot<'a> {
    hash: u64,
    key: &'a Tuple,
    /// The row that has the key now. Equal rows are chained through `NetRow::twin`.
    occupant: Option<usize>,
    /// The batch began by giving the key to a row, so no row may have had it before.
    was_free: bool,
    /// A row that had the key before the batch still exists, under another key.
    left_by: u32,
    /// A key change touched it.
    moved: bool,
    late: bool,
}

/// One row, followed through the batch.
struct NetRow<'a> {
    /// How to find it, and under which key, if it existed before the batch.
    origin: Option<(&'a Tuple, usize)>,
    /// Its newest version, unless it is deleted.
    latest: Option<Version<'a>>,
    slot: usize,
    twin: Option<usize>,
}

#[derive(Clone, Copy)]
struct Version<'a> {
    tuple: &'a Tuple,
    /// The place of the previous version in `Net::older`, if this one has unchanged columns.
    older: Option<usize>,
}

struct Net<'a, D> {
    table: &'a Table,
    unique: bool,
    index: HashTable<usize>,
    slots: Vec<Slot<'a>>,
    rows: Vec<NetRow<'a>>,
    older: Vec<Version<'a>>,
    touch: D,
}

/// The history cannot be collapsed.
struct Irregular;

/// What became of a table's changes.
#[derive(Debug, PartialEq, Eq)]
pub enum Collapsed {
    /// Every key that they touch was passed to `touch`.
    ByKey,
    /// They stay in source order, and not every key was passed to `touch`.
    Not,
}

/// Adds the steps for one table's changes to `work`.
///
/// `touch` is told each key's hash once, and answers whether an uncommitted earlier batch has it too.
/// With `rewrite`, all updates become one step in which rows may trade any unique value.
pub fn collapse(
    table: &Arc<Table>,
    changes: &[&Change],
    rewrite: bool,
    touch: impl FnMut(u64) -> bool,
    work: &mut Work,
) -> Collapsed {
    let rows = changes.iter().filter_map(|change| match &change.effect {
        Effect::Row(_, row) => Some(row),
        _ => None,
    });
    if table.strategy == Strategy::SetBased {
        if table.locator == Locator::Nothing {
            work.early.push(Step::Set {
                table: Arc::clone(table),
                verb: Verb::Insert,
                rows: rows.cloned().collect(),
            });
            return Collapsed::ByKey;
        }
        let mut net = Net {
            table,
            unique: matches!(table.locator, Locator::Unique(_)),
            index: HashTable::with_capacity(changes.len().min(4096)),
            slots: Vec::new(),
            rows: Vec::new(),
            older: Vec::new(),
            touch,
        };
        if rows.into_iter().try_for_each(|row| net.apply(row)).is_ok() {
            net.finish(table, rewrite, work);
            return Collapsed::ByKey;
        }
    }
    work.tail.push(Step::InOrder(changes.iter().copied().cloned().collect()));
    Collapsed::Not
}

impl<'a, D: FnMut(u64) -> bool> Net<'a, D> {
    /// The slot for a row's key, and whether the batch has not seen that key before.
    fn slot(&mut self, key: &'a Tuple) -> (usize, bool) {
        let (hash, slots) = (self.table.hash_key(key), &self.slots);
        if let Some(&at) =
            self.index.find(hash, |&at| slots[at].hash == hash && self.table.same_key(slots[at].key, key))
        {
            return (at, false);
        }
        let at = slots.len();
        self.index.insert_unique(hash, at, |&at| slots[at].hash);
        let late = (self.touch)(hash);
        self.slots.push(Slot { hash, key, occupant: None, was_free: false, left_by: 0, moved: false, late });
        (at, true)
    }

    fn apply(&mut self, change: &'a Row) -> Result<(), Irregular> {
        let row = match &change.old {
            Some(old) => self.take(old)?,
            None => self.add_row(None, 0),
        };
        let Some(new) = &change.new else {
            self.rows[row].latest = None;
            return Ok(());
        };
        let from = self.rows[row].slot;
        let to = match &change.old {
            Some(old) if self.table.same_key(old, new) => from,
            old => {
                let (to, fresh) = self.slot(new);
                self.slots[to].was_free |= fresh;
                if old.is_some() {
                    self.slots[from].moved = true;
                    self.slots[to].moved = true;
                }
                to
            }
        };
        let twin = self.slots[to].occupant.replace(row);
        if self.unique && twin.is_some() {
            return Err(Irregular);
        }
        let older = self.rows[row].latest.filter(|_| new.is_partial()).map(|previous| {
            self.older.push(previous);
            self.older.len() - 1
        });
        let row = &mut self.rows[row];
        (row.latest, row.slot, row.twin) = (Some(Version { tuple: new, older }), to, twin);
        Ok(())
    }

    /// Finds the row that has this key, and frees the key.
    fn take(&mut self, old: &'a Tuple) -> Result<usize, Irregular> {
        let (slot, fresh) = self.slot(old);
        let Some(row) = self.slots[slot].occupant else {
            return if fresh || !self.unique {
                Ok(self.add_row(Some((old, slot)), slot))
            } else {
                Err(Irregular)
            };
        };
        // Under FULL the source may hold two rows with the target's key, as in the swap of a deferrable key.
        let agrees = |(sent, known): (Cell<'_>, Cell<'_>)| sent == known || known == Cell::Unchanged;
        let latest = self.rows[row].latest.ok_or(Irregular)?.tuple;
        if self.unique && self.table.full && !old.cells().zip(latest.cells()).all(agrees) {
            return Err(Irregular);
        }
        self.slots[slot].occupant = self.rows[row].twin;
        Ok(row)
    }

    fn add_row(&mut self, origin: Option<(&'a Tuple, usize)>, slot: usize) -> usize {
        self.rows.push(NetRow { origin, latest: None, slot, twin: None });
        self.rows.len() - 1
    }

    /// The newest value sent for each column.
    fn merged(&self, mut version: Version<'a>) -> Tuple {
        if version.older.is_none() {
            return version.tuple.clone();
        }
        let mut cells: Vec<Cell<'_>> = version.tuple.cells().collect();
        while let Some(older) = version.older {
            version = self.older[older];
            let unchanged =
                cells.iter_mut().zip(version.tuple.cells()).filter(|(cell, _)| **cell == Cell::Unchanged);
            unchanged.for_each(|(cell, older)| *cell = older);
        }
        Tuple::new(cells, self.table.format)
    }

    fn finish(mut self, table: &Arc<Table>, rewrite: bool, work: &mut Work) {
        let left = |row: &NetRow<'_>| {
            row.origin.map(|(_, from)| from).filter(|&from| row.latest.is_some() && from != row.slot)
        };
        for from in self.rows.iter().filter_map(left) {
            self.slots[from].left_by += 1;
        }
        let tangled = self.rows.iter().any(|row| left(row).is_some() && self.slots[row.slot].left_by > 0);
        // Key changes link rows in chains, so they all wait if one of them must.
        let moves_wait = self.slots.iter().any(|slot| slot.moved && slot.late);
        let waits = |slot: &Slot<'_>| usize::from(slot.late || (slot.moved && moves_wait));

        const VERBS: [Verb; 5] = [Verb::Absent, Verb::Delete, Verb::Update, Verb::Rewrite, Verb::Insert];
        let mut sets: [[Vec<Row>; VERBS.len()]; 2] = Default::default();
        for slot in self.slots.iter().filter(|slot| self.unique && slot.was_free && slot.occupant.is_none()) {
            sets[waits(slot)][Verb::Absent as usize].push(Row { old: Some(slot.key.clone()), new: None });
        }
        for row in &self.rows {
            let verb = match (row.origin, row.latest) {
                (None, None) => continue,
                (None, Some(_)) => Verb::Insert,
                (Some(_), None) => Verb::Delete,
                (Some(_), Some(_)) if rewrite || (tangled && left(row).is_some()) => Verb::Rewrite,
                (Some(_), Some(_)) => Verb::Update,
            };
            let net = Row {
                old: row.origin.map(|(old, _)| old.clone()),
                new: row.latest.map(|new| self.merged(new)),
            };
            sets[waits(&self.slots[row.slot])][verb as usize].push(net);
        }
        for (steps, sets) in [&mut work.early, &mut work.tail].into_iter().zip(sets) {
            let filled = VERBS.into_iter().zip(sets).filter(|(_, rows)| !rows.is_empty());
            steps.extend(filled.map(|(verb, rows)| Step::Set { table: Arc::clone(table), verb, rows }));
        }
    }
}
