//! The simulated tables, and their messages.

use hashbrown::HashSet;
use pgbraid_core::Lsn;
use pgbraid_core::apply::{Catalog, DecodeOptions, Description, TableFilter, Unavailable};
use pgbraid_core::protocol::{Cell, Format, Relation, Tuple, Xid};
use pgbraid_core::relation::{Index, IndexKey, TargetColumn, TargetTable, Trigger};
use pgbraid_core::text::Charset;

/// A key, a value that is unique in one table, and a value that may be TOASTed.
pub type Row = [u32; 3];
/// The sorted rows of each table.
pub type State = [Vec<Row>; TABLES];

pub const TABLES: usize = 6;
pub const PLAIN: usize = 0;
pub const SECOND_UNIQUE: usize = 1;
pub const INSERT_ONLY: usize = 2;
pub const FULL: usize = 3;
const LOOSE_KEY: usize = 4;
pub const TRIGGERED: usize = 5;

/// A row that the target may hold before the source inserts it.
pub const POISON: Row = [999_999, 0, 0];
const COLUMNS: [&str; 3] = ["k", "u", "v"];
const INT4: u32 = 23;

/// Whether two rows of a table may not both exist.
pub fn clash(table: usize, left: &Row, right: &Row) -> bool {
    (!matches!(table, INSERT_ONLY | FULL) && left[0] == right[0])
        || (table == SECOND_UNIQUE && left[1] == right[1])
}

/// It knows the sub-transactions that were rolled back.
#[derive(Default)]
pub struct Schema(pub HashSet<Xid>);

impl Catalog for Schema {
    fn rolled_back(&mut self, parts: &[Xid]) -> Result<Option<Vec<Xid>>, Unavailable> {
        Ok(Some(parts.iter().copied().filter(|part| self.0.contains(part)).collect()))
    }

    fn describe(
        &mut self,
        Relation { name, .. }: &Relation,
        _: Option<Lsn>,
    ) -> Result<Description, Unavailable> {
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
        let (oid, name, columns) = (table as u32, name.clone(), COLUMNS.map(column).into());
        let target =
            TargetTable { oid, name, kind: "r".into(), columns, indexes, triggers, ..Default::default() };
        Ok(Description { target: Some(target), ..Default::default() })
    }
}

pub fn rules() -> DecodeOptions {
    let tables = (0..TABLES as u32)
        .map(|oid| (oid, TableFilter::Applied { start: Lsn(0), coverage: Default::default() }))
        .collect();
    DecodeOptions {
        format: Format::Text,
        charset: Charset::named("UTF8"),
        policy: Default::default(),
        tables,
        surveyed: Lsn(0),
        skip: None,
    }
}

/// The first `sent` columns, and `filler` for the others.
pub fn tuple(tag: u8, row: Row, sent: usize, filler: Cell<'_>) -> Vec<u8> {
    let texts = row.map(|value| value.to_string());
    let cells = texts
        .iter()
        .enumerate()
        .map(|(at, text)| if at < sent { Cell::Value(text.as_bytes()) } else { filler });
    [&[tag, 0, 3], Tuple::new(cells, Format::Text).as_bytes()].concat()
}

pub fn relation(table: usize) -> Vec<u8> {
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
