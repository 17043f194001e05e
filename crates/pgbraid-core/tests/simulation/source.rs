//! A random history of a small database.

use fastrand::Rng;
use hashbrown::HashSet;
use pgbraid_core::Lsn;
use pgbraid_core::protocol::{Cell, Xid};

use crate::schema::{
    COMMAND_KEY, FULL, INSERT_ONLY, PLAIN, POISON, Row, SECOND_UNIQUE, State, TABLES, TRIGGERED, clash,
    command, tuple,
};

/// No ordinary change makes a key this large.
const RESERVED: u32 = 1000;

#[derive(Clone)]
pub enum Entry {
    /// A table, the sub-transaction that changed it, and the message.
    Change(usize, Xid, Vec<u8>),
    /// A sub-transaction was rolled back.
    Abort(Xid),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Commit,
    /// It is never seen, unless it is streamed.
    Abort,
    Prepare,
    /// Whether it commits the transaction that was prepared at this place in the history.
    Finish(bool, usize),
}

pub struct Transaction {
    pub xid: Xid,
    pub kind: Kind,
    pub commit: Lsn,
    pub end: Lsn,
    pub entries: Vec<Entry>,
    after: State,
}

pub struct History {
    pub initial: State,
    pub transactions: Vec<Transaction>,
    pub rolled_back: HashSet<Xid>,
    /// The commit LSN of the transaction that inserts [`POISON`].
    pub poisoned: Option<Lsn>,
    /// The end of the WAL.
    pub end: Lsn,
}

/// What a history contains.
#[derive(Clone, Copy, Default)]
pub struct Profile {
    /// One transaction inserts [`POISON`].
    pub is_poisoned: bool,
    /// Savepoints, rollbacks and prepared transactions.
    pub is_varied: bool,
    /// Long runs of transactions with nothing for the target.
    pub has_quiet_runs: bool,
    /// Only what a group allows: tables with a primary key, whole rows, and no TRUNCATE.
    pub is_group: bool,
    pub has_ddl: bool,
}

/// A prepared transaction: its place in the history, and the rows that it has removed and added.
struct Undecided(usize, Vec<(usize, Row)>, Vec<(usize, Row)>);

struct Author<'a> {
    rng: &'a mut Rng,
    /// The rows that a new transaction may change.
    state: State,
    undecided: Vec<Undecided>,
    keys: u32,
    profile: Profile,
    tables: Vec<usize>,
    entries: Vec<Entry>,
    last_xid: Xid,
    /// The transaction, and the subtransaction that is writing.
    top: Xid,
    part: Xid,
    rolled_back: HashSet<Xid>,
}

impl History {
    pub fn generate(rng: &mut Rng, length: usize, profile: Profile) -> Self {
        let Profile { is_poisoned, is_varied, has_quiet_runs, is_group, .. } = profile;
        let mut tables: Vec<usize> =
            (0..TABLES).filter(|&table| rng.u8(..if table == TRIGGERED { 6 } else { 2 }) == 0).collect();
        tables.retain(|&table| !is_group || table <= SECOND_UNIQUE);
        tables.push(rng.usize(..=SECOND_UNIQUE));
        let (keys, poison_at) =
            ([4, 20, 300][rng.usize(..3)], Some(rng.usize(..length)).filter(|_| is_poisoned));
        let (state, undecided, entries, rolled_back) = Default::default();
        let mut author = Author {
            rng,
            state,
            undecided,
            keys,
            profile,
            tables,
            entries,
            last_xid: 2,
            top: 0,
            part: 0,
            rolled_back,
        };
        (0..keys.min(60)).for_each(|_| author.change());
        let (initial, mut transactions, mut poisoned, mut end) =
            (author.visible(), Vec::<Transaction>::new(), None, Lsn(100));
        for number in 0..length {
            author.entries.clear();
            let mut xid = author.enter();
            author.top = xid;
            // One transaction's end is often the next one's commit LSN.
            let commit = Lsn(end.0 + author.rng.u64(..2) * 40);
            let kind = match author.rng.u8(..if is_varied && poison_at != Some(number) { 20 } else { 1 }) {
                // A run with nothing for the target lets a synchronous standby earn an allowance.
                _ if has_quiet_runs && number % 50 >= 25 && poison_at != Some(number) => author.abort(),
                17 => author.abort(),
                18 => author.prepare(number),
                15 | 16 | 19 if !author.undecided.is_empty() => author.finish(),
                _ => {
                    author.work(if is_varied { 3 } else { 0 });
                    Kind::Commit
                }
            };
            if let Kind::Finish(_, place) = kind {
                xid = transactions[place].xid;
            }
            if poison_at == Some(number) {
                author.poison();
                poisoned = Some(commit);
            }
            end = Lsn(commit.0 + 8);
            transactions.push(Transaction {
                xid,
                kind,
                commit,
                end,
                entries: author.entries.clone(),
                after: author.visible(),
            });
        }
        Self { initial, transactions, rolled_back: author.rolled_back, poisoned, end: Lsn(end.0 + 16) }
    }

