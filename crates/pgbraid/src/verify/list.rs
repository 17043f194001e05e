//! Lists the rows of the buckets that differ, and finds the differences among them.
//!
//! Each server sorts its hashes and keys, so the two lists are merged in constant memory.

use std::sync::OnceLock;

use pgbraid_core::text::Charset;
use pgbraid_core::verify::{Counts, Difference, ListedRow, merge};
use pgbraid_pq::Rows;

use super::reader::{self, Scan, in_savepoint, number};
use super::tables::{TablePair, recodes};
use super::worklist::{PartWriter, Worklist};
use crate::pg::{Db, Result, Side, thread_pool};
use crate::privilege;
use crate::source::rows::LeafRows;

const FETCH: &str = "FETCH 2000 FROM listing";
/// The number of columns that come before an entry's values.
const FIXED_COLUMNS: usize = 5;

#[derive(Default)]
pub struct Listed {
    pub counts: Counts,
    /// The first few of the differences that are faults.
    pub shown: Vec<(Difference, Vec<Option<String>>)>,
}

/// Finds each table's differences in the buckets that are flagged for it. The faults are also written to `worklist`.
pub fn differences(
    scan: &Scan<'_>,
    tables: &[(&TablePair, Vec<bool>)],
    worklist: Option<&Worklist>,
) -> Result<Vec<Listed>> {
    let tasks: Vec<_> = tables.iter().map(|(pair, buckets)| (pair, buckets, OnceLock::new())).collect();
    thread_pool::run(
        &tasks,
        scan.connector.options.workers,
        &scan.connector.stop,
        |abort| Ok((scan.connect(Side::Source, abort)?, scan.connect(Side::Target, abort)?, abort.clone())),
        |(source, target, abort), (pair, buckets, listed)| {
            let _gauge = scan.meter.begin(pair.name(), pair.bytes());
            let listing = Listing { scan, pair, buckets, worklist };
            reader::try_read(pair, || {
                let both = || {
                    in_savepoint(source, |source| in_savepoint(target, |target| listing.run(source, target)))
                };
                listed.set(reader::retry_while_locked(abort, &pair.name().to_string(), both)?).ok();
                Ok(())
            })?;
            scan.meter.finish_tables(1);
            Ok(())
        },
    )?;
    Ok(tasks.into_iter().map(|(.., listed)| listed.into_inner().unwrap_or_default()).collect())
}

struct Listing<'a> {
    scan: &'a Scan<'a>,
    pair: &'a TablePair,
    buckets: &'a [bool],
    worklist: Option<&'a Worklist>,
}

impl Listing<'_> {
    fn run(&self, source: &mut Db, target: &mut Db) -> Result<Listed> {
        let format = ValueFormat::of_target(source, target);
        // Both sides take their locks first, so that neither has started its scan when the other has to wait.
        let source_query = self.query(source, Side::Source, ValueFormat::Plain)?;
        let target_query = self.query(target, Side::Target, format)?;
        let (ours, theirs) = std::thread::scope(|scope| {
            let ours = scope.spawn(|| Cursor::open(source, &source_query, ValueFormat::Plain));
            let theirs = Cursor::open(target, &target_query, format);
            (ours.join().expect("a panic ends the process"), theirs)
        });
        let (mut ours, mut theirs, mut listed) = (ours?, theirs?, Listed::default());
        let mut writer = self.worklist.map(|worklist| worklist.writer(self.pair.oid()));
        let note = |kind, entry: ListedRow| {
            listed.counts[kind] += 1;
            if !self.pair.expectation.forbids(kind) {
                return Ok(());
            }
            if listed.counts[kind] <= self.scan.connector.options.show as u64 {
                listed.shown.push((kind, entry.values.clone()));
            }
            writer.as_mut().map_or(Ok(()), |writer| writer.push(kind, entry))
        };
        merge(|| ours.next(), || theirs.next(), note)?;
        // Shorter values come first, which puts numbers in order.
        listed.shown.sort_by_cached_key(|(kind, values)| {
            (*kind, values.iter().flatten().map(|value| (value.len(), value.clone())).collect::<Vec<_>>())
        });
        writer.map_or(Ok(()), PartWriter::finish).map(|()| listed)
    }

    /// Locks one side's leaf tables, and returns the query for their entries. The query is empty if there are no
    /// leaves.
    fn query(&self, db: &mut Db, side: Side, format: ValueFormat) -> Result<String> {
        let (queries, leaves) = self.pair.on(side);
        let columns = queries.entries(self.worklist.is_some(), |value| format.sql(value));
        let condition = queries.is_in(self.buckets);
        let select = |leaf| {
            let selection = LeafRows { leaf, pages: None, filter: Some(&queries.filter) };
            let sql = format!("{} AND {condition}", selection.query(&columns));
            Ok(privilege::select(&self.scan.lock(db, side, leaf)?, &sql, &queries.entry_types()))
        };
        Ok(leaves.iter().map(select).collect::<Result<Vec<_>>>()?.join(" UNION ALL "))
    }
}

