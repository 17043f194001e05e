//! Reduces the changes of one table to one net change per row.
//!
//! If the steps succeed, the changes would have succeeded one by one, as far as keys go, and left the same rows. Three
//! cases break the obvious "keep the last version":
//!
//! * `pgoutput` omits a TOASTed value that an update left unchanged, so each column keeps the latest value actually
//!   sent.
//! * Rows are followed through key changes, so the target's own columns stay with their row. Two rows that swap keys
//!   cannot be updated in any order, and are rewritten together.
//! * A row that is inserted and deleted again leaves no change. But the insert would have collided with a row that only
//!   the target has, so a step checks that the key is absent.
//!
//! A history that makes no sense for a unique key, such as two inserts, is not collapsed.

use std::sync::Arc;

use hashbrown::HashTable;

use super::change::{Change, Effect, Row, Step, Verb, Work};
use super::last_write::last_writes;
use crate::protocol::{Cell, Tuple};
use crate::relation::{Locator, Strategy, Table};

/// One key, and what the batch knows about it.
struct KeyEntry<'a> {
    hash: u64,
    key: &'a Tuple,
    /// The row that has the key now. Equal rows are chained through `NetRow::next_equal`.
    occupant: Option<usize>,
    /// The batch began by giving the key to a row, so no row may have had it before.
    was_free: bool,
    /// The number of rows that had the key before the batch, and that still exist under another key.
    moved_away: u32,
    /// An update has changed a row's key from or to this one.
    moved: bool,
    /// An uncommitted earlier batch touches the key.
    late: bool,
}

/// One row, followed through the batch.
struct NetRow<'a> {
    /// If the row existed before the batch: the tuple that finds it, and the entry of its key then.
    original: Option<(&'a Tuple, usize)>,
    /// The newest version, unless the row is deleted.
    latest: Option<Version<'a>>,
    entry: usize,
    next_equal: Option<usize>,
}

#[derive(Clone, Copy)]
struct Version<'a> {
    tuple: &'a Tuple,
    /// The index of the previous version in `Collapser::older`, if this one has unchanged columns.
    older: Option<usize>,
}

/// The net changes of one table so far.
struct Collapser<'a, D> {
    table: &'a Table,
    unique: bool,
    index: HashTable<usize>,
    entries: Vec<KeyEntry<'a>>,
    rows: Vec<NetRow<'a>>,
    older: Vec<Version<'a>>,
    touch: D,
}

struct Irregular;

#[derive(Debug, PartialEq, Eq)]
pub enum Collapsed {
    /// Every key that the changes touch was passed to `touch`.
    ByKey,
    /// The changes stay in source order, and not every key was passed to `touch`.
    Not,
}

