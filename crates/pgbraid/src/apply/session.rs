//! Runs the streams of one slot, one after another. The core's `RestartState` decides what each of them asks for.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use crossbeam_channel::{bounded, unbounded};
use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;
use pgbraid_core::apply::read_ahead::QUEUED_READS;
use pgbraid_core::apply::{DecodeOptions, Engine, Event, Failure, Limits, Start, StopReason, TableFilter};
use pgbraid_core::protocol::{Format, Relation};
use pgbraid_core::relation::Tolerance;
use pgbraid_core::restart::{BlockCause, Next, PgoutputOptions, RestartState, StreamPlan, StreamRequest};
use pgbraid_core::tablesync::{Published, SubscriptionRel, SyncState, consistent_at};
use pgbraid_core::text::printable;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::bulk_input::BulkInput;
use super::clash::Clash;
use super::control::StreamControl;
use super::events::Message;
use super::leader::Leader;
use super::lookups::Lookups;
use super::start_stream::StreamStart;
use super::writer::WriterContext;
use super::writer_pool::{PoolShared, WriterPool};
use super::{RelationCache, SharedState, blocks, bulk_decoding, deadlock_check, spool, two_phase};

use crate::ddl::Replay;
use crate::ddl::switch::Following;
use crate::pg::{Connections, Db, Error, Kind, Result, Servers, sqlstate};
use crate::source::stream::Stream;
use crate::source::{continuity, server};
use crate::state::ownership::{self, ProgressEpoch};
use crate::state::peers::{self, Link};
use crate::state::settings::{Streaming, Tuning};
use crate::state::{self, SlotKind, Subscription, origin, out_of_order};

/// The command line's options for applying changes.
#[derive(Clone)]
pub struct ApplyOptions {
    pub tuning: Tuning,
    pub trusts_owners: bool,
    pub spool_dir: PathBuf,
    pub two_phase: bool,
    pub is_relaxed: bool,
    pub decodes_in_bulk: bool,
}

impl ApplyOptions {
    /// `spare_origins` is set if each writer needs a replication origin.
    pub(super) fn limits(
        &self,
        tuning: Tuning,
        slot: SlotKind,
        pgoutput: PgoutputOptions,
        spare_origins: Option<usize>,
    ) -> Limits {
        let most = spare_origins.map_or(usize::MAX, |spare| tuning.writers + spare);
        let max_writers = if tuning.sizes_pool { tuning.max_auto_writers.min(most) } else { tuning.writers };
        // Bulk decoding reads a copy of the slot, which would not decode two-phase commits.
        let decodes_in_bulk = self.decodes_in_bulk && !pgoutput.two_phase;
        match slot {
            SlotKind::Apply => Limits {
                spool_bytes: tuning.spool_limit,
                speculates: tuning.streaming == Streaming::Parallel,
                is_relaxed: self.is_relaxed,
                ..Limits::for_apply(tuning.memory, tuning.writers, decodes_in_bulk).growing_to(max_writers)
            },
            SlotKind::TableSync => Limits::for_tablesync(tuning.memory, tuning.writers),
        }
    }
}

