//! A target with locks, unique checks, savepoints, prepared transactions, and commits that a crash can undo.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use pgbraid_core::Lsn;
use pgbraid_core::apply::{Effect, Step, Verb};
use pgbraid_core::protocol::{Cell, Format, Tuple, Xid};
use pgbraid_core::relation::Table;

use crate::schema::{COMMAND_KEY, FULL, Row, State, clash, commands_table, is_deleted_later};
use crate::wire::commit_time;

#[derive(Debug, Clone)]
pub enum Work {
    Absent(Tuple),
    /// Deletes the row and holds it for a later `Put`.
    Take(Tuple),
    /// Inserts the row, with its unchanged values from the oldest row held.
    Put(Tuple),
    Delete(Tuple),
    /// Deletes the row if there is one.
    Remove(Tuple),
    Insert(Tuple),
    Truncate,
}

/// The smallest thing that can wait or fail.
#[derive(Debug, Clone)]
pub struct Operation {
    pub table: Arc<Table>,
    /// Known only for a statement about one change.
    pub commit: Option<Lsn>,
    work: Work,
}

pub enum Snag {
    WaitsFor(usize),
    Clash,
    Missing,
}

/// A version of a row. Its writers are open transactions.
#[derive(Clone)]
struct Version {
    table: usize,
    row: Row,
    inserted_by: Option<usize>,
    deleted_by: Option<usize>,
    /// How many savepoints each of them had set.
    depths: [usize; 2],
}

/// A transaction is known by its writer's number, or by this plus its xid once it is prepared.
pub const PREPARED: usize = 100;

#[derive(Clone)]
pub struct Target {
    versions: Vec<Version>,
    held: Vec<VecDeque<Row>>,
    savepoints: Vec<usize>,
    /// A transaction, a table that it uses, and whether no other may.
    locks: Vec<(usize, usize, bool)>,
    pub prepared: Vec<Xid>,
}

/// A server is free to take the rows of one statement in any order.
pub fn operations(steps: &[Step], rng: &mut Rng) -> VecDeque<Operation> {
    let mut all = VecDeque::new();
    let mut add = |table: &Arc<Table>, commit, work| {
        all.push_back(Operation { table: Arc::clone(table), commit, work })
    };
    let works = |row: &pgbraid_core::apply::Row| match (row.old.clone(), row.new.clone()) {
        (Some(old), Some(new)) => vec![Work::Take(old), Work::Put(new)],
        (old, new) => old.map(Work::Delete).into_iter().chain(new.map(Work::Insert)).collect(),
    };
    // In a group each write replaces whatever the key holds, unless the target has a later write.
    let group_works = |table: &Table, row: &pgbraid_core::apply::Row| {
        let wins = |tuple: &Tuple| !is_deleted_later(table.oid as usize, values(tuple, Some([0; 3]))[0]);
        let removals = row.old.iter().chain(&row.new).cloned().map(Work::Remove);
        removals.chain(row.new.clone().filter(wins).map(Work::Insert)).collect::<Vec<_>>()
    };
    for step in steps {
        match step {
            Step::InOrder(changes) => changes.iter().for_each(|change| match &change.effect {
                Effect::Row(table, row) if table.stamps.is_some() => {
                    assert_eq!(change.time, commit_time(change.commit), "a write has the wrong stamp");
                    group_works(table, row).into_iter().for_each(|work| add(table, Some(change.commit), work))
                }
                Effect::Row(table, row) => {
                    works(row).into_iter().for_each(|work| add(table, Some(change.commit), work))
                }
                Effect::Truncate(truncate) => add(&truncate.tables[0], Some(change.commit), Work::Truncate),
                Effect::Ddl(ddl) => {
                    let row = [COMMAND_KEY.into(), ddl.lsn.0, 0].map(|value| value.to_string());
                    let row = Tuple::new(row.iter().map(|value| Cell::Value(value.as_bytes())), Format::Text);
                    add(&Arc::new(commands_table()), Some(change.commit), Work::Insert(row))
                }
                Effect::Skipped(_) => unreachable!("nothing is skipped"),
            }),
            Step::Merge { table, writes, rewrite } => {
                assert!(
                    writes.iter().all(|it| it.time == commit_time(it.commit)),
                    "a write has the wrong stamp"
                );
                let mut writes = writes.clone();
                rng.shuffle(&mut writes);
                let mut list: Vec<Work> =
                    writes.iter().flat_map(|write| group_works(table, &write.row)).collect();
                if *rewrite {
                    list.sort_by_key(|work| matches!(work, Work::Insert(_)));
                }
                list.into_iter().for_each(|work| add(table, None, work));
            }
            Step::Set { table, verb, rows } => {
                let mut rows = rows.clone();
                rng.shuffle(&mut rows);
                let mut list: Vec<Work> = match verb {
                    Verb::Absent => rows.iter().map(|row| Work::Absent(row.keyed().clone())).collect(),
                    _ => rows.iter().flat_map(works).collect(),
                };
                if *verb == Verb::Rewrite {
                    list.sort_by_key(|work| matches!(work, Work::Put(_)));
                }
                list.into_iter().for_each(|work| add(table, None, work));
            }
        }
    }
    all
}

