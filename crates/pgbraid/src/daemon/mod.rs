//! `pgbraid run`: takes a subscription over, and keeps it going whatever fails.
//!
//! Three loops nest. A *tenure* lasts as long as the connection that holds the subscription's lock.
//! A *round* reads the state afresh, brings the set of tables up to date, and runs one *stream*.
//! Nothing is carried from one round to the next but hints about speed, so recovery from any failure
//! is the same code as a normal start.

mod adopt;
mod continuity;
mod create;
mod crew;
mod follow;
mod join;
mod lane;
mod retry;
mod roster;
mod round;
mod sentry;
mod surveyor;
pub mod two_phase;

use std::time::{Duration, Instant};

use pgbraid_core::engine::Counters;
use pgbraid_pq::Interrupt;

use crate::context::{Both, Context, Options};
use crate::db::{Db, REJECTED};
use crate::error::{Error, Kind, Result};
use crate::source::server;
use crate::source::snapshot::Snapshot;
use crate::target::ownership;
use crate::target::session::Target;
use crate::target::state::{self, Lane, Phase};
use retry::Retry;
use round::Rounds;

/// The lock of a daemon that was just killed goes within moments; only a longer wait is worth a line.
const QUIET_WAIT: Duration = Duration::from_secs(1);

/// What outlasts a tenure.
struct Daemon<'a> {
    options: &'a Options,
    stop: &'a Interrupt,
    retry: Retry,
    /// The subscription has been seen to exist, so an error is no longer a reason to refuse the command.
    is_established: bool,
    /// Under `--until-caught-up`, the source's position at the start.
    goal: Option<pgbraid_core::Lsn>,
    totals: Counters,
}

/// Runs until `stop` is raised, the goal is reached, or an error cannot be retried.
pub fn run(options: &Options, stop: &Interrupt) -> Result<()> {
    let retry = Retry::new(Lane::Main, options.exit_on_error);
    let mut daemon =
        Daemon { options, stop, retry, is_established: false, goal: None, totals: Counters::default() };
    let outcome = loop {
        match daemon.tenure() {
            Err(error)
                if !daemon.is_established && (error.kind != Kind::Transient || error.has_code(REJECTED)) =>
            {
                break Err(error);
            }
            Err(error) => match daemon.retry.after(error, None, stop) {
                Ok(()) => {}
                fatal => break fatal,
            },
            done => break done,
        }
    };
    if daemon.is_established {
        let counts: Vec<String> =
            daemon.totals.all().iter().map(|(name, _, count)| format!("{name}={count}")).collect();
        tracing::info!("stopped {}", counts.join(" "));
    }
    outcome.or_else(|error| if error.kind == Kind::Interrupted { Ok(()) } else { Err(error) })
}

impl Daemon<'_> {
    fn tenure(&mut self) -> Result<()> {
        let (options, purpose) = (self.options, format!("control {}", self.options.name));
        let mut source = options.source.connect(&purpose, self.stop)?;
        let system = server::system_identifier(&mut source)?;
        let (target, mut control) =
            Target::open(options.target.speaking_as(&source), Some(&system), &purpose, self.stop)?;
        if options.two_phase {
            two_phase::require_support(&mut Both { source: &mut source, target: &mut control })?;
        }
        self.await_lock(&mut control)?;
        let (context, snapshot) =
            self.establish(target, &mut Both { source: &mut source, target: &mut control })?;
        self.is_established = true;
        let mut rounds = Rounds::new(context, snapshot, &mut control, self.stop)?;
        let mut source = Some(source);
        loop {
            self.retry.begin();
            let connected = source.take().map_or_else(|| options.source.connect(&purpose, self.stop), Ok);
            let outcome = connected.and_then(|mut db| {
                if options.until_caught_up && self.goal.is_none() {
                    self.goal = Some(server::mark(&mut db)?);
                }
                let is_done = rounds.run(&mut Both { source: &mut db, target: &mut control }, self.goal);
                source = Some(db).filter(|_| is_done.is_ok());
                is_done
            });
            self.totals += rounds.take_counters();
            match outcome {
                Ok(true) => return Ok(()),
                Ok(false) if rounds.is_blocked() => {}
                Ok(false) => self.retry.forget(),
                Err(error)
                    if ownership::assert_owner(&mut control, &rounds.context.subscription).is_err() =>
                {
                    return Err(error);
                }
                Err(error) => {
                    rounds.note(&error);
                    self.retry.after(error, Some((&mut control, &options.name)), self.stop)?;
                }
            }
        }
    }

    fn await_lock(&self, control: &mut Db) -> Result<()> {
        let (started, mut is_standby) = (Instant::now(), false);
        while !ownership::try_lock(control, &self.options.name)? {
            if started.elapsed() > QUIET_WAIT && !std::mem::replace(&mut is_standby, true) {
                tracing::info!(
                    "another pgbraid runs subscription \"{}\"; waiting to take over",
                    self.options.name
                );
            }
            let pause = Duration::from_millis(if is_standby { 200 } else { 10 });
            self.stop.sleep(pause).map_err(|_| Error::interrupted())?;
        }
        Ok(())
    }

    /// Takes over the subscription, or creates it. A new one comes with the snapshot for its copy.
    fn establish(&mut self, target: Target, both: &mut Both<'_>) -> Result<(Context, Option<Snapshot>)> {
        let Some(mut subscription) = state::load(both.target, &self.options.name)? else {
            return create::create(self.options, target, both, self.stop);
        };
        continuity::require_source(both.source, &subscription)?;
        if subscription.phase == Phase::Creating {
            create::undo(&subscription, both, self.stop)?;
            return create::create(self.options, target, both, self.stop);
        }
        continuity::require_same_choices(self.options, &subscription)?;
        subscription.epoch = ownership::take_over(both.target, &subscription.name)?;
        if let Some(keyless) = self.options.selection.keyless {
            state::set_keyless(both.target, &subscription.name, keyless.word())?;
        }
        Ok((Context { options: self.options.clone(), target, subscription }, None))
    }
}
