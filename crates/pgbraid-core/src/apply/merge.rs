//! Last write wins, for the tables of a group.
//!
//! Each key is a register that holds a row or nothing, with the commit time and node of its last
//! write: its *stamp*. A change is therefore reduced to what it leaves under each key, whatever the
//! target had there, and a key change is two writes. That makes the order of arrival irrelevant.
//!
//! One node's writes to a key have rising times, so of those in a batch only the last matters. Unlike
//! in `collapse`, a row that comes and goes is still a write: it must outrank another node's older row.

use std::sync::Arc;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::change::Write;
use super::change::{Change, Effect, Row, Step, Verb};
use super::collapse::Work;
use crate::protocol::Tuple;
use crate::relation::Table;

/// What the target holds under a write's key, once that is locked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Finding {
    /// A later write.
    Later,
    /// An earlier row.
    Row,
    /// No row, and no later write.
    Nothing,
}

/// The writes that a change makes, in order.
pub fn writes(change: &Change) -> impl Iterator<Item = Write> {
    let write = |key: &Tuple, new: Option<&Tuple>, replaces| Write {
        row: Row { old: Some(key.clone()), new: new.cloned() },
        replaces,
        time: change.time,
        commit: change.commit,
    };
    let both = match &change.effect {
        Effect::Row(table, Row { old: Some(old), new: Some(new) }) if table.same_key(old, new) => {
            [Some(write(new, Some(new), true)), None]
        }
        Effect::Row(_, Row { old, new }) => [
            old.as_ref().map(|old| write(old, None, true)),
            new.as_ref().map(|new| write(new, Some(new), false)),
        ],
        _ => [None, None],
    };
    both.into_iter().flatten()
}

/// Adds the last write to each key to `work`. The other arguments are those of [`super::collapse::collapse`].
pub fn last_writes(
    table: &Arc<Table>,
    changes: &[&Change],
    rewrite: bool,
    mut touch: impl FnMut(u64) -> bool,
    work: &mut Work,
) {
    let mut index = HashTable::<(u64, bool, usize)>::with_capacity(changes.len().min(4096));
    let mut lists: [Vec<Write>; 2] = Default::default();
    for write in changes.iter().copied().flat_map(writes) {
        let hash = table.hash_key(write.row.keyed());
        let is_same = |&(known, is_late, at): &(u64, bool, usize)| {
            known == hash && table.same_key(lists[usize::from(is_late)][at].row.keyed(), write.row.keyed())
        };
        match index.entry(hash, is_same, |&(known, ..)| known) {
            Entry::Occupied(entry) => {
                let &(_, is_late, at) = entry.get();
                let earlier = &mut lists[usize::from(is_late)][at];
                *earlier = Write { replaces: earlier.replaces, ..write };
            }
            Entry::Vacant(entry) => {
                let is_late = touch(hash);
                entry.insert((hash, is_late, lists[usize::from(is_late)].len()));
                lists[usize::from(is_late)].push(write);
            }
        }
    }
    for (steps, writes) in [&mut work.early, &mut work.tail].into_iter().zip(lists) {
        steps.extend((!writes.is_empty()).then(|| Step::Merge { table: Arc::clone(table), writes, rewrite }));
    }
}

/// The rows for each verb that give the keys their new state, in the order in which to apply them.
pub fn winners<'a>(
    found: impl Iterator<Item = (&'a Write, Finding)>,
    rewrite: bool,
) -> [(Verb, Vec<Row>); 4] {
    let replace = if rewrite { Verb::Rewrite } else { Verb::Update };
    let mut sets = [Verb::Absent, Verb::Delete, replace, Verb::Insert].map(|verb| (verb, Vec::new()));
    for (Write { row, .. }, finding) in found {
        match (finding, &row.new) {
            (Finding::Later, _) => {}
            (Finding::Nothing, None) => sets[0].1.push(row.clone()),
            (Finding::Row, None) => sets[1].1.push(row.clone()),
            (Finding::Row, Some(_)) => sets[2].1.push(row.clone()),
            (Finding::Nothing, Some(_)) => sets[3].1.push(Row { old: None, new: row.new.clone() }),
        }
    }
    sets
}