/// Runs beside a stream until its interrupt is raised. If the watcher returns earlier, the stream ends at a transaction
/// boundary.
pub type Watcher<'a> = &'a (dyn Fn(&RelationCache<'_>, &Interrupt) -> Result<()> + Sync);

/// The tables that one stream applies, and where it ends.
#[derive(Default)]
pub struct StreamScope<'a> {
    pub rels: &'a [SubscriptionRel],
    /// The published tables that the target cannot take, by source OID. A change to one of them blocks.
    pub mismatched: HashMap<u32, Problem>,
    /// The tables whose changes are skipped, because they will be copied later.
    pub deferred: &'a [u32],
    /// The publications were read at this LSN. From there on, a change to any other table ends the stream.
    pub refreshed_at: Lsn,
    pub stop_at: Option<Lsn>,
    /// Nothing that commits at or after this is applied.
    pub stop_before: Option<Lsn>,
    /// These two are as in [`DecodeOptions`].
    pub tolerances: HashMap<u32, Tolerance>,
    pub partitions: Option<HashSet<u32>>,
    /// Once one of these is raised, the stream ends at a transaction boundary.
    pub stop_soon: Vec<Interrupt>,
    pub watcher: Option<Watcher<'a>>,
    /// Whether a tablesync runs beside the stream.
    pub has_tablesync: bool,
}

/// What has ended a stream, because the stream's scope did not know of it.
pub enum Unknown {
    Table {
        relation: Arc<Relation>,
        commit: Lsn,
    },
    Partition {
        root: u32,
        partition: u32,
    },
    /// A transaction has written to this table under an earlier definition of a type.
    Definition(u32),
}

pub struct ApplySession<'a> {
    pub unknown: Option<Unknown>,
    slot: SlotKind,
    servers: &'a Servers,
    options: ApplyOptions,
    shared: &'a SharedState,
    interrupt: &'a Interrupt,
    restart: RestartState,
    has_logged_start: bool,
}

/// One stream that has been started on the source.
struct Started {
    stream: Stream,
    epoch: ProgressEpoch,
    pgoutput: PgoutputOptions,
    limits: Limits,
    spare_origins: Option<usize>,
    link: Option<Link>,
    options: ApplyOptions,
    /// How the publications hold a new table, if the stream follows the schema.
    published: Option<Published>,
}

impl<'a> ApplySession<'a> {
    pub fn new(
        slot: SlotKind,
        servers: &'a Servers,
        options: ApplyOptions,
        shared: &'a SharedState,
        interrupt: &'a Interrupt,
    ) -> Self {
        Self {
            slot,
            servers,
            options,
            shared,
            interrupt,
            restart: RestartState::default(),
            has_logged_start: false,
            unknown: None,
        }
    }

    /// Loads this slot's error from `pgbraid.blocked`, so that it is cleared when the stream has passed it.
    pub fn load_block(&mut self, target: &mut Db, name: &str) -> Result<()> {
        if let Some(blocked) =
            state::blocked(target, name)?.into_iter().find(|blocked| blocked.slot == self.slot)
        {
            self.restart.blocked_at = Some(blocked.commit_lsn.unwrap_or_default());
        }
        Ok(())
    }

    /// Whether the target has refused a transaction, which the next stream is going to replay.
    pub fn has_refusal(&self) -> bool {
        self.restart.has_refusal()
    }

    pub fn allows_tablesync(&self, progress: Lsn) -> bool {
        self.restart.allows_tablesync(progress)
    }

    pub fn is_blocked(&self) -> bool {
        self.restart.blocked_at.is_some()
    }

    /// Takes note of an error that the caller is going to retry.
    pub fn note_error(&mut self, error: &Error) {
        match error.kind {
            Kind::Transient => self.has_logged_start = false,
            Kind::Blocked => self.restart.blocked_at = Some(error.commit.unwrap_or_default()),
            _ => {}
        }
    }

