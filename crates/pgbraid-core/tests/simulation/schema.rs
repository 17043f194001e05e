//! The simulated tables, and their messages.

use pgbraid_core::Lsn;
use pgbraid_core::apply::{DecodeOptions, Description, Event, Start, TableFilter};
use pgbraid_core::ddl::{Key, Reader};
use pgbraid_core::protocol::{Cell, Format, Relation, Tuple};
use pgbraid_core::relation::{
    Exposure, Index, IndexKey, Table, TargetColumn, TargetTable, Trigger, bind_alike,
};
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

/// In a group, the target has deleted these keys later than any write of the source.
pub fn is_deleted_later(table: usize, key: u32) -> bool {
    table == PLAIN && key % 7 == 3
}

/// A command is modelled as a row with this key in [`INSERT_ONLY`], so the promises about rows cover it. The number of
/// those rows is the schema's version.
pub const COMMAND_KEY: u32 = 888_888;

fn key() -> Key {
    Key { inner: vec![1], outer: vec![2] }
}

/// The message of the command with this number, in the transaction `xid`.
pub fn command(number: u32, xid: u32) -> Vec<u8> {
    let body = format!(
        r#"{{"xid": {xid}, "tag": "ALTER TABLE", "number": 1, "caller": {{"role": "", "settings": {{}}}}, "session_role": "",
             "is_superuser": false, "is_nested": false, "text": "ALTER TABLE t SET LOGGED", "bodies": [], "contents": {{}}}}"#
    );
    let content = [&key().seal(body.as_bytes()), body.as_bytes()].concat();
    [
        b"M\x01",
        &u64::from(number).to_be_bytes()[..],
        b"pgbraid ddl\0",
        &(content.len() as u32).to_be_bytes(),
        &content,
    ]
    .concat()
}

/// The table that [`COMMAND_KEY`] is in.
pub fn commands_table() -> Table {
    let target = TargetTable { oid: INSERT_ONLY as u32, kind: "r".into(), ..Default::default() };
    bind_alike(&target, std::iter::empty(), Default::default()).unwrap()
}

/// The answer to a lookup of the table. Its fingerprint is the schema's version.
pub fn describe(Relation { oid, name, .. }: &Relation, stamped: bool, version: i64) -> Event {
    let table = *oid as usize;
    let column =
        |name: &str| TargetColumn { name: name.into(), base_oid: INT4, typmod: -1, ..Default::default() };
    let unique = |column: &str| {
        let keys = vec![IndexKey { column: column.into(), plain: table != LOOSE_KEY, ..Default::default() }];
        Index { constrains: true, identifies: true, primary: column == "k", keys }
    };
    let indexes = match table {
        INSERT_ONLY | FULL => vec![],
        SECOND_UNIQUE => vec![unique("k"), unique("u")],
        _ => vec![unique("k")],
    };
    let triggers = if table == TRIGGERED { vec![Trigger::default()] } else { vec![] };
    let (oid, name, columns) = (*oid, name.clone(), COLUMNS.map(column).into());
    let target = TargetTable {
        oid,
        name,
        kind: "r".into(),
        columns,
        indexes,
        triggers,
        stamped,
        exposure: Exposure { fingerprint: version, ..Default::default() },
        ..Default::default()
    };
    let filter = Some(TableFilter::Applied { start: Lsn(0), coverage: Default::default() });
    Event::Described(oid, Box::new(Description { target: Some(target), filter, ..Default::default() }))
}

/// The start of a first stream.
pub fn start(lsn: Lsn) -> Start {
    let tables = (0..TABLES as u32)
        .map(|oid| (oid, TableFilter::Applied { start: Lsn(0), coverage: Default::default() }))
        .collect();
    let options = DecodeOptions {
        format: Format::Text,
        charset: Charset::named("UTF8"),
        policy: Default::default(),
        tables,
        tolerances: Default::default(),
        partitions: None,
        refreshed_at: Lsn(0),
        skip: None,
        ddl: Some(Reader::new(key(), Lsn(0))),
        altered_types: Vec::new(),
    };
    Start {
        options,
        lsn,
        allowed: lsn,
        resume: None,
        prepared: Vec::new(),
        out_of_order: Vec::new(),
        replay_through: None,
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
