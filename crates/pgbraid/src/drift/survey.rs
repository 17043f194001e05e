//! Finds all that keeps the target from being a whole replica now. It changes no table, and needs no daemon.

use std::time::Duration;

use hashbrown::HashSet;
use pgbraid_core::tablesync::{SubscriptionRel, SyncState, compare};
use pgbraid_core::text::{TableName, list};
use pgbraid_core::{Lsn, Problem};

use super::{Look, report};
use crate::catalog::publication;
use crate::ddl::level::{Reading, Standing};
use crate::pg::{Connections, Kind, Result};
use crate::source::own_publication::{self, selection_of};
use crate::state::status::{self, Drift};
use crate::state::{Subscription, rels};

pub struct Survey {
    /// The subscribed tables, with the changes that the daemon has yet to notice.
    pub rels: Vec<SubscriptionRel>,
    /// The tables that are or will be published, and that still need a copy or a tablesync.
    pub uncopied: Vec<TableName>,
    pub drift: Vec<Drift>,
    /// Whether what it has found may come from schema changes that are still in the stream.
    is_provisional: bool,
}

/// How long a survey waits for the target to apply the schema changes that it may have seen, and how often.
const PATIENCE: Duration = Duration::from_millis(700);
const ATTEMPTS: usize = 3;
const PROVISIONAL: &str = "the source's schema may have changes that are still in the stream";

impl Survey {
    pub fn take(both: &mut Connections<'_>, subscription: &Subscription) -> Result<Self> {
        let mut survey = Self::read(both, subscription)?;
        let is_clean = survey.drift.is_empty() && survey.obstacle(Lsn(u64::MAX)).is_none();
        if !subscription.follows_schema || is_clean {
            return Ok(survey);
        }
        let is_copying = survey.rels.iter().any(|rel| rel.stage != SyncState::Ready);
        for _ in (0..ATTEMPTS).filter(|_| !is_copying) {
            let reading = Reading::take(both, subscription, |both| Self::read(both, subscription))?;
            match reading.standing(both.target, subscription, PATIENCE)? {
                Standing::Level => return Ok(reading.value),
                Standing::Ahead => break,
                Standing::Outdated => {}
            }
        }
        // A remedy that the user runs by hand would make the command fail when it arrives.
        let reported = status::last_report(both.target, &subscription.name)?.drift;
        let unsure =
            Problem::new(PROVISIONAL).hint("To wait until those changes are applied:").command("wait");
        for drift in survey.drift.iter_mut().filter(|drift| !reported.contains(drift)) {
            *drift = Drift { repairing: true, ..Drift::new(&drift.table, &unsure) };
        }
        Ok(Self { is_provisional: !is_copying, ..survey })
    }

    fn read(both: &mut Connections<'_>, subscription: &Subscription) -> Result<Self> {
        let (mut uncopied, mut drift) = (Vec::new(), Vec::new());
        if let Some(selection) = selection_of(subscription) {
            let additions = own_publication::additions(both.source, &subscription.name, &selection)?;
            drift = report::unpublished(subscription, &additions);
            uncopied.extend(additions.tables.into_iter().map(|table| table.name));
        }
        if let Some(problem) = publication::find_missing(both.source, &subscription.publications)? {
            return Err(Kind::Fatal.because(problem));
        }
        // The look comes first. If the daemon records a change meanwhile, the tables then have its suspicion.
        let look = Look::take(both, subscription, false)?;
        let published = publication::tables(both.source, &subscription.publications)?;
        let mut rels = rels::load(both.target, &subscription.name)?;
        look.add_to(&mut rels);

        let changes = compare(&rels, &published, Lsn::default());
        let due = changes.new.into_iter().chain(changes.again).map(|admission| admission.table);
        uncopied.extend(due.chain(changes.postponed).map(|table| table.name));
        uncopied.extend(
            rels.iter().filter(|rel| rel.stage != SyncState::Ready).map(|rel| rel.table.name.clone()),
        );
        let oids: HashSet<u32> = published.iter().map(|table| table.oid).collect();
        rels.iter_mut().for_each(|rel| rel.left = (!oids.contains(&rel.table.oid)).then(Lsn::default));
        drift.extend(report::with_rows(
            subscription,
            &rels,
            report::of_structure(both, subscription, &rels)?,
        ));

        // Only the daemon knows why it has not taken a table in. What it has seen in the catalogs may be outdated.
        if !uncopied.is_empty() {
            let mut waiting: HashSet<&TableName> = uncopied.iter().collect();
            drift.iter().for_each(|it| _ = waiting.remove(&it.table));
            let reported = status::last_report(both.target, &subscription.name)?.drift;
            drift.extend(
                reported
                    .into_iter()
                    .filter(|it| waiting.contains(&it.table) && !it.repairing && !it.is_in_catalogs),
            );
        }
        Ok(Self { rels, uncopied, drift, is_provisional: false })
    }

    /// What is left to do before the target has all that the source committed before `lsn`, apart from applying it.
    pub fn obstacle(&self, lsn: Lsn) -> Option<Problem> {
        let is_suspected =
            |rel: &&SubscriptionRel| rel.left.is_none() && rel.suspicion.is_some() && rel.compared < lsn;
        let suspected: Vec<_> = self.rels.iter().filter(is_suspected).map(|rel| &rel.table.name).collect();
        let mut reported = self.drift.iter().filter(|drift| !drift.repairing);
        if let Some(first) = reported.next() {
            let others = list(reported.map(|drift| &drift.table));
            Some(match others.is_empty() {
                true => first.problem(),
                false => first.problem().hint(format!("To see how {others} differ:")).command("status"),
            })
        } else if self.is_provisional {
            Some(Problem::new(PROVISIONAL))
        } else if !self.uncopied.is_empty() {
            Some(Problem::new(format!("these tables are not copied yet: {}", list(&self.uncopied))))
        } else {
            let message =
                format!("these tables were altered, and are not compared yet: {}", list(&suspected));
            (!suspected.is_empty()).then(|| Problem::new(message))
        }
    }

    /// Whether the only obstacle is one that a running daemon removes by comparing rows.
    pub fn awaits_only_comparison(&self) -> bool {
        (self.is_provisional || self.uncopied.is_empty()) && self.drift.iter().all(|drift| drift.repairing)
    }
}
