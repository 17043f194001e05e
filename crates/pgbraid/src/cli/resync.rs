//! `pgbraid resync`.

use pgbraid_core::Problem;
use pgbraid_core::tablesync::{CopyMode, SubscriptionRel};
use pgbraid_core::text::{Pattern, list};

use super::common::{Common, Consent, say};
use crate::pg::{Kind, Result, Side};
use crate::state::{self, rels};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The tables; patterns as in pg_dump
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<Pattern>,
    /// For a subscription made with --append: you have deleted this source's rows, so add them again
    #[arg(long)]
    append: bool,
    /// Update and add the source's rows, and keep the rows that only the target has
    #[arg(long, conflicts_with = "append")]
    keep: bool,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(args: &Args) -> Result<()> {
    let name = &args.common.name;
    let target = &mut args.common.connect(Side::Target, "resync")?;
    let subscription = state::require(target, name)?;
    subscription.require_unlinked("resync")?;
    let members = rels::load(target, name)?;
    let mut chosen = Vec::new();
    for pattern in &args.tables {
        chosen.extend(matching(&members, pattern)?);
    }
    let names = list(chosen.iter().map(|member| &member.table.name));
    match (subscription.append, args.append) {
        _ if args.keep => args
            .consent
            .obtain(&format!("overwrite rows of {names} with the source's rows of the same key"))?,
        (false, false) => {
            args.consent.obtain(&format!("empty {names} on the target, with any columns that only the target has, and copy the source's rows again"))?
        }
        (true, true) => args.consent.obtain(&format!("add the source's rows to {names} once more"))?,
        (true, false) => {
            let problem =
                Problem::new(format!("cannot empty {names}: subscription \"{name}\" was made with --append"))
                    .detail("The target's rows may come from other sources too.")
                    .hint("Delete this source's rows on the target, then pass --append.")
                    .hint("To update and add rows by their key, and delete none, pass --keep.");
            return Err(Kind::Refused.because(problem));
        }
        (false, true) => {
            let problem = Problem::new(format!("subscription \"{name}\" was not made with --append"));
            return Err(Kind::Refused.because(problem.hint("Leave --append out.")));
        }
    }
    let oids: Vec<u32> = chosen.iter().map(|member| member.table.oid).collect();
    rels::request_resync(target, name, &oids, if args.keep { CopyMode::Keep } else { CopyMode::Replace })?;
    say(format!("pgbraid run will copy {names} again; pgbraid wait returns when it has."));
    Ok(())
}

/// A name without a schema means the tables of that name in `public`, or failing that in the only schema that has any.
pub(super) fn matching<'a>(
    members: &'a [SubscriptionRel],
    pattern: &Pattern,
) -> Result<Vec<&'a SubscriptionRel>> {
    let matches = |in_any_schema: bool| -> Vec<&SubscriptionRel> {
        let is_match = |member: &&SubscriptionRel| {
            pattern.matches(&member.table.name, in_any_schema || member.table.name.schema == "public")
        };
        members.iter().filter(|member| member.left.is_none()).filter(is_match).collect()
    };
    let (in_public, anywhere) = (matches(false), matches(true));
    let names =
        |members: &mut dyn Iterator<Item = &SubscriptionRel>| list(members.map(|member| &member.table.name));
    let problem = match &anywhere[..] {
        _ if !in_public.is_empty() => return Ok(in_public),
        [first, rest @ ..] if rest.iter().all(|other| other.table.name.schema == first.table.name.schema) => {
            return Ok(anywhere);
        }
        [] => Problem::new(format!("no table of the subscription matches {}", pattern.as_str()))
            .detail(format!("Its tables are: {}.", names(&mut members.iter()))),
        _ => Problem::new(format!("{} matches tables in several schemas", pattern.as_str()))
            .hint(format!("Name the schema too: {}.", names(&mut anywhere.iter().copied()))),
    };
    Err(Kind::Refused.because(problem))
}
