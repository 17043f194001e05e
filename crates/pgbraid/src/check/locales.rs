//! Checks that the target sorts and compares text as the source does.

use pgbraid_core::Problem;
use pgbraid_core::schema::Locale;
use pgbraid_core::text::{array, list};

use super::{Case, Findings};
use crate::catalog::{database, expand};
use crate::pg::{Connections, Db, Result};

const EFFECT: &str = "Queries may sort in a different order on the target, and a row may belong in another partition or \
     violate a unique index.";

/// The version of the library's data for a database's locale. The outer `None` means that the server lacks the locale.
fn version(db: &mut Db, locale: &Locale) -> Result<Option<Option<String>>> {
    let sql = "SELECT pg_collation_actual_version(oid) FROM pg_collation
               WHERE CASE $1 WHEN 'icu' THEN collprovider = 'i' AND collname = 'und-x-icu'
                             WHEN 'libc' THEN collprovider = 'c' AND lower(replace(collcollate, '-', '')) = lower(replace($2, '-', ''))
                             ELSE collprovider::text = 'b' END LIMIT 1";
    Ok(db.column(sql, &[&locale.provider, &locale.collate])?.pop())
}

/// `tables` are the OIDs of the published tables.
pub fn check(
    case: &Case<'_>,
    tables: &[u32],
    both: &mut Connections<'_>,
    findings: &mut Findings,
) -> Result<()> {
    let ours = database::properties(both.source)?.locale;
    let theirs = if case.missing_database.is_some() {
        ours.clone()
    } else {
        database::properties(both.target)?.locale
    };
    let (name, mut changed) = (ours.describe(), Vec::new());
    match (version(both.source, &ours)?, version(both.target, &theirs)?) {
        _ if name != theirs.describe() => findings.warn(
            Problem::new(format!("the target's database has the locale {}, and the source's has {name}", theirs.describe()))
                .detail(EFFECT)
                .hint("If this is not intended, create the database on the target again with the source's locale. pgbraid clone does that."),
        ),
        (Some(_), None) if case.missing_database.is_some() => findings.warn(
            Problem::new(format!("the target's server may lack the source's locale, {name}"))
                .hint("Install it on the target, and restart that server."),
        ),
        (Some(Some(ours)), Some(Some(theirs))) if ours != theirs => changed.push(format!("{name} ({ours} and {theirs})")),
        _ => {}
    }

    let sql = "WITH RECURSIVE {tree}
               SELECT DISTINCT jsonb_build_array(collname, pg_collation_actual_version(oid), collnamespace = 'pg_catalog'::regnamespace) FROM pg_collation
               WHERE oid <> 100 AND oid IN (SELECT attcollation FROM pg_attribute WHERE attrelid IN (SELECT oid FROM tree)
                                            UNION SELECT unnest(indcollation) FROM pg_index WHERE indrelid IN (SELECT oid FROM tree))";
    let mut lacking = Vec::new();
    for (name, ours, is_system) in
        both.source.column::<(String, Option<String>, bool)>(&expand(sql, both.source), &[&array(tables)])?
    {
        let sql = "SELECT pg_collation_actual_version(oid) FROM pg_collation WHERE collname = $1 LIMIT 1";
        match (ours, both.target.column::<Option<String>>(sql, &[&name])?.pop()) {
            (_, None) if is_system && case.options.copy_schema && case.is_new() => lacking.push(name),
            (Some(ours), Some(Some(theirs))) if ours != theirs => {
                changed.push(format!("{name} ({ours} and {theirs})"))
            }
            _ => {}
        }
    }
    findings.refuse((!lacking.is_empty()).then(|| {
        Problem::new(format!("the target lacks collation {}", list(&lacking)))
            .hint("Install the locale on the target's machine. Then run this on the target, or in its template0 for pgbraid clone:")
            .run("SELECT pg_import_system_collations('pg_catalog');")
    }));
    findings.warn((!changed.is_empty()).then(|| {
        Problem::new(format!("these collations have one version on the source and another on the target: {}", list(&changed)))
            .detail(EFFECT)
            .hint("The indexes on the target are built with its own version. Test the queries that depend on the order of text.")
    }));
    Ok(())
}