fn values(tuple: &Tuple, older: Option<Row>) -> Row {
    let cells: Vec<Cell<'_>> = tuple.cells().collect();
    [0, 1, 2].map(|at| match cells[at] {
        Cell::Value(text) => std::str::from_utf8(text).unwrap().parse().unwrap(),
        Cell::Unchanged => older.expect("a new row lacks a value")[at],
        Cell::Null => u32::MAX,
    })
}

impl Target {
    pub fn new(state: &State, writers: usize) -> Self {
        let rows =
            state.iter().enumerate().flat_map(|(table, rows)| rows.iter().map(move |&row| (table, row)));
        let versions = rows
            .map(|(table, row)| Version { table, row, inserted_by: None, deleted_by: None, depths: [0; 2] })
            .collect();
        Self {
            versions,
            held: vec![VecDeque::new(); writers],
            savepoints: vec![0; writers],
            locks: Vec::new(),
            prepared: Vec::new(),
        }
    }

    /// What a reader sees.
    pub fn state(&self) -> State {
        let mut state = State::default();
        self.versions
            .iter()
            .filter(|it| it.inserted_by.is_none())
            .for_each(|it| state[it.table].push(it.row));
        state.iter_mut().for_each(|rows| rows.sort());
        state
    }

    /// The number of commands that this writer sees, or that any other session does.
    pub fn schema_version(&self, writer: Option<usize>) -> i64 {
        let is_visible = |it: &&Version| {
            it.row[0] == COMMAND_KEY && (it.inserted_by.is_none() || it.inserted_by == writer)
        };
        self.versions.iter().filter(is_visible).count() as i64
    }

    pub fn apply_alone(&mut self, steps: &[Step], rng: &mut Rng) -> bool {
        let is_applied = operations(steps, rng).iter().all(|operation| self.perform(0, operation).is_ok());
        self.end(0, is_applied);
        is_applied
    }

