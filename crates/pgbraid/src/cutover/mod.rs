//! `pgbraid cutover`: moves the right to write from the source to the target.
//!
//! | Step | Writes | A failure |
//! |---|---|---|
//! | Check, put an open fence on the tables, prepare the way back, catch up | go on | takes all back |
//! | Close the fence, check again, drain, carry the sequences over | stop | takes all back |
//! | **Commit point:** the subscription's phase becomes `switched` | | |
//! | Open the target's own fence, drop the old slot, write the way back's state | go to the target | leaves the rest to the next run |
//!
//! The commit point is one durable transaction on the target. Since it is in the session that saw the
//! last commit arrive and that set the sequences, it makes those durable too. Every other step can be
//! repeated, so a cutover that was killed is finished by running it again.

pub mod abort;
mod drain;
pub mod fence;
mod locks;
mod plan;
pub mod reverse;
mod sequences;

use std::time::{Duration, Instant};

use pgbraid_core::cutover::{Gate, predecessor};
use pgbraid_core::text::list;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use crate::catalog::fences;
use crate::catalog::fences::Fence;
use crate::options::Options;
use crate::pg::{Connections, Db, Error, Kind, Result, SourceConnection, Target};
use crate::source::{server, slot};
use crate::state::{self, Phase, SlotKind, Subscription, ownership};
use crate::subscription::teardown;
use abort::Abort;
pub use locks::try_turn;
pub use plan::Plan;
use reverse::Reverse;

/// How long taking back and finishing may take. No signal and no `--timeout` cuts those short.
const GRACE: Duration = Duration::from_secs(30);
/// How long the triggers of an open fence are waited for, unless their removal is what the user asked for.
const TIDY_TIME: Duration = Duration::from_secs(1);

pub struct Request {
    pub forward: Options,
    /// Under `--reverse`, the options of the way back.
    pub backward: Option<Options>,
    pub timeout: Duration,
}

/// A flag that is raised with `parent`, or after `time`.
pub fn within(time: Duration, parent: &Interrupt) -> Interrupt {
    let expired = parent.child();
    let timer = expired.clone();
    std::thread::spawn(move || timer.sleep(time).map(|()| timer.raise()));
    expired
}

/// Tells the end of `--timeout` from a signal.
pub fn explain_interruption(error: Error, stop: &Interrupt) -> Error {
    match error.kind {
        Kind::Interrupted if !stop.is_raised() => Error { kind: Kind::TimedOut, ..error }
            .map(|problem| Problem { message: "the cutover timed out".into(), ..problem }),
        _ => error,
    }
}

pub struct Cutover<'a> {
    request: &'a Request,
    stop: &'a Interrupt,
    deadline: Interrupt,
    source: Db,
    target: Db,
    pub subscription: Subscription,
    /// Whether the source may have a fence that a failure must take back.
    is_begun: bool,
    /// Whether the commit point has been sent, so that only the target knows the outcome.
    is_staked: bool,
    way_back: Option<Reverse>,
}

impl<'a> Cutover<'a> {
    /// Connects, and waits until no other cutover of this name is at work on either side.
    pub fn open(request: &'a Request, stop: &'a Interrupt) -> Result<Self> {
        let (Options { name, source, target, .. }, deadline) =
            (&request.forward, within(request.timeout, stop));
        let purpose = format!("cutover {name}");
        let (server, mut source) = (source, source.connect(&purpose, &deadline)?);
        let (_, mut target) =
            Target::open(target, Some(SourceConnection { server, db: &mut source }), &purpose, &deadline)?;
        server::require_same(&mut source, &state::require(&mut target, name)?.source, name)?;
        locks::await_turn(&mut source, name, None, &deadline)?;
        locks::await_turn(&mut target, name, None, &deadline)?;
        let subscription = state::require(&mut target, name)?;
        subscription.require_unlinked("cut over")?;
        let fence = fences::find(&mut source, name, &subscription.token)?;
        if subscription.phase == Phase::Retired && fence.as_ref().is_none_or(|fence| fence.gate == Gate::Open)
        {
            let problem = Problem::new(format!(
                "subscription \"{name}\" was cut over, and its fence has been lifted since"
            ))
            .hint("To start over, run pgbraid drop and make a new subscription.");
            return Err(Kind::Refused.because(problem));
        }
        if subscription.phase.is_cut_over()
            && let Some(problem) = fence::in_the_way(&mut target, &subscription)?
        {
            return Err(Kind::Refused.because(problem));
        }
        let (is_begun, is_staked) = (fence.is_some(), false);
        Ok(Self {
            request,
            stop,
            deadline,
            source,
            target,
            subscription,
            is_begun,
            is_staked,
            way_back: None,
        })
    }

