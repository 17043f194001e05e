//! The spool file of one streamed transaction, and the index in memory that is needed to read it.
//!
//! A record has a header of four numbers (its subtransaction, its subject, and the lengths of two tuples) and then the
//! tuples. The subject is an index into a list in memory, so a change keeps the binding that it was parsed with. No
//! other process ever reads a record.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};

use super::{Spool, SpoolError};
use crate::Lsn;
use crate::apply::change::{Change, Effect, Row};
use crate::protocol::{Tuple, Xid};
use crate::relation::Table;

const HEADER: usize = 16;
/// In place of a length: the change has no such tuple.
const NO_TUPLE: u32 = u32::MAX;
/// In place of the old tuple's length: it is the new tuple.
const SAME_TUPLE: u32 = u32::MAX - 1;
/// In place of a subtransaction: the top-level transaction.
const TOP: Xid = 0;
/// The memory for one subtransaction or subject.
const INDEX_ENTRY_BYTES: usize = 40;

#[derive(Debug)]
enum RecordSubject {
    Table(Arc<Table>),
    /// A change that has no row.
    Other(Effect),
}

#[derive(Debug, Default)]
pub(super) struct ChangesFile {
    length: u64,
    subjects: Vec<RecordSubject>,
    /// The index in `subjects` for each binding's id.
    bindings: HashMap<u32, u32>,
    /// Each subtransaction with the offset of its first change, in that order.
    subxids: Vec<(Xid, u64)>,
    /// Each subtransaction's index in `subxids`.
    places: HashMap<Xid, u32>,
    omitted: HashSet<Xid>,
}

impl ChangesFile {
    pub(super) fn length(&self) -> u64 {
        self.length
    }

    pub(super) fn uses(&self, target_oid: u32) -> bool {
        let is_target = |table: &Arc<Table>| table.oid == target_oid;
        self.subjects.iter().any(|subject| match subject {
            RecordSubject::Table(table) => is_target(table),
            RecordSubject::Other(Effect::Truncate(truncate)) => truncate.tables.iter().any(is_target),
            RecordSubject::Other(_) => false,
        })
    }

    pub(super) fn index_bytes(&self) -> usize {
        (self.subxids.len() + self.subjects.len()) * INDEX_ENTRY_BYTES
    }

