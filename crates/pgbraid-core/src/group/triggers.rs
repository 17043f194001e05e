//! Builds the SQL for the table, functions and triggers that stamp a table's local writes with their time.
//!
//! The commit time of a row's `xmin` cannot replace a stamp. A deleted row has no `xmin`, a rewrite of the table
//! changes it, and after a wraparound an old row's `xmin` can name a recent transaction.
//!
//! The work is done in the triggers' WHEN conditions, which are always false. The server stores a condition parsed, so
//! renaming a column breaks no write. And a statement that changes many rows queues no trigger events.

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

/// Creates a trigger whose `condition` is evaluated only for local writes, and not for those of another node.
fn trigger(table: &TableName, name: &str, event: &str, each: &str, condition: &str, oid: u32) -> String {
    let when =
        format!("CASE WHEN current_setting('{PEER_SETTING}', true) <> '' THEN false ELSE {condition} END");
    format!(
        "CREATE TRIGGER {name} {event} ON {table} FOR EACH {each} WHEN ({when}) EXECUTE FUNCTION {};
         ALTER TABLE {table} ENABLE ALWAYS TRIGGER {name};",
        guard_function(oid),
    )
}

/// Refuses TRUNCATE on the table with this OID, or on one of its partitions.
pub fn guard(oid: u32, table: &TableName) -> String {
    trigger(table, "pgbraid_truncate", "BEFORE TRUNCATE", "STATEMENT", "true", oid)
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
    fn key_columns(&self) -> String {
        join((0..self.key.len()).map(|place| format!("k{place}")))
    }

    /// Creates or replaces the function that stamps a key. Without `is_open`, the function refuses the write.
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
                self.key_columns(),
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
        let columns =
            self.key.iter().zip(0..).map(|(it, at)| format!("k{at} {} {}", it.base_type, it.collate));
        let key = |row: &str| {
            join(self.key.iter().map(|it| format!("{row}.{}::{}", ident(&it.name), it.base_type)))
        };
        let (old, new) = (key("OLD"), key("NEW"));
        let moved =
            format!("{stamps}({new}) OR (NOT record_image_eq(ROW({old}), ROW({new})) AND {stamps}({old}))");
        let row_trigger = |event: &str, condition: &str| {
            let name = format!("pgbraid_stamp_{event}");
            trigger(self.name, &name, &format!("AFTER {event}"), "ROW", condition, oid)
        };
        let triggers = [
            row_trigger("insert", &format!("{stamps}({new})")),
            row_trigger("update", &moved),
            row_trigger("delete", &format!("{stamps}({old})")),
        ];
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
            self.key_columns(),
            self.function(is_open),
            guard_function(oid),
            triggers.concat(),
        )
    }
}
