//! The queries that read one table on one side.

use super::diff::ListedRow;
use super::hash::{HashMode, Term, combine, output};
use super::repair::{Query, text_array};
use super::verdict::Expectation;
use crate::relation::{Index, Locator, Table, TargetColumn, TargetTable};
use crate::text::{array, ident, join};

/// A row that has no key is shown by this many characters of its text.
const LABEL_CHARS: usize = 200;

/// How a table is compared.
pub struct Comparison {
    /// The names of the columns by which rows are paired. If there are none, equal rows are counted.
    pub key: Vec<String>,
    pub source: TableQueries,
    pub target: TableQueries,
}

/// One side of a [`Comparison`].
pub struct TableQueries {
    /// The table as SQL, with `ONLY` unless it is partitioned.
    rows: String,
    /// The publication's row filter, or `true`.
    pub filter: String,
    /// Every column that is sent.
    columns: Vec<String>,
    key: Vec<String>,
    key_hash: String,
    row_hash: String,
    /// The condition that finds the row with the key `k` through an index, if there is a usable one.
    probe: Option<String>,
}

impl Comparison {
    /// `None` if a side lacks a column of `table`. A column that both sides generate is compared even if it is not
    /// sent.
    pub fn new(
        table: &Table,
        source: &TargetTable,
        target: &TargetTable,
        filter: Option<&str>,
        expectation: Expectation,
        hash_mode: HashMode,
    ) -> Option<Self> {
        // If the target may hold several rows with the same key, the key cannot pair the rows.
        let key: &[usize] = match table.locator {
            Locator::Unique(_) => &table.key,
            Locator::FullRow { .. } if !table.full && expectation == Expectation::Equal => &table.key,
            _ => &[],
        };
        let find = |ours: &TargetColumn| source.columns.iter().find(|it| it.name == ours.name).cloned();
        let sent: Vec<TargetColumn> = table.columns.iter().map(find).collect::<Option<_>>()?;
        let check = |at| table.checks.iter().find(|(checked, _)| *checked == at).map(|(_, check)| check);
        let is_unsent = |ours: &&TargetColumn| ours.generated && sent.iter().all(|it| it.name != ours.name);
        let generated = target
            .columns
            .iter()
            .filter(is_unsent)
            .filter_map(|ours| Some((find(ours).filter(|it| it.generated)?, ours)));
        let matched = sent.iter().cloned().zip(&table.columns).chain(generated).enumerate();
        let terms: Vec<Term> =
            matched.map(|(at, (theirs, ours))| hash_mode.term(at, &theirs, ours, check(at))).collect();
        let queries = |side: &TargetTable, columns: &[TargetColumn], term: fn(&Term) -> &String| {
            let row_hash = combine(terms.iter().map(term));
            let key_columns: Vec<&TargetColumn> = key.iter().map(|&at| &columns[at]).collect();
            TableQueries {
                rows: side.name.own_rows(side.is_partitioned()),
                filter: "true".into(),
                columns: columns.iter().map(|column| ident(&column.name)).collect(),
                key: key_columns.iter().map(|column| ident(&column.name)).collect(),
                key_hash: match key {
                    [] => row_hash.clone(),
                    _ => combine(key.iter().map(|&at| term(&terms[at]))),
                },
                row_hash,
                probe: side.indexes.iter().find_map(|index| probe(index, &key_columns)),
            }
        };
        Some(Self {
            key: key.iter().map(|&at| sent[at].name.clone()).collect(),
            source: TableQueries {
                filter: filter.unwrap_or("true").into(),
                ..queries(source, &sent, |term| &term.source)
            },
            target: queries(target, &table.columns, |term| &term.target),
        })
    }

    /// A query for the hashes of the keys in a group's table of stamps, whose columns have these names in the table.
    pub fn stamped_keys<'a>(&self, stamps: &str, names: impl Iterator<Item = &'a str>) -> String {
        let columns = join(names.enumerate().map(|(place, name)| format!("k{place} AS {}", ident(name))));
        format!("SELECT {} FROM (SELECT {columns} FROM {stamps}) t", self.target.key_hash)
    }

    /// Leaves out, on both sides, the rows whose keys have these hashes.
    pub fn leave_out(&mut self, hashes: &[i64]) {
        for side in [&mut self.source, &mut self.target] {
            side.filter =
                format!("({}) AND {} <> ALL ('{}'::int8[])", side.filter, side.key_hash, array(hashes));
        }
    }
}

/// The search condition for `index`, if the index narrows the search down to the rows with one key.
fn probe(index: &Index, key: &[&TargetColumn]) -> Option<String> {
    let conditions: Vec<String> = (index.keys.iter())
        .map_while(|part| {
            let at = key.iter().position(|column| column.name == part.column)?;
            let TargetColumn { name, base_type, stored_type, .. } = key[at];
            let collate = part.collation.as_ref().map(|name| format!(" COLLATE {name}")).unwrap_or_default();
            Some(format!("{}::{base_type} {} k.k{at}::{stored_type}{collate}", ident(name), part.operator))
        })
        .collect();
    let is_whole =
        conditions.len() >= key.len() || (index.identifies && conditions.len() == index.keys.len());
    (is_whole && !conditions.is_empty()).then(|| conditions.join(" AND "))
}

