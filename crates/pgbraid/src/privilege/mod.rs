//! Keeps a table's owner from gaining pgbraid's privileges, on either server.
//!
//! Even planning a `SELECT` can call a function of the owner's, through an index or a statistics object. So this module
//! finds the code that is attached to a table (its [`Exposure`]), and runs statements as the owner where the resulting
//! [`Access`] requires that.

pub mod scan;

use hashbrown::HashMap;
use pgbraid_core::relation::{Access, Exposure, Restriction, Role, Use};
use pgbraid_core::text::{array, join, literal};
use pgbraid_pq::{Reply, Rows};
use serde::Deserialize;

use crate::pg::{Db, PINNED_SETTINGS, Result};

/// Settings that pgbraid changes after connecting. Like the pinned ones, they are restored after an owner's code.
const ALSO_RESTORED: [&str; 6] = [
    "client_encoding",
    "plan_cache_mode",
    "check_function_bodies",
    "constraint_exclusion",
    "pgbraid.subscription",
    "pgbraid.peer",
];

/// A lateral subquery about the table `c`. With `always`, it lists the code of trusted owners too.
pub fn exposure_sql(always: bool) -> String {
    include_str!("exposure.sql").replace("{omits_code}", if always { "false" } else { "owners.are_trusted" })
}

/// Like [`exposure_sql`], but right only where every owner is trusted. It is far cheaper to plan and to start.
pub fn trusted_exposure_sql() -> String {
    include_str!("exposure.sql").replace("{omits_code}", "true")
}

/// An expression for the [`Exposure`] of `c`, given [`exposure_sql`] under the name `exposure`.
pub fn exposure_json() -> String {
    include_str!("describe.sql").replace("{obstacle}", &obstacle_sql("c.relowner"))
}

fn obstacle_sql(role: &str) -> String {
    include_str!("obstacle.sql").replace("{role}", role)
}

/// The exposure of each of these tables that exists, by its OID.
pub fn exposures(db: &mut Db, oids: &[u32]) -> Result<HashMap<u32, Exposure>> {
    let sql = format!(
        "SELECT json_build_array(c.oid::int8, {}) FROM pg_class c, LATERAL ({} OFFSET 0) exposure WHERE c.oid = ANY ($1::oid[])",
        exposure_json(),
        exposure_sql(true),
    );
    Ok(db.column(&sql, &[&array(oids)])?.into_iter().collect())
}

/// Whether and how the connected role can act as another role.
#[derive(Deserialize)]
pub struct RoleAccess {
    pub role: Role,
    /// Whether `role` has the connected role's privileges already.
    pub is_trusted: bool,
    pub obstacle: Option<Restriction>,
}

pub fn role_access(db: &mut Db, role: &str) -> Result<Option<RoleAccess>> {
    let sql = format!(
        "SELECT json_build_object('oid', it.oid::int8, 'name', rolname) AS role,
                pg_has_role(it.oid, current_user, 'MEMBER') AS is_trusted, {} AS obstacle
         FROM pg_roles it WHERE rolname = $1",
        obstacle_sql("it.oid")
    );
    db.row(&sql, &[role])
}

/// The statement that creates the session's functions for running as this role. It needs a read-write transaction.
pub fn create_functions_sql(role: &Role) -> String {
    let names = PINNED_SETTINGS.iter().map(|(name, _)| *name).chain(ALSO_RESTORED);
    include_str!("as_owner.sql")
        .replace("{owner}", &role.oid.to_string())
        .replace("{settings}", &array(names))
}

/// Creates the session's functions for every owner in `accesses`. Call it before a read-only transaction begins.
pub fn enable<'a>(db: &mut Db, accesses: impl IntoIterator<Item = &'a Access>) -> Result<()> {
    let mut roles: Vec<&Role> = accesses.into_iter().filter_map(Access::role).collect();
    roles.sort_by_key(|role| role.oid);
    roles.dedup();
    roles.into_iter().try_for_each(|role| db.execute(&create_functions_sql(role)).map(drop))
}