    /// Runs one stream, and returns the flushed LSN that it has reached. If it succeeds, the next may start at once.
    pub fn stream(
        &mut self,
        subscription: &Subscription,
        both: &mut Connections<'_>,
        scope: &StreamScope<'_>,
    ) -> Result<Lsn> {
        let (started, mut engine) = self.start(subscription, both, scope)?;
        let PgoutputOptions { format, streaming, .. } = started.pgoutput;
        match self.run(subscription, both, scope, started, &mut engine) {
            Ok(reason) => match self.after_stop(subscription, both, scope, reason) {
                Err(error @ Error { commit: Some(lsn), .. }) => match engine.prepared_at(lsn) {
                    Some(xid)
                        if server::rolled_back(both.source, &[xid])?.is_some_and(|it| !it.is_empty()) =>
                    {
                        self.restart.skip_aborted_prepare(lsn)
                    }
                    _ => return Err(error),
                },
                outcome => outcome?,
            },
            // The source sends a type without a binary form as text, but fails at an array or a composite of one.
            Err(error) if error.has_code(sqlstate::UNDEFINED_FUNCTION) && format == Format::Binary => {
                tracing::info!("switching to text format: {}", printable(&error.problem.message));
                self.restart.use_text();
            }
            // The source can fail to decode a running transaction that has rolled DDL back to a savepoint. It decodes
            // the same transaction at its commit.
            Err(error) if error.has_code(sqlstate::INTERNAL_ERROR) && streaming => {
                tracing::warn!(
                    "reading the backlog again, in whole transactions: {}",
                    printable(&error.problem.message)
                );
                self.restart.resend_until(server::mark(both.source)?, false);
            }
            Err(error) if error.kind == Kind::Fatal && error.code.is_some() => {
                return Err(error.map(|problem| continuity::start_over(problem, &subscription.name)));
            }
            Err(error) => return Err(error),
        }
        self.lift_block(subscription, both.target, scope, engine.flushed())?;
        Ok(engine.flushed())
    }

    fn start(
        &mut self,
        subscription: &Subscription,
        both: &mut Connections<'_>,
        scope: &StreamScope<'_>,
    ) -> Result<(Started, Engine)> {
        let (is_apply, tuning) =
            (self.slot == SlotKind::Apply, self.options.tuning.with(&subscription.settings));
        let stream_start = StreamStart {
            source: &self.servers.source,
            subscription,
            slot: self.slot,
            rels: scope.rels,
            interrupt: self.interrupt,
        };
        let mut epoch = ownership::claim(both.target, subscription, self.slot)?;
        self.lift_block(subscription, both.target, scope, epoch.lsn)?;
        stream_start.terminate_earlier(both.source, &epoch)?;

        let following =
            (is_apply && subscription.follows_schema).then(|| Following::read(both, subscription));
        let (ddl, altered_types, published) = match following.transpose()? {
            Some(Following { reader, altered_types, published }) => {
                (Some(reader), altered_types, Some(published))
            }
            None => Default::default(),
        };
        // Bulk input does not say where a row was written.
        let options = ApplyOptions {
            decodes_in_bulk: self.options.decodes_in_bulk && altered_types.is_empty(),
            ..self.options.clone()
        };
        let out_of_order =
            if is_apply { out_of_order::load(both.target, &subscription.name)? } else { Vec::new() };
        let request = StreamRequest {
            start: epoch.lsn,
            stop_at: scope.stop_at,
            consistent_at: consistent_at(scope.rels),
            out_of_order: &out_of_order,
            skip: subscription.skip_lsn,
            wants_streaming: is_apply && tuning.streaming != Streaming::Off,
            wants_two_phase: is_apply && self.options.two_phase,
            is_local_only: subscription.is_local_only,
            is_group_link: subscription.peer.is_some(),
            source_version: both.source.version(),
        };
        let StreamPlan { pgoutput, skip, replay_through, stop_at } = self.restart.plan(&request);
        let prepared = match self.slot {
            SlotKind::Apply => two_phase::set_up(
                both,
                subscription,
                &request,
                &mut epoch.resume,
                pgoutput.two_phase,
                self.interrupt,
            )?,
            SlotKind::TableSync => Vec::new(),
        };
        let stream = stream_start.open(both, &mut epoch, pgoutput)?;
        if is_apply && !self.has_logged_start {
            tracing::info!("streaming from {} with {} writer(s)", epoch.lsn, tuning.writers);
            self.has_logged_start = true;
        }

        let decoding = DecodeOptions {
            format: pgoutput.format,
            charset: both.source.charset,
            policy: subscription.policy(tuning, self.options.trusts_owners),
            tables: self.table_filters(scope),
            tolerances: scope.tolerances.clone(),
            partitions: scope.partitions.clone(),
            refreshed_at: scope.refreshed_at,
            skip,
            ddl,
            altered_types,
        };
        let spare_origins =
            subscription.is_local_only.then(|| origin::spare(both.target, tuning.writers)).transpose()?;
        let link = subscription.peer.as_ref().map(|peer| peers::link(both.target, peer)).transpose()?;
        let limits = options.limits(tuning, self.slot, pgoutput, spare_origins);
        let start = Start {
            options: decoding,
            lsn: epoch.lsn,
            allowed: epoch.allowed,
            resume: epoch.resume,
            prepared,
            out_of_order,
            replay_through,
        };
        let mut engine =
            Engine::new(limits, start, Box::new(spool::Files::new(self.options.spool_dir.clone())));
        stop_at.into_iter().for_each(|lsn| engine.stop_at(lsn));
        scope.stop_before.into_iter().for_each(|lsn| engine.stop_before(lsn));
        Ok((Started { stream, epoch, pgoutput, limits, spare_origins, link, options, published }, engine))
    }

