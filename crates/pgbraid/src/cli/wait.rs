//! `pgbraid wait`.
//!
//! It talks only to the servers, so it works from any machine and across restarts of the daemon.

use std::time::{Duration, Instant};

use pgbraid_core::restart::Gap;
use pgbraid_core::text::{list, parse_duration};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::common::{Common, require_source, say};
use crate::check::uncopied;
use crate::pg::sqlstate;
use crate::pg::{Connections, Error, Kind, Result, Side};
use crate::schema::steps;
use crate::source::{continuity, server};
use crate::state::{self, Phase, Subscription, rels};

const POLL: Duration = Duration::from_millis(20);
const RECONNECT: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Give up after this long, with exit status 5 [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

struct Waiter<'a> {
    common: &'a Common,
    expired: Interrupt,
    /// What is being waited for, in case time runs out.
    pending: String,
}

pub fn run(args: &Args) -> Result<()> {
    until(&args.common, &super::after(args.timeout))
}

pub(super) fn until(common: &Common, expired: &Interrupt) -> Result<()> {
    let mut waiter = Waiter { common, expired: expired.clone(), pending: "No server has answered.".into() };
    loop {
        match waiter.attempt() {
            Err(error) if may_pass(&error) => {
                waiter.pending = error.problem.message;
                waiter.sleep(RECONNECT).ok();
            }
            Err(error) if error.kind == Kind::Interrupted => return Err(waiter.timed_out()),
            outcome => return outcome,
        }
    }
}

/// The state's tables go for a moment when a creation that was cut short is undone.
pub(super) fn may_pass(error: &Error) -> bool {
    (error.kind == Kind::Transient && !error.has_code(sqlstate::CONNECTION_REJECTED))
        || error.has_code(sqlstate::UNDEFINED_TABLE)
        || error.has_code(sqlstate::INVALID_SCHEMA_NAME)
}

impl Waiter<'_> {
    fn sleep(&self, time: Duration) -> Result<()> {
        self.expired.sleep(time).map_err(|_| Error::interrupted())
    }

    fn attempt(&mut self) -> Result<()> {
        let purpose = format!("wait {}", self.common.name);
        let (source, target) = (self.common.server(Side::Source)?, self.common.server(Side::Target)?);
        let source = &mut source.connect(&purpose, &self.expired)?;
        let both = &mut Connections {
            target: &mut target.speaking_as(source).connect(&purpose, &self.expired)?,
            source,
        };
        loop {
            let subscription = self.await_tables(both)?;
            if subscription.phase.is_cut_over() {
                say(format!("Subscription \"{}\" is cut over: nothing more is to come.", subscription.name));
                return Ok(());
            }
            let before = state::progress(both.target, &subscription)?.unwrap_or_default();
            let mark = server::mark(both.source)?;
            // Only a standby can rightly be behind the target.
            if mark < before && both.source.connection.reported(c"in_hot_standby") != "on" {
                return Err(continuity::gap(&subscription, &Gap::SourceBehind(mark)));
            }
            if self.await_progress(both, &subscription, mark)? {
                steps::reminder(both.target, &subscription.name)?
                    .inspect(|problem| tracing::warn!("{problem}"));
                return Ok(());
            }
        }
    }

    fn await_tables(&mut self, both: &mut Connections<'_>) -> Result<Subscription> {
        let mut is_source_checked = false;
        loop {
            let (started, name) = (Instant::now(), &self.common.name);
            let subscription = state::load(both.target, name)?;
            if let Some(subscription) = subscription.as_ref().filter(|_| !is_source_checked) {
                is_source_checked = require_source(both.source, subscription).map(|()| true)?;
            }
            self.pending = match subscription {
                None => format!("The target has no subscription \"{name}\"; pgbraid run creates it."),
                Some(subscription) if subscription.phase.is_cut_over() => return Ok(subscription),
                Some(Subscription { phase: Phase::Creating | Phase::Copying, .. }) => {
                    "The initial copy has not finished.".into()
                }
                Some(Subscription { schema_pending: true, .. }) => {
                    "The schema is still being created.".into()
                }
                Some(subscription) => match uncopied(both, &subscription)?[..] {
                    [] => return Ok(subscription),
                    ref tables => format!("These tables are not copied yet: {}.", list(tables)),
                },
            };
            self.sleep(POLL.max(2 * started.elapsed()))?;
        }
    }

    /// Says whether all tables were still ready when progress passed `mark`.
    fn await_progress(
        &mut self,
        both: &mut Connections<'_>,
        subscription: &Subscription,
        mark: Lsn,
    ) -> Result<bool> {
        let mut pause = Duration::from_millis(1);
        loop {
            match state::progress(both.target, subscription)? {
                None => return Ok(false),
                Some(progress) if progress >= mark => {
                    return rels::are_all_ready(both.target, &subscription.name);
                }
                Some(progress) => {
                    let paused =
                        if subscription.paused { " It is paused; pgbraid resume ends that." } else { "" };
                    self.pending = format!("The target is at {progress}, and has to reach {mark}.{paused}")
                }
            }
            self.sleep(pause)?;
            pause = (2 * pause).min(POLL);
        }
    }

    fn timed_out(&self) -> Error {
        let (name, brief) = (&self.common.name, Interrupt::default());
        let problem =
            Problem::new(format!("timed out waiting for subscription \"{name}\"")).detail(&self.pending);
        let (sender, receiver) = std::sync::mpsc::channel();
        let (target, name) = (self.common.server(Side::Target), name.clone());
        std::thread::spawn(move || {
            sender.send(target.and_then(|target| state::blocked(&mut target.connect("wait", &brief)?, &name)))
        });
        let blocked =
            receiver.recv_timeout(Duration::from_secs(1)).ok().and_then(Result::ok).unwrap_or_default();
        Kind::TimedOut.because(match blocked.first() {
            Some(blocked) => blocked
                .error
                .lines()
                .fold(problem.detail("It is blocked:"), |problem, line| problem.detail(format!("  {line}"))),
            None => problem.hint("Check that pgbraid run is running, and read its log."),
        })
    }
}