    /// Grants `--timeout` again, after a question to the user.
    pub fn renew(&mut self) {
        self.limit(within(self.request.timeout, self.stop));
    }

    fn limit(&mut self, deadline: Interrupt) {
        self.source.connection.interrupt_on(deadline.clone());
        self.target.connection.interrupt_on(deadline.clone());
        self.deadline = deadline;
    }

    pub fn examine(&mut self) -> Result<Plan> {
        let both = &mut Connections { source: &mut self.source, target: &mut self.target };
        plan::examine(self.request, &self.subscription, both, &self.deadline)
    }

    /// Goes through the commit point. Returns since when writes are stopped, unless an earlier attempt stopped them.
    pub fn switch(&mut self, plan: &mut Plan) -> Result<Option<Instant>> {
        let mut fence = self.prepare(plan)?;
        let stopped = fence.close(&mut self.source, &self.deadline)?;
        // Its commit comes after every writer's in the WAL, and flushes theirs.
        let mark = server::mark(&mut self.source)?;
        self.recheck(plan, &fence)?;
        drain::await_mark(&mut self.target, &self.subscription, mark, &self.deadline)?;
        plan.sequences
            .carry_over(&mut Connections { source: &mut self.source, target: &mut self.target })
            .map_err(|error| error.map(|problem| problem.detail("It was setting the sequences.")))?;
        self.commit(&mut fence, mark).map(|()| stopped)
    }

    /// All that is slow.
    fn prepare(&mut self, plan: &Plan) -> Result<Fence> {
        let Self { request, subscription, deadline, .. } = self;
        let both = &mut Connections { source: &mut self.source, target: &mut self.target };
        drain::catch_up(both, subscription, deadline)?;
        self.is_begun = true;
        let whereabouts = fence::whereabouts(both.target)?;
        let fence = Fence::ensure(both.source, &subscription.name, &subscription.token, &whereabouts)?;
        match &request.backward {
            Some(options) => {
                reverse::prepare(options, subscription, &plan.tables, both.target, deadline)
                    .map_err(|error| error.context("cannot prepare the way back"))?;
                self.way_back = Some(Reverse::describe(both, subscription)?);
            }
            None => reverse::discard(both.target, subscription, deadline)?,
        }
        fence.extend(both.source, &plan.family, deadline)?;
        drain::catch_up(both, subscription, deadline).map(|()| fence)
    }

    /// The fence stops no DDL, so the checks may be out of date.
    fn recheck(&mut self, plan: &mut Plan, fence: &Fence) -> Result<()> {
        let changed = |what: String| Kind::Refused.because(Problem::new(what).hint("Run the cutover again."));
        let both = &mut Connections { source: &mut self.source, target: &mut self.target };
        if plan::fingerprint(both, &self.subscription)? != plan.fingerprint {
            let now = self.examine()?;
            if now.tables != plan.tables {
                return Err(changed("the published tables changed during the cutover".into()));
            }
            *plan = now;
        }
        let gaps = fence.gaps(&mut self.source, &plan.family)?;
        if !gaps.is_empty() {
            let names = list(gaps.iter().map(|table| &table.name));
            return Err(changed(format!("these tables are new, or their fence was disabled: {names}")));
        }
        match self.way_back {
            Some(_) => reverse::require_prepared(&mut self.target, &self.subscription),
            None => Ok(()),
        }
    }

    fn commit(&mut self, fence: &mut Fence, mark: Lsn) -> Result<()> {
        self.target.execute("BEGIN")?;
        if !state::switch(&mut self.target, &self.subscription, mark, self.way_back.is_some())? {
            let problem =
                Problem::new("a table had to be copied, or the subscription changed, during the cutover");
            return Err(Kind::Refused.because(problem.hint("Run pgbraid wait, and then the cutover again.")));
        }
        if self.deadline.is_raised() {
            return Err(Error::interrupted());
        }
        self.limit(within(GRACE, &Interrupt::default()));
        fence.shift(&mut self.source, Gate::Closed, Gate::Sealed)?;
        self.is_staked = true;
        self.target.commit()?;
        self.subscription.phase = Phase::Switched;
        Ok(())
    }

