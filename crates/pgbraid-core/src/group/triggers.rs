//! Builds the SQL for the table, functions and triggers that stamp a table's local writes with their time.
//!
//! The commit time of a row's `xmin` cannot replace a stamp. A deleted row has no `xmin`, a rewrite of the table
//! changes it, and after a wraparound an old row's `xmin` can name a recent transaction.
//!
//! The work is done in the triggers' WHEN conditions, which are always false. The server stores a condition parsed, so
//! renaming a column breaks no write. And a statement that changes many rows queues no trigger events. Each statement
//! reads the stored condition again, at a cost that grows with its length, so a condition is one function call.

use serde::Deserialize;

use crate::statement::{PEER_SETTING, stamp_table};
use crate::text::{TableName, ident, join, literal};

/// A column of a primary key.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct KeyColumn {
    pub name: String,
    /// The base type as SQL, without a length.
    pub base_type: String,
    /// The `COLLATE` clause, or nothing.
    pub collate: String,
}

/// A table to stamp.
#[derive(Debug, Clone, Copy)]
pub struct Stamping<'a> {
    pub oid: u32,
    pub name: &'a TableName,
    pub key: &'a [KeyColumn],
    pub node: &'a str,
}

fn guard_function(oid: u32) -> String {
    format!("pgbraid.guard_{oid}()")
}

fn update_function(oid: u32) -> String {
    format!("pgbraid.stamp_update_{oid}")
}

fn trigger(table: &TableName, name: &str, event: &str, each: &str, condition: &str, oid: u32) -> String {
    format!(
        "CREATE OR REPLACE TRIGGER {name} {event} ON {table} FOR EACH {each} WHEN ({condition}) EXECUTE FUNCTION {};
         ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name};",
        guard_function(oid),
    )
}

/// Refuses TRUNCATE on the table with this OID, or on one of its partitions, unless it runs on every node.
pub fn guard(oid: u32, table: &TableName) -> String {
    let is_local = format!("coalesce(current_setting('{PEER_SETTING}', true), '') = ''");
    trigger(table, "pgbraid_truncate", "BEFORE TRUNCATE", "STATEMENT", &is_local, oid)
}

/// Removes all that [`Stamping::creation`] and [`guard`] have made for the table with this OID.
pub fn removal(oid: u32) -> String {
    let (stamps, guard, update) = (stamp_table(oid), guard_function(oid), update_function(oid));
    format!("DROP FUNCTION IF EXISTS {guard}, {stamps}, {update} CASCADE; DROP TABLE IF EXISTS {stamps};")
}

impl Stamping<'_> {
    fn key_columns(&self) -> String {
        join((0..self.key.len()).map(|place| format!("k{place}")))
    }

    /// Creates or replaces the functions that stamp a local write. Without `is_open`, they refuse it.
    ///
    /// A `SET search_path` would add a sixth to their cost. So every name in them must have its schema, operators too.
    pub fn functions(&self, is_open: bool) -> String {
        let (stamps, width) = (stamp_table(self.oid), self.key.len());
        let [new, old] =
            [0, width].map(|first| join((1..=width).map(|number| format!("${}", first + number))));
        let stamp = |key: &str| match is_open {
            true => format!(
                "INSERT INTO {stamps} VALUES ({key}, pg_catalog.clock_timestamp(), {}, true) ON CONFLICT ({})
                 DO UPDATE SET at = excluded.at, node = excluded.node, is_local = true;",
                literal(self.node),
                self.key_columns(),
            ),
            false => "RAISE 'this node is still joining its pgbraid group' USING ERRCODE = '55000',
                          HINT = 'Write to another node, or wait until pgbraid group wait returns.';"
                .into(),
        };
        let function = |name: &str, keys: usize, statements: String| {
            let body = format!(
                "BEGIN
                 IF pg_catalog.current_setting('{PEER_SETTING}', true) OPERATOR(pg_catalog.<>) '' THEN RETURN false; END IF;
                 {statements}
                 RETURN false;
                 END"
            );
            format!(
                "CREATE OR REPLACE FUNCTION {name}({}) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER AS {};
                 GRANT EXECUTE ON FUNCTION {name} TO PUBLIC;",
                join(self.key.iter().map(|column| &column.base_type).cycle().take(keys * width)),
                literal(&body),
            )
        };
        let has_moved = format!("NOT pg_catalog.record_image_eq(ROW({new}), ROW({old}))");
        let update = format!("{} IF {has_moved} THEN {} END IF;", stamp(&new), stamp(&old));
        function(&stamps, 1, stamp(&new)) + &function(&update_function(self.oid), 2, update)
    }

    /// Creates or replaces the row triggers.
    pub fn triggers(&self) -> String {
        let key = |row: &str| join(self.key.iter().map(|it| format!("{row}.{}", ident(&it.name))));
        let (stamps, old, new) = (stamp_table(self.oid), key("OLD"), key("NEW"));
        let row_trigger = |(event, condition): (&str, String)| {
            let name = format!("pgbraid_stamp_{event}");
            trigger(self.name, &name, &format!("AFTER {event}"), "ROW", &condition, self.oid)
        };
        let update = format!("{}({new}, {old})", update_function(self.oid));
        [("insert", format!("{stamps}({new})")), ("update", update), ("delete", format!("{stamps}({old})"))]
            .map(row_trigger)
            .concat()
    }

    /// Creates the table of stamps, the functions and the row triggers.
    pub fn creation(&self, is_open: bool) -> String {
        let columns =
            self.key.iter().zip(0..).map(|(it, at)| format!("k{at} {} {}", it.base_type, it.collate));
        format!(
            "CREATE TABLE {} ({}, at timestamptz NOT NULL, node text COLLATE \"C\" NOT NULL,
                              is_local boolean NOT NULL, PRIMARY KEY ({}));
             {}
             CREATE FUNCTION {} RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 RAISE 'cannot truncate a table of a pgbraid group' USING ERRCODE = '0A000',
                     DETAIL = 'The nodes could not agree on which rows it removes.',
                     HINT = 'Use DELETE, or run the TRUNCATE on all nodes with pgbraid group alter.';
             END $$;
             {}",
            stamp_table(self.oid),
            join(columns),
            self.key_columns(),
            self.functions(is_open),
            guard_function(self.oid),
            self.triggers(),
        )
    }
}