/// How values are sent to pgbraid. A row that only the target has may hold characters that the client encoding lacks.
#[derive(Clone, Copy)]
enum ValueFormat {
    Plain,
    /// The bytes as they are stored, in hexadecimal.
    Bytes,
    /// The text in UTF-8, in hexadecimal.
    Utf8,
}

impl ValueFormat {
    fn of_target(source: &Db, target: &Db) -> Self {
        match target.connection.reported(c"server_encoding").as_str() {
            _ if recodes(source, target) => Self::Utf8,
            "SQL_ASCII" => Self::Bytes,
            _ => Self::Plain,
        }
    }

    fn sql(self, value: String) -> String {
        match self {
            Self::Plain => value,
            Self::Bytes => format!("encode(convert_to({value}, 'SQL_ASCII'), 'hex')"),
            Self::Utf8 => format!("encode(convert_to({value}, 'UTF8'), 'hex')"),
        }
    }

    fn read(self, bytes: &[u8], charset: Charset) -> String {
        let byte = |pair: &[u8]| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok();
        let decoded = || bytes.chunks(2).filter_map(byte).collect::<Vec<u8>>();
        match self {
            Self::Plain => charset.decode(bytes),
            Self::Bytes => charset.decode(&decoded()),
            Self::Utf8 => Charset::default().decode(&decoded()),
        }
    }
}

struct Cursor<'a> {
    db: &'a mut Db,
    format: ValueFormat,
    /// The result of the last fetch. `None` if there is no query.
    rows: Option<Rows>,
    next: usize,
}

impl<'a> Cursor<'a> {
    fn open(db: &'a mut Db, query: &str, format: ValueFormat) -> Result<Self> {
        let sql = format!("DECLARE listing NO SCROLL CURSOR FOR {query} ORDER BY 1, 2; {FETCH}");
        let rows = (!query.is_empty()).then(|| db.execute(&sql)).transpose()?;
        Ok(Self { db, format, rows, next: 0 })
    }

    fn next(&mut self) -> Result<Option<ListedRow>> {
        if self.rows.as_ref().is_some_and(|rows| self.next == rows.len() && !rows.is_empty()) {
            (self.rows, self.next) = (Some(self.db.execute(FETCH)?), 0);
        }
        let Some(rows) = self.rows.as_ref().filter(|rows| !rows.is_empty()) else { return Ok(None) };
        let (db, row) = (&*self.db, self.next);
        let value = |column| rows.get(row, column).map(|bytes| self.format.read(bytes, db.charset));
        let entry = ListedRow {
            key: number(db, rows, row, 0)?,
            row: number(db, rows, row, 1)?,
            version: number(db, rows, row, 2)?,
            ctid: db.charset.decode(rows.get(row, 3).unwrap_or_default()),
            bytes: number(db, rows, row, 4)?,
            values: (FIXED_COLUMNS..rows.width()).map(value).collect(),
        };
        self.next += 1;
        Ok(Some(entry))
    }
}
