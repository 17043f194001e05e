//! Reads from one node's catalog what a group needs to know about its tables.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use pgbraid_core::Problem;
use pgbraid_core::group::triggers::KeyColumn;
use pgbraid_core::group::{Contents, NodeRecord, Series};
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{TableName, array, ident, join};
use serde::Deserialize;

use crate::catalog::partitions::{self, LeafTable};
use crate::catalog::{expand, publication, published};
use crate::pg::{Db, Kind, Result};
use crate::privilege;
use crate::privilege::scan::Scanner;
use crate::source::rows;
use crate::source::snapshot::Snapshot;
use crate::state::stamped;

#[derive(Deserialize)]
pub struct KeySequence {
    /// The sequence's name as SQL.
    pub name: String,
    pub column: String,
    /// Whether a unique index has only this column.
    pub is_whole_key: bool,
    pub series: Option<Series>,
}

#[derive(Deserialize)]
pub struct TableFacts {
    pub oid: u32,
    pub name: TableName,
    pub is_partitioned: bool,
    pub is_owned: bool,
    /// Whether the table has ever held a row.
    pub has_pages: bool,
    /// The names, as SQL, of the table and its partitions that need `REPLICA IDENTITY FULL` and lack it.
    pub lack_full: Vec<String>,
    /// Whether the table has `REPLICA IDENTITY FULL` or needs it.
    pub takes_full: bool,
    pub has_virtual: bool,
    /// The publications that could send the table's stored generated columns, but do not.
    pub omit_generated: Vec<String>,
    /// The primary key. It is empty if there is none, or if it is deferrable.
    pub key: Vec<KeyColumn>,
    /// Each column's type, by the column's name.
    pub columns: BTreeMap<String, String>,
    /// The constraints, collations and other definitions that decide what a change does to the table, in words.
    pub rules: BTreeSet<String>,
    /// The partition keys and bounds.
    pub partitioning: BTreeSet<String>,
    pub other_unique: Vec<String>,
    pub has_foreign_key: bool,
    /// Whether a built-in subscription writes to the table.
    pub is_subscribed: bool,
    pub has_triggers: bool,
    /// The sequences that fill columns of unique indexes.
    pub sequences: Vec<KeySequence>,
    /// The OIDs of the catalog rows that publish the table.
    #[serde(skip)]
    pub entries: Vec<u32>,
    /// Whether some rows, columns or kinds of change are not published.
    #[serde(skip)]
    pub is_filtered: bool,
    #[serde(skip)]
    pub is_stamped: bool,
    /// Whether the primary key has changed since the table was added to the group.
    #[serde(skip)]
    pub is_rekeyed: bool,
}

/// Another node's table, whose changes a link applies to this node's table of the same name.
#[derive(Deserialize)]
pub struct Followed {
    pub peer: String,
    pub oid: u32,
    #[serde(flatten)]
    pub name: TableName,
    pub entries: Vec<u32>,
}

pub struct NodeFacts {
    pub node: String,
    pub record: Option<NodeRecord>,
    pub tables: BTreeMap<TableName, TableFacts>,
    /// The followed tables for which this node's table is not stamped, as after a DROP and CREATE.
    pub orphans: Vec<Followed>,
}

impl NodeFacts {
    pub fn of(db: &mut Db, node: &str, record: Option<NodeRecord>, publications: &[String]) -> Result<Self> {
        let published = publication::tables(db, publications)?;
        let oids: Vec<u32> = published.iter().map(|table| table.oid).collect();
        let published: HashMap<u32, Published> = oids.iter().copied().zip(published).collect();
        let relations = published::relations(db, &oids, publications, false)?;
        let relations: HashMap<u32, _> = relations.into_iter().map(|it| (it.relation.oid, it)).collect();
        let (stamped, rekeyed, mut orphans) = match record {
            Some(_) => (stamped::all(db)?, stamped::rekeyed(db)?, followed(db)?),
            None => Default::default(),
        };
        let mut tables = BTreeMap::new();
        let sql = expand(&include_str!("facts.sql").replace("{rules}", include_str!("rules.sql")), db);
        for mut table in db.rows::<TableFacts>(&sql, &[&array(&oids)])? {
            let (published, Some(sent)) = (&published[&table.oid], relations.get(&table.oid)) else {
                continue;
            };
            let is_unsent = |(name, kind): (&String, &String)| {
                !kind.ends_with(" GENERATED") && sent.relation.columns.iter().all(|it| it.name != *name)
            };
            table.is_filtered =
                published.is_partial() || sent.filter.is_some() || table.columns.iter().any(is_unsent);
            table.is_stamped = stamped.get(&table.oid).is_some_and(|stamped| stamped.covers(published));
            table.is_rekeyed = rekeyed.contains(&table.name);
            table.entries.clone_from(&published.entries);
            for sequence in &mut table.sequences {
                sequence.series = series(db, &sequence.name)?;
            }
            tables.insert(table.name.clone(), table);
        }
        orphans.retain(|theirs| tables.get(&theirs.name).is_some_and(|table| !table.is_stamped));
        Ok(Self { node: node.into(), record, tables, orphans })
    }