/// Runs statements that take no parameters and return no rows.
pub fn execute(db: &mut Db, access: &Access, sql: &str) -> Result<()> {
    match access.role() {
        None => db.execute(sql).map(drop),
        Some(role) => db.query(&format!("SELECT {}", role.call("$1", "NULL", false)), &[sql]).map(drop),
    }
}

/// Fires the deferred triggers that the owner's code has left. Call it last before COMMIT.
pub fn fire_deferred_triggers(db: &mut Db, access: &Access) -> Result<()> {
    access.role().map_or(Ok(()), |role| db.execute(&role.fire_deferred_triggers()).map(drop))
}

/// A query with the same rows as `sql`, which has columns of these types and no parameters.
pub fn select(access: &Access, sql: &str, types: &[&str]) -> String {
    let Some(role) = access.role() else { return sql.into() };
    let call = role.call(&literal(&as_arrays(sql, types.len())), "NULL", true);
    format!("SELECT {} FROM {call} r", columns(types))
}

/// Runs a query that has `width` columns.
pub fn query(db: &mut Db, access: &Access, sql: &str, width: usize, values: &[&str]) -> Result<Rows> {
    match access.role() {
        None => db.query(sql, values),
        Some(role) => query_as(db, role, &as_arrays(sql, width), &columns(&vec!["text"; width]), values),
    }
}

/// Runs `sql`, which returns text arrays, as `role`. Then pgbraid's role selects `outside` from each array `r`.
pub fn query_as(db: &mut Db, role: &Role, sql: &str, outside: &str, values: &[&str]) -> Result<Rows> {
    db.execute("DEALLOCATE ALL")?;
    parse_as_owner_statement(db, sql).map_err(|error| db.error(error))?;
    let call = role.call("'EXECUTE as_owner'", "$1", true);
    db.query(&format!("SELECT {outside} FROM {call} r"), &[&array(values)])
}

/// Names the statement through the protocol. The owner's code can only use SQL's PREPARE, which as_owner.sql detects.
fn parse_as_owner_statement(db: &mut Db, sql: &str) -> Result<(), pgbraid_pq::Error> {
    let mut outcome = Ok(());
    db.connection.begin_pipeline()?;
    db.connection.send_prepare(c"as_owner", db.charset.encode(sql))?;
    db.connection.end_pipeline(|reply| {
        if let Reply::Failed(error) = reply {
            outcome = Err(error);
        }
    })?;
    outcome
}

/// Whether a table has a row. `rows` is the table as written in a `FROM` clause.
///
/// A table that cannot be read without running its owner's code as pgbraid's role counts as having rows.
pub fn has_rows(db: &mut Db, oid: u32, rows: &str, trusts_owners: bool) -> Result<bool> {
    let is_read_only = db.value::<bool>("SELECT current_setting('transaction_read_only')::bool", &[])?;
    let Some(exposure) = exposures(db, &[oid])?.remove(&oid) else { return Ok(false) };
    let access = match exposure.access(Use::Scan, trusts_owners) {
        Ok(access) if access.role().is_none() || !is_read_only => access,
        _ => return Ok(true),
    };
    enable(db, [&access])?;
    if exposure.code_for(Use::Scan).next().is_some() {
        scan::load_expressions(db, &access, rows)?;
    }
    let sql = select(&access, &format!("SELECT true FROM {rows} LIMIT 1"), &["bool"]);
    Ok(!db.execute(&format!("SELECT set_config('constraint_exclusion', 'off', true); {sql}"))?.is_empty())
}

fn as_arrays(sql: &str, width: usize) -> String {
    let names = || (1..=width).map(|number| format!("c{number}"));
    format!("SELECT ARRAY[{}] FROM ({sql}) q({})", join(names().map(|name| name + "::text")), join(names()))
}

fn columns(types: &[&str]) -> String {
    join(types.iter().zip(1..).map(|(sql_type, number)| format!("r[{number}]::{sql_type}")))
}
