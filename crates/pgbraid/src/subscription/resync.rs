//! `pgbraid resync`: chooses tables of the subscription, and asks the daemon to copy them again.

use pgbraid_core::Problem;
use pgbraid_core::tablesync::{CopyMode, SubscriptionRel};
use pgbraid_core::text::{Pattern, list};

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
    let (all, mut chosen) = (rels::load(target, name)?, Vec::new());
    for pattern in patterns {
        chosen.extend(matching(&all, pattern)?);
    }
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
    let oids: Vec<u32> = chosen.iter().map(|rel| rel.table.oid).collect();
    let mode = if existing == ExistingRows::Keep { CopyMode::Keep } else { CopyMode::Replace };
    rels::request_resync(target, name, &oids, mode)?;
    Ok(tables)
}

/// A pattern without a schema matches in `public`. If nothing matches there, it may match in one other schema.
pub fn matching<'a>(rels: &'a [SubscriptionRel], pattern: &Pattern) -> Result<Vec<&'a SubscriptionRel>> {
    let matches = |in_any_schema: bool| -> Vec<&SubscriptionRel> {
        let is_match = |rel: &&SubscriptionRel| {
            pattern.matches(&rel.table.name, in_any_schema || rel.table.name.schema == "public")
        };
        rels.iter().filter(|rel| rel.left.is_none()).filter(is_match).collect()
    };
    let (in_public, anywhere) = (matches(false), matches(true));
    let problem = match &anywhere[..] {
        _ if !in_public.is_empty() => return Ok(in_public),
        [first, rest @ ..] if rest.iter().all(|other| other.table.name.schema == first.table.name.schema) => {
            return Ok(anywhere);
        }
        [] => Problem::new(format!("no table of the subscription matches {}", pattern.as_str()))
            .detail(format!("Its tables are: {}.", names(rels))),
        _ => Problem::new(format!("{} matches tables in several schemas", pattern.as_str()))
            .hint(format!("Name the schema too: {}.", names(anywhere))),
    };
    Err(Kind::Refused.because(problem))
}

fn names<'a>(rels: impl IntoIterator<Item = &'a SubscriptionRel>) -> String {
    list(rels.into_iter().map(|rel| &rel.table.name))
}
