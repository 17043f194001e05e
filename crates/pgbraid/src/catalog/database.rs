//! Reads a database as a whole: its own properties, its extensions, and the facts by which two schemas are compared.

use hashbrown::HashSet;
use pgbraid_core::schema::{Database, Fact};
use pgbraid_core::text::{TableName, array};

use super::expand;
use crate::pg::{Db, Result};

pub fn properties(db: &mut Db) -> Result<Database> {
    // The locale's columns differ between versions.
    let sql = "SELECT datname AS name, pg_get_userbyid(datdba) AS owner, pg_encoding_to_char(encoding) AS encoding,
                      json_build_object('collate', datcollate, 'ctype', datctype, 'rules', it -> 'daticurules',
                                        'provider', CASE it ->> 'datlocprovider' WHEN 'i' THEN 'icu' WHEN 'b' THEN 'builtin' ELSE 'libc' END,
                                        'name', coalesce(it ->> 'datlocale', it ->> 'daticulocale')) AS locale,
                      datconnlimit AS connection_limit, shobj_description(d.oid, 'pg_database') AS comment, current_user AS reader,
                      ARRAY(SELECT json_build_array(pg_get_userbyid(nullif(setrole, 0)), unnest(setconfig))
                            FROM pg_db_role_setting WHERE setdatabase = d.oid) AS settings,
                      ARRAY(SELECT json_build_array(pg_get_userbyid(nullif(grantee, 0)), privilege_type, is_grantable)
                            FROM aclexplode(coalesce(datacl, acldefault('d', datdba))) WHERE grantee <> datdba) AS grants
               FROM pg_database d, to_jsonb(d) it WHERE datname = current_database()";
    db.row(sql, &[])?.ok_or_else(|| db.unexpected("no row"))
}

/// The facts about all objects, except these tables and what depends on them.
pub fn facts(db: &mut Db, without: &[u32]) -> Result<Vec<Fact>> {
    let mut facts: Vec<Fact> = db.rows(&expand(include_str!("facts.sql"), db), &[&array(without)])?;
    facts.sort_by(|one, other| one.subject.cmp(&other.subject));
    Ok(facts)
}

/// The catalog and the OID of each object that cannot exist without one of these tables.
pub fn dependents(db: &mut Db, tables: &[TableName]) -> Result<HashSet<(u32, u32)>> {
    if tables.is_empty() {
        return Ok(HashSet::new());
    }
    let sql = "WITH RECURSIVE {dependents} SELECT ARRAY[classid::int8, objid::int8] FROM dependent";
    let oids = oids(db, tables)?;
    Ok(db.column(&expand(sql, db), &[&array(oids)])?.into_iter().collect())
}

/// The OIDs of those of these relations that exist.
pub fn oids<'a>(db: &mut Db, names: impl IntoIterator<Item = &'a TableName>) -> Result<Vec<u32>> {
    let sql = "SELECT c.oid::int8 FROM unnest($1::name[], $2::name[]) wanted(schema, name)
               JOIN pg_namespace n ON n.nspname = schema JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = name";
    let (schemas, tables): (Vec<_>, Vec<_>) = names.into_iter().map(|it| (&it.schema, &it.table)).unzip();
    db.column(sql, &[&array(schemas), &array(tables)])
}

/// Whether the database has no table, view or sequence, apart from pgbraid's and those of extensions.
pub fn is_empty(db: &mut Db) -> Result<bool> {
    let sql = "SELECT NOT EXISTS (
                 SELECT FROM pg_class c WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND relpersistence <> 't'
                   AND relnamespace IS DISTINCT FROM to_regnamespace('pgbraid')
                   AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')))";
    db.value(sql, &[])
}

pub fn extensions(db: &mut Db) -> Result<Vec<String>> {
    db.column("SELECT extname FROM pg_extension ORDER BY oid", &[])
}

/// Those of the source's tables that belong to an extension which the target lacks. Its script will fill them.
pub fn filled_by_extensions(source: &mut Db, target: &mut Db, tables: &[u32]) -> Result<Vec<u32>> {
    let sql = "SELECT objid::int8 FROM pg_depend JOIN pg_extension e ON (e.tableoid, e.oid) = (refclassid, refobjid)
               WHERE classid = 'pg_class'::regclass AND deptype = 'e' AND objid = ANY ($1::oid[]) AND extname <> ALL ($2::name[])";
    source.column(sql, &[&array(tables), &array(extensions(target)?)])
}
