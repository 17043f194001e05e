//! Reads a table's rows under a snapshot.
//!
//! A table that was rewritten or truncated after the snapshot reads as empty, with no error. So each
//! read first locks the table and then checks that its file is still the one that the snapshot knows.
//! The lock goes when the read ends, so a long copy holds up no DDL on other tables.

use std::ops::Range;

use pgbraid_core::protocol::Format;
use pgbraid_core::text::literal;
use pgbraid_pq::CopyRead;

use crate::catalog::published::Leaf;
use crate::pg::sqlstate;
use crate::pg::{Db, Result};

/// Rows are passed on in chunks of about this size.
const CHUNK: usize = 64 * 1024;

/// Which rows of a leaf to read.
pub struct Selection<'a> {
    pub leaf: &'a Leaf,
    pub pages: Option<Range<u32>>,
    /// The publication's row filter as SQL.
    pub filter: Option<&'a str>,
}

impl Selection<'_> {
    /// A query for these columns. It ends in a condition, which more can be added to.
    pub fn query(&self, columns: &str) -> String {
        let pages = self
            .pages
            .as_ref()
            .map(|pages| format!("ctid >= '({},0)' AND ctid < '({},0)'", pages.start, pages.end));
        let filter = self.filter.unwrap_or("true");
        format!(
            "SELECT {columns} FROM ONLY {} WHERE ({filter}) AND {}",
            self.leaf.name,
            pages.as_deref().unwrap_or("true")
        )
    }
}

/// Locks the leaf, and says whether the snapshot can still read it. If so, call [`release`] afterwards.
pub fn lock(db: &mut Db, leaf: &Leaf) -> Result<bool> {
    // PREPARE takes the lock with no more than a column's privileges, and plans nothing, so no code runs.
    let sql = format!(
        "SAVEPOINT reading; PREPARE locking AS SELECT FROM ONLY {}; DEALLOCATE locking;
         SELECT FROM pg_class WHERE oid = {} AND oid = to_regclass({}) AND relfilenode = pg_relation_filenode(oid)",
        leaf.name,
        leaf.oid,
        literal(&leaf.name.to_string()),
    );
    let is_intact = match db.execute(&sql) {
        Ok(rows) => !rows.is_empty(),
        Err(error)
            if error.has_code(sqlstate::UNDEFINED_TABLE) || error.has_code(sqlstate::INVALID_SCHEMA_NAME) =>
        {
            false
        }
        Err(error) => return Err(error),
    };
    if is_intact { Ok(true) } else { release(db).map(|()| false) }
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
    let mut chunk = Vec::with_capacity(CHUNK);
    loop {
        match db.connection.try_read_copy().map_err(|error| db.error(error))? {
            CopyRead::Data(row) if chunk.len() + row.len() <= CHUNK => chunk.extend_from_slice(&row),
            CopyRead::Data(row) => {
                each(&chunk)?;
                chunk.clear();
                if row.len() <= CHUNK { chunk.extend_from_slice(&row) } else { each(&row)? }
            }
            CopyRead::Pending => db.connection.await_copy().map_err(|error| db.error(error))?,
            CopyRead::Ended(_) => return each(&chunk),
        }
    }
}
