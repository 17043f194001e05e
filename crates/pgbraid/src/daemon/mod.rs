//! `pgbraid run`: takes a subscription over, and keeps it going whatever fails.
//!
//! Several daemons may be started for one subscription. The one that holds the `lease` is the active one. It lets the
//! `supervisor` take one step after another, and each step reads the state afresh. So recovery from any failure is the
//! same code as a normal start.

mod catalog_watcher;
mod drift_monitor;
mod drift_report;
mod lease;
pub mod metrics;
mod sequence_monitor;
mod source_monitor;
mod supervisor;
mod unseen;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use lease::Lease;
use pgbraid_core::Lsn;
use pgbraid_pq::Interrupt;
use supervisor::Supervisor;

use crate::apply::{Role, SharedState, two_phase};
use crate::check;
use crate::ddl::{sequences, switch};
use crate::options::{FollowSchema, Options};
use crate::pg::{Connections, Db, Kind, Result, Servers, SourceConnection, Target, sqlstate};
use crate::report::log;
use crate::source::{continuity, server};
use crate::state::retry::Retry;
use crate::state::{self, Phase, SlotKind, Subscription, control, install, ownership, suspicions};
use crate::subscription::create;
use crate::tablesync::CopyStart;

/// The state that is kept when the daemon loses its lock and takes it again.
struct Daemon<'a> {
    options: &'a Options,
    shared: &'a SharedState,
    stop: &'a Interrupt,
    retry: Retry,
    /// The subscription has been seen to exist. Before that, most errors end the command and are not retried.
    is_established: bool,
    /// The options have been compared with the subscription's.
    has_same_choices: bool,
    /// Under `--until-caught-up`, the source's LSN at the start.
    goal: Option<Lsn>,
}

/// Runs until `stop` is raised, the goal is reached, or an error cannot be retried.
pub fn run(options: &Options, shared: &SharedState, stop: &Interrupt) -> Result<()> {
    let retry = Retry::new(SlotKind::Apply, options.exit_on_error);
    let mut daemon =
        Daemon { options, shared, stop, retry, is_established: false, has_same_choices: false, goal: None };
    let outcome = daemon.run_with_retries();
    if daemon.is_established {
        let counters = shared.stats().counters().all();
        let counts: Vec<String> = counters.iter().map(|(name, _, count)| format!("{name}={count}")).collect();
        tracing::info!("stopped {}", counts.join(" "));
    }
    outcome.or_else(|error| if error.kind == Kind::Interrupted { Ok(()) } else { Err(error) })
}

