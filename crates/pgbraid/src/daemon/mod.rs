//! `pgbraid run`: takes a subscription over, and keeps it going whatever fails.
//!
//! Three loops nest. A *tenure* lasts as long as the daemon holds the subscription's lock.
//! A *round* reads the state afresh, brings the set of tables up to date, and runs one *stream*.
//! Nothing is carried from one round to the next but hints about speed, so recovery from any failure
//! is the same code as a normal start.

mod adopt;
pub mod continuity;
pub mod create;
mod crew;
mod follow;
mod helm;
mod join;
mod lane;
mod lease;
mod live_catalog;
pub mod retry;
mod roster;
mod round;
mod scout;
mod sentry;
mod surveyor;
mod terms;
pub mod two_phase;

use std::time::Duration;

use pgbraid_pq::Interrupt;

use crate::board::Board;
use crate::context::{Both, Context, Options};
use crate::db::{Db, REJECTED};
use crate::error::{Kind, Result};
use crate::source::server;
use crate::source::snapshot::Snapshot;
use crate::target::session::{Source, Target};
use crate::target::state::{self, Lane, Phase};
use crate::target::{orders, ownership, schema};
use lease::Lease;
use retry::Retry;
use round::Rounds;

/// What outlasts a tenure.
struct Daemon<'a> {
    options: &'a Options,
    board: &'a Board,
    stop: &'a Interrupt,
    retry: Retry,
    /// The subscription has been seen to exist, so an error is no longer a reason to refuse the command.
    is_established: bool,
    /// Under `--until-caught-up`, the source's position at the start.
    goal: Option<pgbraid_core::Lsn>,
}

/// Runs until `stop` is raised, the goal is reached, or an error cannot be retried.
pub fn run(options: &Options, board: &Board, stop: &Interrupt) -> Result<()> {
    let retry = Retry::new(Lane::Main, options.exit_on_error);
    let mut daemon = Daemon { options, board, stop, retry, is_established: false, goal: None };
    let outcome = loop {
        match daemon.tenure() {
            Err(error)
                if !daemon.is_established && (error.kind != Kind::Transient || error.has_code(REJECTED)) =>
            {
                break Err(error);
            }
            Err(error) => {
                board.notes().note_trouble(&error);
                if let fatal @ Err(_) = daemon.retry.after(error, None, stop) {
                    break fatal;
                }
            }
            done => break done,
        }
    };
    if daemon.is_established {
        let counters = board.notes().all_counters().all();
        let counts: Vec<String> = counters.iter().map(|(name, _, count)| format!("{name}={count}")).collect();
        tracing::info!("stopped {}", counts.join(" "));
    }
    outcome.or_else(|error| if error.kind == Kind::Interrupted { Ok(()) } else { Err(error) })
}