/// Adds the steps for one table's changes to `work`.
///
/// `touch` is called once with each key's hash, and returns whether an uncommitted earlier batch has that key too. With
/// `rewrite`, all updates become one step in which rows may swap any unique value.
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
        if table.stamps.is_some() {
            last_writes(table, changes, rewrite, touch, work);
            return Collapsed::ByKey;
        }
        if table.locator == Locator::Nothing {
            let rows = rows.cloned().collect();
            work.early.push(Step::Set { table: Arc::clone(table), verb: Verb::Insert, rows });
            return Collapsed::ByKey;
        }
        let mut net = Collapser {
            table,
            unique: matches!(table.locator, Locator::Unique(_)),
            index: HashTable::with_capacity(changes.len().min(4096)),
            entries: Vec::new(),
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

impl<'a, D: FnMut(u64) -> bool> Collapser<'a, D> {
    /// The index of the entry for a row's key, and whether that entry is new.
    fn entry(&mut self, key: &'a Tuple) -> (usize, bool) {
        let (hash, entries) = (self.table.hash_key(key), &self.entries);
        if let Some(&at) =
            self.index.find(hash, |&at| entries[at].hash == hash && self.table.same_key(entries[at].key, key))
        {
            return (at, false);
        }
        let at = entries.len();
        self.index.insert_unique(hash, at, |&at| entries[at].hash);
        let late = (self.touch)(hash);
        let entry =
            KeyEntry { hash, key, occupant: None, was_free: false, moved_away: 0, moved: false, late };
        self.entries.push(entry);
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
        let from = self.rows[row].entry;
        let to = match &change.old {
            Some(old) if self.table.same_key(old, new) => from,
            old => {
                let (to, is_new) = self.entry(new);
                self.entries[to].was_free |= is_new;
                if old.is_some() {
                    self.entries[from].moved = true;
                    self.entries[to].moved = true;
                }
                to
            }
        };
        let next_equal = self.entries[to].occupant.replace(row);
        if self.unique && next_equal.is_some() {
            return Err(Irregular);
        }
        let older = self.rows[row].latest.filter(|_| new.is_partial()).map(|previous| {
            self.older.push(previous);
            self.older.len() - 1
        });
        let row = &mut self.rows[row];
        (row.latest, row.entry, row.next_equal) = (Some(Version { tuple: new, older }), to, next_equal);
        Ok(())
    }

    /// Finds the row that has this key, and frees the key.
    fn take(&mut self, old: &'a Tuple) -> Result<usize, Irregular> {
        let (entry, is_new) = self.entry(old);
        let Some(row) = self.entries[entry].occupant else {
            if self.unique && !is_new {
                return Err(Irregular);
            }
            return Ok(self.add_row(Some((old, entry)), entry));
        };
        // With FULL identity the source may hold two rows with the target's key, as in the swap of a deferrable key.
        let agrees = |(sent, known): (Cell<'_>, Cell<'_>)| sent == known || known == Cell::Unchanged;
        let latest = self.rows[row].latest.ok_or(Irregular)?.tuple;
        if self.unique && self.table.full && !old.cells().zip(latest.cells()).all(agrees) {
            return Err(Irregular);
        }
        self.entries[entry].occupant = self.rows[row].next_equal;
        Ok(row)
    }

    fn add_row(&mut self, original: Option<(&'a Tuple, usize)>, entry: usize) -> usize {
        self.rows.push(NetRow { original, latest: None, entry, next_equal: None });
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
        // The key that a row had before the batch, if the row now has another.
        let left = |row: &NetRow<'_>| {
            row.original.map(|(_, from)| from).filter(|&from| row.latest.is_some() && from != row.entry)
        };
        for from in self.rows.iter().filter_map(left) {
            self.entries[from].moved_away += 1;
        }
        let swaps_keys =
            self.rows.iter().any(|row| left(row).is_some() && self.entries[row.entry].moved_away > 0);
        // Key changes link rows in chains, so they all wait if one of them must.
        let moves_wait = self.entries.iter().any(|entry| entry.moved && entry.late);
        let waits = |entry: &KeyEntry<'_>| usize::from(entry.late || (entry.moved && moves_wait));

        const VERBS: [Verb; 5] = [Verb::Absent, Verb::Delete, Verb::Update, Verb::Rewrite, Verb::Insert];
        let mut sets: [[Vec<Row>; VERBS.len()]; 2] = Default::default();
        for entry in
            self.entries.iter().filter(|entry| self.unique && entry.was_free && entry.occupant.is_none())
        {
            sets[waits(entry)][Verb::Absent as usize].push(Row { old: Some(entry.key.clone()), new: None });
        }
        for row in &self.rows {
            let verb = match (row.original, row.latest) {
                (None, None) => continue,
                (None, Some(_)) => Verb::Insert,
                (Some(_), None) => Verb::Delete,
                (Some(_), Some(_)) if rewrite || (swaps_keys && left(row).is_some()) => Verb::Rewrite,
                (Some(_), Some(_)) => Verb::Update,
            };
            let net = Row {
                old: row.original.map(|(old, _)| old.clone()),
                new: row.latest.map(|new| self.merged(new)),
            };
            sets[waits(&self.entries[row.entry])][verb as usize].push(net);
        }
        for (steps, sets) in [&mut work.early, &mut work.tail].into_iter().zip(sets) {
            let filled = VERBS.into_iter().zip(sets).filter(|(_, rows)| !rows.is_empty());
            steps.extend(filled.map(|(verb, rows)| Step::Set { table: Arc::clone(table), verb, rows }));
        }
    }
}
