//! A random history of a small database, and its frames.

use std::collections::VecDeque;

use fastrand::Rng;
use pgbraid_core::Lsn;
use pgbraid_core::assemble::{Catalog, Membership, Rules, Unavailable};
use pgbraid_core::catalog::{Index, IndexKey, TargetColumn, TargetTable, Trigger};
use pgbraid_core::charset::Charset;
use pgbraid_core::pgoutput::{Cell, Format, Tuple};
use pgbraid_core::sql::TableName;

/// A key, a value that is unique in one table, and a value that may be TOASTed.
pub type Row = [u32; 3];
/// The sorted rows of each table.
pub type State = [Vec<Row>; TABLES];

pub const TABLES: usize = 6;
pub const PLAIN: usize = 0;
pub const SECOND_UNIQUE: usize = 1;
const INSERT_ONLY: usize = 2;
pub const FULL: usize = 3;
const LOOSE_KEY: usize = 4;
const TRIGGERED: usize = 5;

/// A row that the target may hold before the source inserts it.
pub const POISON: Row = [999_999, 0, 0];
const COLUMNS: [&str; 3] = ["k", "u", "v"];
const INT4: u32 = 23;

/// Whether two rows of a table may not both exist.
pub fn clash(table: usize, left: &Row, right: &Row) -> bool {
    (!matches!(table, INSERT_ONLY | FULL) && left[0] == right[0])
        || (table == SECOND_UNIQUE && left[1] == right[1])
}

pub struct Schema;

impl Catalog for Schema {
    fn describe(&mut self, name: &TableName) -> Result<Option<TargetTable>, Unavailable> {
        let table: usize = name.table.parse().unwrap();
        let column =
            |name: &str| TargetColumn { name: name.into(), base_oid: INT4, typmod: -1, ..Default::default() };
        let unique = |column: &str| {
            let keys =
                vec![IndexKey { column: column.into(), plain: table != LOOSE_KEY, ..Default::default() }];
            Index { constrains: true, identifies: true, primary: column == "k", keys }
        };
        let indexes = match table {
            INSERT_ONLY | FULL => vec![],
            SECOND_UNIQUE => vec![unique("k"), unique("u")],
            _ => vec![unique("k")],
        };
        let triggers = if table == TRIGGERED { vec![Trigger::default()] } else { vec![] };
        Ok(Some(TargetTable {
            oid: table as u32,
            kind: "r".into(),
            columns: COLUMNS.map(column).into(),
            indexes,
            triggers,
            ..Default::default()
        }))
    }
}

pub fn rules() -> Rules {
    let tables =
        (0..TABLES as u32).map(|oid| (oid, Membership::Applied { start: Lsn(0), partial: false })).collect();
    Rules {
        format: Format::Text,
        charset: Charset::named("UTF8"),
        policy: Default::default(),
        tables,
        surveyed: Lsn(0),
        skip: None,
    }
}

pub struct Transaction {
    pub commit: Lsn,
    pub end: Lsn,
    /// Each message with its table.
    messages: Vec<(usize, Vec<u8>)>,
    after: State,
}

pub struct History {
    pub initial: State,
    pub transactions: Vec<Transaction>,
    /// The commit LSN of the transaction that inserts [`POISON`].
    pub poisoned: Option<Lsn>,
    /// The end of the WAL.
    pub end: Lsn,
}

struct Author<'a> {
    rng: &'a mut Rng,
    state: State,
    keys: u32,
    is_poisoned: bool,
    tables: Vec<usize>,
    messages: Vec<(usize, Vec<u8>)>,
}

impl History {
    pub fn generate(rng: &mut Rng, length: usize, is_poisoned: bool) -> Self {
        let mut tables: Vec<usize> =
            (0..TABLES).filter(|&table| rng.u8(..if table == TRIGGERED { 6 } else { 2 }) == 0).collect();
        tables.push(rng.usize(..=SECOND_UNIQUE));
        let (keys, poison_at) =
            ([4, 20, 300][rng.usize(..3)], Some(rng.usize(..length)).filter(|_| is_poisoned));
        let mut author =
            Author { rng, state: State::default(), keys, is_poisoned, tables, messages: Vec::new() };
        (0..keys.min(60)).for_each(|_| author.change());
        let mut history =
            Self { initial: author.sorted(), transactions: Vec::new(), poisoned: None, end: Lsn(100) };
        for number in 0..length {
            author.messages.clear();
            let changes =
                if author.rng.u8(..60) == 0 { author.rng.usize(..300) } else { author.rng.usize(..6) };
            (0..changes).for_each(|_| author.change());
            // One transaction's end is often the next one's commit LSN.
            let commit = Lsn(history.end.0 + author.rng.u64(..2) * 40);
            if poison_at == Some(number) {
                author.poison();
                history.poisoned = Some(commit);
            }
            history.end = Lsn(commit.0 + 8);
            history.transactions.push(Transaction {
                commit,
                end: history.end,
                messages: author.messages.clone(),
                after: author.sorted(),
            });
        }
        history.end.0 += 16;
        history
    }

