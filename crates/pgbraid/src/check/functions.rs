//! Finds the functions in checks, indexes and generated columns that work only under the application's `search_path`.

use std::collections::BTreeSet;

use pgbraid_core::Problem;
use pgbraid_core::schema::{Function, Named, needing_path};
use pgbraid_core::text::{array, ident, join, list};

use super::Findings;
use super::findings::with_fix;
use crate::catalog::expand;
use crate::pg::{Db, Result, Side};

/// The functions that writing a row of the tables in `$1` calls, each with whether one of those tables has rows.
const CALLED: &str = "
    WITH RECURSIVE {tree}, code(classid, objid, relation) AS (
        SELECT tableoid, oid, conrelid FROM pg_constraint WHERE contype IN ('c', 'x')
        UNION ALL SELECT 'pg_class'::regclass, indexrelid, indrelid FROM pg_index WHERE indexprs IS NOT NULL OR indpred IS NOT NULL
        UNION ALL SELECT 'pg_class'::regclass, oid, oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p')
        UNION ALL SELECT d.tableoid, d.oid, adrelid FROM pg_attrdef d JOIN pg_attribute ON (attrelid, attnum, attgenerated) = (adrelid, adnum, 's')
        UNION ALL SELECT k.tableoid, k.oid, objid FROM pg_constraint k
                  JOIN pg_depend ON (classid, refclassid, refobjid) = ('pg_class'::regclass, 'pg_type'::regclass, contypid) WHERE contypid >= 16384)
    SELECT json_build_array(refobjid::int8, bool_or(relpages > 0 OR reltuples > 0 OR pg_relation_size(relation) > 0))
    FROM pg_depend JOIN code USING (classid, objid) JOIN pg_class c ON c.oid = relation
    WHERE refclassid = 'pg_proc'::regclass AND refobjid >= 16384 AND relation IN (SELECT oid FROM tree) GROUP BY refobjid";

const FUNCTIONS: &str = "
    SELECT p.oid::int8, nspname AS schema, proname AS name, p.oid::regprocedure::text AS signature, prosrc AS body
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
    WHERE p.oid >= 16384 AND lanname IN ('sql', 'plpgsql') AND prosqlbody IS NULL AND NOT EXISTS (SELECT FROM unnest(proconfig) it WHERE it ~ '^search_path=')";

const OBJECTS: &str = "
    WITH object(kind, schema, name) AS (
        SELECT 'function', pronamespace, proname FROM pg_proc UNION SELECT 'relation', relnamespace, relname FROM pg_class WHERE relkind NOT IN ('i', 'I', 't')
        UNION SELECT 'type', typnamespace, typname FROM pg_type)
    SELECT kind, nspname AS schema, name FROM object o JOIN pg_namespace n ON n.oid = o.schema
    WHERE nspname !~ '^(pg_|information_schema$|pgbraid$)'
      AND NOT EXISTS (SELECT FROM object WHERE (kind, schema, name) = (o.kind, 'pg_catalog'::regnamespace::oid, o.name))";

/// `db` is the side whose definitions of these tables the target has or will get.
pub fn check(db: &mut Db, side: Side, tables: &[u32], findings: &mut Findings) -> Result<()> {
    let called: Vec<(u32, bool)> = db.column(&expand(CALLED, db), &[&array(tables)])?;
    if called.is_empty() {
        return Ok(());
    }
    let (functions, objects): (Vec<Function>, Vec<Named>) =
        (db.rows(FUNCTIONS, &[])?, db.rows(OBJECTS, &[])?);
    let (mut causes, mut fixes, mut is_certain) = (BTreeSet::new(), BTreeSet::new(), false);
    for (oid, has_rows) in called {
        for (function, object) in needing_path(oid, &functions, &objects) {
            let schemas = BTreeSet::from([&function.schema, &object.schema]).into_iter().map(|it| ident(it));
            causes.insert(format!("{} uses {}", function.signature, ident(&object.name)));
            fixes.insert(format!(
                "ALTER FUNCTION {} SET search_path = {}, pg_temp;",
                function.signature,
                join(schemas)
            ));
            is_certain |= has_rows && side == Side::Source;
        }
    }
    if !causes.is_empty() {
        let problem = Problem::new(format!(
            "checks, indexes or generated columns call functions that need a search_path: {}",
            list(causes)
        ))
        .detail("pgbraid writes rows without a search_path, as pg_restore does, so the target would refuse the rows.");
        findings.add(is_certain, with_fix(problem, side, fixes));
    }
    Ok(())
}
