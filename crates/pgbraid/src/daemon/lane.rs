//! Starts a lane's streams, and decides what the end of one means for the next.
//!
//! A failure is real only when a fresh stream, in text format and with fresh bindings, meets it while
//! applying in source order. Anything else may be the fast path's own, or come from a stale binding.

use std::sync::atomic::AtomicI32;

use pgbraid_core::assemble::{Membership, Obstacle, Rules};
use pgbraid_core::engine::{Counters, Engine, Halt, Limits};
use pgbraid_core::membership::{Member, Stage};
use pgbraid_core::pgoutput::Format;
use pgbraid_core::problem::printable;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::continuity;
use super::crew::{Hands, Inbox, Report};
use super::follow::{Follower, LiveCatalog};
use super::surveyor::{self, Bound};
use crate::context::{Both, Context};
use crate::copy::fit::Unfit;
use crate::error::{Error, Kind, Result};
use crate::source::stream::Stream;
use crate::source::{layout, server};
use crate::target::ownership::{self, Claim};
use crate::target::state::{self, Lane};
use crate::target::writer::Crew;

/// The helper lane has few tables, and gets this share of `--memory` and at most this many writers.
const HELPER_SHARE: usize = 4;
const HELPER_WRITERS: usize = 2;

/// What one stream is to do.
pub struct Course<'a> {
    pub members: &'a [Member],
    pub unfit: &'a [Unfit],
    /// A change to any other table ends the stream from this position on.
    pub surveyed: Lsn,
    pub until: Option<Lsn>,
    pub wind_down: &'a Interrupt,
}

/// What a lane has learned from its streams.
pub struct Pursuit {
    lane: Lane,
    needs_text: bool,
    /// The commit LSN of a transaction that failed, and is to be applied in source order.
    suspect: Option<Lsn>,
    /// The lane is recorded as blocked, until it has passed the transaction with this commit LSN.
    blocked_at: Option<Lsn>,
    is_announced: bool,
    pub counters: Counters,
}

impl Pursuit {
    pub fn new(lane: Lane, name: &str, target: &mut crate::db::Db) -> Result<Self> {
        let blocked = state::blocked(target, name)?.into_iter().find(|blocked| blocked.lane == lane);
        let blocked_at = blocked.map(|blocked| blocked.commit_lsn.unwrap_or_default());
        Ok(Self {
            lane,
            needs_text: false,
            suspect: None,
            blocked_at,
            is_announced: false,
            counters: Counters::default(),
        })
    }

    pub fn is_blocked(&self) -> bool {
        self.blocked_at.is_some()
    }

    /// Takes note of the error that ended an attempt.
    pub fn note(&mut self, error: &Error) {
        self.is_announced &= error.kind != Kind::Transient;
        if error.kind == Kind::Blocked {
            self.blocked_at = Some(error.commit.unwrap_or_default());
        }
    }

    /// Runs one stream, and returns the durable position that it reached.
    pub fn stream(
        &mut self,
        context: &Context,
        both: &mut Both<'_>,
        course: &Course<'_>,
        interrupt: &Interrupt,
    ) -> Result<Lsn> {
        let subscription = &context.subscription;
        let claim = ownership::claim(both.target, subscription, self.lane)?;
        self.pass(context, both, claim.lsn)?;
        let skip = subscription.skip_lsn.filter(|&skip| skip >= claim.lsn);
        let format =
            if self.needs_text || self.suspect.or(skip).is_some() { Format::Text } else { Format::Binary };
        let stream = self.open(context, both, course, (claim.lsn, format), interrupt)?;

        let rules = Rules { format, skip, ..self.rules(context, both, course) };
        let mut engine = Engine::new(self.limits(context), rules, claim.lsn);
        self.suspect.into_iter().for_each(|commit| engine.replay_through(commit));
        let hurdles = [self.suspect, skip, self.blocked_at].into_iter().flatten().map(Lsn::next);
        hurdles.chain(course.until).for_each(|position| engine.stop_at(position));
        let halt = self.follow(context, both, course, (claim, stream, &mut engine), interrupt);
        self.counters += engine.counters();
        let reached = engine.progress().durable().get();
        match halt {
            Ok(halt) => self.interpret(context, both, course, halt)?,
            Err(error) if error.kind == Kind::Unmendable && error.code.is_some() => {
                return Err(error.map(|problem| continuity::start_over(problem, context.name())));
            }
            Err(error) => return Err(error),
        }
        self.pass(context, both, reached).map(|()| reached)
    }

    /// Forgets the troubles that lie before `position`.
    fn pass(&mut self, context: &Context, both: &mut Both<'_>, position: Lsn) -> Result<()> {
        self.suspect.take_if(|commit| *commit < position);
        if self.blocked_at.is_some_and(|commit| commit < position) {
            if state::unblock(both.target, context.name(), self.lane)? {
                tracing::info!("no longer blocked");
            }
            self.blocked_at = None;
        }
        Ok(())
    }