    pub fn is_empty(&self, db: &mut Db, trusts_owners: bool) -> Result<bool> {
        for table in self.tables.values().filter(|table| table.has_pages) {
            if table.has_rows(db, trusts_owners)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Computes a digest of each table's rows under the snapshot.
    pub fn contents(&self, db: &mut Db, snapshot: &Snapshot, scanner: &Scanner) -> Result<Contents> {
        snapshot.import(db)?;
        let mut leaves =
            partitions::leaves(db, &self.tables.values().map(|table| table.oid).collect::<Vec<_>>())?;
        leaves.retain(|leaf| leaf.extent.pages > 0 || leaf.rewritten);
        db.commit()?;
        scanner.set_up(db, leaves.iter().map(LeafTable::scanned))?;
        snapshot.import(db)?;
        let mut sums: HashMap<u32, (&TableFacts, u64, i128)> =
            self.tables.values().map(|table| (table.oid, (table, 0, 0))).collect();
        for leaf in &leaves {
            let (table, count, sum) =
                sums.get_mut(&leaf.root).expect("each leaf belongs to one of the tables");
            let access = if rows::lock(db, leaf)? { scanner.access(db, leaf.scanned())? } else { None };
            let altered = || Problem::new(format!("{} was altered while it was compared", leaf.name));
            let access = access.ok_or_else(|| Kind::Transient.because(altered()))?;
            let row = join(table.columns.keys().map(|name| ident(name)));
            let sql = format!(
                "SELECT count(*), coalesce(sum(hashtextextended(ROW({row})::text COLLATE \"C\", 0)), 0) FROM ONLY {}",
                leaf.name
            );
            let found = db.execute(&privilege::select(&access, &sql, &["int8", "numeric"]))?;
            *count += db.field::<u64>(&found, 0)?;
            *sum += db.field::<i128>(&found, 1)?;
            rows::release(db)?;
        }
        db.commit()?;
        let digest = |count, sum| if count == 0 { "0:".into() } else { format!("{count}:{sum}") };
        Ok(sums.into_values().map(|(it, count, sum)| (it.name.to_string(), digest(count, sum))).collect())
    }
}

impl TableFacts {
    pub fn has_rows(&self, db: &mut Db, trusts_owners: bool) -> Result<bool> {
        privilege::has_rows(db, self.oid, &self.name.own_rows(self.is_partitioned), trusts_owners)
    }

    /// Reads again whether the table or one of its partitions has ever held a row.
    pub fn was_written(&self, db: &mut Db) -> Result<bool> {
        Ok(!partitions::with_pages(db, std::iter::once(self.oid))?.is_empty())
    }
}

fn followed(db: &mut Db) -> Result<Vec<Followed>> {
    let sql = "SELECT peer, source_oid AS oid, schema_name AS schema, table_name AS table, entries
               FROM pgbraid.member JOIN pgbraid.subscription ON name = subscription WHERE peer IS NOT NULL";
    db.rows(sql, &[])
}

/// Reads the sequence itself, because `pg_sequences` shows no value for one that was restarted and not called since.
fn series(db: &mut Db, name: &str) -> Result<Option<Series>> {
    let sql = format!(
        "SELECT last_value::numeric + CASE WHEN is_called THEN seqincrement ELSE 0 END AS next, seqincrement AS step,
                CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END AS end
         FROM {name} AS state, pg_sequence WHERE seqrelid = $1::regclass"
    );
    db.row(&sql, &[name])
}