    fn table_filters(&self, scope: &StreamScope<'_>) -> HashMap<u32, TableFilter> {
        let applied = if self.slot == SlotKind::Apply { SyncState::Ready } else { SyncState::Joining };
        let rels = scope.rels.iter().map(|rel| (rel.table.oid, rel.filter(applied)));
        let deferred = scope.deferred.iter().map(|&oid| (oid, TableFilter::Ignored));
        rels.chain(deferred)
            .chain(scope.mismatched.keys().map(|&oid| (oid, TableFilter::Mismatched)))
            .collect()
    }

    /// Starts the stream's threads, and runs the leader on this one.
    fn run(
        &self,
        subscription: &Subscription,
        both: &mut Connections<'_>,
        scope: &StreamScope<'_>,
        Started { stream, epoch, pgoutput, limits, spare_origins, link, options, published }: Started,
        engine: &mut Engine,
    ) -> Result<StopReason> {
        self.shared.update_synchronous(both.source, &subscription.name)?;
        let (target, progress_row, (reads, read_tasks)) =
            (&self.servers.target, &Mutex::default(), bounded(QUEUED_READS));
        let replay = published.map(|published| Replay {
            subscription,
            policy: subscription.policy(options.tuning, options.trusts_owners),
            published,
            has_tablesync: scope.has_tablesync,
            needs_copy: Interrupt::default(),
        });
        let stop_soon: Vec<Interrupt> =
            scope.stop_soon.iter().chain(replay.iter().map(|it| &it.needs_copy)).cloned().collect();
        let (replay, schema_version) = (replay.as_ref(), &AtomicU64::default());
        let context = WriterContext {
            target,
            subscription,
            slot: self.slot,
            epoch,
            progress_row,
            reads: &reads,
            replay,
            schema_version,
            link,
        };
        let pool = &PoolShared::new(context, read_tasks, self.interrupt)?;
        let (events, stop_watching) = (&pool.events, &pool.stream_over.child());
        let cache = &RelationCache::new(events);
        let both = Connections { source: both.source, target: both.target };
        let lookup_server = Lookups::new(both, cache, scope.rels, subscription);
        let control = StreamControl::new(
            self.shared,
            &options,
            subscription,
            self.slot,
            pgoutput,
            spare_origins,
            stream.pid(),
        );
        let request = bulk_decoding::BulkRequest {
            slot: &subscription.slot,
            publications: &subscription.publications,
            pgoutput,
            walsender: stream.pid(),
            folder: &self.options.spool_dir,
        };
        std::thread::scope(|threads| {
            let ((lookups, lookup_requests), (deadlock_checks, check_requests)) = (unbounded(), unbounded());
            let lookup_thread = threads.spawn(move || {
                lookup_server
                    .serve(lookup_requests, events)
                    .inspect_err(|_| events.post_event(Event::QueryFailed))
            });
            events.spawn(threads, move || deadlock_check::serve(pool, check_requests));
            if let Some(watch) = scope.watcher {
                events.spawn(threads, move || match watch(cache, stop_watching) {
                    Err(error) if error.kind == Kind::Interrupted => Ok(()),
                    outcome => outcome.map(|()| events.post(Message::Restart)),
                });
            }
            let (source, name, stream_over) = (&self.servers.source, &subscription.name, &pool.stream_over);
            let leader = Leader {
                slot: self.slot,
                bulk: BulkInput {
                    scope: threads,
                    source,
                    subscription: name,
                    request,
                    events,
                    stream_over,
                    decoding: None,
                },
                writers: WriterPool::start(threads, pool, limits.writers),
                control,
                stream: Some(stream),
                first_frame: None,
                progress_row,
                lookups,
                deadlock_checks,
                events,
                stop_soon: &stop_soon,
                stop_watching,
                interrupt: self.interrupt,
            };
            let outcome = leader.run(engine);
            stream_over.raise();
            self.shared.end_stream(self.slot, engine);
            outcome
                .and_then(|reason| lookup_thread.join().expect("a panic ends the process").map(|()| reason))
        })
    }