    /// Adds the header of a change's record to `block`, which must hold all the records that are not in the file yet.
    /// Returns the tuples that have to follow it.
    pub(super) fn encode<'a>(
        &mut self,
        subxid: Option<Xid>,
        effect: &'a Effect,
        block: &mut Vec<u8>,
    ) -> [Option<&'a Tuple>; 2] {
        if let Some(subxid) = subxid {
            self.places.entry(subxid).or_insert_with(|| {
                self.subxids.push((subxid, self.length + block.len() as u64));
                self.subxids.len() as u32 - 1
            });
        }
        let mut add = |subject| {
            self.subjects.push(subject);
            self.subjects.len() as u32 - 1
        };
        let (subject, old, new) = match effect {
            Effect::Row(table, Row { old, new }) => {
                let subject = self
                    .bindings
                    .entry(table.id)
                    .or_insert_with(|| add(RecordSubject::Table(Arc::clone(table))));
                (*subject, old.as_ref(), new.as_ref())
            }
            other => (add(RecordSubject::Other(other.clone())), None, None),
        };
        let is_same = old.zip(new).is_some_and(|(old, new)| old.is(new));
        let length = |tuple: Option<&Tuple>| tuple.map_or(NO_TUPLE, |tuple| tuple.as_bytes().len() as u32);
        for number in
            [subxid.unwrap_or(TOP), subject, if is_same { SAME_TUPLE } else { length(old) }, length(new)]
        {
            block.extend_from_slice(&number.to_ne_bytes());
        }
        [old.filter(|_| !is_same), new]
    }

    pub(super) fn append(&mut self, xid: Xid, block: &[u8], spool: &mut dyn Spool) -> Result<(), SpoolError> {
        spool.write(xid, self.length, block)?;
        self.length += block.len() as u64;
        Ok(())
    }

    /// Forgets every record from a subtransaction's first change on, and returns the new length.
    ///
    /// All those changes were made inside that subtransaction, or inside a parent that is rolled back with it.
    pub(super) fn cut_at(&mut self, subxid: Xid) -> Option<u64> {
        let place = *self.places.get(&subxid)? as usize;
        self.length = self.subxids[place].1;
        for (later, _) in self.subxids.drain(place..) {
            self.places.remove(&later);
        }
        Some(self.length)
    }

    pub(super) fn subxids(&self) -> Vec<Xid> {
        self.subxids.iter().map(|&(subxid, _)| subxid).collect()
    }

    /// The first offset at or after `offset` at which a subtransaction starts.
    pub(super) fn next_subxact_start(&self, offset: u64) -> Option<u64> {
        self.subxids.get(self.subxids.partition_point(|&(_, start)| start < offset)).map(|&(_, start)| start)
    }

    /// Makes later reads skip these subtransactions. Returns the offset of their first change.
    pub(super) fn omit(&mut self, subxids: &[Xid]) -> Option<u64> {
        self.omitted.extend(subxids);
        let first = subxids.iter().filter_map(|subxid| self.places.get(subxid)).min()?;
        Some(self.subxids[*first as usize].1)
    }

    /// Reads about `max_bytes` of changes from the start of `range`, and returns also the offset after them.
    pub(super) fn read(
        &self,
        xid: Xid,
        range: Range<u64>,
        max_bytes: usize,
        commit: Lsn,
        spool: &mut dyn Spool,
    ) -> Result<(Vec<Change>, u64), SpoolError> {
        let (mut changes, mut bytes, mut offset) = (Vec::new(), 0, range.start);
        let (mut rest, mut bindings) = (Bytes::new(), BindingChanges::default());
        while offset < range.end && bytes < max_bytes {
            let needed = rest.first_chunk().map_or(HEADER, |header| Header::decode(header).record_length());
            let Some(header) = rest.first_chunk().filter(|_| rest.len() >= needed).map(Header::decode) else {
                let left = range.end - offset;
                if needed as u64 > left {
                    return Err(damaged());
                }
                let mut block =
                    vec![0; left.min(needed.max(super::BLOCK.min(max_bytes / 4)) as u64) as usize];
                spool.read(xid, offset, &mut block)?;
                rest = block.into();
                continue;
            };
            let record = rest.split_to(needed);
            offset += needed as u64;
            if !self.omitted.is_empty() && self.omitted.contains(&header.subxid) {
                bytes += needed;
                continue;
            }
            let (effect, is_rebound) = match self.subjects.get(header.subject as usize).ok_or_else(damaged)? {
                RecordSubject::Table(table) => {
                    (Effect::Row(Arc::clone(table), header.row(record)), bindings.changes_to(table))
                }
                RecordSubject::Other(effect) => (effect.clone(), false),
            };
            // A barrier gets a statement of its own, so a huge row is not copied into an array.
            let barrier = is_rebound || effect.is_barrier() || needed > max_bytes;
            let change = Change { commit, time: 0, barrier, effect };
            bytes += change.size();
            changes.push(change);
        }
        Ok((changes, offset))
    }
}

fn damaged() -> SpoolError {
    "its spool file is damaged".into()
}

/// Notices when a target table is used under another binding, since changes under two bindings must not be mixed.
#[derive(Default)]
struct BindingChanges {
    last: Option<u32>,
    by_oid: HashMap<u32, u32>,
}

impl BindingChanges {
    fn changes_to(&mut self, table: &Table) -> bool {
        self.last.replace(table.id) != Some(table.id)
            && self.by_oid.insert(table.oid, table.id).is_some_and(|previous| previous != table.id)
    }
}

struct Header {
    subxid: Xid,
    subject: u32,
    old: u32,
    new: u32,
}

impl Header {
    fn decode(bytes: &[u8; HEADER]) -> Self {
        let number = |at: usize| u32::from_ne_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]]);
        Self { subxid: number(0), subject: number(4), old: number(8), new: number(12) }
    }

    fn lengths(&self) -> [Option<usize>; 2] {
        [self.old, self.new].map(|length| (length < SAME_TUPLE).then_some(length as usize))
    }

    fn record_length(&self) -> usize {
        HEADER + self.lengths().into_iter().flatten().sum::<usize>()
    }

    fn row(&self, record: Bytes) -> Row {
        let mut start = HEADER;
        let [old, new] = self.lengths().map(|length| {
            let end = start + length?;
            Some(Tuple::from_bytes(record.slice(std::mem::replace(&mut start, end)..end)))
        });
        Row { old: if self.old == SAME_TUPLE { new.clone() } else { old }, new }
    }
}
