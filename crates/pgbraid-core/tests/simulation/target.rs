//! A target with row locks, unique checks, and commits that a crash can undo.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use pgbraid_core::Lsn;
use pgbraid_core::change::{Effect, Step, Verb};
use pgbraid_core::pgoutput::{Cell, Tuple};
use pgbraid_core::table::Table;

use crate::source::{FULL, Row, State, clash};

#[derive(Debug, Clone)]
pub enum Work {
    Absent(Tuple),
    /// Deletes the row and holds it for a later `Put`.
    Take(Tuple),
    /// Inserts the row, with its unchanged values from the oldest row held.
    Put(Tuple),
    Delete(Tuple),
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
}

pub struct Target {
    versions: Vec<Version>,
    held: Vec<VecDeque<Row>>,
}

/// A server is free to take the rows of one statement in any order.
pub fn operations(steps: &[Step], rng: &mut Rng) -> VecDeque<Operation> {
    let mut all = VecDeque::new();
    let mut add = |table: &Arc<Table>, commit, work| {
        all.push_back(Operation { table: Arc::clone(table), commit, work })
    };
    let works = |row: &pgbraid_core::change::Row| match (row.old.clone(), row.new.clone()) {
        (Some(old), Some(new)) => vec![Work::Take(old), Work::Put(new)],
        (old, new) => old.map(Work::Delete).into_iter().chain(new.map(Work::Insert)).collect(),
    };
    for step in steps {
        match step {
            Step::InOrder(changes) => changes.iter().for_each(|change| match &change.effect {
                Effect::Row(table, row) => {
                    works(row).into_iter().for_each(|work| add(table, Some(change.commit), work))
                }
                Effect::Truncate(truncate) => add(&truncate.tables[0], Some(change.commit), Work::Truncate),
                Effect::Skipped(_) => unreachable!("nothing is skipped"),
            }),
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
        let versions =
            rows.map(|(table, row)| Version { table, row, inserted_by: None, deleted_by: None }).collect();
        Self { versions, held: vec![VecDeque::new(); writers] }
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

    pub fn apply_alone(&mut self, steps: &[Step], rng: &mut Rng) -> bool {
        let is_applied = operations(steps, rng).iter().all(|operation| self.perform(0, operation).is_ok());
        self.end(0, is_applied);
        is_applied
    }

    pub fn perform(&mut self, writer: usize, operation: &Operation) -> Result<(), Snag> {
        let table = operation.table.oid as usize;
        let other = |by: Option<usize>| by.filter(|&by| by != writer);
        let mut live =
            self.versions.iter_mut().filter(|it| it.table == table && it.deleted_by != Some(writer));
        match &operation.work {
            Work::Absent(key) | Work::Take(key) | Work::Delete(key) => {
                let (key, width) = (values(key, Some([0; 3])), if table == FULL { 3 } else { 1 });
                match (
                    live.find(|it| other(it.inserted_by).is_none() && it.row[..width] == key[..width]),
                    &operation.work,
                ) {
                    (None, Work::Absent(_)) => {}
                    (None, _) | (Some(_), Work::Absent(_)) => return Err(Snag::Missing),
                    (Some(Version { deleted_by: Some(holder), .. }), _) => {
                        return Err(Snag::WaitsFor(*holder));
                    }
                    (Some(found), work) => {
                        found.deleted_by = Some(writer);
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
                self.versions.push(Version { table, row, inserted_by: Some(writer), deleted_by: None });
            }
            Work::Truncate => {
                let rows: Vec<&mut Version> = live.collect();
                if let Some(holder) = rows.iter().find_map(|it| other(it.inserted_by).or(it.deleted_by)) {
                    return Err(Snag::WaitsFor(holder));
                }
                rows.into_iter().for_each(|it| it.deleted_by = Some(writer));
            }
        }
        Ok(())
    }

    pub fn end(&mut self, writer: usize, commits: bool) {
        self.held[writer].clear();
        self.versions.retain_mut(|it| {
            let (inserted, deleted) =
                (it.inserted_by.take_if(|by| *by == writer), it.deleted_by.take_if(|by| *by == writer));
            if commits { deleted.is_none() } else { inserted.is_none() }
        });
    }
}
