//! The statements that compare writes with a table's stamps.
//!
//! A key's stamp also serves as its lock, so that two links cannot both find the key unused. The row is locked before
//! the stamp, as in the application's own writes; the other order would deadlock with them.
//!
//! A local write is stamped before it commits. Its true time is the commit time of the stamp's own transaction, which
//! is what the other nodes read from the stream.

use super::Field;
use super::builder::{key_prefix, parameter};
use super::find::same_key;
use super::guard::guard_ctes;
use crate::relation::{Locator, Role, Table};
use crate::text::{TableName, ident, join, literal};

/// The true time of the stamp `s`.
pub const STAMP_TIME: &str =
    "CASE WHEN s.is_local THEN coalesce(pg_xact_commit_timestamp(s.xmin), s.at) ELSE s.at END";
/// The setting that names the node whose changes a session writes. Such a session writes the stamps itself.
pub const PEER_SETTING: &str = "pgbraid.peer";
/// The SQLSTATE for a write from too far in the future.
pub const CLOCK_AHEAD: &str = "PB002";
/// A conflict's record has at most this many characters of each version.
const VERSION_LENGTH: usize = 4000;

pub fn stamp_table(oid: u32) -> String {
    format!("pgbraid.stamp_{oid}")
}

/// Reads a column from the row of the oldest local write that has a stamp, if that write is no later than `$1`. `key`
/// has the name and the equality operator of each column of the primary key.
pub fn oldest_stamped_value(oid: u32, table: &TableName, key: &[(&str, &str)], column: &str) -> String {
    let same = key.iter().enumerate().map(|(at, (name, is))| format!("t.{} {is} s.k{at}", ident(name)));
    format!(
        "SELECT t.{} FROM {} s JOIN {table} t ON {}
         WHERE s.is_local AND {STAMP_TIME} <= $1::timestamptz ORDER BY {STAMP_TIME} LIMIT 1",
        ident(column),
        stamp_table(oid),
        same.collect::<Vec<_>>().join(" AND "),
    )
}

/// Returns once the target's clock has passed the time `$1`.
pub const AWAIT_CLOCK: &str = "SELECT WHERE NOT pgbraid.await_clock($1::timestamptz)";

/// A query on a table's stamps. Its parameters are arrays: one for each of its [fields](Self::fields), one with the
/// writes' commit times, and a last one that depends on the query.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ConflictQuery {
    /// Locks the keys, and stamps those where the write wins. The last array says for which keys a row is expected. The
    /// query returns a row if a write has lost, or if an expectation was wrong.
    Stamp,
    /// Follows the stamp query, with the same parameters. Returns a number for each write: -1 if the write has lost, or else
    /// the number of rows with its key.
    Outcome,
    /// Follows the statements that have applied the writes, and so locked their rows. It raises an error if one should have
    /// lost. With `stamps`, it also stamps them. Without, it only replaces the stamps of the local writes that they have
    /// overwritten, so that a local stamp always belongs to the row's current version.
    Confirm { stamps: bool },
    /// Records writes that have lost: rows if `has_rows`, and otherwise deletes. The last array has their commit LSNs.
    Record { has_rows: bool },
}

impl ConflictQuery {
    pub fn fields(self, table: &Table) -> Vec<Field> {
        let width = if self == (Self::Record { has_rows: true }) { table.columns.len() } else { 0 };
        table.key.iter().map(|&at| Field::Old(at)).chain((0..width).map(Field::New)).collect()
    }