impl Daemon<'_> {
    fn purpose(&self) -> String {
        format!("control {}", self.options.name)
    }

    fn run_with_retries(&mut self) -> Result<()> {
        while let Err(error) = self.acquire_and_run() {
            if !self.is_established
                && (error.kind != Kind::Transient || error.has_code(sqlstate::CONNECTION_REJECTED))
            {
                return Err(error);
            }
            self.shared.stats().note_trouble(&error);
            self.retry.after(error, None, self.stop)?;
        }
        Ok(())
    }

    /// Waits for the lease, and runs the subscription for as long as it is held.
    fn acquire_and_run(&mut self) -> Result<()> {
        let (options, shared, interrupt) = (self.options, self.shared, &self.stop.child());
        let mut source = options.source.connect(&self.purpose(), interrupt)?;
        let other = SourceConnection { server: &options.source, db: &mut source };
        let (target, mut control) = Target::open(&options.target, Some(other), &self.purpose(), interrupt)?;
        if !options.trusts_owners {
            install::require_trusted_owner(&mut control)?;
        }
        // Reading the state migrates it, which must come before the lease. For a new subscription, the check of
        // two-phase support comes later, with all the other checks.
        let stored = state::load(&mut control, &options.name)?;
        // `pgbraid tables` may change the choices later, which must stop neither this daemon nor a standby.
        if let Some(subscription) =
            stored.as_ref().filter(|it| !self.has_same_choices && it.phase != Phase::Creating)
        {
            check::require_same_choices(options, subscription)?;
            self.has_same_choices = true;
        }
        if stored.is_some() && options.two_phase {
            two_phase::require_support(&mut Connections { source: &mut source, target: &mut control })?;
        }
        // A standby daemon keeps no connection to the source, which could hold up a shutdown there.
        let mut source = Some(source);
        let mut lease = Lease::acquire(&target, &options.name, shared, interrupt, || source = None)?;
        let was_standby = source.is_none();

        let (servers, first_failure) = (Servers { source: options.source.clone(), target }, OnceLock::new());
        let end_on_failure = |outcome: Result<()>| {
            if let Some(error) = outcome.err().filter(|error| error.kind != Kind::Interrupted) {
                first_failure.set(error).ok();
                interrupt.raise();
            }
        };
        let outcome = std::thread::scope(|scope| {
            log::spawn(scope, || end_on_failure(lease.keep(interrupt)));
            log::spawn(scope, || {
                end_on_failure(source_monitor::watch(&options.source, &options.name, shared, interrupt))
            });
            log::spawn(scope, || end_on_failure(drift_monitor::watch(options, &servers, shared, interrupt)));
            log::spawn(scope, || {
                end_on_failure(sequence_monitor::watch(&servers, options.trusts_owners, shared, interrupt))
            });
            let outcome = self.run_while_active(&servers, source, &mut control, interrupt);
            interrupt.raise();
            outcome
        });
        lease.release();
        if outcome.is_err() && (self.is_established || was_standby) && self.is_cut_over() {
            tracing::info!("subscription \"{}\" is cut over, so nothing is left to do", options.name);
            return Ok(());
        }
        shared.set_role(Role::Starting);
        match (outcome, first_failure.into_inner()) {
            (Err(error), Some(cause)) if error.kind == Kind::Interrupted && !self.stop.is_raised() => {
                Err(cause)
            }
            (outcome, _) => outcome,
        }
    }

    /// A cutover stops the daemon by taking the subscription away. If the target does not answer now, the next attempt
    /// finds that out. The daemon's own connections may have been interrupted in the middle of a query.
    fn is_cut_over(&self) -> bool {
        let db =
            self.options.target.connect(&self.purpose(), &self.stop.with_timeout(Duration::from_secs(2)));
        let subscription = db.and_then(|mut db| state::load(&mut db, &self.options.name));
        subscription.ok().flatten().is_some_and(|it| it.phase.is_cut_over())
    }

    fn run_while_active(
        &mut self,
        servers: &Servers,
        source: Option<Db>,
        control: &mut Db,
        interrupt: &Interrupt,
    ) -> Result<()> {
        let (options, purpose) = (self.options, self.purpose());
        let connect = |idle: Option<Db>| idle.map_or_else(|| options.source.connect(&purpose, interrupt), Ok);
        let mut source = connect(source)?;
        let (mut subscription, first_copy) = self.take_over_or_create(
            servers,
            &mut Connections { source: &mut source, target: control },
            interrupt,
        )?;
        // The command line replaces stored settings only once. What was set while a server was away must stay.
        let explicit = if self.is_established { &[][..] } else { &options.explicit };
        (self.is_established, self.has_same_choices) = (true, true);
        for (key, value) in subscription.settings.iter().filter(|(key, _)| explicit.contains(&key.as_str())) {
            tracing::warn!(
                "the option {key} replaces the value \"{}\" that pgbraid set had stored",
                pgbraid_core::text::printable(value)
            );
        }
        control::store_command_line(control, &options.name, options.tuning.max_writers, explicit)?;
        subscription.refresh(control)?;
        // A cutover may have come just before the takeover. A later one raises the epoch.
        continuity::require_live(&subscription)?;
        suspicions::forget_findings(control, &options.name)?;
        self.shared.stats().writers = options.tuning.with(&subscription.settings).writers;
        let follows_schema = subscription.follows_schema && options.follow_schema != FollowSchema::Off;
        self.shared.set_role(Role::Active(Arc::new(Subscription { follows_schema, ..subscription.clone() })));

        let mut supervisor =
            Supervisor::new(subscription, options, servers, self.shared, control, interrupt)?;
        supervisor.first_copy = first_copy;
        let mut idle_source = Some(source);
        loop {
            self.retry.begin();
            let outcome = connect(idle_source.take()).and_then(|mut source| {
                if options.until_caught_up && self.goal.is_none() {
                    self.goal = Some(server::mark(&mut source)?);
                }
                let is_done =
                    supervisor.step(&mut Connections { source: &mut source, target: control }, self.goal)?;
                idle_source = Some(source);
                Ok(is_done)
            });
            match outcome {
                Ok(true) => {
                    let source = idle_source.as_mut().filter(|_| supervisor.subscription.follows_schema);
                    if let Some(source) = source {
                        sequences::follow(
                            &mut Connections { source, target: control },
                            &supervisor.subscription,
                        )?;
                    }
                    return Ok(());
                }
                Ok(false) if supervisor.is_blocked() => {}
                Ok(false) => self.retry.reset(),
                Err(error) if ownership::assert_owner(control, &supervisor.subscription).is_err() => {
                    return Err(error);
                }
                Err(error) => {
                    supervisor.note_error(&error);
                    self.retry.after(error, Some((control, &options.name)), interrupt)?;
                }
            }
            if supervisor.wait_while_paused(control, || idle_source = None)? {
                self.retry.reset();
                self.shared.renew_owned(Subscription { follows_schema, ..supervisor.subscription.clone() });
            }
        }
    }

    /// A new subscription comes with the snapshot for its first copy.
    fn take_over_or_create(
        &self,
        servers: &Servers,
        both: &mut Connections<'_>,
        interrupt: &Interrupt,
    ) -> Result<(Subscription, Option<CopyStart>)> {
        let (options, name) = (self.options, &self.options.name);
        ownership::mark_control_session(both.target, name)?;
        let Some(mut subscription) = state::load(both.target, name)? else {
            return create::create(options, servers, both, interrupt);
        };
        continuity::require_source(both.source, &subscription)?;
        continuity::require_live(&subscription)?;
        if subscription.phase == Phase::Creating {
            ownership::take_over(both.target, name)?;
            create::undo(&subscription, both, interrupt)?;
            return create::create(options, servers, both, interrupt);
        }
        if !self.has_same_choices {
            check::require_same_choices(options, &subscription)?;
        }
        if options.create.is_local_only.unwrap_or(subscription.is_local_only) || subscription.peer.is_some() {
            check::origins::require_own_backends(servers.target.server(), both.target, interrupt)?;
        }
        subscription.epoch = ownership::take_over(both.target, name)?;
        if let Some(is_local_only) = options.create.is_local_only {
            state::set_local_only(both.target, name, is_local_only)?;
        }
        if let Some(keyless) = options.create.selection.keyless.filter(|_| !self.is_established) {
            state::set_keyless(both.target, name, keyless.word())?;
        }
        if options.follows_schema() && !subscription.follows_schema {
            check::before_following(options, &subscription, both)?;
            switch::on(both, &mut subscription)?;
        }
        Ok((subscription, None))
    }
}
