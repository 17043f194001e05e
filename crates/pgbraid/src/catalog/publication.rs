//! Reads which publications exist, and which tables they hold.

use pgbraid_core::Problem;
use pgbraid_core::tablesync::Published;
use pgbraid_core::text::{array, ident, list};

use super::expand;
use crate::pg::{Db, Error, Kind, Result};

/// The tables whose changes the publications send, ordered by OID.
pub fn tables(db: &mut Db, publications: &[String]) -> Result<Vec<Published>> {
    db.rows(&expand(include_str!("publication_tables.sql"), db), &[&array(publications)])
}

/// How the publications hold any table, if each sends every change of all tables under the table's own name.
pub fn of_all_tables(db: &mut Db, publications: &[String]) -> Result<Option<Published>> {
    let sql = "SELECT 0 AS oid, ARRAY['', ''] AS name, array_agg(oid::int8 ORDER BY oid) AS entries, 'whole' AS coverage,
                      array_remove(ARRAY['columns', 'delete', CASE WHEN bool_or(to_jsonb(p) ->> 'pubgencols' = 's') THEN 'generated' END,
                                         'insert', 'truncate', 'update'], NULL) AS sends
               FROM pg_publication p WHERE pubname = ANY ($1::name[])
               HAVING bool_and(puballtables AND pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot)";
    db.row(sql, &[&array(publications)])
}

/// The problem of publications that [`of_all_tables`] does not accept.
pub fn partial_problem() -> Problem {
    Problem::new("--follow-schema needs a publication FOR ALL TABLES, with every kind of change and without publish_via_partition_root")
        .detail("A schema change can involve any table, and can move or check its rows. So the target needs \
             all tables with all their rows.")
        .hint("Use such a publication, or leave --publication out of a new subscription, or leave --follow-schema out.")
}

pub fn exists(db: &mut Db, name: &str) -> Result<bool> {
    db.value("SELECT EXISTS (SELECT FROM pg_publication WHERE pubname = $1)", &[name])
}

/// The problem, if any of the publications does not exist.
pub fn find_missing(db: &mut Db, publications: &[String]) -> Result<Option<Problem>> {
    let existing: Vec<String> = db.column("SELECT pubname FROM pg_publication ORDER BY 1", &[])?;
    let missing: Vec<String> =
        publications.iter().filter(|name| !existing.contains(name)).map(|name| ident(name)).collect();
    let detail = match existing[..] {
        _ if missing.is_empty() => return Ok(None),
        [] => "The source database has no publications.".into(),
        _ => format!("The source database has: {}.", list(existing.iter().map(|name| ident(name)))),
    };
    let problem = Problem::new(format!("publication {} does not exist on the source", list(missing)));
    Ok(Some(problem.detail(detail)))
}

/// Makes the error fatal. The source decodes each change with the catalog as it was at that change, so creating the
/// publication later does not help.
pub fn missing_in_stream(error: Error) -> Error {
    Error { kind: Kind::Fatal, ..error }
        .context("a publication was missing when the source made a change")
        .map(|problem| {
            Problem { hint: Vec::new(), ..problem }
                .detail("That change and later ones cannot be read from the slot any more.")
        })
}

/// The comment that marks a publication as that of the subscription with this token.
pub fn own_comment(token: &str) -> String {
    format!("Kept by pgbraid for subscription {token}")
}
