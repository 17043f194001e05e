//! Lists the rows of the buckets that differ, and finds the differences among them.
//!
//! Each server sorts its hashes and keys, so the two lists are merged in constant memory.

use std::sync::OnceLock;

use pgbraid_core::text::Charset;
use pgbraid_core::verify::{Counts, Difference, Entry, merge};
use pgbraid_pq::Rows;

use super::reader::{self, Scan, briefly, number};
use super::survey::{Subject, recodes};
use super::worklist::{Worklist, Writer};
use crate::pg::{Db, Result, Side, pool};
use crate::privilege;
use crate::source::rows::Selection;

const FETCH: &str = "FETCH 2000 FROM listing";
/// The columns before an entry's values.
const FIXED_COLUMNS: usize = 5;

/// A table's differences.
#[derive(Default)]
pub struct Listed {
    pub counts: Counts,
    /// The first few that are faults.
    pub shown: Vec<(Difference, Vec<Option<String>>)>,
}

/// The differences of each table in the buckets that are marked for it. The faults go to `worklist` too.
pub fn differences(
    scan: &Scan<'_>,
    tables: &[(&Subject, Vec<bool>)],
    worklist: Option<&Worklist>,
) -> Result<Vec<Listed>> {
    let tasks: Vec<_> = tables.iter().map(|(subject, buckets)| (subject, buckets, OnceLock::new())).collect();
    let stop = scan.servers.stop;
    pool::run(
        &tasks,
        scan.servers.options.workers,
        stop,
        |abort| Ok((scan.connect(Side::Source, abort)?, scan.connect(Side::Target, abort)?, abort.clone())),
        |(source, target, abort), (subject, buckets, listed)| {
            let _gauge = scan.meter.begin(subject.name(), subject.bytes());
            let listing = Listing { scan, subject, buckets, worklist };
            reader::attend(subject, || {
                let both = || briefly(source, |source| briefly(target, |target| listing.run(source, target)));
                listed.set(reader::retrying(abort, &subject.name().to_string(), both)?).ok();
                Ok(())
            })
            .map(|()| scan.meter.finish_tables(1))
        },
    )?;
    Ok(tasks.into_iter().map(|(.., listed)| listed.into_inner().unwrap_or_default()).collect())
}

struct Listing<'a> {
    scan: &'a Scan<'a>,
    subject: &'a Subject,
    buckets: &'a [bool],
    worklist: Option<&'a Worklist>,
}

impl Listing<'_> {
    fn run(&self, source: &mut Db, target: &mut Db) -> Result<Listed> {
        let spelling = Spelling::of_target(source, target);
        // A side that has to wait for a lock must do so before the other has started its scan.
        let queries =
            (self.query(source, Side::Source, Spelling::Plain)?, self.query(target, Side::Target, spelling)?);
        let (ours, theirs) = std::thread::scope(|scope| {
            let ours = scope.spawn(|| Cursor::open(source, &queries.0, Spelling::Plain));
            let theirs = Cursor::open(target, &queries.1, spelling);
            (ours.join().expect("a panic ends the process"), theirs)
        });
        let (mut ours, mut theirs, mut listed) = (ours?, theirs?, Listed::default());
        let mut writer = self.worklist.map(|worklist| worklist.writer(self.subject.oid()));
        let note = |kind, entry: Entry| {
            listed.counts[kind] += 1;
            if !self.subject.promise.forbids(kind) {
                return Ok(());
            }
            if listed.counts[kind] <= self.scan.servers.options.show as u64 {
                listed.shown.push((kind, entry.values.clone()));
            }
            writer.as_mut().map_or(Ok(()), |writer| writer.push(kind, entry))
        };
        merge(|| ours.next(), || theirs.next(), note)?;
        writer.map_or(Ok(()), Writer::finish).map(|()| listed)
    }

    /// Locks the side's leaves, and returns the query for their entries. It is empty if there are no leaves.
    fn query(&self, db: &mut Db, side: Side, spelling: Spelling) -> Result<String> {
        let (reading, leaves) = self.subject.on(side);
        let columns = reading.entries(self.worklist.is_some(), |value| spelling.sql(value));
        let condition = reading.is_in(self.buckets);
        let select = |leaf| {
            let selection = Selection { leaf, pages: None, filter: Some(reading.filter()) };
            let sql = format!("{} AND {condition}", selection.query(&columns));
            Ok(privilege::select(&self.scan.lock(db, side, leaf)?, &sql, &reading.entry_types()))
        };
        Ok(leaves.iter().map(select).collect::<Result<Vec<_>>>()?.join(" UNION ALL "))
    }
}

/// How values travel. A row that only the target has may hold characters that the connection's encoding lacks.
#[derive(Clone, Copy)]
enum Spelling {
    Plain,
    /// The bytes as they are stored, in hexadecimal.
    Bytes,
    /// The same in UTF-8.
    Utf8,
}

impl Spelling {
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
        let spelt = || bytes.chunks(2).filter_map(byte).collect::<Vec<u8>>();
        match self {
            Self::Plain => charset.decode(bytes),
            Self::Bytes => charset.decode(&spelt()),
            Self::Utf8 => Charset::default().decode(&spelt()),
        }
    }
}

struct Cursor<'a> {
    db: &'a mut Db,
    spelling: Spelling,
    /// The last fetch, unless there is nothing to read.
    rows: Option<Rows>,
    next: usize,
}

impl<'a> Cursor<'a> {
    fn open(db: &'a mut Db, query: &str, spelling: Spelling) -> Result<Self> {
        let sql = format!("DECLARE listing NO SCROLL CURSOR FOR {query} ORDER BY 1, 2; {FETCH}");
        let rows = (!query.is_empty()).then(|| db.execute(&sql)).transpose()?;
        Ok(Self { db, spelling, rows, next: 0 })
    }

    fn next(&mut self) -> Result<Option<Entry>> {
        if self.rows.as_ref().is_some_and(|rows| self.next == rows.len() && !rows.is_empty()) {
            (self.rows, self.next) = (Some(self.db.execute(FETCH)?), 0);
        }
        let Some(rows) = self.rows.as_ref().filter(|rows| !rows.is_empty()) else { return Ok(None) };
        let (db, row) = (&*self.db, self.next);
        let value = |column| rows.get(row, column).map(|bytes| self.spelling.read(bytes, db.charset));
        let entry = Entry {
            key: number(db, rows, row, 0)?,
            row: number(db, rows, row, 1)?,
            version: number(db, rows, row, 2)?,
            place: db.charset.decode(rows.get(row, 3).unwrap_or_default()),
            bytes: number(db, rows, row, 4)?,
            values: (FIXED_COLUMNS..rows.width()).map(value).collect(),
        };
        self.next += 1;
        Ok(Some(entry))
    }
}
