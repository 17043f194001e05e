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

use super::crew::{Hands, Inbox, Report};
use super::follow::{Follower, LiveCatalog};
use super::sentry::Sentry;
use super::surveyor::{self, Bound};
use super::{continuity, two_phase};
use crate::context::{Both, Context, Options, Streaming};
use crate::copy::fit::Unfit;
use crate::error::{Error, Kind, Result};
use crate::source::stream::{Manner, Stream};
use crate::source::{layout, server};
use crate::spool;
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

/// How one stream is read.
pub struct Terms {
    pub manner: Manner,
    /// The commit LSN of the transaction to skip.
    skip: Option<Lsn>,
    /// The position from which the stream applies to every ready table.
    pub agreed: Lsn,
    /// Where it ends, because its work is done or better terms are possible.
    until: Option<Lsn>,
}

/// What a lane has learned from its streams.
pub struct Pursuit {
    lane: Lane,
    needs_text: bool,
    /// The commit LSN of a transaction that failed, and is to be applied in source order.
    suspect: Option<Lsn>,
    /// The lane is recorded as blocked, until it has passed the transaction with this commit LSN.
    blocked_at: Option<Lsn>,
    /// Up to here transactions are read at their commit, and not while they run.
    whole_until: Lsn,
    /// Up to here prepared transactions are too.
    plain_until: Lsn,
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
            whole_until: Lsn::default(),
            plain_until: Lsn::default(),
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
        let mut claim = ownership::claim(both.target, subscription, self.lane)?;
        self.pass(context, both, claim.lsn)?;
        let terms = self.terms(context, course, claim.lsn);
        let prepared = match self.lane {
            Lane::Main => two_phase::arrange(both, subscription, (&terms, claim.lsn), interrupt)?,
            Lane::Helper => Vec::new(),
        };
        let stream = self.open(context, both, course, (&mut claim, terms.manner), interrupt)?;

