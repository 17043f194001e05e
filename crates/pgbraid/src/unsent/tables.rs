//! Makes the target's unlogged tables, and the user's rows in the tables of extensions, equal to the source's.

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::protocol::Format;
use pgbraid_core::relation::{Policy, TargetTable, bind_alike};
use pgbraid_core::statement::staging;
use pgbraid_core::text::{TableName, array, ident, join, literal};
use pgbraid_core::verify::output;
use serde::Deserialize;

use super::sums::{self, Relation, Sums};
use crate::catalog::target::{self, Wanted};
use crate::pg::{Connections, Db, Kind, Result};
use crate::source::rows;
use crate::state::carried::{self, Carried};
use crate::{load, privilege};

#[derive(Debug, Clone, Deserialize)]
pub struct UnsentTable {
    #[serde(flatten)]
    pub relation: Relation,
    /// If it belongs to an extension, the transaction that ran the extension's script.
    pub script: Option<u32>,
}

/// A table of the source, and the target's table of that name.
#[derive(Debug, Clone)]
pub struct Pair {
    pub source: UnsentTable,
    target: UnsentTable,
}

const TABLES: &str = "
    SELECT c.oid::int8, ARRAY[nspname, relname] AS name, coalesce(condition, '') AS condition, script,
           ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum) AS columns
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    LEFT JOIN (SELECT xmin::text::int8, it.* FROM pg_extension, unnest(extconfig, extcondition) it) config(script, oid, condition) ON config.oid = c.oid
    WHERE c.oid >= 16384 AND relkind = 'r'";

/// The source's tables whose rows are neither sent nor made by an extension's script. Those that the target lacks come
/// second.
pub fn find(both: &mut Connections<'_>, published: &[u32]) -> Result<(Vec<Pair>, Vec<UnsentTable>)> {
    let sql = format!(
        "{TABLES} AND c.oid <> ALL ($1::oid[]) AND (script IS NOT NULL OR relpersistence = 'u' AND NOT EXISTS (
           SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))) ORDER BY c.oid"
    );
    let ours: Vec<UnsentTable> = both.source.rows(&sql, &[&array(published)])?;
    let names = || ours.iter().map(|it| &it.relation.name);
    let sql = format!("{TABLES} AND (nspname, relname) IN (SELECT * FROM unnest($1::name[], $2::name[]))");
    let mut theirs: Vec<UnsentTable> = both
        .target
        .rows(&sql, &[&array(names().map(|it| &it.schema)), &array(names().map(|it| &it.table))])?;
    let (mut pairs, mut lacking) = (Vec::new(), Vec::new());
    for source in ours {
        match theirs.iter().position(|it| it.relation.name == source.relation.name) {
            Some(at) => pairs.push(Pair { source, target: theirs.swap_remove(at) }),
            None => lacking.push(source),
        }
    }
    Ok((pairs, lacking))
}

impl Pair {
    pub fn name(&self) -> &TableName {
        &self.source.relation.name
    }

    fn sums(&self, both: &mut Connections<'_>, policy: Policy) -> Result<[Sums; 2]> {
        sums::of_both(
            (both.source, &self.source.relation),
            (both.target, &self.target.relation),
            policy.trust_table_owners,
        )
    }

    /// Fails if a copy would replace rows that only the target has.
    pub fn require_replaceable(
        &self,
        both: &mut Connections<'_>,
        carried: &Carried,
        policy: Policy,
    ) -> Result<()> {
        let (name, target) = (self.name(), &self.target.relation);
        let proof = carried.get(&name.to_string());
        let has_own_rows = |db: &mut Db| {
            let access = target.open(db, policy.trust_table_owners)?;
            let (condition, script) = (&target.condition, self.target.script.unwrap_or_default());
            let copies = proof.cloned().flatten().unwrap_or_default();
            let ours = literal(&format!("{script},{copies}"));
            let sql = format!(
                "SELECT true FROM (SELECT xmin FROM ONLY {name} {condition}) it WHERE xmin::text <> ALL (string_to_array({ours}, ',')) LIMIT 1"
            );
            Ok(!db.execute(&privilege::select(&access, &sql, &["bool"]))?.is_empty())
        };
        if proof == Some(&None) || !both.target.transaction(has_own_rows)? {
            return Ok(());
        }
        let [ours, theirs] = self.sums(both, policy)?;
        let problem =
            Problem::new(format!("{name} has other rows on the target, which pgbraid has not put there"))
                .hint("If they are not needed, run this on the target:")
                .run(format!(
                    "DELETE FROM ONLY {name} {};",
                    target.condition.split_whitespace().collect::<Vec<_>>().join(" ")
                ));
        if ours == theirs { Ok(()) } else { Err(Kind::Blocked.because(problem)) }
    }

