//! `pgbraid cutover`: moves the right to write from the source to the target.
//!
//! | Step | Writes | After a failure |
//! |---|---|---|
//! | Check, compare the schemas and the rows, copy what the stream lacks | go to the source | nothing has to be undone |
//! | Put an open fence on the tables, prepare the reverse subscription, catch up | go to the source | all is undone |
//! | Close the fence, check again, apply the last commits, copy the rest, set the sequences | are stopped | all is undone |
//! | **Commit point:** the subscription's phase becomes `switched` | | |
//! | Open the target's own fence, drop the old slot, store the reverse subscription | go to the target | the next run finishes |
//!
//! The commit point is one durable transaction on the target. Its session has seen the last applied commit and has set
//! the sequences, so its flush makes those durable too. Every other step can be repeated, so a cutover that was killed
//! is finished by running it again.

mod abort;
mod carry;
mod drain;
mod fence;
mod hooks;
mod locks;
mod obstacles;
mod omissions;
mod plan;
mod proof;
pub mod reverse;
mod sequences;
mod waiver;

use std::time::{Duration, Instant};

use pgbraid_core::cutover::{Gate, predecessor};
use pgbraid_core::text::list;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use crate::catalog::fences::{self, Fence};
use crate::check::Findings;
use crate::ddl::capture::Triggers;
use crate::options::Options;
use crate::pg::{Connections, Db, Error, Kind, Result, SourceConnection, Target, sqlstate};
use crate::source::{server, slot};
use crate::state::{self, Phase, SlotKind, Subscription, install, ownership, suspicions};
use crate::subscription::teardown;
use crate::unsent::views;
pub use abort::Abort;
use abort::Pids;
use carry::Carry;
pub use hooks::{Hooks, Moment};
pub use plan::Plan;
use reverse::Reverse;
pub use waiver::Waiver;

/// The time limit for undoing or finishing a cutover. Neither a signal nor `--timeout` interrupts those.
const GRACE: Duration = Duration::from_secs(30);
/// The time limit for dropping the triggers of an open fence, except under `--abort`.
const DROP_TRIGGERS_TIMEOUT: Duration = Duration::from_secs(1);

/// A step that takes longer than this leaves enough time for the source to change, so its result is brought up to date.
const LONG_STEP: Duration = Duration::from_secs(1);

pub struct Request {
    pub forward: Options,
    /// The options of the reverse subscription, under `--reverse`.
    pub reverse: Option<Options>,
    pub timeout: Duration,
    pub waived: Vec<Waiver>,
    /// Whether the code on tables runs as pgbraid's role while rows are compared and copied.
    pub trusts_owners: bool,
    pub hooks: Hooks,
}

impl Request {
    fn waives(&self, waiver: Waiver) -> bool {
        self.waived.contains(&waiver)
    }
}

/// What the user is told once the target takes writes.
pub struct Takeover<'a> {
    /// This and `stopped` are `None` if an earlier attempt took that step.
    pub plan: Option<&'a Plan>,
    /// When writes were stopped.
    pub stopped: Option<Instant>,
    pub large_objects: usize,
}

/// Makes every check and comparison, and changes nothing. Returns `None` if the subscription is cut over already.
pub fn dry_run(request: &Request, stop: &Interrupt) -> Result<Option<(Plan, Findings)>> {
    let attempt = || {
        let mut cutover = Cutover::open(request, stop)?;
        if cutover.subscription.phase.is_cut_over() {
            return Ok(None);
        }
        let (plan, mut findings) = cutover.inspect()?;
        if cutover.subscription.phase == Phase::Following {
            cutover.set_deadline(stop.clone());
            findings.errors.extend(cutover.compare(&plan));
        }
        match findings.errors.iter().position(|error| error.kind == Kind::Interrupted) {
            Some(at) => Err(findings.errors.swap_remove(at)),
            None => Ok(Some((plan, findings))),
        }
    };
    attempt().map_err(|error| explain_interruption(error, stop))
}