    pub fn sql(self, table: &Table) -> String {
        let (Some(order), Locator::Unique(index_keys)) = (&table.stamps, &table.locator) else {
            unreachable!("a group's table has a primary key")
        };
        let fields = self.fields(table);
        let (times, last) = (format!("${}::timestamptz[]", fields.len() + 1), fields.len() + 2);
        let last_type = if matches!(self, Self::Record { .. }) { "pg_lsn" } else { "bool" };
        let (stamps, peer) = (stamp_table(table.oid), format!("(SELECT current_setting('{PEER_SETTING}'))"));
        let row = format!("FROM {} AS t WHERE {}", table.own_rows(), same_key(table, index_keys, false));
        let version = |values: String| format!("left(ROW({values})::text, {VERSION_LENGTH})");
        // What the target has under the key: whether there is a row, how many, or the row's text.
        let held = match self {
            Self::Stamp => format!("(SELECT true {row} FOR NO KEY UPDATE)"),
            Self::Outcome => format!("(SELECT count(*) {row})"),
            Self::Confirm { .. } => String::new(),
            Self::Record { .. } => {
                let columns = table.columns.iter().map(|column| format!("t.{}", ident(&column.name)));
                format!("(SELECT {} {row})", version(join(columns)))
            }
        };
        let array = |(&field, number): (&Field, usize)| match field {
            // Only the owner may read a value as one of its own types.
            Field::New(at) if table.access.role().is_some() => format!("unnest(${number}::text[]) AS n{at}"),
            _ => parameter(table, true, field, &format!("${number}")),
        };
        let mut arrays: Vec<String> = fields.iter().zip(1..).map(array).collect();
        let held = match table.access.role().filter(|_| !held.is_empty()) {
            None => held,
            Some(role) => {
                arrays.push(format!("unnest({}) AS held", as_owner(table, role, &held)));
                "u.held".into()
            }
        };
        let given = format!(
            "(SELECT {}, unnest({times}) AS at, unnest(${last}::{last_type}[]) AS given) u",
            join(arrays)
        );
        let guard: String = guard_ctes(table).into_iter().map(|cte| cte + ", ").collect();
        let stamp = table.key.iter().zip(index_keys).map(|(at, key)| {
            let place = order.iter().position(|known| known == at).expect("both list the key's columns");
            format!("s.k{place} {} u.o{at}", key.operator)
        });
        let stamp = format!("FROM {stamps} s WHERE {}", stamp.collect::<Vec<_>>().join(" AND "));
        let upsert = |from: &str| {
            format!(
                "INSERT INTO {stamps} AS s SELECT {}, at, {peer}, false FROM {from}
                     ON CONFLICT ({}) DO UPDATE SET at = excluded.at, node = excluded.node, is_local = false
                     WHERE (excluded.at, excluded.node) >= ({STAMP_TIME}, s.node) RETURNING 1",
                join(order.iter().map(|at| format!("o{at}"))),
                join((0..order.len()).map(|place| format!("k{place}"))),
            )
        };
        match self {
            Self::Stamp => format!(
                "WITH {guard}locked AS MATERIALIZED (SELECT *, {held} IS NOT NULL AS found FROM {given}), won AS (
                     {})
                 SELECT 1 WHERE (SELECT count(*) FROM won) <> cardinality({times})
                             OR EXISTS (SELECT FROM locked WHERE found <> given)",
                upsert("locked"),
            ),
            Self::Confirm { stamps: true } => format!(
                "WITH won AS ({})
                 SELECT pgbraid.miscount(count(*), cardinality({times})) FROM won HAVING count(*) <> cardinality({times})",
                upsert(&given),
            ),
            Self::Confirm { stamps: false } => format!(
                "WITH stamped AS (
                     SELECT * FROM {given}, LATERAL (SELECT s.is_local, ({STAMP_TIME}, s.node) > (u.at, {peer}) AS is_later {stamp} OFFSET 0) s
                     WHERE EXISTS (SELECT FROM {stamps})), replaced AS (
                     {})
                 SELECT pgbraid.miscount(count(*), 0) FROM stamped WHERE is_later HAVING count(*) > 0",
                upsert("stamped WHERE is_local AND NOT is_later"),
            ),
            Self::Outcome => format!(
                "WITH {guard}outcome AS (
                   SELECT CASE WHEN (SELECT NOT s.is_local AND (s.at, s.node) = (u.at, {peer}) {stamp}) THEN {held}::int8 ELSE -1 END
                   FROM {given})
                 TABLE outcome"
            ),
            Self::Record { has_rows } => {
                let lost = version(join((0..table.columns.len()).map(|at| format!("u.n{at}"))));
                let (operation, lost) = if has_rows { ("write", &*lost) } else { ("delete", "NULL") };
                format!(
                    "WITH {guard}u AS (SELECT * FROM {given})
                     INSERT INTO pgbraid.conflict (subscription, commit_lsn, relation, operation, resolution, key,
                                                   lost, lost_at, lost_node, kept, kept_at, kept_node)
                     SELECT current_setting('pgbraid.subscription'), u.given, {}, '{operation}', 'later-wins',
                            left({} || ROW({})::text, 500), {lost}, u.at, {peer}, {held}, later.*
                     FROM u, LATERAL (SELECT {STAMP_TIME}, s.node {stamp} OFFSET 0) later RETURNING 1",
                    literal(&table.name.to_string()),
                    key_prefix(table),
                    join(table.key.iter().map(|at| format!("u.o{at}"))),
                )
            }
        }
    }
}

/// An array with the text of the expression `held` for each key, evaluated as the owner. The keys are the first
/// parameters.
fn as_owner(table: &Table, role: &Role, held: &str) -> String {
    // The command is put together on the server. No name holds a zero byte, so a zero byte marks the place of each
    // array.
    let keys = join(table.key.iter().map(|&at| parameter(table, true, Field::Old(at), "\0")));
    let command = format!("SELECT ARRAY[{held}::text] FROM (SELECT {keys}) u");
    let fragments = command.split('\0').enumerate().map(|(number, fragment)| match number {
        0 => literal(fragment),
        _ => format!("quote_literal(${number}::text[]::text), {}", literal(fragment)),
    });
    format!("ARRAY(SELECT r[1] FROM {} r)", role.call(&format!("concat({})", join(fragments)), "NULL", true))
}