impl TableQueries {
    /// The types of the columns of [`Self::entries`].
    pub fn entry_types(&self) -> Vec<&'static str> {
        [&["int8", "int8", "int8", "text", "int8"][..], &vec!["text"; self.key.len().max(1)]].concat()
    }

    /// The number of columns that [`Self::look_up`] returns.
    pub fn look_up_width(&self, whole: bool) -> usize {
        2 + if whole { self.columns.len() } else { 0 }
    }

    fn bucket(&self, buckets: usize) -> String {
        format!("({} & {})::int4", self.key_hash, buckets - 1)
    }

    /// The select list for each bucket's number, row count and sum, and the `GROUP BY` clause that it needs.
    pub fn sums(&self, buckets: usize) -> (String, &'static str) {
        let (bucket, tail) =
            if buckets == 1 { ("0".into(), "") } else { (self.bucket(buckets), " GROUP BY 1") };
        (format!("{bucket}, count(*), coalesce(sum({}), 0)", self.row_hash), tail)
    }

    /// The condition that a row is in one of the chosen buckets.
    pub fn is_in(&self, chosen: &[bool]) -> String {
        if chosen.iter().all(|&is_chosen| is_chosen) {
            return "true".into();
        }
        let byte = |bits: &[bool]| bits.iter().rev().fold(0, |byte, &bit| byte << 1 | u8::from(bit));
        let map: String = chosen.chunks(8).map(|bits| format!("{:02x}", byte(bits))).collect();
        format!("get_bit('\\x{map}'::bytea, {}) = 1", self.bucket(chosen.len()))
    }

    /// A hash that tells one row version from any other, even from an equal row that has reused its `ctid`.
    fn version(&self) -> String {
        format!("hashtextextended(concat(tableoid, ctid, xmin) COLLATE \"C\", {})", self.row_hash)
    }

    /// The select list for the fields of a [`ListedRow`], in their order.
    ///
    /// The fields that only a repair needs are blank without `for_repair`. `wrap` is applied to the SQL of each value.
    pub fn entries(&self, for_repair: bool, wrap: impl Fn(String) -> String) -> String {
        let text = format!("ROW({})::text", join(&self.columns));
        let for_repair = match for_repair {
            true => format!("{}, ctid::text, octet_length({text})", self.version()),
            false => "0, '', 0".into(),
        };
        let values = match self.key[..] {
            [] => vec![format!("left({text}, {LABEL_CHARS})")],
            _ => self.key.iter().map(|column| output(column)).collect(),
        };
        format!("{}, {}, {for_repair}, {}", self.key_hash, self.row_hash, join(values.into_iter().map(wrap)))
    }

    /// Finds the current rows for the source's entries: by key, or without a key the row versions that were listed.
    ///
    /// The query returns each row's key hash and row hash, and with `whole` every column as text.
    pub fn look_up(&self, entries: &[ListedRow], whole: bool) -> Query {
        let values = self.columns.iter().filter(|_| whole).map(|column| output(column));
        let columns = join([self.key_hash.clone(), self.row_hash.clone()].into_iter().chain(values));
        let select = format!("SELECT {columns} FROM {} AS t WHERE ({})", self.rows, self.filter);
        if self.key.is_empty() {
            return self.at_ctids(&select, entries);
        }
        let mut values = vec![array(entries.iter().map(|entry| entry.key))];
        // An index may treat more values as equal than the hash does, so the hash is checked as well.
        let Some(probe) = &self.probe else {
            return Query { sql: format!("{select} AND {} = ANY ($1::int8[])", self.key_hash), values };
        };
        let parts = 0..self.key.len();
        values.extend(parts.clone().map(|at| text_array(entries.iter().map(|entry| &entry.values[at]))));
        let sql = format!(
            "SELECT found.* FROM unnest($1::int8[], {}) k(hash, {}), LATERAL ({select} AND {probe} AND {} = k.hash OFFSET 0) found",
            join(parts.clone().map(|at| format!("${}::text[]", at + 2))),
            join(parts.map(|at| format!("k{at}"))),
            self.key_hash,
        );
        Query { sql, values }
    }

    /// Deletes the listed row versions, and returns an empty array for each. A row that was updated since then stays.
    pub fn delete(&self, entries: &[ListedRow]) -> Query {
        let query = self.at_ctids(&format!("DELETE FROM {} AS t WHERE true", self.rows), entries);
        Query { sql: format!("{} RETURNING '{{}}'::text[]", query.sql), ..query }
    }

    fn at_ctids(&self, head: &str, entries: &[ListedRow]) -> Query {
        Query {
            sql: format!("{head} AND ctid = ANY ($1::tid[]) AND {} = ANY ($2::int8[])", self.version()),
            values: vec![
                array(entries.iter().map(|entry| &entry.ctid)),
                array(entries.iter().map(|entry| entry.version)),
            ],
        }
    }
}
