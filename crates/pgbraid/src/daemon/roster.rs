//! Compares the subscription's tables with its publications, and records the difference.

use hashbrown::{HashMap, HashSet};
use pgbraid_core::escape::printable;
use pgbraid_core::membership::{Changes, Member, Published, Stage, compare};
use pgbraid_core::problem::list;
use pgbraid_core::{Lsn, Problem};

use crate::context::{Both, Context};
use crate::copy::fit::{Fitting, Unfit};
use crate::db::LOCK_NOT_AVAILABLE;
use crate::error::{Kind, Result};
use crate::group::{faults, stamps};
use crate::source::{publication, server};
use crate::target::{members, ownership};

pub struct Roster {
    pub members: Vec<Member>,
    /// It holds no table that is unfit.
    pub changes: Changes,
    /// Published tables that the target cannot take, and that are not members for that reason.
    pub unfit: Vec<Unfit>,
    /// Newly published tables that are locked on the source, and left for the next survey.
    pub deferred: Vec<u32>,
    /// The publications were read after the source had reached this.
    pub position: Lsn,
    /// For a link of a group, where each new table's changes start. It needs no copy.
    starts: HashMap<u32, Lsn>,
}

impl Roster {
    pub fn survey(context: &Context, both: &mut Both<'_>) -> Result<Self> {
        let subscription = &context.subscription;
        let position = server::position(both.source)?;
        let published = publication::tables(both.source, &subscription.publications)?;
        // Without its publication every table would seem to have left.
        super::continuity::require_publications(both.source, subscription)?;
        let members = members::load(both.target, context.name())?;
        let mut changes = compare(&members, &published, subscription.progress.unwrap_or_default());
        let stamped = subscription.peer.as_ref().map(|_| stamps::all(both.source)).transpose()?;
        // A link never copies. Its table starts afresh when the source has taken it in again, empty.
        if stamped.is_some() {
            let is_published = |name: &&_| published.iter().any(|table| table.name == **name);
            if let Some(name) = stamps::rekeyed(both.target)?.iter().find(is_published) {
                return Err(Kind::Blocked.because(faults::rekeyed("the target", name)));
            }
            changes.gone.extend(changes.again.iter().map(|table| table.oid));
            changes.new.extend(changes.again.drain(..).map(|table| (table, false)));
            changes.new.iter_mut().for_each(|(_, replaces)| *replaces = false);
        }
        // A successor inherits its predecessor's place, fit or not: only a member remembers that it must be cleared.
        let newcomers: Vec<u32> =
            changes.new.iter().filter(|(_, replaces)| !replaces).map(|(table, _)| table.oid).collect();
        let (mut unfit, deferred) = match vet(context, both, &newcomers) {
            Err(error) if error.has_code(LOCK_NOT_AVAILABLE) => (Vec::new(), newcomers),
            outcome => (outcome?, Vec::new()),
        };
        let mut starts = HashMap::new();
        for (table, stamped) in changes.new.iter().filter_map(|(table, _)| Some((table, stamped.as_ref()?))) {
            match stamped.get(&table.oid).filter(|stamped| stamped.covers(table)) {
                Some(stamped) => drop(starts.insert(table.oid, stamped.since)),
                None if unfit.iter().any(|known| known.source_oid == table.oid) => {}
                None => unfit.push(unstamped(table)),
            }
        }
        let refused: HashSet<u32> =
            unfit.iter().map(|table| table.source_oid).chain(deferred.iter().copied()).collect();
        changes.new.retain(|(table, _)| !refused.contains(&table.oid));
        Ok(Self { members, changes, unfit, deferred, position, starts })
    }

    pub fn has_changes(&self) -> bool {
        self.changes != Changes::default()
    }

    pub fn unfit_oids(&self) -> Vec<u32> {
        self.unfit.iter().map(|table| table.source_oid).collect()
    }

    /// Whether the changes take away a table that may be being copied.
    pub fn disturbs_joining(&self) -> bool {
        let gone: HashSet<u32> = self.changes.gone.iter().copied().collect();
        self.members.iter().any(|member| member.stage != Stage::Ready && gone.contains(&member.table.oid))
    }

    pub fn record(&mut self, context: &Context, both: &mut Both<'_>) -> Result<()> {
        if !self.has_changes() {
            return Ok(());
        }
        let Changes { new, again, refreshed, leaving, gone } = std::mem::take(&mut self.changes);
        let (replacing, fresh): (Vec<_>, Vec<_>) = new.into_iter().partition(|(_, replaces)| *replaces);
        let fresh: Vec<Published> = fresh.into_iter().map(|(table, _)| table).collect();
        let asked: HashSet<u32> =
            self.members.iter().filter(|member| member.resync).map(|member| member.table.oid).collect();
        let dirty: Vec<Published> = replacing.into_iter().map(|(table, _)| table).chain(again).collect();
        let (name, left_at) = (context.name(), server::position(both.source)?);
        both.target.transaction(|db| {
            ownership::assert_owner(db, &context.subscription)?;
            members::remove(db, name, &gone)?;
            members::mark_left(db, name, &leaving, left_at)?;
            members::refresh(db, name, &refreshed)?;
            members::admit(db, name, &fresh, Stage::Waiting, false)?;
            for (table, &start) in
                fresh.iter().filter_map(|table| Some((table, self.starts.get(&table.oid)?)))
            {
                members::advance(db, name, &[table.oid], Stage::Ready, start)?;
            }
            members::admit(db, name, &dirty, Stage::Waiting, true)?;
            // Under --append, whoever asks for a resync has deleted the earlier rows.
            let cleared = dirty
                .iter()
                .map(|table| table.oid)
                .filter(|oid| context.subscription.append && asked.contains(oid));
            members::mark_clean(db, name, &cleared.collect::<Vec<_>>())
        })?;
        let left =
            self.members.iter().map(|member| &member.table).filter(|table| leaving.contains(&table.oid));
        let news = [
            ("newly published", fresh.iter().collect()),
            ("to be copied again", dirty.iter().collect()),
            ("no longer published", left.collect::<Vec<_>>()),
        ];
        for (what, tables) in news.into_iter().filter(|(_, tables)| !tables.is_empty()) {
            tracing::info!("{what}: {}", printable(&list(tables.iter().map(|table| &table.name))));
        }
        self.members = members::load(both.target, name)?;
        Ok(())
    }
}

fn unstamped(table: &Published) -> Unfit {
    let problem =
        Problem::new(format!("{} has not been taken into the group on the node that writes it", table.name))
            .hint("That takes a few seconds. If it lasts, pgbraid group check says why.");
    Unfit { source_oid: table.oid, name: table.name.clone(), is_missing: false, problem }
}

/// No stream runs meanwhile, and the lock's holder may be a synchronous commit that waits for one.
fn vet(context: &Context, both: &mut Both<'_>, newcomers: &[u32]) -> Result<Vec<Unfit>> {
    if newcomers.is_empty() {
        return Ok(Vec::new());
    }
    both.source.set(&[("lock_timeout", "500ms")])?;
    let fitting = Fitting::of(context, both, newcomers);
    both.source.set(&[("lock_timeout", "0")])?;
    Ok(fitting?.unfit)
}
