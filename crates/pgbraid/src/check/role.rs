//! The role that a server is checked for, and the findings about privileges that it lacks.

use std::collections::BTreeSet;

use pgbraid_core::Problem;
use pgbraid_core::text::{TableName, array, ident, join, list};
use serde::Deserialize;

use super::findings::{SHOWN, with_fix};
use crate::catalog::partitions;
use crate::pg::{Db, Result, Side};

/// A connection, together with the role that it is checked for.
pub struct CheckedDb<'a> {
    pub db: &'a mut Db,
    pub account: Account,
}

#[derive(Deserialize)]
pub struct Account {
    /// The role whose privileges count.
    pub role: String,
    /// The role that logs in. It differs from `role` if the setting `role` has a default.
    pub login: String,
    pub database: String,
    /// Whether the role has CREATE on the database.
    pub may_create: bool,
    pub is_on_standby: bool,
}

impl<'a> CheckedDb<'a> {
    pub fn of(db: &'a mut Db) -> Result<Self> {
        let sql = "SELECT current_user AS role, session_user AS login, current_database() AS database,
                          has_database_privilege(current_database(), 'CREATE') AS may_create,
                          pg_is_in_recovery() AS is_on_standby";
        let account = db.row(sql, &[])?.ok_or_else(|| db.unexpected("no row"))?;
        Ok(Self { db, account })
    }
}

impl Account {
    pub fn grant(&self, privileges: &str, object: &str) -> String {
        format!("GRANT {privileges} ON {object} TO {};", ident(&self.role))
    }

    pub fn grant_create(&self) -> String {
        self.grant("CREATE", &format!("DATABASE {}", ident(&self.database)))
    }

    fn lacks(&self, side: Side, privileges: &str, objects: String) -> Problem {
        Problem::new(format!("role {} lacks {privileges} on the {side} for {objects}", ident(&self.role)))
    }

    /// If there are too many tables to name, the advice is to grant by schema.
    pub fn lacks_on_tables(&self, side: Side, privileges: &str, tables: &[&TableName]) -> Problem {
        let problem = self.lacks(side, privileges, list(tables));
        if tables.len() <= SHOWN {
            let tables = join(tables.iter().map(ToString::to_string));
            return with_fix(problem, side, [self.grant(privileges, &tables)]);
        }
        let grant = |schema: &String| self.grant(privileges, &format!("ALL TABLES IN SCHEMA {schema}"));
        with_fix(problem, side, schemas(tables).iter().map(grant))
    }

    pub fn lacks_on_schemas(&self, side: Side, privileges: &str, tables: &[&TableName]) -> Option<Problem> {
        let schemas = Some(schemas(tables)).filter(|schemas| !schemas.is_empty())?;
        let problem = self.lacks(side, privileges, format!("schema {}", list(&schemas)));
        let grant = |schema: &String| self.grant(privileges, &format!("SCHEMA {schema}"));
        Some(with_fix(problem, side, schemas.iter().map(grant)))
    }

    pub fn lacks_bypass(&self, side: Side, tables: &[&TableName]) -> Option<Problem> {
        let (role, names) = (ident(&self.role), list(tables));
        (!tables.is_empty()).then(|| {
            let problem = Problem::new(format!(
                "row-level security on the {side} applies to role {role} for {names}"
            ))
            .detail("pgbraid stops with an error on these tables, because a policy could hide rows from it.");
            with_fix(problem, side, [format!("ALTER ROLE {role} BYPASSRLS;")])
        })
    }
}

/// The tables' schemas as SQL.
fn schemas(tables: &[&TableName]) -> BTreeSet<String> {
    tables.iter().map(|table| ident(&table.schema)).collect()
}

/// The statements that give the connected role the privileges of these tables' owners, and take none from an owner.
pub fn ownership_statements(db: &mut Db, tables: &[&TableName]) -> Result<Vec<String>> {
    // A superuser keeps its access to a table that it gives away. Any other owner would lose it.
    let sql = "SELECT DISTINCT CASE WHEN rolsuper THEN format('ALTER TABLE %I.%I OWNER TO %I;', nspname, relname, current_user)
                                    ELSE format('GRANT %I TO %I;', rolname, current_user) END
               FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_roles r ON r.oid = relowner
               WHERE (nspname, relname) IN (SELECT * FROM unnest($1::name[], $2::name[])) ORDER BY 1";
    if tables.is_empty() {
        return Ok(Vec::new());
    }
    db.column(sql, &[&array(tables.iter().map(|it| &it.schema)), &array(tables.iter().map(|it| &it.table))])
}

/// Adds the way to let the role set `session_replication_role`, which depends on the server's version.
pub fn allowing_replica_role(problem: Problem, db: &mut Db, side: Side) -> Result<Problem> {
    let role = ident(&db.role()?);
    let problem = Problem { hint: Vec::new(), ..problem };
    Ok(match db.version() < 150_000 {
        true => problem
            .hint(
                "On PostgreSQL 14, session_replication_role must be set as the role's default. That \
                 switches off foreign keys and triggers in all",
            )
            .hint(format!(
                "sessions of the role, so use the role only for pgbraid, and reset the setting \
                 afterwards. Have a superuser run this on the {side}:"
            ))
            .run(format!("ALTER ROLE {role} SET session_replication_role = replica;")),
        false => problem
            .hint(format!("Have a superuser run this on the {side}:"))
            .run(format!("GRANT SET ON PARAMETER session_replication_role TO {role};")),
    })
}

/// Those of these tables and their partitions that have triggers or foreign keys.
pub fn with_triggers(db: &mut Db, tables: &[u32]) -> Result<Vec<TableName>> {
    let leaves = partitions::leaf_definitions(db, tables.iter().copied())?;
    Ok(leaves.into_iter().filter(|leaf| leaf.has_triggers).map(|leaf| leaf.name).collect())
}
