//! Starts a lane's streams, and decides what the end of one means for the next.
//!
//! A failure is real only when a fresh stream, in text format and with fresh bindings, meets it while
//! applying in source order. Anything else may be the fast path's own, or come from a stale binding.

use std::sync::atomic::AtomicI32;

use pgbraid_core::assemble::{Membership, Obstacle, Rules};
use pgbraid_core::engine::{Engine, Halt};
use pgbraid_core::escape::printable;
use pgbraid_core::membership::{Member, Stage};
use pgbraid_core::pgoutput::Format;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::crew::{Hands, Inbox, Report, Site};
use super::follow::Follower;
use super::helm::{self, Helm};
use super::live_catalog::LiveCatalog;
use super::scout::Scout;
use super::surveyor::{self, Bound};
use super::terms::Lessons;
use super::{continuity, sentry, two_phase};
use crate::context::{Both, Context};
use crate::copy::fit::Unfit;
use crate::error::{Error, Kind, Result};
use crate::source::server::TimelineGuard;
use crate::source::stream::{Manner, Stream};
use crate::source::{layout, server, slot};
use crate::spool;
use crate::target::overtaken;
use crate::target::ownership::{self, Claim};
use crate::target::state::{self, Lane};
use crate::target::writer::Crew;

/// SQLSTATE `undefined_function`. The source sends a type without a binary form as text, but fails at an array
/// or a composite of one.
const NO_BINARY_FORM: &str = "42883";

/// What one stream is to do.
pub struct Course<'a> {
    pub members: &'a [Member],
    pub unfit: &'a [Unfit],
    /// Tables that are passed over, since they will be copied.
    pub deferred: &'a [u32],
    /// A change to any other table ends the stream from this position on.
    pub surveyed: Lsn,
    pub until: Option<Lsn>,
    /// Nothing is applied that commits at or after this.
    pub limit: Option<Lsn>,
    pub wind_down: &'a Interrupt,
}

/// The streams of one lane, one after another.
pub struct Pursuit {
    lane: Lane,
    lessons: Lessons,
    is_announced: bool,
}

impl Pursuit {
    pub fn new(lane: Lane, name: &str, target: &mut crate::db::Db) -> Result<Self> {
        let blocked = state::blocked(target, name)?.into_iter().find(|blocked| blocked.lane == lane);
        let blocked_at = blocked.map(|blocked| blocked.commit_lsn.unwrap_or_default());
        Ok(Self { lane, lessons: Lessons { blocked_at, ..Lessons::default() }, is_announced: false })
    }

    pub fn is_blocked(&self) -> bool {
        self.lessons.blocked_at.is_some()
    }

