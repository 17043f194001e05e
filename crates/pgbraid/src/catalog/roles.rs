//! Reads the roles of both servers, for a copy of the schema.

use std::collections::BTreeMap;

use pgbraid_core::schema::{RoleDetails, SourceRole, TargetRoles};
use pgbraid_core::text::array;

use super::expand;
use super::partitions::RELATED;
use crate::pg::{Db, Result};

const POWERS: &str = include_str!("powers.sql");

pub fn of_source(db: &mut Db, tables: &[u32]) -> Result<BTreeMap<String, SourceRole>> {
    let sql = expand(&include_str!("source_roles.sql").replace("{related}", RELATED), db);
    db.value(&sql.replace("{powers}", POWERS), &[&array(tables)])
}

pub fn of_target(db: &mut Db) -> Result<TargetRoles> {
    let sql = include_str!("target_roles.sql").replace("{powers}", POWERS);
    db.row(&sql, &[])?.ok_or_else(|| db.unexpected("no row"))
}

pub fn details(db: &mut Db) -> Result<BTreeMap<String, RoleDetails>> {
    let password = match reads_passwords(db)? {
        true => "(SELECT rolpassword FROM pg_authid WHERE oid = r.oid)",
        false => "NULL",
    };
    db.value(&include_str!("role_details.sql").replace("{password}", password), &[])
}

pub fn reads_passwords(db: &mut Db) -> Result<bool> {
    db.value("SELECT has_column_privilege('pg_authid', 'rolpassword', 'SELECT')", &[])
}
