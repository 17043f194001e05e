//! Compares two databases with no help from pgbraid.

use crate::{Database, Error, Result};

#[derive(Debug)]
pub struct Digest {
    /// Quoted for SQL.
    pub table: String,
    /// The number of rows on the source and on the target.
    pub rows: [u64; 2],
    /// Whether both hold the same multiset of rows, judged by the text of the source's columns.
    pub is_equal: bool,
}

const TABLES: &str = "
    SELECT c.oid::regclass || E'\\x01' || format(
        'SELECT count(*) || '' '' || coalesce(sum((''x'' || left(md5(convert_to(ROW(%s)::text, ''UTF8'')), 15))::bit(60)::int8), 0)
         FROM ',
        (SELECT string_agg(quote_ident(attname), ',' ORDER BY attnum) FROM pg_attribute
         WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped))
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND NOT relispartition AND relpersistence = 'p'
      AND nspname NOT IN ('pg_catalog', 'information_schema', 'pgbraid')
    ORDER BY 1";

/// A table may be partitioned on one side only. A table that is not partitioned is read with `ONLY`.
const PARTITIONED: &str = "SELECT oid::regclass FROM pg_class WHERE relkind = 'p'";

/// Compares every table of the source, except those in `but`.
pub fn digests(source: &Database, target: &Database, but: &[&str]) -> Result<Vec<Digest>> {
    let tables = source.rows(TABLES)?;
    if tables.is_empty() {
        return Err(Error("the source has no tables to compare".into()));
    }
    let queries =
        tables.iter().filter_map(|row| row.split_once('\x01')).filter(|(table, _)| !but.contains(table));
    let partitioned = [source.rows(PARTITIONED)?, target.rows(PARTITIONED)?];
    let digest = |(table, query): (&str, &str)| {
        let on = |side: usize| {
            let only = if partitioned[side].iter().any(|name| name == table) { "" } else { "ONLY " };
            format!("{query}{only}{table}")
        };
        let sides: [String; 2] = [source.value(&on(0))?, target.value(&on(1))?];
        let count = |side: &String| side.split(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0);
        Ok(Digest { table: table.into(), rows: sides.each_ref().map(count), is_equal: sides[0] == sides[1] })
    };
    queries.map(digest).collect()
}

/// Fails unless every table of the source, except those in `but`, is equal on the target.
pub fn require_equal(source: &Database, target: &Database, but: &[&str]) -> Result {
    match digests(source, target, but)?.into_iter().find(|digest| !digest.is_equal) {
        Some(Digest { table, rows: [ours, theirs], .. }) => {
            Err(Error(format!("{table} differs: {ours} rows on the source, {theirs} on the target")))
        }
        None => Ok(()),
    }
}