/// Runs a cutover, or finishes one that was interrupted. Returns whether there is a reverse subscription.
///
/// `confirm` asks the user. `on_takeover` is called as soon as the target accepts writes.
pub fn run(
    request: &Request,
    stop: &Interrupt,
    confirm: Option<impl FnOnce(&Plan) -> Result<()>>,
    on_takeover: impl FnOnce(Takeover<'_>),
) -> Result<bool> {
    let mut cutover = Cutover::open(request, stop).map_err(|error| explain_interruption(error, stop))?;
    let Subscription { ref name, phase, .. } = cutover.subscription;
    let (plan, stopped) = if phase.is_cut_over() {
        // Commit again, because the earlier attempt may have been interrupted while it waited for a synchronous
        // standby.
        state::set_phase(&mut cutover.target, name, phase).map_err(unfinished)?;
        (None, None)
    } else {
        let examined = cutover.inspect().and_then(|(plan, findings)| findings.enforce().map(|()| plan));
        let mut plan = match examined {
            Ok(plan) => plan,
            Err(error) => return Err(cutover.undo(error)),
        };
        if let Some(confirm) = confirm {
            confirm(&plan)?;
            cutover.set_deadline(stop.with_timeout(request.timeout));
        }
        match cutover.make_equal(&mut plan).and_then(|()| cutover.switch(&mut plan)) {
            Ok(stopped) => (Some(plan), stopped),
            Err(error) => return Err(cutover.undo(error)),
        }
    };
    cutover.allow_writes_on_target().map_err(unfinished)?;
    on_takeover(Takeover { plan: plan.as_ref(), stopped, large_objects: cutover.carry.large_object_count });
    if phase != Phase::Retired {
        request
            .hooks
            .run(Moment::Takeover, &Interrupt::default().with_timeout(request.timeout))
            .map_err(unfinished)?;
        cutover.set_deadline(Interrupt::default().with_timeout(GRACE));
    }
    cutover.finish().map_err(unfinished)
}

/// Runs the user's command for a source that takes writes again. Its failure is only logged.
pub fn report_failure(hooks: &Hooks) {
    if let Err(error) = hooks.run(Moment::Failure, &Interrupt::default().with_timeout(GRACE)) {
        tracing::warn!("{}", error.problem);
    }
}

/// Exit status 5 says that the cutover was undone, so no error after the commit point may have it.
fn unfinished(error: Error) -> Error {
    Error { kind: Kind::Refused, ..error }
        .context("the target has taken over, but the cutover is not finished")
        .map(|problem| problem.hint("Run the same command again. Until then the source's slot may keep WAL."))
}

/// Turns an interruption into a timeout, unless a signal has caused it.
pub fn explain_interruption(error: Error, stop: &Interrupt) -> Error {
    match error.kind {
        Kind::Interrupted if !stop.is_raised() => Error { kind: Kind::TimedOut, ..error }
            .map(|problem| Problem { message: "the cutover timed out".into(), ..problem }),
        _ => error,
    }
}

fn changed(what: String) -> Error {
    Kind::Refused.because(Problem::new(what).hint("Run the cutover again."))
}

/// Whether the application has event triggers that fire for this session.
fn has_event_triggers(source: &mut Db) -> Result<bool> {
    let sql = "SELECT EXISTS (SELECT FROM pg_event_trigger WHERE NOT starts_with(evtfoid::regproc::text, 'pgbraid.')
                                AND evtenabled IN ('A', CASE current_setting('session_replication_role') WHEN 'replica' THEN 'R' ELSE 'O' END::\"char\"))";
    source.value(sql, &[])
}

/// What has to be undone after an error.
enum Undo {
    Nothing,
    /// The source may have a fence.
    Fence,
    /// The COMMIT of the commit point has been sent, so only the target knows the outcome.
    Unknown,
}

struct Cutover<'a> {
    request: &'a Request,
    stop: &'a Interrupt,
    deadline: Interrupt,
    source: Db,
    target: Db,
    subscription: Subscription,
    undo: Undo,
    reverse: Option<Reverse>,
    carry: Carry<'a>,
    /// Whether an earlier attempt has left the fence closed.
    is_resumed: bool,
}

impl<'a> Cutover<'a> {
    /// Connects, and waits until no other cutover of this name is running on either side.
    fn open(request: &'a Request, stop: &'a Interrupt) -> Result<Self> {
        let Options { name, source, target, .. } = &request.forward;
        let (purpose, deadline) = (format!("cutover {name}"), stop.with_timeout(request.timeout));
        let (server, mut source) = (source, source.connect(&purpose, &deadline)?);
        let (_, mut target) =
            Target::open(target, Some(SourceConnection { server, db: &mut source }), &purpose, &deadline)?;
        server::require_same(&mut source, &state::require(&mut target, name)?.source, name)?;
        locks::lock_cutover(&mut source, name, None, &deadline)?;
        locks::lock_cutover(&mut target, name, None, &deadline)?;
        let subscription = state::require(&mut target, name)?;
        subscription.require_not_group_link("cut over")?;
        let fence = fences::find(&mut source, name, &subscription.token)?;
        if subscription.phase == Phase::Retired && fence.as_ref().is_none_or(|fence| fence.gate == Gate::Open)
        {
            let problem = Problem::new(format!(
                "subscription \"{name}\" was cut over, and its fence has been lifted since"
            ))
            .hint("To start over, remove the subscription and create a new one. To remove it:")
            .command("drop");
            return Err(Kind::Refused.because(problem));
        }
        if subscription.phase.is_cut_over()
            && let Some(problem) = fence::other_on_target(&mut target, &subscription)?
        {
            return Err(Kind::Refused.because(problem));
        }
        let undo = if fence.is_some() { Undo::Fence } else { Undo::Nothing };
        let is_resumed = fence.is_some_and(|fence| fence.gate != Gate::Open);
        // The application's event triggers are not meant for pgbraid's DDL, and the fence would refuse what they write.
        match source.set(&[("session_replication_role", "replica")]) {
            Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {}
            outcome => outcome?,
        }
        // In a rollback, this lets the copies through the target's own fence.
        target.set(&[("pgbraid.subscription", name)])?;
        let carry = Carry::new(request, &mut target)?;
        Ok(Self {
            request,
            stop,
            deadline,
            source,
            target,
            subscription,
            undo,
            reverse: None,
            carry,
            is_resumed,
        })
    }

    fn set_deadline(&mut self, deadline: Interrupt) {
        self.source.connection.interrupt_on(deadline.clone());
        self.target.connection.interrupt_on(deadline.clone());
        self.deadline = deadline;
    }

    fn inspect(&mut self) -> Result<(Plan, Findings)> {
        let both = &mut Connections { source: &mut self.source, target: &mut self.target };
        plan::examine(self.request, &self.subscription, both, &self.deadline)
    }

    /// Makes the plan again. Its warnings have been logged before.
    fn examine_again(&mut self) -> Result<Plan> {
        let (plan, findings) = self.inspect()?;
        Findings { warnings: Vec::new(), ..findings }.enforce().map(|()| plan)
    }

    /// An error for each difference of the data that the cutover may not overwrite.
    fn compare(&mut self, plan: &Plan) -> Vec<Error> {
        let both = &mut Connections { source: &mut self.source, target: &mut self.target };
        let mut errors = self.carry.obstacles(both, &plan.unsent);
        errors.extend(proof::require_equal_rows(self.request, self.stop).err());
        errors
    }

    /// Compares the rows, and copies what the stream lacks. That takes as long as the data needs, so the timeout starts
    /// again afterwards. An attempt that has closed the fence has done all that, and writes must not wait for it.
    fn make_equal(&mut self, plan: &mut Plan) -> Result<()> {
        if self.is_resumed {
            return Ok(());
        }
        let both = &mut Connections { source: &mut self.source, target: &mut self.target };
        drain::catch_up(both, &self.subscription, &self.deadline)?;
        let started = Instant::now();
        self.set_deadline(self.stop.clone());
        let mut errors = self.compare(plan);
        if let Some(at) = errors.iter().position(|error| error.kind == Kind::Interrupted) {
            return Err(errors.swap_remove(at));
        }
        Findings { errors, warnings: Vec::new() }.enforce()?;
        let (both, copying) =
            (&mut Connections { source: &mut self.source, target: &mut self.target }, Instant::now());
        self.carry.copy(both, &plan.unsent)?;
        views::analyze_stale(both.target)?;
        if copying.elapsed() > LONG_STEP {
            self.carry.copy(both, &plan.unsent)?;
        }
        let is_outdated =
            started.elapsed() > LONG_STEP || plan::fingerprint(both, &self.subscription)? != plan.fingerprint;
        self.set_deadline(self.stop.with_timeout(self.request.timeout));
        if is_outdated {
            *plan = self.examine_again()?;
        }
        Ok(())
    }

    /// Runs the steps up to and including the commit point. Returns when writes were stopped, if this attempt stopped
    /// them.
    fn switch(&mut self, plan: &mut Plan) -> Result<Option<Instant>> {
        let mut fence = self.prepare(plan)?;
        // This may wait for a comparison, which is better done while the source takes writes.
        if self.examine_again_if_changed(plan)? {
            let both = &mut Connections { source: &mut self.source, target: &mut self.target };
            drain::catch_up(both, &self.subscription, &self.deadline)?;
        }
        self.request.hooks.run(Moment::BeforeStop, &self.deadline)?;
        let stopped = fence.close(&mut self.source, &self.deadline)?;
        self.request.hooks.run(Moment::Stop, &self.deadline)?;
        self.carry.wait_for_writers(&mut self.source, &self.deadline)?;
        // Write a marker to the source's WAL. Its commit follows those of all the application's writes, and flushes
        // them.
        let mark = server::mark(&mut self.source)?;
        self.recheck(plan, &fence)?;
        drain::wait_for_lsn(&mut self.target, &self.subscription, mark, &self.deadline)?;
        // The last commits may have come through a partition that the catalog never showed.
        if suspicions::exist(&mut self.target, &self.subscription.name)? {
            let both = &mut Connections { source: &mut self.source, target: &mut self.target };
            plan::require_whole(self.request, both, &self.subscription, &self.deadline)?;
        }
        self.carry
            .copy(&mut Connections { source: &mut self.source, target: &mut self.target }, &plan.unsent)?;
        plan.sequences
            .set_on_target(&mut Connections { source: &mut self.source, target: &mut self.target })
            .map_err(|error| error.map(|problem| problem.detail("It was setting the sequences.")))?;
        self.commit(&mut fence, mark).map(|()| stopped)
    }

    /// Does the slow steps, while the source still accepts writes.
    fn prepare(&mut self, plan: &Plan) -> Result<Fence> {
        let Self { request, subscription, deadline, .. } = self;
        let both = &mut Connections { source: &mut self.source, target: &mut self.target };
        drain::catch_up(both, subscription, deadline)?;
        self.undo = Undo::Fence;
        let identity = fence::database_identity(both.target)?;
        let fence = Fence::ensure(both.source, &subscription.name, &subscription.token, &identity)?;
        match &request.reverse {
            Some(options) => {
                reverse::prepare(options, subscription, &plan.tables, both.target, deadline)
                    .map_err(|error| error.context("cannot prepare the reverse subscription"))?;
                self.reverse = Some(Reverse::describe(both, subscription)?);
                // The reverse subscription's state could not be created behind the fence.
                if has_event_triggers(both.source)? {
                    both.source.transaction(install::ensure)?;
                }
            }
            None => reverse::discard(both.target, subscription, deadline)?,
        }
        fence.guard_later_tables(both.source, plan.is_whole)?;
        fence.extend(both.source, &plan.fenced, deadline)?;
        drain::catch_up(both, subscription, deadline).map(|()| fence)
    }

    /// Returns whether the catalogs had changed since the plan was made.
    fn examine_again_if_changed(&mut self, plan: &mut Plan) -> Result<bool> {
        let both = &mut Connections { source: &mut self.source, target: &mut self.target };
        if plan::fingerprint(both, &self.subscription)? == plan.fingerprint {
            return Ok(false);
        }
        let now = self.examine_again()?;
        if now.tables != plan.tables {
            return Err(changed("the published tables changed during the cutover".into()));
        }
        *plan = now;
        Ok(true)
    }

    /// The fence does not stop DDL, so the checks may be out of date.
    fn recheck(&mut self, plan: &mut Plan, fence: &Fence) -> Result<()> {
        self.examine_again_if_changed(plan)?;
        let gaps = fence.gaps(&mut self.source, &plan.fenced)?;
        if !gaps.is_empty() {
            let names = list(gaps.iter().map(|table| &table.name));
            return Err(changed(format!("these tables are new, or their fence was disabled: {names}")));
        }
        match self.reverse {
            Some(_) => reverse::require_prepared(&mut self.target, &self.subscription),
            None => Ok(()),
        }
    }

    fn commit(&mut self, fence: &mut Fence, mark: Lsn) -> Result<()> {
        self.target.execute("BEGIN")?;
        if !state::switch(&mut self.target, &self.subscription, mark, self.reverse.is_some())? {
            let problem =
                Problem::new("a table had to be copied, or the subscription changed, during the cutover");
            return Err(Kind::Refused.because(
                problem
                    .hint("Wait until this command returns, and then run the cutover again:")
                    .command("wait"),
            ));
        }
        if self.deadline.is_raised() {
            return Err(Error::interrupted());
        }
        self.set_deadline(Interrupt::default().with_timeout(GRACE));
        fence.shift(&mut self.source, Gate::Sealed)?;
        self.undo = Undo::Unknown;
        self.target.commit()?;
        self.subscription.phase = Phase::Switched;
        Ok(())
    }

    /// Undoes as much as possible after an error, and adds to the error which side accepts writes now.
    fn undo(self, error: Error) -> Error {
        let error = explain_interruption(error, self.stop);
        match self.undo {
            Undo::Nothing => {
                report_failure(&self.request.hooks);
                error
            }
            Undo::Fence => self.lift_fence(error),
            Undo::Unknown => Error { kind: Kind::Refused, ..error }.map(|problem| {
                problem
                    .detail("It is not known whether the target has taken over. The source refuses writes.")
                    .hint(
                        "Run the same command again to finish. Or run it with --abort to go back, which \
                         works only if the target has not taken over.",
                    )
            }),
        }
    }

    fn lift_fence(self, error: Error) -> Error {
        let former = Some(Pids { source: self.source.pid, target: self.target.pid });
        drop((self.source, self.target));
        let Options { name, source, target, .. } = &self.request.forward;
        let interrupt = &Interrupt::default().with_timeout(GRACE);
        let abort = Abort { name, source, target: Ok(target.clone()), former, interrupt };
        match abort.lift(|| Err(ownership::superseded())) {
            Ok(mut lifted) => {
                report_failure(&self.request.hooks);
                let removed = lifted.remove_triggers(&interrupt.with_timeout(DROP_TRIGGERS_TIMEOUT));
                let rest =
                    "Some of the fence's triggers are left, but they do not block writes. To remove them:";
                error.map(|problem| {
                    let problem = problem.detail(
                        "The cutover is undone: the source takes writes, and the subscription is unchanged.",
                    );
                    if removed.is_ok() { problem } else { problem.hint(rest).command("cutover --abort") }
                })
            }
            Err(second) => {
                tracing::error!("{}", second.context("cannot undo the cutover").problem);
                Error { kind: Kind::Refused, ..error }.map(|problem| {
                    problem
                        .detail("The source may still refuse writes.")
                        .hint("Run the same command again to finish, or run it with --abort to allow writes on the source again.")
                })
            }
        }
    }

    /// Ends the writers of apply, and opens the fence that an earlier cutover in the other direction put on the target.
    fn allow_writes_on_target(&mut self) -> Result<()> {
        ownership::terminate_writers(&mut self.target, &self.subscription.name, SlotKind::Apply)?;
        self.former_fence()?.map_or(Ok(()), |mut fence| fence.open(&mut self.target))
    }

    fn former_fence(&mut self) -> Result<Option<Fence>> {
        fences::find(&mut self.target, &self.subscription.name, &predecessor(&self.subscription.token))
    }

    /// Removes what the old direction no longer needs, and returns whether there is a reverse subscription.
    fn finish(&mut self) -> Result<bool> {
        let Self { source, target, subscription, deadline, .. } = self;
        let (name, start) = (&subscription.name, state::reverse_start(target, &subscription.name)?);
        if subscription.phase == Phase::Switched {
            if let Some(pid) = slot::find(source, &subscription.slot)?.and_then(|slot| slot.active_pid) {
                slot::terminate_reader(source, &subscription.slot, pid, name, deadline)?;
            }
            match teardown::clear_source(source, subscription, Triggers::Remove, deadline) {
                Err(error) if error.has_code(sqlstate::READ_ONLY_SQL_TRANSACTION) => {
                    let problem = Problem::new("the source keeps pgbraid's publication, because an event trigger there writes to a fenced table")
                        .hint(format!("The publication does no harm. To remove it, disable that trigger and run DROP PUBLICATION {name}."));
                    tracing::warn!("{problem}");
                }
                outcome => outcome?,
            }
            if let Some(fence) = fences::find(source, name, &subscription.token)?
                && let Err(error) =
                    fence.guard_later_partitions(source, &deadline.with_timeout(DROP_TRIGGERS_TIMEOUT))
            {
                tracing::warn!(
                    "{}",
                    error
                        .context("the fence will not stop writes to partitions that are created later")
                        .problem
                );
            }
            if let Some(start) = start {
                let describe = || Reverse::describe(&mut Connections { source, target }, subscription);
                self.reverse.take().map_or_else(describe, Ok)?.store(
                    &mut Connections { source, target },
                    subscription,
                    start,
                )?;
            }
            state::set_phase(target, name, Phase::Retired)?;
        }
        if let Some(problem) = obstacles::synchronous(source, name)? {
            tracing::warn!("{problem}");
        }
        if let Some(fence) = self.former_fence()?
            && let Err(error) =
                fence.remove(&mut self.target, &self.deadline.with_timeout(DROP_TRIGGERS_TIMEOUT))
        {
            let message = "the target keeps triggers of its earlier fence, but they do not block writes";
            let problem = Problem { message: message.into(), ..*error.problem };
            tracing::warn!("{}", problem.hint("Run the same command again to remove them."));
        }
        Ok(start.is_some())
    }
}
