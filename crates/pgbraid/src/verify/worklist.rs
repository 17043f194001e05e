//! The rows to repair. There may be more of them than memory holds, so they are kept in parts in a temporary file.

use std::fs::File;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use pgbraid_core::verify::{Difference, ListedRow};

use crate::apply::spool;
use crate::pg::{Error, Result};

/// A part ends at this many rows, or once their text is this long.
const PART_ROWS: usize = 2000;
const PART_BYTES: u64 = 4 << 20;

/// Some rows of one table that differ in the same way.
#[derive(Debug, Clone, Copy)]
pub struct Part {
    /// The table's OID on the source.
    pub table: u32,
    pub kind: Difference,
    pub rows: usize,
    /// The length of the rows' text.
    pub bytes: u64,
    offset: u64,
    length: usize,
}

pub struct Worklist {
    file: File,
    parts: Mutex<Vec<Part>>,
}

/// Collects one table's rows.
pub struct PartWriter<'a> {
    worklist: &'a Worklist,
    table: u32,
    /// For each kind of difference, the rows of the next part and their bytes.
    open: [(Vec<ListedRow>, u64); 3],
}

fn failed(error: impl Into<std::io::Error>) -> Error {
    Error::from(error.into())
        .context("cannot keep the list of rows to repair")
        .map(|problem| problem.hint("Set TMPDIR to a folder that has room."))
}

impl Worklist {
    pub fn new() -> Result<Self> {
        Ok(Self { file: spool::create(&spool::default_folder()).map_err(failed)?, parts: Mutex::default() })
    }

    pub fn writer(&self, table: u32) -> PartWriter<'_> {
        PartWriter { worklist: self, table, open: Default::default() }
    }

    /// All parts, by table and then in the order in which they must be repaired.
    pub fn parts(&self) -> Vec<Part> {
        let mut parts = self.parts.lock().clone();
        parts.sort_by_key(|part| (part.table, part.kind));
        parts
    }

    pub fn read(&self, parts: &[Part]) -> Result<Vec<ListedRow>> {
        let mut entries = Vec::new();
        for part in parts {
            let mut bytes = vec![0; part.length];
            self.file.read_exact_at(&mut bytes, part.offset).map_err(failed)?;
            entries.extend(serde_json::from_slice::<Vec<ListedRow>>(&bytes).map_err(failed)?);
        }
        Ok(entries)
    }
}

impl PartWriter<'_> {
    pub fn push(&mut self, kind: Difference, entry: ListedRow) -> Result<()> {
        let (entries, bytes) = &mut self.open[kind as usize];
        *bytes += entry.bytes;
        entries.push(entry);
        if entries.len() >= PART_ROWS || *bytes >= PART_BYTES { self.flush(kind) } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<()> {
        Difference::ALL.into_iter().try_for_each(|kind| self.flush(kind))
    }

    fn flush(&mut self, kind: Difference) -> Result<()> {
        let (entries, bytes) = std::mem::take(&mut self.open[kind as usize]);
        if !entries.is_empty() {
            let text = serde_json::to_vec(&entries).map_err(failed)?;
            let mut parts = self.worklist.parts.lock();
            let offset = parts.last().map_or(0, |last| last.offset + last.length as u64);
            self.worklist.file.write_all_at(&text, offset).map_err(failed)?;
            let (rows, length) = (entries.len(), text.len());
            parts.push(Part { table: self.table, kind, rows, bytes, offset, length });
        }
        Ok(())
    }
}