    /// Takes back all that it can after an error, and says where things stand.
    pub fn give_up(self, error: Error) -> Error {
        let Self { request, stop, is_begun, is_staked, source, target, .. } = self;
        let error = explain_interruption(error, stop);
        if is_staked {
            return Error { kind: Kind::Refused, ..error }.map(|problem| {
                problem
                    .detail("It is not known whether the target has taken over. The source refuses writes.")
                    .hint("Run the same command again to finish, or with --abort to go back if it has not.")
            });
        }
        if !is_begun {
            return error;
        }
        let former = Some((source.pid, target.pid));
        drop((source, target));
        let (Options { name, source, target, .. }, interrupt) =
            (&request.forward, &within(GRACE, &Interrupt::default()));
        let abort = Abort { name, source, target: Ok(target.clone()), former, interrupt };
        match abort.lift(|| Err(ownership::superseded())) {
            Ok(mut lifted) => {
                let tidied = lifted.remove_triggers(&within(TIDY_TIME, interrupt));
                let rest = "Some of the fence's triggers are left, and let all writes through. --abort removes them.";
                error.map(|problem| {
                    problem
                        .detail("The cutover is taken back: the source takes writes, and the subscription is as it was.")
                        .hint(if tidied.is_ok() { "" } else { rest })
                })
            }
            Err(second) => {
                tracing::error!("{}", second.context("cannot take the cutover back").problem);
                Error { kind: Kind::Refused, ..error }.map(|problem| {
                    problem
                        .detail("The source may still refuse writes.")
                        .hint("Run the same command again to finish, or with --abort to lift the fence.")
                })
            }
        }
    }

    /// Makes sure of a commit point that an earlier attempt passed, whose wait for a standby may have been cut short.
    pub fn resume(&mut self) -> Result<()> {
        state::set_phase(&mut self.target, &self.subscription.name, self.subscription.phase)
    }

    /// After the commit point: lets the application write to the target, which a cutover away from it had fenced.
    pub fn admit_writes(&mut self) -> Result<()> {
        ownership::terminate_writers(&mut self.target, &self.subscription.name, SlotKind::Apply)?;
        self.former_fence()?.map_or(Ok(()), |mut fence| fence.open(&mut self.target))
    }

    fn former_fence(&mut self) -> Result<Option<Fence>> {
        fences::find(&mut self.target, &self.subscription.name, &predecessor(&self.subscription.token))
    }

    /// Removes what the old direction no longer needs, and says whether there is a way back.
    pub fn finish(&mut self) -> Result<bool> {
        let Self { source, target, subscription, deadline, .. } = self;
        let (name, start) = (&subscription.name, state::reverse_start(target, &subscription.name)?);
        if subscription.phase == Phase::Switched {
            if let Some(pid) = slot::find(source, &subscription.slot)?.and_then(|slot| slot.active_pid) {
                slot::evict(source, &subscription.slot, pid, name, deadline)?;
            }
            teardown::clear_source(source, subscription, deadline)?;
            if let Some(start) = start {
                let described = self.way_back.take();
                let way_back = described.map_or_else(
                    || Reverse::describe(&mut Connections { source, target }, subscription),
                    Ok,
                )?;
                way_back.establish(source, subscription, start)?;
            }
            state::set_phase(target, name, Phase::Retired)?;
        }
        if let Some(problem) = plan::synchronous(source, name)? {
            tracing::warn!("{problem}");
        }
        if let Some(fence) = self.former_fence()?
            && let Err(error) = fence.remove(&mut self.target, &within(TIDY_TIME, &self.deadline))
        {
            let message = "the target keeps triggers of its earlier fence, which let all writes through";
            let problem = Problem { message: message.into(), ..*error.problem };
            tracing::warn!("{}", problem.hint("Run the same command again to remove them."));
        }
        Ok(start.is_some())
    }
}
