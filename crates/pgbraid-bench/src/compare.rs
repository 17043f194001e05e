//! Compares the published tables after a lap.
//!
//! The sandbox's comparison handles different schemas and encodings, and is slower than many laps. Here both sides have
//! the same schema, so a cheap hash of whole rows is enough.

use pgbraid_sandbox::{Database, Error, Result};

use crate::servers::{in_parallel, public_tables};

const TABLES_PER_QUERY: usize = 100;

/// Fails unless each table of the schema `public` has the same multiset of rows on both sides.
pub fn require_equal(source: &Database, target: &Database) -> Result {
    let tables = public_tables(source)?;
    let (ours, theirs) = in_parallel(|| digests(source, &tables), || digests(target, &tables))?;
    let Some(index) = (0..tables.len()).find(|&index| ours[index] != theirs[index]) else { return Ok(()) };
    let (table, ours, theirs) = (&tables[index], &ours[index], &theirs[index]);
    Err(Error(format!("table {table} differs: {ours} on the source, {theirs} on the target")))
}

fn digests(database: &Database, tables: &[String]) -> Result<Vec<String>> {
    let digest = |table: &String| {
        format!(
            "((SELECT format('%s rows with hash %s', count(*), coalesce(sum(hashtextextended(r::text, 0)), 0))
               FROM {table} r))"
        )
    };
    let mut digests = Vec::new();
    for some in tables.chunks(TABLES_PER_QUERY) {
        let list: Vec<_> = some.iter().map(digest).collect();
        digests.extend(database.rows(&format!("SELECT unnest(ARRAY[{}])", list.join(", ")))?);
    }
    Ok(digests)
}

#[cfg(test)]
mod tests {
    use pgbraid_sandbox::{Cluster, Installation};

    use super::*;

    #[test]
    fn one_changed_value_is_a_difference_and_the_order_of_rows_is_not() -> Result {
        let cluster = Cluster::new(&Installation::find(None)?, &[])?;
        let (source, target) = (cluster.create_database("")?, cluster.create_database("")?);
        source.run("CREATE TABLE a (); CREATE TABLE b AS VALUES (1, 'x'), (2, NULL)")?;
        target.run("CREATE TABLE a (); CREATE TABLE b AS VALUES (2, NULL), (1, 'x')")?;
        require_equal(&source, &target)?;
        target.run("UPDATE b SET column2 = '' WHERE column1 = 2")?;
        let error = require_equal(&source, &target).unwrap_err().0;
        assert!(error.starts_with("table b differs: 2 rows"), "{error}");
        Ok(())
    }
}