    /// Replaces the rows of the buckets that differ. Call [`Self::require_replaceable`] before the first time.
    pub fn copy(&self, both: &mut Connections<'_>, subscription: &str, policy: Policy) -> Result<()> {
        let [ours, theirs] = self.sums(both, policy)?;
        let differing: HashSet<&u32> =
            ours.keys().chain(theirs.keys()).filter(|it| ours.get(*it) != theirs.get(*it)).collect();
        let Connections { source, target } = both;
        target
            .transaction(|target| {
                carried::add_table(target, subscription, self.name())?;
                let condition = format!("{} = ANY ({}::int8[])", sums::bucket(), literal(&array(&differing)));
                let count =
                    differing.iter().filter_map(|bucket| ours.get(*bucket)).map(|(rows, _)| rows).sum();
                if differing.is_empty() {
                    Ok(())
                } else {
                    source.transaction(|source| self.replace(source, target, &condition, count, policy))
                }
            })
            .map_err(|error| error.context(format!("cannot copy {}", self.name())))
    }

    fn replace(
        &self,
        source: &mut Db,
        target: &mut Db,
        condition: &str,
        count: u64,
        policy: Policy,
    ) -> Result<()> {
        let (name, columns) = (self.name(), &self.source.relation.columns);
        let described = target::describe(target, &[Wanted { oid: Some(self.target.relation.oid), name }])?
            .pop()
            .flatten();
        let described =
            TargetTable { unlogged: false, ..described.ok_or_else(|| target.unexpected("no table"))? };
        let table = bind_alike(&described, columns.iter().map(String::as_str), policy)
            .map_err(|it| Kind::Blocked.because(it))?;
        let stale =
            format!("SELECT pgbraid_at FROM {} WHERE {condition}", self.target.relation.hashed(columns));
        let deletion = format!("DELETE FROM ONLY {name} WHERE ctid IN ({stale})");
        if columns.is_empty() {
            return load::execute(target, &table, &deletion)
                .and_then(|()| load::insert_blank(target, &table, count));
        }
        let access = self.source.relation.open(source, policy.trust_table_owners)?;
        let values: Vec<String> = table.stored().map(|at| output(&ident(&table.columns[at].name))).collect();
        let query = format!(
            "SELECT {} FROM {} WHERE {condition}",
            join(&values),
            self.source.relation.hashed(columns)
        );
        let query = format!("({})", privilege::select(&access, &query, &vec!["text"; values.len()]));
        let produce =
            &mut |write: &mut dyn FnMut(&[u8]) -> Result<()>| rows::read(source, &query, Format::Text, write);
        if load::takes_copy(&table) {
            return load::execute(target, &table, &deletion)
                .and_then(|()| load::copy(target, &table, produce));
        }
        target.execute(&staging::create_staging(&table))?;
        load::stage(target, produce)?;
        load::execute(target, &table, &deletion).and_then(|()| load::insert_staged(target, &table))
    }
}

/// Copies the user's rows in the tables of extensions, which other rows may need. A failure is only logged, because a
/// cutover copies them again.
pub fn copy_extension_rows(
    both: &mut Connections<'_>,
    subscription: &str,
    published: &[u32],
    policy: Policy,
) -> Result<()> {
    let carried = carried::load(both.target, subscription)?;
    for pair in find(both, published)?.0.iter().filter(|pair| pair.source.script.is_some()) {
        match pair
            .require_replaceable(both, &carried, policy)
            .and_then(|()| pair.copy(both, subscription, policy))
        {
            Err(error) if error.kind == Kind::Blocked => {
                tracing::warn!("{}", error.context(format!("left out the rows of {}", pair.name())).problem)
            }
            outcome => outcome?,
        }
    }
    Ok(())
}
