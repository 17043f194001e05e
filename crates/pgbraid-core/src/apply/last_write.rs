//! Reduces the changes of a group's table to writes, of which the last one wins.
//!
//! Each key has a row or no row, and a *stamp*: the commit time and node of its last write. A change is reduced to the
//! state in which it leaves each key, whatever the target had there. So a change of a key is two writes. That makes the
//! order of arrival irrelevant.
//!
//! One node's writes to a key have rising times, so only the last of them in a batch matters. Unlike in `collapse`, a
//! row that is inserted and deleted again still counts as a write, because it must win over another node's older row.

use std::sync::Arc;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::change::{Change, Effect, Row, Step, Verb, Work, Write};
use crate::protocol::Tuple;
use crate::relation::Table;

/// What the target holds under a write's key, once the key is locked: a later write, an earlier row, or neither.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyState {
    Later,
    Row,
    Nothing,
}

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

/// Adds the last write to each key to `work`. The other arguments are those of `collapse`.
pub fn last_writes(
    table: &Arc<Table>,
    changes: &[&Change],
    rewrite: bool,
    mut touch: impl FnMut(u64) -> bool,
    work: &mut Work,
) {
    // For each key: its hash, which of the two lists (early or tail) has its write, and the index there.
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

/// Sorts the writes that win by the verb that they need, in the order in which to apply them.
pub fn winners<'a>(
    found: impl Iterator<Item = (&'a Write, KeyState)>,
    rewrite: bool,
) -> [(Verb, Vec<Row>); 4] {
    let replace = if rewrite { Verb::Rewrite } else { Verb::Update };
    let mut sets = [Verb::Absent, Verb::Delete, replace, Verb::Insert].map(|verb| (verb, Vec::new()));
    for (Write { row, .. }, state) in found {
        match (state, &row.new) {
            (KeyState::Later, _) => {}
            (KeyState::Nothing, None) => sets[0].1.push(row.clone()),
            (KeyState::Row, None) => sets[1].1.push(row.clone()),
            (KeyState::Row, Some(_)) => sets[2].1.push(row.clone()),
            (KeyState::Nothing, Some(_)) => sets[3].1.push(Row { old: None, new: row.new.clone() }),
        }
    }
    sets
}
