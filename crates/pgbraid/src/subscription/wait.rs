//! `pgbraid wait`: waits until the target has everything that the source has committed so far.
//!
//! It reads only the two servers, so it also works across restarts of the daemon.

use std::time::{Duration, Instant};

use pgbraid_core::restart::Gap;

use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use crate::catalog::publication;
use crate::drift::Survey;
use crate::pg::{Connections, Db, Error, Kind, Lock, Result, Server, sqlstate, wait};
use crate::schema::steps;
use crate::source::{continuity, server};
use crate::state::{self, Phase, Subscription, rels, status};

const POLL: Duration = Duration::from_millis(20);
const RECONNECT_PAUSE: Duration = Duration::from_millis(200);
/// How often it finds out what it is waiting for. It says so whenever that has changed.
const NOTICE_EVERY: Duration = Duration::from_secs(2);
/// After a timeout, finding out whether the subscription is blocked may take this much longer.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns the subscription once it has caught up or is cut over. Times out when `deadline` is raised.
pub fn until_caught_up(
    name: &str,
    source: &Server,
    target: &Server,
    deadline: &Interrupt,
) -> Result<Subscription> {
    let mut waiter = Waiter {
        name,
        deadline,
        pending: "No server has answered.".into(),
        needs_user: false,
        warnings: wait::LogOnce::default(),
        notices: wait::LogOnce::default(),
        notice_due: Instant::now() + NOTICE_EVERY,
    };
    let outcome = wait::retry(deadline, std::iter::repeat(RECONNECT_PAUSE), may_pass, || {
        waiter.connect_and_wait(source, target).inspect_err(|error| {
            if may_pass(error) {
                waiter.pending.clone_from(&error.problem.message);
                waiter.show(None, None);
            }
        })
    });
    outcome.map_err(|error| if error.kind == Kind::Interrupted { waiter.timed_out(target) } else { error })
}

/// Whether to keep waiting after an error. The state's tables are missing while an unfinished creation is undone.
pub fn may_pass(error: &Error) -> bool {
    (error.kind == Kind::Transient && !error.has_code(sqlstate::CONNECTION_REJECTED))
        || error.has_code(sqlstate::UNDEFINED_TABLE)
        || error.has_code(sqlstate::INVALID_SCHEMA_NAME)
}

struct Waiter<'a> {
    name: &'a str,
    deadline: &'a Interrupt,
    /// What is being waited for, for the message after a timeout.
    pending: String,
    /// Whether the last survey has found drift with a remedy of its own.
    needs_user: bool,
    warnings: wait::LogOnce,
    notices: wait::LogOnce,
    notice_due: Instant,
}

