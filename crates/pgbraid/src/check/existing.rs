//! Whether a subscription that exists can go on.
//!
//! Its daemon may be running. So the target's positions are read before the end of the source's WAL,
//! and once more after the slot: in any other order, progress would look like a gap.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::Lsn;
use pgbraid_core::Problem;
use pgbraid_core::restart::{Slot, SourceNow, check_slot};
use pgbraid_core::tablesync::{SubscriptionRel, SyncState, compare};
use pgbraid_core::text::{Pattern, list};

use super::Findings;
use crate::catalog::publication;
use crate::options::Options;
use crate::pg::{Connections, Kind, Result};
use crate::source::own_publication::{self, selection_of};
use crate::source::{continuity, slot};
use crate::state::{Subscription, rels};

pub struct Existing {
    pub subscription: Subscription,
    members: Vec<SubscriptionRel>,
    /// The source OIDs of the tables that need no copy.
    pub copied: HashSet<u32>,
    /// The OID of each one's table on the target.
    pub targets: HashMap<u32, u32>,
}

impl Existing {
    pub fn new(subscription: Subscription, members: Vec<SubscriptionRel>) -> Self {
        let copied = members
            .iter()
            .filter(|member| member.copy.is_none() && member.resync.is_none() && !member.is_target_replaced);
        let targets = copied.clone().filter_map(|member| Some((member.table.oid, member.target?))).collect();
        Self { copied: copied.map(|member| member.table.oid).collect(), targets, subscription, members }
    }

    /// Takes in what `pgbraid set` has stored, as `run` would.
    pub fn apply_settings(&self, options: &mut Options) {
        let mut settings = self.subscription.settings.clone();
        settings.retain(|key, _| !options.explicit.contains(&key.as_str()));
        options.tuning = options.tuning.with(&settings);
    }

    /// Fails if this is another source, of which nothing more is worth saying.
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
            findings.note(continuity::require_same_history(subscription, &self.members, now));
        }
        // While a slot is being replaced, it has first one name and then the other.
        let slot = match slot {
            None => slot::find(both.source, &subscription.spare_slot())?
                .or(slot::find(both.source, &subscription.slot)?),
            found => found,
        };
        let sql =
            "SELECT greatest(lsn, allowed) FROM pgbraid.progress WHERE subscription = $1 AND lane = 'main'";
        let allowed: Lsn = both.target.value(sql, &[&subscription.name])?;
        findings.note(check_slot(slot.as_ref(), allowed).map_err(|gap| continuity::gap(subscription, &gap)));
        Ok(())
    }
}

/// The tables that are or will be published, and that the main lane does not follow without a gap.
pub fn uncopied(both: &mut Connections<'_>, subscription: &Subscription) -> Result<Vec<String>> {
    let mut names = Vec::new();
    if let Some(selection) = selection_of(subscription) {
        let additions = own_publication::additions(both.source, &subscription.name, &selection)?;
        names.extend(additions.tables.into_iter().map(|table| table.name).chain(additions.keyless));
    }
    if let Some(problem) = publication::find_missing(both.source, &subscription.publications)? {
        return Err(Kind::Fatal.because(problem));
    }
    let published = publication::tables(both.source, &subscription.publications)?;
    let members = rels::load(both.target, &subscription.name)?;
    let changes = compare(&members, &published, Lsn::default());
    let due = changes.new.into_iter().chain(changes.again).map(|admission| admission.table);
    names.extend(due.chain(changes.postponed).map(|table| table.name));
    names.extend(
        members.into_iter().filter(|member| member.stage != SyncState::Ready).map(|member| member.table.name),
    );
    Ok(names.iter().map(ToString::to_string).collect())
}

/// A choice that is left out stays as it was made. One that is given must be the same.
pub fn require_same_choices(options: &Options, subscription: &Subscription) -> Result<()> {
    let texts = |patterns: &[Pattern]| patterns.iter().map(|pattern| pattern.as_str().to_owned()).collect();
    let flag = |is_set: bool| if is_set { vec![String::new()] } else { Vec::new() };
    let given_publications =
        if subscription.own_publication { Vec::new() } else { subscription.publications.clone() };
    let choices: [(&str, Vec<String>, Vec<String>); 5] = [
        ("--publication", options.create.publications.clone(), given_publications),
        ("--table", texts(&options.create.selection.tables), subscription.tables.clone()),
        ("--exclude-table", texts(&options.create.selection.excluded), subscription.excluded_tables.clone()),
        ("--slot", options.create.slot.iter().cloned().collect(), vec![subscription.slot.clone()]),
        ("--append", flag(options.create.append), flag(subscription.append)),
    ];
    for (option, mut now, mut then) in choices {
        for values in [&mut now, &mut then] {
            values.sort();
            values.dedup();
        }
        if !now.is_empty() && now != then {
            let made = if then.is_empty() {
                format!("without {option}")
            } else {
                format!("with {option} {}", list(then))
            };
            let problem = Problem::new(format!(
                "subscription \"{}\" was created {made}, and that cannot change",
                subscription.name
            ))
            .hint(format!(
                "Leave {option} out to resume it, or pass another --name for a second subscription."
            ));
            return Err(Kind::Refused.because(problem));
        }
    }
    Ok(())
}