        let rules =
            Rules { format: terms.manner.format, skip: terms.skip, ..self.rules(context, both, course) };
        let spool = Box::new(spool::Files::new(context.options.spool_dir.clone()));
        let mut engine = Engine::new(self.limits(context), rules, claim.lsn, spool);
        engine.inherit_prepared(&prepared);
        self.suspect.into_iter().for_each(|commit| engine.replay_through(commit));
        terms.until.into_iter().for_each(|position| engine.stop_at(position));
        let halt = self.follow(context, both, course, (claim, stream, &mut engine), interrupt);
        self.counters += engine.counters();
        let reached = engine.progress().durable();
        match halt {
            Ok(halt) => self.interpret(context, both, course, halt)?,
            Err(error) if error.kind == Kind::Unmendable && error.code.is_some() => {
                return Err(error.map(|problem| continuity::start_over(problem, context.name())));
            }
            Err(error) => return Err(error),
        }
        self.pass(context, both, reached).map(|()| reached)
    }

    fn terms(&self, context: &Context, course: &Course<'_>, position: Lsn) -> Terms {
        let (options, is_main) = (&context.options, self.lane == Lane::Main);
        let ahead = |hurdle: Lsn| Some(hurdle).filter(|&hurdle| hurdle > position);
        let skip = context.subscription.skip_lsn.filter(|&skip| skip >= position);
        let is_troubled = self.suspect.or(skip).is_some();
        let ready = course.members.iter().filter(|member| member.stage == Stage::Ready);
        let agreed = ready.map(|member| member.start).max().unwrap_or_default();
        let whole_until = ahead(self.whole_until);
        let plain_until = ahead(self.plain_until.max(agreed)).filter(|_| is_main && options.two_phase);
        let hurdles = [self.suspect, skip, self.blocked_at].into_iter().flatten().map(Lsn::next);
        let manner = Manner {
            format: if self.needs_text || is_troubled { Format::Text } else { Format::Binary },
            streaming: is_main
                && options.streaming != Streaming::Off
                && !is_troubled
                && whole_until.is_none(),
            two_phase: is_main && options.two_phase && plain_until.is_none(),
        };
        Terms {
            manner,
            skip,
            agreed,
            until: hurdles.chain(course.until).chain(whole_until).chain(plain_until).min(),
        }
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
        (claim, manner): (&mut Claim, Manner),
        interrupt: &Interrupt,
    ) -> Result<Stream> {
        let subscription = &context.subscription;
        let slot = subscription.slot_of(self.lane);
        let mut replication =
            context.options.source.connect_for_replication(&self.label(context), interrupt)?;
        continuity::require_history(
            both.target,
            subscription,
            course.members,
            &server::identify(&mut replication)?,
        )?;
        let stream =
            Stream::start(replication, &slot, claim.lsn, &subscription.publications, manner, interrupt);
        // Until we hold the slot someone else can move it. If we failed to get it, this says why in better words.
        let confirmed = continuity::require_slot(both.source, subscription, &slot, claim.allowed)?;
        claim.move_to(both.target, &subscription.name, self.lane, confirmed)?;
        if stream.is_ok() && self.lane == Lane::Main && !std::mem::replace(&mut self.is_announced, true) {
            tracing::info!("streaming from {} with {} writer(s)", claim.lsn, context.options.writers);
        }
        stream
    }

    /// Only the main lane has the name that makes a synchronous standby.
    fn label(&self, context: &Context) -> String {
        if self.lane == Lane::Main {
            context.name().into()
        } else {
            format!("pgbraid helper {}", context.name())
        }
    }

    fn limits(&self, context: &Context) -> Limits {
        let Options { memory, writers, spool_limit, streaming, .. } = context.options;
        match self.lane {
            Lane::Main => Limits {
                spool_bytes: spool_limit,
                speculates: streaming == Streaming::Parallel,
                ..Limits::within(memory - memory / HELPER_SHARE, writers)
            },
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
        let crew =
            Crew { target: &context.target, subscription: &context.subscription, lane: self.lane, claim };
        let label = &self.label(context);
        let is_synchronous = server::waits_for(both.source, label)?;
        engine.set_synchronous(is_synchronous);
        let pids: Vec<AtomicI32> = (0..self.limits(context).writers).map(|_| AtomicI32::new(0)).collect();
        let (inbox, bound, over) = (Inbox::new()?, Bound::default(), interrupt.child());
        let unfit: Vec<u32> = course.unfit.iter().map(|table| table.source_oid).collect();
        let (source, walsender) = (&context.options.source, stream.pid());
        let sentry = Sentry { source, label, walsender, is_synchronous, inbox: &inbox, interrupt: &over };
        std::thread::scope(|scope| {
            inbox.spawn(scope, || sentry.run());
            if self.lane == Lane::Main {
                inbox.spawn(scope, || {
                    survey(context, &unfit, &bound, &over).map(|()| inbox.post(Report::Restart))
                });
            }
            let hands = Hands::hire(scope, &crew, &pids, &inbox, &over);
            let catalog = LiveCatalog {
                both: Both { source: both.source, target: both.target },
                bound: &bound,
                error: None,
            };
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
            Halt::Reread { commit, cause, without_two_phase } => {
                tracing::warn!("reading the transaction at {commit} again, whole: {}", printable(&cause));
                // Others in the backlog may meet the same, and each new start makes the source decode again.
                self.whole_until = server::position(both.source)?.max(commit.next());
                self.plain_until = if without_two_phase { self.whole_until } else { self.plain_until };
                return Ok(());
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

/// Losing the source is for the stream to notice: one that is shutting down still sends what it has.
fn survey(context: &Context, unfit: &[u32], bound: &Bound, interrupt: &Interrupt) -> Result<()> {
    loop {
        match surveyor::await_change(context.clone(), unfit, bound, interrupt) {
            Err(error) if error.kind == Kind::Transient => ownership::assert_owner(
                &mut context.target.connect("surveyor", interrupt)?,
                &context.subscription,
            )?,
            outcome => return outcome,
        }
    }
}