    fn open(
        &mut self,
        context: &Context,
        both: &mut Both<'_>,
        course: &Course<'_>,
        (position, format): (Lsn, Format),
        interrupt: &Interrupt,
    ) -> Result<Stream> {
        let subscription = &context.subscription;
        let slot = subscription.slot_of(self.lane);
        // Only the main lane may be taken for a synchronous standby.
        let label = if self.lane == Lane::Main {
            subscription.name.clone()
        } else {
            format!("pgbraid helper {}", subscription.name)
        };
        let mut replication = context.options.source.connect_for_replication(&label, interrupt)?;
        continuity::require_history(
            both.target,
            subscription,
            course.members,
            &server::identify(&mut replication)?,
        )?;
        let stream =
            Stream::start(replication, &slot, position, &subscription.publications, format, interrupt);
        // Until we hold the slot someone else can move it. If we failed to get it, this says why in better words.
        continuity::require_slot(both.source, subscription, &slot, position)?;
        if stream.is_ok() && self.lane == Lane::Main && !std::mem::replace(&mut self.is_announced, true) {
            tracing::info!("streaming from {position} with {} writer(s)", context.options.writers);
        }
        stream
    }

    fn limits(&self, context: &Context) -> Limits {
        let (memory, writers) = (context.options.memory, context.options.writers);
        match self.lane {
            Lane::Main => Limits::within(memory - memory / HELPER_SHARE, writers),
            Lane::Helper => Limits::within(memory / HELPER_SHARE, writers.min(HELPER_WRITERS)),
        }
    }

    fn rules(&self, context: &Context, both: &Both<'_>, course: &Course<'_>) -> Rules {
        let applied = if self.lane == Lane::Main { Stage::Ready } else { Stage::Joining };
        let members =
            course.members.iter().map(|Member { table, stage, start, .. }| match *stage == applied {
                true => (table.oid, Membership::Applied { start: *start, partial: table.partial }),
                false => (table.oid, Membership::Ignored),
            });
        let tables =
            members.chain(course.unfit.iter().map(|table| (table.source_oid, Membership::Unfit))).collect();
        let (charset, policy) = (both.source.charset, context.policy());
        Rules { format: Format::Text, charset, policy, tables, surveyed: course.surveyed, skip: None }
    }

    fn follow(
        &self,
        context: &Context,
        both: &mut Both<'_>,
        course: &Course<'_>,
        (claim, stream, engine): (Claim, Stream, &mut Engine),
        interrupt: &Interrupt,
    ) -> Result<Halt> {
        let crew = Crew { target: &context.target, subscription: context.name(), lane: self.lane, claim };
        let pids: Vec<AtomicI32> = (0..self.limits(context).writers).map(|_| AtomicI32::new(0)).collect();
        let (inbox, bound, over) = (Inbox::new()?, Bound::default(), interrupt.child());
        let unfit: Vec<u32> = course.unfit.iter().map(|table| table.source_oid).collect();
        std::thread::scope(|scope| {
            if self.lane == Lane::Main {
                inbox.spawn(scope, || {
                    surveyor::await_change(context.clone(), &unfit, &bound, &over)
                        .map(|()| inbox.post(Report::Restart))
                });
            }
            let hands = Hands::hire(scope, &crew, &pids, &inbox, &over);
            let catalog = LiveCatalog { db: both.target, bound: &bound, error: None };
            let halt = Follower {
                engine,
                stream,
                catalog,
                hands,
                inbox: &inbox,
                wind_down: course.wind_down,
                interrupt,
            }
            .run();
            over.raise();
            halt
        })
    }

    /// Succeeds if the next stream should start at once.
    fn interpret(
        &mut self,
        context: &Context,
        both: &mut Both<'_>,
        course: &Course<'_>,
        halt: Halt,
    ) -> Result<()> {
        let (commit, problem) = match halt {
            Halt::Reached => return Ok(()),
            Halt::Refused { failure, .. } | Halt::Stuck(failure) if failure.transient => {
                return Err(Kind::Transient.because(failure.problem));
            }
            Halt::Stuck(failure) => return Err(Kind::Blocked.because(failure.problem)),
            Halt::Refused { commit, in_order, failure } => match self.suspect.replace(commit) {
                Some(suspect) if suspect == commit && in_order => (commit, failure.problem),
                _ => return Ok(()),
            },
            Halt::Obstacle { commit, obstacle } => match self.explain(context, both, course, obstacle)? {
                Some(problem) => (commit, problem),
                None => return Ok(()),
            },
        };
        let problem = problem
            .detail(format!(
                "The source sent it in the transaction committed at {commit}. Everything before that"
            ))
            .detail("transaction is applied, and the slot is keeping the rest.")
            .hint(format!(
                "To leave the whole transaction out: pgbraid skip --name {} --lsn {commit}",
                context.name()
            ));
        Err(Error { commit: Some(commit), ..Kind::Blocked.because(problem) })
    }

    /// The problem for a person, unless the next stream will not meet the obstacle.
    fn explain(
        &mut self,
        context: &Context,
        both: &mut Both<'_>,
        course: &Course<'_>,
        obstacle: Obstacle,
    ) -> Result<Option<Problem>> {
        Ok(match obstacle {
            Obstacle::NewTable(relation) => course
                .unfit
                .iter()
                .find(|table| table.source_oid == relation.oid)
                .map(|table| table.problem.clone()),
            Obstacle::NeedsText(table) => {
                tracing::info!("switching to text format for the types of {}", printable(&table.to_string()));
                self.needs_text = true;
                None
            }
            Obstacle::Misfit(relation, misfit) => Some(misfit.explain(
                &relation,
                &layout::type_names(both.source, &relation)?,
                &context.target.role,
            )),
            Obstacle::Incomplete(problem) => Some(problem),
            Obstacle::Unavailable => None,
            Obstacle::Malformed(error) => return Err(both.source.unexpected(error)),
        })
    }
}
