//! One round of the main lane: check the source, update the set of tables, copy, stream.

use std::time::Duration;

use pgbraid_core::dump::Wave;
use pgbraid_core::membership::Stage;
use pgbraid_core::sql::TableName;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::join::{self, Joiner};
use super::lane::{Course, Pursuit};
use super::roster::Roster;
use super::{continuity, surveyor, terms};
use crate::context::{Both, Context};
use crate::copy::{self, schema};
use crate::db::Db;
use crate::error::{Error, Kind, Result};
use crate::source::snapshot::Snapshot;
use crate::source::{server, slot};
use crate::target::state::{self, Lane, Phase};
use crate::target::{members, ownership};

const PAUSED_POLL: Duration = Duration::from_millis(20);

pub struct Rounds<'a> {
    pub context: Context,
    stop: &'a Interrupt,
    pursuit: Pursuit,
    /// The snapshot that the subscription was just created with.
    first_snapshot: Option<Snapshot>,
    joiner: Option<Joiner>,
    /// The unfit tables that the user has been warned of.
    warned: Vec<u32>,
}

impl<'a> Rounds<'a> {
    pub fn new(
        context: Context,
        first_snapshot: Option<Snapshot>,
        target: &mut Db,
        stop: &'a Interrupt,
    ) -> Result<Self> {
        let pursuit = Pursuit::new(Lane::Main, context.name(), target)?;
        Ok(Self { context, stop, pursuit, first_snapshot, joiner: None, warned: Vec::new() })
    }

    pub fn is_blocked(&self) -> bool {
        self.pursuit.is_blocked()
    }

    pub fn note(&mut self, error: &Error) {
        self.pursuit.note(error);
        if error.kind == Kind::Transient {
            self.context.board.notes().note_trouble(error);
        }
    }

    /// Waits for as long as the subscription is paused, and says whether it was. A first copy is not held.
    pub fn hold_while_paused(&mut self, target: &mut Db, mut on_pause: impl FnMut()) -> Result<bool> {
        let mut was_paused = false;
        loop {
            self.context.refresh(target)?;
            let Context { subscription, options, board, .. } = &self.context;
            if !subscription.paused || subscription.phase != Phase::Following {
                if was_paused {
                    tracing::info!("resumed");
                }
                return Ok(was_paused);
            }
            if !std::mem::replace(&mut was_paused, true) {
                self.joiner = None;
                on_pause();
                // The last stream may have been cut off with work under way.
                ownership::settle_copies(target, subscription)?;
                tracing::info!("paused at {}", ownership::claim(target, subscription, Lane::Main)?.lsn);
            }
            {
                let mut notes = board.notes();
                (notes.obeyed, notes.writers) = (subscription.orders, options.writers);
            }
            while board.notes().orders.number <= subscription.orders {
                self.stop.sleep(PAUSED_POLL).map_err(|_| Error::interrupted())?;
            }
        }
    }

    /// Says whether every table has reached `goal`.
    pub fn run(&mut self, both: &mut Both<'_>, goal: Option<Lsn>) -> Result<bool> {
        let first_snapshot = self.first_snapshot.take();
        self.context.refresh(both.target)?;
        continuity::require_source(both.source, &self.context.subscription)?;
        if self.context.subscription.phase == Phase::Copying {
            return self.copy(both, first_snapshot).map(|()| false);
        }
        if self.context.subscription.paused {
            return Ok(false);
        }
        self.finish_joining(both)?;
        let roster = self.reconcile(both)?;
        let subscription = &self.context.subscription;
        let is_whole = roster.members.iter().all(|member| member.stage == Stage::Ready);
        if self.joiner.is_none() {
            if is_whole && subscription.helper_progress.is_none() {
                // A kill can come between closing the helper lane and dropping its slot.
                slot::remove(both.source, &subscription.slot_of(Lane::Helper), self.stop)?;
                state::unblock(both.target, &subscription.name, Lane::Helper)?;
            } else {
                if self.context.board.notes().is_synchronous {
                    tracing::warn!(
                        "until the tables have joined, synchronous commits do not wait for their changes to them"
                    );
                }
                self.joiner = Some(Joiner::start(self.context.clone(), self.stop));
            }
        }
        let agreed = terms::agreed(&roster.members);
        let until = match self.joiner {
            Some(_) => None,
            None if !roster.deferred.is_empty() => None,
            None if subscription.schema_pending => Some(agreed),
            None => goal.map(|goal| goal.max(agreed)),
        };
        let wind_down = self.joiner.as_ref().map(|joiner| joiner.finished.clone()).unwrap_or_default();
        let course = Course {
            members: &roster.members,
            unfit: &roster.unfit,
            deferred: &roster.deferred,
            surveyed: roster.position,
            until,
            limit: None,
            wind_down: &wind_down,
        };
        let reached = self.pursuit.stream(&self.context, both, &course, self.stop)?;
        if until.is_none_or(|until| reached < until) {
            return Ok(false);
        }
        if subscription.schema_pending {
            return schema::build(&self.context, both.target, Wave::Analyze, self.stop).map(|()| false);
        }
        roster.unfit.first().map_or(Ok(true), |table| Err(Kind::Blocked.because(table.problem.clone())))
    }

