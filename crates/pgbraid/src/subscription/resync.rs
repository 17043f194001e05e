//! `pgbraid resync`: chooses tables of the subscription, and asks the daemon to copy them again.

use pgbraid_core::Problem;
use pgbraid_core::tablesync::{CopyMode, Published, SubscriptionRel};
use pgbraid_core::text::{Pattern, TableName, list};

use crate::pg::{Db, Kind, Result};
use crate::state::{self, rels};

/// What happens to the rows that the target already has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ExistingRows {
    /// The table is emptied first.
    Delete,
    /// The source's rows are added to them. Only for a subscription that was created with `--append`.
    AppendTo,
    /// A row is overwritten if the source has one with the same key, and is kept otherwise.
    Keep,
}

/// `confirm` gets the names of the chosen tables before anything is changed. Returns those names.
pub fn request(
    target: &mut Db,
    name: &str,
    patterns: &[Pattern],
    existing: ExistingRows,
    confirm: impl FnOnce(&str) -> Result<()>,
) -> Result<String> {
    let subscription = state::require(target, name)?;
    subscription.require_not_group_link("resync")?;
    let all = rels::load(target, name)?;
    let chosen = matching(&all, patterns)?;
    let tables = names(chosen.iter().copied());
    if existing == ExistingRows::Delete && subscription.append {
        return Err(Kind::Refused.because(
            Problem::new(format!("cannot empty {tables}: subscription \"{name}\" was made with --append"))
                .detail("The target's rows may come from other sources too.")
                .hint("Delete this source's rows on the target, then pass --append.")
                .hint("To update and add rows by their key, and delete none, pass --keep."),
        ));
    }
    if existing == ExistingRows::AppendTo && !subscription.append {
        let problem = Problem::new(format!("subscription \"{name}\" was not made with --append"));
        return Err(Kind::Refused.because(problem.hint("Leave --append out.")));
    }
    confirm(&tables)?;
    let oids: Vec<u32> = chosen.iter().map(|table| table.oid).collect();
    let mode = if existing == ExistingRows::Keep { CopyMode::Keep } else { CopyMode::Replace };
    rels::request_resync(target, name, &oids, mode)?;
    Ok(tables)
}

pub fn matching<'a>(rels: &'a [SubscriptionRel], patterns: &[Pattern]) -> Result<Vec<&'a Published>> {
    let current: Vec<&Published> =
        rels.iter().filter(|rel| rel.left.is_none()).map(|rel| &rel.table).collect();
    Ok(matching_names(&current, |table| &table.name, patterns, "of the subscription")?
        .into_iter()
        .copied()
        .collect())
}

/// Every pattern must match. One without a schema matches in `public`, or failing that, in one other schema. `whose`
/// says in a message which tables these are.
pub(super) fn matching_names<'a, T>(
    tables: &'a [T],
    name: impl Fn(&'a T) -> &'a TableName + Copy,
    patterns: &[Pattern],
    whose: &str,
) -> Result<Vec<&'a T>> {
    let each = |pattern: &Pattern| {
        let in_public: Vec<_> =
            tables.iter().filter(|it| pattern.matches(name(it), name(it).schema == "public")).collect();
        let anywhere: Vec<_> = tables.iter().filter(|it| pattern.matches(name(it), true)).collect();
        let problem = match &anywhere[..] {
            _ if !in_public.is_empty() => return Ok(in_public),
            [first, rest @ ..] if rest.iter().all(|it| name(it).schema == name(first).schema) => {
                return Ok(anywhere);
            }
            [] => Problem::new(format!("no table {whose} matches {}", pattern.as_str()))
                .detail(format!("The tables are: {}.", list(tables.iter().map(name)))),
            _ => Problem::new(format!("{} matches tables in several schemas", pattern.as_str()))
                .hint(format!("Name the schema too: {}.", list(anywhere.into_iter().map(name)))),
        };
        Err(Kind::Refused.because(problem))
    };
    Ok(patterns.iter().map(each).collect::<Result<Vec<_>>>()?.concat())
}

fn names<'a>(tables: impl IntoIterator<Item = &'a Published>) -> String {
    list(tables.into_iter().map(|table| &table.name))
}