    pub fn perform(&mut self, writer: usize, operation: &Operation) -> Result<(), Snag> {
        let table = operation.table.oid as usize;
        let (depth, lock) =
            (self.savepoints[writer], (writer, table, matches!(operation.work, Work::Truncate)));
        if let Some(&(holder, ..)) =
            self.locks.iter().find(|it| it.0 != writer && it.1 == table && (it.2 || lock.2))
        {
            return Err(Snag::WaitsFor(holder));
        }
        if !self.locks.contains(&lock) {
            self.locks.push(lock);
        }
        let other = |by: Option<usize>| by.filter(|&by| by != writer);
        let mut live =
            self.versions.iter_mut().filter(|it| it.table == table && it.deleted_by != Some(writer));
        match &operation.work {
            Work::Absent(key) | Work::Take(key) | Work::Delete(key) | Work::Remove(key) => {
                let (key, width) = (values(key, Some([0; 3])), if table == FULL { 3 } else { 1 });
                match (
                    live.find(|it| other(it.inserted_by).is_none() && it.row[..width] == key[..width]),
                    &operation.work,
                ) {
                    (None, Work::Absent(_) | Work::Remove(_)) => {}
                    (None, _) | (Some(_), Work::Absent(_)) => return Err(Snag::Missing),
                    (Some(Version { deleted_by: Some(holder), .. }), _) => {
                        return Err(Snag::WaitsFor(*holder));
                    }
                    (Some(found), work) => {
                        (found.deleted_by, found.depths[1]) = (Some(writer), depth);
                        self.held[writer].extend(matches!(work, Work::Take(_)).then_some(found.row));
                    }
                }
            }
            Work::Put(new) | Work::Insert(new) => {
                let is_put = matches!(operation.work, Work::Put(_));
                let row = values(new, self.held[writer].front().copied().filter(|_| is_put));
                if let Some(rival) = live.find(|it| clash(table, &it.row, &row)) {
                    return Err(other(rival.inserted_by)
                        .or(rival.deleted_by)
                        .map_or(Snag::Clash, Snag::WaitsFor));
                }
                self.held[writer].drain(..usize::from(is_put));
                self.versions.push(Version {
                    table,
                    row,
                    inserted_by: Some(writer),
                    deleted_by: None,
                    depths: [depth; 2],
                });
            }
            Work::Truncate => live.for_each(|it| (it.deleted_by, it.depths[1]) = (Some(writer), depth)),
        }
        Ok(())
    }

    pub fn end(&mut self, holder: usize, commits: bool) {
        self.locks.retain(|&(by, ..)| by != holder);
        self.prepared.retain(|&xid| PREPARED + xid as usize != holder);
        if holder < PREPARED {
            (self.held[holder], self.savepoints[holder]) = Default::default();
        }
        self.versions.retain_mut(|it| {
            let (inserted, deleted) =
                (it.inserted_by.take_if(|by| *by == holder), it.deleted_by.take_if(|by| *by == holder));
            if commits { deleted.is_none() } else { inserted.is_none() }
        });
    }

    pub fn set_savepoint(&mut self, writer: usize, number: usize) {
        assert_eq!(
            std::mem::replace(&mut self.savepoints[writer], number + 1),
            number,
            "a savepoint is out of turn"
        );
    }

    /// It keeps its locks on tables, which only makes others wait more.
    pub fn return_to(&mut self, writer: usize, number: usize) {
        assert!(
            std::mem::replace(&mut self.savepoints[writer], number + 1) > number,
            "there is no such savepoint"
        );
        self.versions.retain_mut(|it| {
            it.deleted_by.take_if(|by| *by == writer && it.depths[1] > number);
            it.inserted_by != Some(writer) || it.depths[0] <= number
        });
    }

    pub fn prepare(&mut self, writer: usize, xid: Xid) {
        assert!(!self.prepared.contains(&xid), "a transaction is prepared twice");
        self.prepared.push(xid);
        let rows =
            self.versions.iter_mut().flat_map(|it| it.inserted_by.iter_mut().chain(&mut it.deleted_by));
        rows.chain(self.locks.iter_mut().map(|(by, ..)| by))
            .filter(|by| **by == writer)
            .for_each(|by| *by = PREPARED + xid as usize);
        self.end(writer, true);
    }

    /// What is left of it when every connection has ended.
    pub fn disconnected(&self) -> Self {
        let mut left = self.clone();
        (0..self.held.len()).for_each(|writer| left.end(writer, false));
        left
    }

    /// Deletes a row as its user would.
    pub fn remove(&mut self, row: Row) {
        self.versions.retain(|it| it.row != row);
    }
}