impl Daemon<'_> {
    fn purpose(&self) -> String {
        format!("control {}", self.options.name)
    }

    fn tenure(&mut self) -> Result<()> {
        let (options, board, tenure) = (self.options, self.board, &self.stop.child());
        let mut source = options.source.connect(&self.purpose(), tenure)?;
        let other = Source { server: &options.source, db: &mut source };
        let (target, mut control) = Target::open(&options.target, Some(other), &self.purpose(), tenure)?;
        if !options.policy.trust_table_owners {
            schema::require_peer_owner(&mut control)?;
        }
        // Reading the state migrates it, which has to come before the lock. A new subscription learns of what follows
        // together with all its other faults.
        if state::load(&mut control, &options.name)?.is_some() && options.two_phase {
            two_phase::require_support(&mut Both { source: &mut source, target: &mut control })?;
        }
        let mut source = Some(source);
        let mut lease = Lease::acquire(&target, &options.name, board, tenure, || source = None)?;
        let has_stood_by = source.is_none();
        let end = |outcome: Result<()>| {
            if let Some(error) = outcome.err().filter(|error| error.kind != Kind::Interrupted) {
                board.notes().ended_by.get_or_insert(error);
                tenure.raise();
            }
        };
        let outcome = std::thread::scope(|scope| {
            scope.spawn(|| end(lease.keep(tenure)));
            scope.spawn(|| end(sentry::watch(options, board, tenure)));
            let outcome = self.serve(target, (source, &mut control), tenure);
            tenure.raise();
            outcome
        });
        lease.take_leave();
        if outcome.is_err() && (self.is_established || has_stood_by) && self.is_cut_over(&mut control) {
            tracing::info!("subscription \"{}\" is cut over, so nothing is left to do", options.name);
            return Ok(());
        }
        let mut notes = board.notes();
        notes.owned = None;
        match (outcome, notes.ended_by.take()) {
            (Err(error), Some(cause)) if error.kind == Kind::Interrupted && !self.stop.is_raised() => {
                Err(cause)
            }
            (outcome, _) => outcome,
        }
    }

    /// A cutover ends the tenure by taking the subscription away. If this cannot tell, the next tenure does.
    fn is_cut_over(&self, control: &mut Db) -> bool {
        control.connection.interrupt_on(self.stop.clone());
        control.connection.set_patience(Duration::from_secs(1));
        state::load(control, &self.options.name).ok().flatten().is_some_and(|it| it.phase.is_cut_over())
    }

    fn serve(
        &mut self,
        target: Target,
        (source, control): (Option<Db>, &mut Db),
        tenure: &Interrupt,
    ) -> Result<()> {
        let (options, purpose) = (self.options, self.purpose());
        let connect =
            |source: Option<Db>| source.map_or_else(|| options.source.connect(&purpose, tenure), Ok);
        let mut source = connect(source)?;
        let (mut context, snapshot) =
            self.establish(target, &mut Both { source: &mut source, target: control }, tenure)?;
        // What was set while this process waited for a server to come back stays.
        let explicit =
            if std::mem::replace(&mut self.is_established, true) { &[][..] } else { &options.explicit };
        orders::take_command_line(control, &options.name, options.max_writers, explicit)?;
        context.refresh(control)?;
        // A cutover may have come just before the takeover. A later one raises the epoch.
        continuity::require_live(&context.subscription)?;
        helm::take(&context);
        let mut rounds = Rounds::new(context, snapshot, control, tenure)?;
        let mut source = Some(source);
        loop {
            self.retry.begin();
            let outcome = connect(source.take()).and_then(|mut db| {
                if options.until_caught_up && self.goal.is_none() {
                    self.goal = Some(server::mark(&mut db)?);
                }
                let is_done = rounds.run(&mut Both { source: &mut db, target: control }, self.goal);
                source = Some(db).filter(|_| is_done.is_ok());
                is_done
            });
            match outcome {
                Ok(true) => return Ok(()),
                Ok(false) if rounds.is_blocked() => {}
                Ok(false) => self.retry.forget(),
                Err(error) if ownership::assert_owner(control, &rounds.context.subscription).is_err() => {
                    return Err(error);
                }
                Err(error) => {
                    rounds.note(&error);
                    self.retry.after(error, Some((control, &options.name)), tenure)?;
                }
            }
            if rounds.hold_while_paused(control, || source = None)? {
                self.retry.forget();
            }
        }
    }

    /// Takes over the subscription, or creates it. A new one comes with the snapshot for its copy.
    fn establish(
        &mut self,
        target: Target,
        both: &mut Both<'_>,
        tenure: &Interrupt,
    ) -> Result<(Context, Option<Snapshot>)> {
        let (options, board) = (self.options, self.board.clone());
        ownership::join_staff(both.target, &options.name)?;
        let Some(mut subscription) = state::load(both.target, &options.name)? else {
            return create::create(options, (target, board), both, tenure);
        };
        continuity::require_source(both.source, &subscription)?;
        continuity::require_live(&subscription)?;
        if subscription.phase == Phase::Creating {
            ownership::take_over(both.target, &subscription.name)?;
            create::undo(&subscription, both, tenure)?;
            return create::create(options, (target, board), both, tenure);
        }
        continuity::require_same_choices(options, &subscription)?;
        if options.is_local_only.unwrap_or(subscription.is_local_only) || subscription.peer.is_some() {
            crate::check::origins::require_own_backends(target.server(), both.target, tenure)?;
        }
        subscription.epoch = ownership::take_over(both.target, &subscription.name)?;
        if let Some(is_local_only) = options.is_local_only {
            state::set_local_only(both.target, &subscription.name, is_local_only)?;
        }
        if let Some(keyless) = options.selection.keyless {
            state::set_keyless(both.target, &subscription.name, keyless.word())?;
        }
        Ok((Context { options: options.clone(), target, subscription, board }, None))
    }
}
