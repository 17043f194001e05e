//! Checks that an existing subscription can continue.
//!
//! The subscription's daemon may be running. So the target's progress is read before the source's WAL end, and again
//! after the slot. In any other order, the daemon's progress would look like a gap.

use hashbrown::HashMap;
use pgbraid_core::restart::{Slot, SourceNow, check_slot};
use pgbraid_core::tablesync::SubscriptionRel;
use pgbraid_core::text::{list, shell_word};
use pgbraid_core::{Lsn, Problem};

use super::Findings;

use crate::options::Options;
use crate::pg::{Connections, Kind, Result};

use crate::source::{continuity, slot};
use crate::state::Subscription;

pub struct Existing {
    pub subscription: Subscription,
    pub rels: Vec<SubscriptionRel>,
    /// The tables that need no copy: the target OID of each, by its source OID.
    pub copied: HashMap<u32, Option<u32>>,
}

impl Existing {
    pub fn new(subscription: Subscription, rels: Vec<SubscriptionRel>) -> Self {
        let copied =
            rels.iter().filter(|rel| rel.copy.is_none() && rel.resync.is_none() && !rel.is_target_replaced);
        Self { copied: copied.map(|rel| (rel.table.oid, rel.target)).collect(), subscription, rels }
    }

    /// Fails if the source is not the subscription's source, since further findings would then be meaningless.
    pub fn check(
        &self,
        both: &mut Connections<'_>,
        slot: Option<Slot>,
        now: Option<&SourceNow>,
        findings: &mut Findings,
    ) -> Result<()> {
        let subscription = &self.subscription;
        continuity::require_source(both.source, subscription)?;
        if let Some(now) = now {
            findings.record_error(continuity::require_same_history(subscription, &self.rels, now));
        }
        // While the slot is being replaced, it exists under the spare name and then under its own again.
        let slot = match slot {
            None => slot::find(both.source, &subscription.spare_slot())?
                .or(slot::find(both.source, &subscription.slot)?),
            found => found,
        };
        let sql =
            "SELECT greatest(lsn, allowed) FROM pgbraid.progress WHERE subscription = $1 AND lane = 'main'";
        let allowed: Lsn = both.target.value(sql, &[&subscription.name])?;
        findings.record_error(
            check_slot(slot.as_ref(), allowed).map_err(|gap| continuity::gap(subscription, &gap)),
        );
        Ok(())
    }
}

/// Refuses options that differ from those that the subscription has. They may be left out.
pub fn require_same_choices(options: &Options, subscription: &Subscription) -> Result<()> {
    let (tables, excluded) = options.create.selection.texts();
    let flag = |is_set: bool| if is_set { vec![String::new()] } else { Vec::new() };
    let given_publications =
        if subscription.own_publication { Vec::new() } else { subscription.publications.clone() };
    let choices: [(&str, Vec<String>, Vec<String>); 5] = [
        ("--publication", options.create.publications.clone(), given_publications),
        ("--table", tables, subscription.tables.clone()),
        ("--exclude-table", excluded, subscription.excluded_tables.clone()),
        ("--slot", options.create.slot.iter().cloned().collect(), vec![subscription.slot.clone()]),
        ("--append", flag(options.create.append), flag(subscription.append)),
    ];
    for (option, mut now, mut then) in choices {
        for values in [&mut now, &mut then] {
            values.sort();
            values.dedup();
        }
        if !now.is_empty() && now != then {
            let made = match then[..] {
                [] => format!("without {option}"),
                _ => format!("with {option} {}", list(then)),
            };
            let name = &subscription.name;
            let problem = Problem::new(format!(
                "subscription \"{name}\" is set up {made}, and run cannot change that"
            ))
            .hint(format!(
                "To resume it as it is, correct or remove {option} on the command line or in the configuration file."
            ))
            .hint("For a second subscription, pass another --name.");
            let keeps_kind = subscription.own_publication == options.create.publications.is_empty();
            return Err(Kind::Refused.because(
                match keeps_kind && !["--slot", "--append"].contains(&option) {
                    true => problem
                        .hint("To have only the tables that you gave instead:")
                        .command(tables_command(options)),
                    false => problem,
                },
            ));
        }
    }
    Ok(())
}

/// The arguments of the `pgbraid tables` that chooses the same tables as these options of `run`.
fn tables_command(options: &Options) -> String {
    let (tables, excluded) = options.create.selection.texts();
    let keyless = Vec::from_iter(options.create.selection.keyless.map(|it| it.word().to_owned()));
    let lists = [
        ("--publication", &options.create.publications),
        ("--table", &tables),
        ("--exclude-table", &excluded),
        ("--keyless", &keyless),
    ];
    let flags = lists
        .iter()
        .flat_map(|(flag, values)| values.iter().map(move |it| format!(" {flag} {}", shell_word(it))));
    format!("tables{}{}", String::from_iter(flags), if options.copy_schema { " --copy-schema" } else { "" })
}