    /// The tables once everything that commits before `position` is applied.
    pub fn state_at(&self, position: Lsn) -> &State {
        self.transactions
            .iter()
            .rfind(|last| last.commit < position)
            .map_or(&self.initial, |last| &last.after)
    }

    /// The changes of a transaction that were not rolled back to a savepoint.
    pub fn kept<'a>(&'a self, transaction: &'a Transaction) -> impl Iterator<Item = (usize, &'a [u8])> {
        transaction.entries.iter().filter_map(|entry| match entry {
            Entry::Change(table, part, message) if !self.rolled_back.contains(part) => {
                Some((*table, &message[..]))
            }
            _ => None,
        })
    }
}

impl Author<'_> {
    fn visible(&self) -> State {
        let mut state = self.state.clone();
        self.undecided.iter().flat_map(|it| &it.1).for_each(|&(table, row)| state[table].push(row));
        state.iter_mut().for_each(|rows| rows.sort());
        state
    }

    fn enter(&mut self) -> Xid {
        self.last_xid += 1;
        self.part = self.last_xid;
        self.part
    }

    fn work(&mut self, depth: u8) {
        let is_large = self.rng.u8(..if depth > 0 { 15 } else { 60 }) == 0;
        for _ in 0..self.rng.usize(..if is_large { 300 >> depth.min(2) } else { 6 }) {
            if depth > 0 && self.rng.u8(..25) == 0 {
                self.savepoint(depth - 1)
            } else {
                self.change()
            }
            self.maybe_command();
        }
    }

    fn maybe_command(&mut self) -> Option<Row> {
        let number = (self.profile.has_ddl && self.rng.u8(..40) == 0).then(|| self.rng.u32(..))?;
        self.entries.push(Entry::Change(INSERT_ONLY, self.part, command(number, self.top)));
        self.state[INSERT_ONLY].push([COMMAND_KEY, number, 0]);
        Some([COMMAND_KEY, number, 0])
    }

    fn savepoint(&mut self, depth: u8) {
        let (parent, before) = (self.part, self.state.clone());
        let part = self.enter();
        self.work(depth);
        if self.rng.bool() {
            self.state = before;
            self.rolled_back.extend(part..=self.last_xid);
            self.entries.extend((part..=self.last_xid).rev().map(Entry::Abort));
        }
        self.part = parent;
    }

    fn abort(&mut self) -> Kind {
        let before = self.state.clone();
        self.work(1);
        self.state = before;
        Kind::Abort
    }

    /// It takes only rows that no other transaction can collide with, unless they are equal ones under FULL.
    fn prepare(&mut self, number: usize) -> Kind {
        let (mut removed, mut added) = (Vec::new(), Vec::new());
        for count in 0..self.rng.u32(..if self.last_xid.is_multiple_of(8) { 60 } else { 4 }) {
            let table = [PLAIN, FULL][self.rng.usize(..2)];
            let places = (0..self.state[table].len())
                .filter(|&at| table == FULL || self.state[table][at][0] >= RESERVED);
            let place = self.rng.choice(places.collect::<Vec<_>>()).filter(|_| self.rng.bool());
            let old = place.map(|at| self.state[table][at]);
            self.write(table, place, Some([RESERVED + 100 * number as u32 + count, 0, 0]));
            removed.extend(old.map(|old| (table, old)));
            added.extend(self.state[table].pop().map(|new| (table, new)));
            added.extend(
                self.maybe_command()
                    .and_then(|_| self.state[INSERT_ONLY].pop())
                    .map(|row| (INSERT_ONLY, row)),
            );
        }
        self.undecided.push(Undecided(number, removed, added));
        Kind::Prepare
    }

    fn finish(&mut self) -> Kind {
        let Undecided(place, removed, added) =
            self.undecided.swap_remove(self.rng.usize(..self.undecided.len()));
        let commits = self.rng.u8(..4) > 0;
        if commits { added } else { removed }
            .into_iter()
            .for_each(|(table, row)| self.state[table].push(row));
        Kind::Finish(commits, place)
    }

    fn change(&mut self) {
        let table = self.tables[self.rng.usize(..self.tables.len())];
        let fresh = [self.rng.u32(..self.keys), self.rng.u32(..self.keys), self.rng.u32(..3)];
        let place = self.rng.choice(0..self.state[table].len()).filter(|_| table != INSERT_ONLY);
        match (self.rng.u16(..1000), place) {
            // A truncate would remove the poison from the target.
            (0, _)
                if (table != PLAIN || !self.profile.is_poisoned)
                    && (table != INSERT_ONLY || !self.profile.has_ddl)
                    && !self.profile.is_group
                    && self.undecided.is_empty() =>
            {
                self.state[table].clear();
                let message = [b"T\0\0\0\x01\0", &(table as u32).to_be_bytes()[..]].concat();
                self.entries.push(Entry::Change(table, self.part, message));
            }
            (..300, _) | (_, None) => self.write(table, None, Some(fresh)),
            (..450, _) => self.write(table, place, None),
            (_, Some(at)) => {
                let mut new = self.state[table][at];
                let column = [0, 1, 1, 2, 2][self.rng.usize(..5)];
                new[column] = fresh[column];
                self.write(table, place, Some(new));
            }
        }
    }

    /// The row is gone again at once, so a batch's net change does not show it.
    fn poison(&mut self) {
        self.write(PLAIN, None, Some(POISON));
        self.write(PLAIN, Some(self.state[PLAIN].len() - 1), None);
    }

    /// Replaces the row at `place`, unless a constraint forbids that.
    fn write(&mut self, table: usize, place: Option<usize>, new: Option<Row>) {
        let rows = &mut self.state[table];
        if rows
            .iter()
            .enumerate()
            .any(|(at, row)| Some(at) != place && new.is_some_and(|new| clash(table, row, &new)))
        {
            return;
        }
        let old = place.map(|at| rows.swap_remove(at));
        rows.extend(new);
        let mut message = vec![if old.is_none() {
            b'I'
        } else if new.is_none() {
            b'D'
        } else {
            b'U'
        }];
        message.extend((table as u32).to_be_bytes());
        match old {
            Some(old) if table == FULL => message.extend(tuple(b'O', old, 3, Cell::Null)),
            Some(old) if new.is_none_or(|new| new[0] != old[0]) => {
                message.extend(tuple(b'K', old, 1, Cell::Null))
            }
            _ => {}
        }
        if let Some(new) = new {
            let is_toasted = !self.profile.is_group && old.is_some_and(|old| old[2] == new[2] && old[2] > 0);
            message.extend(tuple(b'N', new, if is_toasted { 2 } else { 3 }, Cell::Unchanged));
        }
        self.entries.push(Entry::Change(table, self.part, message));
    }
}

/// The state with a row of one table removed, or one added.
pub fn drifted(state: &State, rng: &mut Rng) -> State {
    let (mut state, table) = (state.clone(), [PLAIN, FULL][rng.usize(..2)]);
    let (rows, extra) = (&mut state[table], [rng.u32(..20), rng.u32(..4), 0]);
    match rng.choice(0..rows.len()) {
        Some(at) if rng.bool() => drop(rows.remove(at)),
        _ if rows.iter().any(|row| clash(table, row, &extra)) => {}
        _ => rows.push(extra),
    }
    state
}