    /// The first copy. No stream runs, so the subscription's own slot keeps every change.
    fn copy(&mut self, both: &mut Both<'_>, first_snapshot: Option<Snapshot>) -> Result<()> {
        let subscription = &self.context.subscription;
        continuity::require_slot(
            both.source,
            subscription,
            &subscription.slot,
            subscription.progress.unwrap_or_default(),
        )?;
        schema::build(&self.context, both.target, Wave::Tables, self.stop)?;
        members::bind_by_name(both.target, &subscription.name)?;
        // A table that is admitted now may have been published after the first snapshot.
        let members = match first_snapshot {
            Some(_) => members::load(both.target, self.context.name())?,
            None => self.reconcile(both)?.members,
        };
        let context = &self.context;
        if server::waits_for(both.source, context.name())? {
            let problem = Problem::new(
                "the source names this subscription as a synchronous standby, which it cannot be yet",
            )
            .detail(
                "Until the copy is done, commits on the source hang unless another standby confirms them.",
            )
            .hint("Take it out of synchronous_standby_names until pgbraid wait returns.");
            tracing::warn!("{problem}");
        }
        let mut waiting = members::at_stage(&members, Stage::Waiting);
        if !waiting.is_empty() {
            let snapshot = match first_snapshot {
                Some(snapshot) => snapshot,
                None => {
                    waiting = copy::vet(context, both, self.stop)?;
                    Snapshot::take(&context.options.source, self.stop)?
                }
            };
            continuity::require_history(both.target, &context.subscription, &members, &snapshot.source)?;
            state::unblock(both.target, context.name(), Lane::Main)?;
            copy::copy(context, both, (&snapshot, &waiting), Stage::Ready, self.stop)?;
        }
        self.context.refresh(both.target)?;
        let context = &self.context;
        schema::build(context, both.target, Wave::Attachments, self.stop)?;
        both.target.transaction(|db| {
            ownership::assert_owner(db, &context.subscription)?;
            state::set_phase(db, context.name(), Phase::Following)
        })
    }

    fn finish_joining(&mut self, both: &mut Both<'_>) -> Result<()> {
        let Some(joiner) = self.joiner.take_if(|joiner| joiner.finished.is_raised()) else { return Ok(()) };
        joiner.outcome()?;
        match join::hand_over(&mut self.context, both, self.stop) {
            // The next joiner meets it again, and reports it without holding up the main lane.
            Err(error) if error.kind == Kind::Blocked => {}
            outcome => outcome?,
        }
        self.context.refresh(both.target)
    }

    fn reconcile(&mut self, both: &mut Both<'_>) -> Result<Roster> {
        surveyor::extend_publication(&self.context, both.source)?;
        members::bind_by_name(both.target, self.context.name())?;
        let mut roster = Roster::survey(&self.context, both)?;
        if self.create_missing(both, &roster)? {
            roster = Roster::survey(&self.context, both)?;
        }
        if roster.disturbs_joining() {
            self.joiner = None;
            ownership::settle_copies(both.target, &self.context.subscription)?;
            self.context.refresh(both.target)?;
            roster = Roster::survey(&self.context, both)?;
        }
        roster.record(&self.context, both, self.stop)?;
        self.context.refresh(both.target)?;
        for table in roster.unfit.iter().filter(|table| !self.warned.contains(&table.source_oid)).take(10) {
            tracing::warn!(
                "{}",
                table
                    .problem
                    .clone()
                    .detail("It is newly published. Its first change will block replication.")
            );
        }
        self.warned = roster.unfit_oids();
        Ok(roster)
    }

    /// Under `--copy-schema`, creates newly published tables. Says whether there were any.
    fn create_missing(&self, both: &mut Both<'_>, roster: &Roster) -> Result<bool> {
        let (missing, oids): (Vec<TableName>, Vec<u32>) = roster
            .unfit
            .iter()
            .filter(|table| table.is_missing)
            .map(|table| (table.name.clone(), table.source_oid))
            .unzip();
        if missing.is_empty() || !self.context.options.copy_schema {
            return Ok(false);
        }
        match schema::add_tables(&self.context, both, (&missing, &oids), self.stop) {
            Err(error) if matches!(error.kind, Kind::Blocked | Kind::Refused) => {
                tracing::warn!("{}", error.problem);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }
}