    /// Takes note of the error that ended an attempt.
    pub fn note(&mut self, error: &Error) {
        self.is_announced &= error.kind != Kind::Transient;
        if error.kind == Kind::Blocked {
            self.lessons.blocked_at = Some(error.commit.unwrap_or_default());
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
        self.pass(context, both, course, claim.lsn)?;
        if let Some(pid) = claim.walsender {
            slot::evict(both.source, &subscription.slot_of(self.lane), pid, &self.label(context), interrupt)?;
        }
        let overtaken = match self.lane {
            Lane::Main => overtaken::load(both.target, context.name())?,
            Lane::Helper => Vec::new(),
        };
        // Such a stretch says which commits to pass over, and nothing about a prepare.
        self.lessons.plain_until = self.lessons.plain_until.max(overtaken::end(&overtaken));
        let terms = self.lessons.terms(context, (self.lane, course), claim.lsn, both.source.version());
        let prepared = match self.lane {
            Lane::Main => two_phase::arrange(both, subscription, (&terms, claim.lsn), interrupt)?,
            Lane::Helper => Vec::new(),
        };
        let stream = self.open(context, both, course, (&mut claim, terms.manner), interrupt)?;

        let rules =
            Rules { format: terms.manner.format, skip: terms.skip, ..self.rules(context, both, course) };
        let spool = Box::new(spool::Files::new(context.options.spool_dir.clone()));
        let mut engine = Engine::new(helm::limits(&context.options, self.lane), rules, claim.lsn, spool);
        engine.inherit_prepared(&prepared);
        engine.inherit_overtaken(&overtaken);
        engine.inherit_allowance(claim.allowed);
        self.lessons.suspect.into_iter().for_each(|commit| engine.replay_through(commit));
        terms.until.into_iter().for_each(|position| engine.stop_at(position));
        course.limit.into_iter().for_each(|position| engine.stop_before(position));
        let halt = self.follow(context, both, course, (claim, stream, terms.manner, &mut engine), interrupt);
        let reached = engine.progress().durable();
        match halt {
            Ok(halt) => match self.interpret(context, both, course, halt) {
                Err(error) if is_void(both, &engine, &error)? => self.lessons.void = error.commit,
                outcome => outcome?,
            },
            Err(error) if error.has_code(NO_BINARY_FORM) && terms.manner.format == Format::Binary => {
                tracing::info!("switching to text format: {}", printable(&error.problem.message));
                self.lessons.needs_text = true;
            }
            Err(error) if error.kind == Kind::Unmendable && error.code.is_some() => {
                return Err(error.map(|problem| continuity::start_over(problem, context.name())));
            }
            Err(error) => return Err(error),
        }
        self.pass(context, both, course, reached).map(|()| reached)
    }

    /// Forgets the troubles that lie before `position`.
    fn pass(
        &mut self,
        context: &Context,
        both: &mut Both<'_>,
        course: &Course<'_>,
        position: Lsn,
    ) -> Result<()> {
        // A schema step that has failed is tried again when the stream has ended.
        let is_schema_due =
            context.subscription.schema_pending && course.until.is_some_and(|until| position >= until);
        self.lessons.suspect.take_if(|commit| *commit < position);
        if !is_schema_due && self.lessons.blocked_at.is_some_and(|commit| commit < position) {
            if state::unblock(both.target, context.name(), self.lane)? {
                tracing::info!("no longer blocked");
            }
            self.lessons.blocked_at = None;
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
        let connect = |label: &str| context.options.source.connect_for_replication(label, interrupt);
        let mut replication = connect(&self.label(context))?;
        let now = server::identify(&mut replication)?;
        if manner.two_phase && now.identity.timeline != subscription.source.timeline {
            // A standby's copy of the slot may not know where two-phase decoding began, and would then
            // send only the name of a transaction that was prepared before that.
            continuity::require_same_history(subscription, course.members, &now)?;
            two_phase::end(both, subscription, None, interrupt)?;
            continuity::require_history(both.target, subscription, course.members, &now)?;
            return Err(Kind::Transient
                .because(Problem::new("two-phase decoding starts afresh on the source's new timeline")));
        }
        continuity::require_history(both.target, subscription, course.members, &now)?;
        let guard = now.is_standby.then(|| connect(&format!("pgbraid timeline {}", context.name())));
        let guard = guard.transpose()?.map(|db| TimelineGuard::new(db, now.identity.timeline));
        claim.note_walsender(both.target, &subscription.name, self.lane, replication.pid)?;
        if self.lane == Lane::Main {
            continuity::require_slot(both.source, subscription, &slot, claim.allowed)?;
            continuity::require_unrestored(both, &mut replication, subscription, course.members, interrupt)?;
            slot::enable_failover(&mut replication, &slot, interrupt)?;
        }
        let stream = Stream::start(
            (replication, guard),
            &slot,
            claim.lsn,
            &subscription.publications,
            manner,
            interrupt,
        );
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

    fn rules(&self, context: &Context, both: &Both<'_>, course: &Course<'_>) -> Rules {
        let applied = if self.lane == Lane::Main { Stage::Ready } else { Stage::Joining };
        let members =
            course.members.iter().map(|Member { table, stage, start, .. }| match *stage == applied {
                true => (table.oid, Membership::Applied { start: *start, coverage: table.coverage }),
                false => (table.oid, Membership::Ignored),
            });
        let members = members.chain(course.deferred.iter().map(|&oid| (oid, Membership::Ignored)));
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
        (claim, stream, manner, engine): (Claim, Stream, Manner, &mut Engine),
        interrupt: &Interrupt,
    ) -> Result<Halt> {
        let crew =
            Crew { target: &context.target, subscription: &context.subscription, lane: self.lane, claim };
        let site = Site {
            crew,
            pids: std::array::from_fn(|_| AtomicI32::new(0)),
            inbox: Inbox::new()?,
            over: interrupt.child(),
        };
        let (inbox, bound, wind_down, surveying) =
            (&site.inbox, Bound::default(), course.wind_down, &site.over.child());
        let unfit: Vec<u32> = course.unfit.iter().map(|table| table.source_oid).collect();
        sentry::note_synchrony(both.source, context.name(), &context.board)?;
        std::thread::scope(|scope| {
            if self.lane == Lane::Main {
                inbox.spawn(scope, || match survey(context, &unfit, &bound, surveying) {
                    Err(error) if error.kind == Kind::Interrupted => Ok(()),
                    outcome => outcome.map(|()| inbox.post(Report::Restart)),
                });
            }
            let hands = Hands::hire(scope, &site, helm::limits(&context.options, self.lane).writers);
            let catalog = LiveCatalog::new(
                Both { source: both.source, target: both.target },
                &bound,
                course.members,
                &context.subscription.publications,
            );
            let helm = &mut Helm::new(context, self.lane, stream.pid());
            // A copy of the slot would not decode two-phase commits.
            let may_scout = self.lane == Lane::Main && context.options.decodes_in_bulk && !manner.two_phase;
            let scout = Scout::new(scope, context, may_scout.then_some(manner), stream.pid(), &site.over);
            let halt = Follower {
                scout,
                engine,
                stream,
                catalog,
                hands,
                helm,
                inbox,
                wind_down,
                since_drained: 0,
                surveying,
                interrupt,
            }
            .run();
            site.over.raise();
            helm.leave(engine);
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
                self.lessons.whole_until = server::position(both.source)?.max(commit.next());
                self.lessons.plain_until =
                    if without_two_phase { self.lessons.whole_until } else { self.lessons.plain_until };
                return Ok(());
            }
            Halt::Stuck(failure) => return Err(Kind::Blocked.because(failure.problem)),
            Halt::Refused { commit, in_order, failure } => match self.lessons.suspect.replace(commit) {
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
                self.lessons.needs_text = true;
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

/// Losing a server is for the stream and the lease to notice. A source that is shutting down still sends what it has.
fn survey(context: &Context, unfit: &[u32], bound: &Bound, interrupt: &Interrupt) -> Result<()> {
    loop {
        match surveyor::await_change(context.clone(), unfit, bound, interrupt) {
            Err(error) if error.kind == Kind::Transient => {}
            outcome => return outcome,
        }
    }
}

/// Whether the error is about a prepared transaction that the source has rolled back.
///
/// If it did so before decoding it, any of its changes may be missing, and the rest then makes no sense.
fn is_void(both: &mut Both<'_>, engine: &Engine, error: &Error) -> Result<bool> {
    let Some(xid) = error.commit.and_then(|position| engine.prepared_at(position)) else { return Ok(false) };
    Ok(server::rolled_back(both.source, &[xid])?.is_some_and(|rolled_back| !rolled_back.is_empty()))
}