    /// Succeeds if the next stream should start at once.
    fn after_stop(
        &mut self,
        subscription: &Subscription,
        both: &mut Connections<'_>,
        scope: &StreamScope<'_>,
        reason: StopReason,
    ) -> Result<()> {
        match self.restart.after(reason) {
            Next::Restart => {}
            Next::RestartInText(table) => {
                tracing::info!("switching to text format for the types of {}", printable(&table.to_string()))
            }
            Next::Resend { commit, cause, without_two_phase } => {
                tracing::warn!("reading the whole transaction at {commit} again: {}", printable(&cause));
                self.restart
                    .resend_until(server::current_lsn(both.source)?.max(commit.next()), without_two_phase);
            }
            Next::Retry(problem) => return Err(Kind::Transient.because(problem)),
            Next::Look { root, partition } => self.unknown = Some(Unknown::Partition { root, partition }),
            Next::Copy(table) => self.unknown = Some(Unknown::Definition(table)),
            Next::Block { cause: BlockCause::Refused(failure), .. }
                if self.ends_clash(subscription, both, scope, &failure)? => {}
            Next::Block { commit, cause } => {
                if let (BlockCause::NewTable(relation), Some(commit)) = (&cause, commit) {
                    self.unknown = Some(Unknown::Table { relation: Arc::clone(relation), commit });
                }
                blocks::explain(both, subscription, scope, commit, cause)?.map_or(Ok(()), Err)?;
            }
        }
        Ok(())
    }

    /// Whether the failure is a clash in a group that a later write has made void.
    fn ends_clash(
        &self,
        subscription: &Subscription,
        both: &mut Connections<'_>,
        scope: &StreamScope<'_>,
        failure: &Failure,
    ) -> Result<bool> {
        let clash = failure.clashing.as_ref().and_then(Clash::of).filter(|_| subscription.peer.is_some());
        let (Some(clash), Some(rel)) = (clash, scope.rels.iter().find(|rel| rel.target == failure.table))
        else {
            return Ok(false);
        };
        Ok(clash.yield_to_later(both, rel.table.oid)?
            || clash.remove_outdated(&self.servers.target, subscription, self.interrupt)?)
    }

    /// Clears the recorded error once the target has reached `lsn`, if its cause lies before that.
    fn lift_block(
        &mut self,
        subscription: &Subscription,
        target: &mut Db,
        scope: &StreamScope<'_>,
        lsn: Lsn,
    ) -> Result<()> {
        // The cause may be a schema step, which is tried again only after the stream has ended.
        let is_schema_due = subscription.schema_pending && scope.stop_at.is_some_and(|stop| lsn >= stop);
        if !is_schema_due && self.restart.blocked_at.is_some_and(|commit| commit < lsn) {
            if state::unblock(target, &subscription.name, self.slot)? {
                tracing::info!("no longer blocked");
            }
            self.restart.blocked_at = None;
        }
        Ok(())
    }
}