impl Waiter<'_> {
    fn connect_and_wait(&mut self, source: &Server, target: &Server) -> Result<Subscription> {
        let purpose = format!("wait {}", self.name);
        let source = &mut source.connect(&purpose, self.deadline)?;
        let target = &mut match target.with_encoding_of(source).connect_if_exists(&purpose, self.deadline)? {
            Ok(db) => db,
            Err(missing) => {
                let message =
                    format!("the target has no database \"{}\"; pgbraid clone creates it", missing.name);
                return Err(Kind::Transient.because(Problem::new(message)));
            }
        };
        let both = &mut Connections { source, target };
        let (mut first_goal, mut needs_survey) = (None, true);
        loop {
            let subscription = self.wait_for_tables(both, first_goal.filter(|_| !needs_survey))?;
            if subscription.phase.is_cut_over() {
                return Ok(subscription);
            }
            let applied = state::progress(both.target, &subscription)?.unwrap_or_default();
            let goal = server::mark(both.source)?;
            // A source that is behind the target has lost WAL, unless it is a standby.
            if goal < applied && both.source.connection.reported(c"in_hot_standby") != "on" {
                return Err(continuity::gap(&subscription, &Gap::SourceBehind(goal)));
            }
            let since = *first_goal.get_or_insert(goal);
            if !self.wait_for_lsn(both, &subscription, goal)? {
                continue;
            }
            // The catalogs are read last, because a schema change is noticed only after the stream has passed it.
            if std::mem::take(&mut needs_survey) && self.finds_obstacle(both, &subscription, since)? {
                continue;
            }
            if let Some(problem) = steps::reminder(both.target, self.name)? {
                tracing::warn!("{problem}");
            }
            return Ok(subscription);
        }
    }

    fn finds_obstacle(
        &mut self,
        both: &mut Connections<'_>,
        subscription: &Subscription,
        since: Lsn,
    ) -> Result<bool> {
        let obstacle = Survey::take(both, subscription)?.obstacle(since);
        self.needs_user = obstacle.as_ref().is_some_and(|problem| !problem.hint.is_empty());
        let Some(problem) = obstacle else { return Ok(false) };
        if self.needs_user && self.warnings.is_due(&problem) {
            tracing::warn!("{problem}");
        }
        self.pending = problem.to_string();
        Ok(true)
    }

    /// With `since`, it also waits until there is no drift from before that LSN.
    fn wait_for_tables(&mut self, both: &mut Connections<'_>, since: Option<Lsn>) -> Result<Subscription> {
        let (name, mut is_source_checked) = (self.name, false);
        // The check is slow with thousands of tables, so the pause grows with it.
        wait::until(&self.deadline.clone(), wait::proportional(2, POLL, Duration::MAX), || {
            let subscription = state::load(both.target, name)?;
            if !is_source_checked && let Some(subscription) = &subscription {
                server::require_same(both.source, &subscription.source, name)?;
                is_source_checked = true;
            }
            self.pending = match subscription {
                None => format!("The target has no subscription \"{name}\"; pgbraid run creates it."),
                Some(subscription) if subscription.phase.is_cut_over() => return Ok(Some(subscription)),
                Some(Subscription { phase: Phase::Creating | Phase::Copying, .. }) => {
                    "The initial copy has not finished.".into()
                }
                Some(Subscription { schema_pending: true, .. }) => {
                    "The schema is still being created.".into()
                }
                Some(subscription) => {
                    if let Some(problem) = publication::find_missing(both.source, &subscription.publications)?
                    {
                        return Err(Kind::Fatal.because(problem));
                    }
                    let is_ready = since.is_none() && rels::are_all_ready(both.target, name)?;
                    let is_done =
                        is_ready || !self.finds_obstacle(both, &subscription, since.unwrap_or_default())?;
                    if !is_done && !self.needs_user {
                        self.show(Some(both.target), None);
                    }
                    return Ok(is_done.then_some(subscription));
                }
            };
            self.show(Some(both.target), None);
            Ok(None)
        })
    }

    /// Returns whether all tables and the schema were still ready when the target reached `goal`.
    fn wait_for_lsn(
        &mut self,
        both: &mut Connections<'_>,
        subscription: &Subscription,
        goal: Lsn,
    ) -> Result<bool> {
        wait::until(
            &self.deadline.clone(),
            wait::growing(Duration::from_millis(1)),
            || match state::progress(both.target, subscription)? {
                None => Ok(Some(false)),
                Some(applied) if applied >= goal => Ok(Some(
                    rels::are_all_ready(both.target, self.name)?
                        && !state::require(both.target, self.name)?.schema_pending,
                )),
                Some(applied) => {
                    self.pending = format!("The target is at {applied}, and has to reach {goal}.");
                    self.show(Some(both.target), Some(format!("The target has to reach {goal}.")));
                    Ok(None)
                }
            },
        )
    }

    /// Logs what the wait is for. `lasting` stands in for a `pending` that changes all the time.
    fn show(&mut self, target: Option<&mut Db>, lasting: Option<String>) {
        if Instant::now() < self.notice_due {
            return;
        }
        self.notice_due = Instant::now() + NOTICE_EVERY;
        let problem = Problem::new(format!("waiting for subscription \"{}\"", self.name));
        let problem = lasting.as_ref().unwrap_or(&self.pending).lines().fold(problem, Problem::detail);
        let problem = match target {
            Some(target) => with_cause(problem.clone(), target, self.name).unwrap_or(problem),
            None => problem,
        };
        // Later lines of a cause may hold a time, which is no news.
        let gist = Problem { detail: problem.detail.iter().take(3).cloned().collect(), ..problem.clone() };
        if self.notices.is_due(&gist) {
            tracing::info!("{problem}");
        }
    }

    fn timed_out(&self, target: &Server) -> Error {
        let problem = Problem::new(format!("timed out waiting for subscription \"{}\"", self.name));
        let problem = self.pending.lines().fold(problem, Problem::detail);
        let target = target.connect("wait", &Interrupt::default().with_timeout(DIAGNOSIS_TIMEOUT));
        let explained = target.and_then(|mut db| with_cause(problem.clone(), &mut db, self.name));
        Kind::TimedOut.because(explained.unwrap_or(problem))
    }
}

/// Adds the reason why the subscription makes no progress, if the target shows one.
fn with_cause(problem: Problem, target: &mut Db, name: &str) -> Result<Problem> {
    if state::load(target, name)?.is_none() {
        return Ok(problem);
    }
    let (condition, is_running) =
        (status::condition(target, name)?, Lock::Owner(name).is_held_by_another(target)?);
    let report = status::load(target, name)?.filter(|_| is_running).unwrap_or_default().report;
    let mut problem = match (condition.error().or(report.trouble), report.awaited_node) {
        (Some(error), _) => error
            .lines()
            .fold(problem.detail("It is blocked:"), |problem, line| problem.detail(format!("  {line}"))),
        (None, Some(node)) => problem.detail(format!("It is waiting for writes of node {node}.")),
        (None, None) => problem,
    };
    if !is_running {
        let detail = "No daemon runs it. If one has exited, its log says why.";
        problem = state::StartHint::read(target, name, None)?.add_to(problem.detail(detail));
    }
    if condition.is_paused {
        problem =
            problem.detail("It is paused.").hint("To resume it:").command(format!("resume --name {name}"));
    }
    Ok(problem)
}
