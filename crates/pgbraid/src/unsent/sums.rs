//! Adds up the hashes of a relation's rows in buckets, which shows where two relations differ without needing a key.

use std::collections::BTreeMap;

use pgbraid_core::relation::{Access, Use};
use pgbraid_core::text::{TableName, ident, join};
use serde::Deserialize;

use crate::pg::{Db, Kind, Result};
use crate::privilege::{self, scan::Scanned};

const BUCKETS: u32 = 1 << 14;

#[derive(Debug, Clone, Deserialize)]
pub struct Relation {
    pub oid: u32,
    pub name: TableName,
    /// The columns that are not generated.
    pub columns: Vec<String>,
    /// For an extension's table, the `WHERE` clause that chooses the user's rows. Otherwise it is empty.
    pub condition: String,
}

/// The number of rows and the sum of their hashes, for each bucket that has any.
pub type Sums = BTreeMap<u32, (u64, i64)>;

impl Relation {
    /// A `FROM` clause for the rows, each with its `ctid` as `pgbraid_at` and the hash of these columns as `pgbraid_hash`.
    pub fn hashed(&self, columns: &[String]) -> String {
        let (Self { name, condition, .. }, values) = (self, join(columns.iter().map(|it| ident(it))));
        let hash = format!(r#"hashtextextended(concat(ROW({values})) COLLATE "C", 0)"#);
        format!(
            "(SELECT *, ctid AS pgbraid_at, {hash} AS pgbraid_hash FROM ONLY {name} {condition} OFFSET 0) hashed"
        )
    }

    /// Locks the relation, and returns how to read it. Call it in a transaction.
    pub fn open(&self, db: &mut Db, trusts_owners: bool) -> Result<Access> {
        let Self { oid, name, .. } = self;
        Scanned { oid: *oid, name, is_partitioned: false, exposure: &Default::default() }.lock(db)?;
        let exposure = privilege::exposures(db, &[*oid])?.remove(oid).unwrap_or_default();
        let access = match exposure.access(Use::Scan, trusts_owners) {
            Ok(access) => access,
            Err(denial) => {
                let doing = format!("cannot read {name} on the {}", db.side());
                return Err(Kind::Blocked.because(denial.explain(doing, db.side(), &db.role()?)));
            }
        };
        privilege::enable(db, [&access])?;
        db.execute("SET LOCAL constraint_exclusion = off")?;
        if exposure.code_for(Use::Scan).next().is_some() {
            privilege::scan::load_expressions(db, &access, &name.own_rows(false))?;
        }
        Ok(access)
    }

    pub fn sums(&self, db: &mut Db, columns: &[String], trusts_owners: bool) -> Result<Sums> {
        db.transaction(|db| {
            let access = self.open(db, trusts_owners)?;
            let sql = format!(
                "SELECT {}, count(*), mod(sum(pgbraid_hash), 1e18)::int8 FROM {} GROUP BY 1",
                bucket(),
                self.hashed(columns)
            );
            let rows = db.execute(&privilege::select(&access, &sql, &["int8"; 3]))?;
            let number = |row, column| {
                String::from_utf8_lossy(rows.get(row, column).unwrap_or_default()).parse().unwrap_or(0i64)
            };
            Ok((0..rows.len())
                .map(|row| (number(row, 0) as u32, (number(row, 1) as u64, number(row, 2))))
                .collect())
        })
    }
}

/// The expression for a row's bucket.
pub fn bucket() -> String {
    format!("(pgbraid_hash & {})", BUCKETS - 1)
}

/// Reads both sides at once.
pub fn of_both(
    source: (&mut Db, &Relation),
    target: (&mut Db, &Relation),
    trusts_owners: bool,
) -> Result<[Sums; 2]> {
    let columns = &source.1.columns;
    std::thread::scope(|scope| {
        let theirs = scope.spawn(|| target.1.sums(target.0, columns, trusts_owners));
        let ours = source.1.sums(source.0, columns, trusts_owners);
        Ok([ours?, theirs.join().expect("a panic ends the process")?])
    })
}