    /// The tables once everything that commits before `position` is applied.
    pub fn state_at(&self, position: Lsn) -> &State {
        self.transactions
            .iter()
            .rfind(|last| last.commit < position)
            .map_or(&self.initial, |last| &last.after)
    }

    /// What a new stream sends. Like a real one, it may put a keepalive inside a transaction.
    pub fn frames_from(&self, position: Lsn, rng: &mut Rng) -> VecDeque<Vec<u8>> {
        let data = |message: &[u8]| [b"w", &[0; 24][..], message].concat();
        let keepalive =
            |at: Lsn, reply: bool| [b"k", &at.0.to_be_bytes()[..], &[0; 8], &[reply.into()]].concat();
        let (mut frames, mut is_announced) =
            (VecDeque::from([keepalive(Lsn(position.0 / 2), false)]), [false; TABLES]);
        for Transaction { commit, end, messages, .. } in
            self.transactions.iter().filter(|next| next.commit >= position)
        {
            frames.push_back(data(&[b"B", &commit.0.to_be_bytes()[..], &[0; 12]].concat()));
            for (table, message) in messages {
                if !std::mem::replace(&mut is_announced[*table], true) || rng.u8(..100) == 0 {
                    frames.push_back(data(&relation(*table)));
                }
                frames.extend((rng.u8(..50) == 0).then(|| keepalive(*commit, rng.bool())));
                frames.push_back(data(message));
            }
            frames.push_back(data(
                &[b"C\0", &commit.0.to_be_bytes()[..], &end.0.to_be_bytes(), &[0; 8]].concat(),
            ));
            frames.extend((rng.u8(..10) == 0).then(|| keepalive(*end, false)));
        }
        frames.push_back(keepalive(self.end, false));
        frames
    }
}

impl Author<'_> {
    fn sorted(&self) -> State {
        let mut state = self.state.clone();
        state.iter_mut().for_each(|rows| rows.sort());
        state
    }

    fn change(&mut self) {
        let table = self.tables[self.rng.usize(..self.tables.len())];
        let fresh = [self.rng.u32(..self.keys), self.rng.u32(..self.keys), self.rng.u32(..3)];
        let place = self.rng.choice(0..self.state[table].len()).filter(|_| table != INSERT_ONLY);
        match (self.rng.u16(..1000), place) {
            // A truncate would remove the poison from the target.
            (0, _) if table != PLAIN || !self.is_poisoned => {
                self.state[table].clear();
                self.messages.push((table, [b"T\0\0\0\x01\0", &(table as u32).to_be_bytes()[..]].concat()));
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
            let is_toasted = old.is_some_and(|old| old[2] == new[2] && old[2] > 0);
            message.extend(tuple(b'N', new, if is_toasted { 2 } else { 3 }, Cell::Unchanged));
        }
        self.messages.push((table, message));
    }
}

/// The first `sent` columns, and `filler` for the others.
fn tuple(tag: u8, row: Row, sent: usize, filler: Cell<'_>) -> Vec<u8> {
    let texts = row.map(|value| value.to_string());
    let cells = texts
        .iter()
        .enumerate()
        .map(|(at, text)| if at < sent { Cell::Value(text.as_bytes()) } else { filler });
    [&[tag, 0, 3], Tuple::new(cells, Format::Text).as_bytes()].concat()
}

fn relation(table: usize) -> Vec<u8> {
    let identity = if table == FULL { 'f' } else { 'd' };
    let mut message =
        [b"R", &(table as u32).to_be_bytes()[..], format!("s\0{table}\0{identity}\0\x03").as_bytes()]
            .concat();
    for name in COLUMNS {
        let is_key = table == FULL || (name == "k" && table != INSERT_ONLY);
        message.extend([&[is_key.into()], name.as_bytes(), &[0], &INT4.to_be_bytes(), &[0xFF; 4]].concat());
    }
    message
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
