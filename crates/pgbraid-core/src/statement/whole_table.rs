//! Statements that are not about single rows: COPY, TRUNCATE, and the record of a skipped change.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{guard, lock};
use crate::apply::Truncate;
use crate::protocol::Format;
use crate::relation::{Access, Role, Table};
use crate::text::{ident, join};

/// Records a change of a transaction that the user skipped, given its commit LSN, table, operation and key.
pub const RECORD_SKIPPED: &str =
    "SELECT pgbraid.record($1::pg_lsn, $2::text, $3::text, 'transaction-skipped', $4::text)";

/// A statement without parameters or rows.
#[derive(Debug, PartialEq, Eq)]
pub struct Command {
    pub sql: String,
    /// The role that the statement runs as, unless that is pgbraid's.
    pub role: Option<Role>,
}

/// Starts a COPY into every column that the target does not compute.
pub fn copy_in(table: &Table) -> String {
    let columns = join(table.stored().map(|at| ident(&table.columns[at].name)));
    let format = if table.format == Format::Binary { "binary" } else { "text" };
    format!("COPY {} ({columns}) FROM STDIN (FORMAT {format})", table.name)
}

/// Empties exactly these tables. If a table's code has to run as its owner, all that owner's tables are emptied as the
/// owner.
pub fn truncate(truncate: &Truncate) -> Vec<Command> {
    let Truncate { tables, restart_identity } = truncate;
    let own = |sql| Command { sql, role: None };
    let guarded = tables.iter().filter(|table| table.access == Access::Guarded);
    let mut commands: Vec<Command> = guarded.flat_map(|table| [lock(table), guard(table)]).map(own).collect();
    let roles: BTreeMap<u32, &Role> =
        tables.iter().filter_map(|table| table.access.role()).map(|role| (role.oid, role)).collect();
    for role in roles.values().copied().map(Some).chain([None]) {
        let group = tables.iter().filter(|table| roles.get(&table.owner).copied() == role);
        let statements = emptying(group.collect(), *restart_identity);
        commands.extend(statements.into_iter().map(|sql| Command { sql, role: role.cloned() }));
    }
    commands.extend(tables.iter().map(|table| own(guard(table))));
    commands
}

/// TRUNCATE refuses a table that a foreign key from outside the list refers to. CASCADE would empty the referring table
/// too, although the source did not. So such a table is emptied with DELETE.
fn emptying(mut together: Vec<&Arc<Table>>, restart_identity: bool) -> Vec<String> {
    let mut statements = Vec::new();
    let is_outside = |oid: &u32, together: &[&Arc<Table>]| !together.iter().any(|table| table.oid == *oid);
    while let Some(at) =
        together.iter().position(|table| table.referenced_by.iter().any(|oid| is_outside(oid, &together)))
    {
        statements.push(format!("DELETE FROM {}", together.remove(at).own_rows()));
    }
    if !together.is_empty() {
        let restart = restart_identity && together.iter().all(|table| table.owned);
        let tables = join(together.iter().map(|table| table.own_rows()));
        statements.push(format!("TRUNCATE {tables}{}", if restart { " RESTART IDENTITY" } else { "" }));
    }
    statements
}
