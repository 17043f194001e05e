//! The objects that stamp a table's local writes.
//!
//! A row's own `xmin` would not do. A deleted row has none, a rewrite of the table changes it, and
//! after a wraparound an old row's can name a recent transaction.
//!
//! The work is done in the triggers' conditions, which are always false. A condition is kept parsed, so
//! renaming a column breaks no write, and a statement that changes many rows queues no events.

use serde::Deserialize;

use crate::statement::{PEER_SETTING, stamp_table};
use crate::text::{TableName, ident, join, literal};

/// A column of a primary key.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct KeyColumn {
    /// Its name.
    pub name: String,
    /// Its base type as SQL, with no length.
    pub base_type: String,
    /// `COLLATE` and its collation, or nothing.
    pub collate: String,
}

/// A table to stamp.
#[derive(Debug, Clone, Copy)]
pub struct Stamping<'a> {
    /// Its OID.
    pub oid: u32,
    /// Its name.
    pub name: &'a TableName,
    /// Its primary key.
    pub key: &'a [KeyColumn],
    /// The node that it is on.
    pub node: &'a str,
}

fn guard_function(oid: u32) -> String {
    format!("pgbraid.guard_{oid}()")
}

/// A condition that gives `then` unless the session writes for another node.
fn if_local(then: &str) -> String {
    format!("CASE WHEN current_setting('{PEER_SETTING}', true) <> '' THEN false ELSE {then} END")
}

fn trigger(table: &TableName, name: &str, (event, each): (&str, &str), condition: &str, oid: u32) -> String {
    format!(
        "CREATE TRIGGER {name} {event} ON {table} FOR EACH {each} WHEN ({}) EXECUTE FUNCTION {};
         ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name};",
        if_local(condition),
        guard_function(oid),
    )
}

/// Refuses TRUNCATE on the table with this OID, or on one of its partitions.
pub fn guard(oid: u32, table: &TableName) -> String {
    trigger(table, "pgbraid_truncate", ("BEFORE TRUNCATE", "STATEMENT"), "true", oid)
}

/// Removes all that [`Stamping::creation`] and [`guard`] have made for the table with this OID.
pub fn removal(oid: u32) -> String {
    let stamps = stamp_table(oid);
    format!(
        "DROP FUNCTION IF EXISTS {}, {stamps} CASCADE; DROP TABLE IF EXISTS {stamps};",
        guard_function(oid)
    )
}

impl Stamping<'_> {
    fn places(&self) -> String {
        join((0..self.key.len()).map(|place| format!("k{place}")))
    }

    /// Creates or replaces the function that stamps a key. Unless the node `is_open`, it refuses the write.
    pub fn function(&self, is_open: bool) -> String {
        let stamps = stamp_table(self.oid);
        let body = match is_open {
            true => format!(
                "BEGIN
                     INSERT INTO {stamps} VALUES ({}, clock_timestamp(), {}, true) ON CONFLICT ({})
                     DO UPDATE SET at = excluded.at, node = excluded.node, is_local = true;
                     RETURN false;
                 END",
                join((1..=self.key.len()).map(|number| format!("${number}"))),
                literal(self.node),
                self.places(),
            ),
            false => "BEGIN
                          RAISE 'this node is still joining its pgbraid group' USING ERRCODE = '55000',
                              HINT = 'Write to another node, or wait until pgbraid group wait returns.';
                      END"
            .into(),
        };
        format!(
            "CREATE OR REPLACE FUNCTION {stamps}({}) RETURNS boolean LANGUAGE plpgsql
             SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {};",
            join(self.key.iter().map(|column| &column.base_type)),
            literal(&body),
        )
    }

    /// Creates the table of stamps, the functions and the row triggers.
    pub fn creation(&self, is_open: bool) -> String {
        let (stamps, oid) = (stamp_table(self.oid), self.oid);
        let columns = self
            .key
            .iter()
            .enumerate()
            .map(|(place, it)| format!("k{place} {} {}", it.base_type, it.collate));
        let key = |row: &str| {
            join(self.key.iter().map(|it| format!("{row}.{}::{}", ident(&it.name), it.base_type)))
        };
        let (old, new) = (key("OLD"), key("NEW"));
        let moved =
            format!("{stamps}({new}) OR (NOT record_image_eq(ROW({old}), ROW({new})) AND {stamps}({old}))");
        let triggers = [
            ("insert", format!("{stamps}({new})")),
            ("update", moved),
            ("delete", format!("{stamps}({old})")),
        ]
        .map(|(event, condition)| {
            trigger(
                self.name,
                &format!("pgbraid_stamp_{event}"),
                (&format!("AFTER {event}"), "ROW"),
                &condition,
                oid,
            )
        });
        format!(
            "CREATE TABLE {stamps} ({}, at timestamptz NOT NULL, node text COLLATE \"C\" NOT NULL,
                                    is_local boolean NOT NULL, PRIMARY KEY ({}));
             {}
             GRANT EXECUTE ON FUNCTION {stamps} TO PUBLIC;
             CREATE FUNCTION {} RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 RAISE 'cannot truncate a table of a pgbraid group' USING ERRCODE = '0A000',
                     DETAIL = 'The nodes could not agree on which rows it removes.', HINT = 'Use DELETE.';
             END $$;
             {}",
            join(columns),
            self.places(),
            self.function(is_open),
            guard_function(oid),
            triggers.concat(),
        )
    }
}
