//! Reads the `NOT VALID` checks of tables and domains. Older rows may violate them, and a copy would be refused.

use pgbraid_core::text::array;
use serde::Deserialize;

use super::expand;
use crate::pg::{Db, Result};

#[derive(Deserialize)]
pub struct UnvalidatedCheck {
    pub name: String,
    pub owner: String,
    pub schema_name: String,
    /// The SQL that drops the check, and the SQL that creates it again.
    pub removal: String,
    pub creation: String,
}

/// The names of all such checks in the database.
pub fn names(db: &mut Db) -> Result<Vec<String>> {
    db.column(
        "SELECT DISTINCT conname FROM pg_constraint WHERE NOT convalidated AND contype IN ('c', 'n')",
        &[],
    )
}

/// Those checks with these names that apply to these tables, and that the role may drop.
pub fn on_tables(db: &mut Db, tables: &[u32], names: &[String]) -> Result<Vec<UnvalidatedCheck>> {
    let sql = "WITH RECURSIVE {tree}, up(oid) AS (
                   SELECT oid FROM tree UNION SELECT inhparent FROM up JOIN pg_inherits ON inhrelid = up.oid
               ), holder(oid, object, owner, schema) AS (
                   SELECT oid, 'TABLE ' || oid::regclass, relowner, relnamespace FROM up JOIN pg_class USING (oid)
                   UNION
                   SELECT t.oid, 'DOMAIN ' || t.oid::regtype, typowner, typnamespace
                   FROM pg_attribute a, LATERAL ({type_parts}) part JOIN pg_type t USING (oid) WHERE attrelid = ANY ($1::oid[]))
               SELECT conname AS name, pg_get_userbyid(owner) AS owner, nspname AS schema_name,
                      format('ALTER %s DROP CONSTRAINT %I', object, conname) AS removal,
                      format('ALTER %s ADD CONSTRAINT %I %s; COMMENT ON CONSTRAINT %2$I ON %4$s IS %5$L;', object, conname,
                             pg_get_constraintdef(k.oid), regexp_replace(object, '^TABLE ', ''), obj_description(k.oid, 'pg_constraint')) AS creation
               FROM pg_constraint k JOIN holder h ON h.oid IN (conrelid, contypid) JOIN pg_namespace n ON n.oid = h.schema
               WHERE NOT convalidated AND contype IN ('c', 'n') AND coninhcount = 0 AND conname = ANY ($2::name[])
                 AND pg_has_role(owner, 'USAGE')";
    db.rows(&expand(sql, db), &[&array(tables), &array(names)])
}

/// The domains that have such a check and that a column uses, each with the statement that drops the check.
pub fn of_domains(db: &mut Db) -> Result<Vec<(String, String)>> {
    let sql = "SELECT json_build_array(contypid::regtype::text, format('ALTER DOMAIN %s DROP CONSTRAINT %I;', contypid::regtype, conname))
               FROM pg_constraint WHERE NOT convalidated AND contypid <> 0
                 AND EXISTS (SELECT FROM pg_depend WHERE (refclassid, refobjid, deptype) = ('pg_type'::regclass, contypid, 'n')
                                                     AND classid IN ('pg_class'::regclass, 'pg_type'::regclass))
               ORDER BY oid";
    db.column(sql, &[])
}
