//! Plans the first copy of a schema: the dump's objects, and what a dump of the schema alone lacks.

use hashbrown::HashSet;
use pgbraid_core::schema::{Entry, SchemaStep, Section, differences, plan_steps, without};
use pgbraid_core::text::{TableName, list, literal, printable};
use pgbraid_pq::Interrupt;

use super::dump::{self, Scope};
use crate::catalog::{candidates, database, partitions};
use crate::pg::{Connections, Db, Result, Server};
use crate::source::own_publication::Selection;

/// The steps for the whole database, without the tables that are unrelated to `tables` and what depends on those.
/// `selection` chooses among the unlogged tables.
pub fn plan_database(
    source: &Server,
    both: &mut Connections<'_>,
    tables: &[u32],
    selection: Option<Selection>,
    alters_database: bool,
    interrupt: &Interrupt,
) -> Result<Vec<SchemaStep>> {
    let mut others = partitions::unrelated_tables(both.source, tables)?;
    if let Some(selection) = selection {
        others.extend(
            candidates::unlogged(both.source)?.into_iter().filter(|it| !selection.has(it)).map(|it| it.name),
        );
    }
    let mut entries = dump::schema(source, both.source, &Scope::Without(&others), interrupt)?;
    let left_out = without(&mut entries, &database::dependents(both.source, &others)?);
    if !left_out.is_empty() {
        tracing::info!("not copying what depends on unpublished tables: {}", printable(&list(left_out)));
    }
    let mut more = Vec::new();
    // A database with other tables is somebody's already, and these would change how it behaves for them.
    if database::is_empty(both.target)? {
        more.extend(owner_of_public(both)?);
        if alters_database {
            more.extend(database_steps(both)?);
        }
    }
    more.extend(view_steps(both.source, &entries)?);
    Ok(plan_steps(entries, more))
}

/// The settings, grants and comment that the target's database lacks. None of its own is replaced.
fn database_steps(both: &mut Connections<'_>) -> Result<Vec<SchemaStep>> {
    let (source, target) = (database::properties(both.source)?, database::properties(both.target)?);
    let lacking = differences(&source.facts(&target.name), &target.facts(&target.name)).into_iter();
    let wanted = lacking.filter(|it| it.found.is_none()).map(|it| it.fact);
    let wanted = wanted.filter(|fact| !fact.is_optional || fact.subject.starts_with("comment "));
    Ok(wanted.map(|fact| SchemaStep::optional(Section::Tables, fact.subject, fact.fix)).collect())
}

/// The schema exists in every new database. Before version 15 it belongs to the first superuser, which only another
/// superuser can copy.
fn owner_of_public(both: &mut Connections<'_>) -> Result<Option<SchemaStep>> {
    let sql = "SELECT json_build_array(nspowner::regrole::text, nspowner = 10, current_setting('is_superuser')::bool)
               FROM pg_namespace WHERE nspname = 'public'";
    let [source, target] =
        [&mut both.source, &mut both.target].map(|db| db.column::<(String, bool, bool)>(sql, &[]));
    let (Some((owner, is_first, _)), Some((present, _, is_superuser))) = (source?.pop(), target?.pop())
    else {
        return Ok(None);
    };
    let exists = both.target.value("SELECT to_regrole($1) IS NOT NULL", &[&owner])?;
    let is_wanted =
        owner != present && owner != "pg_database_owner" && (!is_first || (is_superuser && exists));
    let sql = format!("ALTER SCHEMA public OWNER TO {owner};");
    Ok(is_wanted.then(|| SchemaStep::optional(Section::Tables, "owner of schema public".into(), sql)))
}

/// Fills the materialized views that are populated on the source, in the dump's order.
fn view_steps(source: &mut Db, entries: &[Entry]) -> Result<Vec<SchemaStep>> {
    let sql = "SELECT oid::int8 FROM pg_class WHERE relkind = 'm' AND relispopulated";
    let populated: HashSet<u32> = source.column(sql, &[])?.into_iter().collect();
    let views =
        entries.iter().filter(|it| it.kind == "MATERIALIZED VIEW" && populated.contains(&it.object.1));
    let names = views.map(|it| TableName::new(&it.schema, &it.name).to_string());
    Ok(names.map(|name| SchemaStep::filling(&name, &format!("to_regclass({})", literal(&name)))).collect())
}
