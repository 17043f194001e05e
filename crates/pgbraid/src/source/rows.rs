//! Reads a table's rows under a snapshot.
//!
//! A table that was rewritten or truncated after the snapshot reads as empty, with no error. So each read first locks
//! the table and then checks that its file is still the one that the snapshot knows. The lock is released after each
//! read, so a long copy does not block DDL on the other tables.

use std::ops::Range;

use pgbraid_core::protocol::Format;
use pgbraid_core::text::literal;
use pgbraid_pq::CopyRead;

use crate::catalog::partitions::LeafTable;
use crate::pg::{Db, Result, sqlstate};

/// Rows are passed on in buffers of about this size.
const BUFFER_BYTES: usize = 64 * 1024;

/// Which rows of a leaf to read.
pub struct LeafRows<'a> {
    pub leaf: &'a LeafTable,
    pub pages: Option<Range<u32>>,
    /// The publication's row filter as SQL.
    pub filter: Option<&'a str>,
}

impl LeafRows<'_> {
    /// A query for these columns. It ends in a WHERE clause, so the caller can append `AND ...`.
    pub fn query(&self, columns: &str) -> String {
        let pages = match &self.pages {
            Some(Range { start, end }) => format!("ctid >= '({start},0)' AND ctid < '({end},0)'"),
            None => "true".into(),
        };
        let filter = self.filter.unwrap_or("true");
        format!("SELECT {columns} FROM ONLY {} WHERE ({filter}) AND {pages}", self.leaf.name)
    }
}

/// Locks the leaf, and returns whether the snapshot can still read it. If so, call [`release`] afterwards.
pub fn lock(db: &mut Db, leaf: &LeafTable) -> Result<bool> {
    // PREPARE takes the lock with only a privilege on one column, and plans nothing, so no owner's code runs.
    let sql = format!(
        "SAVEPOINT reading; PREPARE locking AS SELECT FROM ONLY {}; DEALLOCATE locking;
         SELECT FROM pg_class WHERE oid = {} AND oid = to_regclass({}) AND relfilenode = pg_relation_filenode(oid)",
        leaf.name,
        leaf.oid,
        literal(&leaf.name.to_string()),
    );
    let dropped = [sqlstate::UNDEFINED_TABLE, sqlstate::INVALID_SCHEMA_NAME];
    match db.execute(&sql) {
        Ok(rows) if !rows.is_empty() => Ok(true),
        Err(error) if !dropped.iter().any(|code| error.has_code(code)) => Err(error),
        _ => release(db).map(|()| false),
    }
}

pub fn release(db: &mut Db) -> Result<()> {
    db.execute("ROLLBACK TO reading; RELEASE reading").map(drop)
}

/// Passes on the output of COPY without parsing it. `rows` is a table with its columns, or a query in parentheses.
pub fn read(
    db: &mut Db,
    rows: &str,
    format: Format,
    each: &mut dyn FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let format = if format == Format::Binary { "binary" } else { "text" };
    db.execute(&format!("COPY {rows} TO STDOUT (FORMAT {format})"))?;
    let mut buffer = Vec::with_capacity(BUFFER_BYTES);
    loop {
        match db.connection.try_read_copy().map_err(|error| db.error(error))? {
            CopyRead::Data(row) if buffer.len() + row.len() <= BUFFER_BYTES => buffer.extend_from_slice(&row),
            CopyRead::Data(row) => {
                each(&buffer)?;
                buffer.clear();
                if row.len() <= BUFFER_BYTES { buffer.extend_from_slice(&row) } else { each(&row)? }
            }
            CopyRead::Pending => db.connection.await_copy().map_err(|error| db.error(error))?,
            CopyRead::Ended(_) => return each(&buffer),
        }
    }
}
