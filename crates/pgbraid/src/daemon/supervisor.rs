//! The daemon's repeated step: the first copy, or a refresh of its tables followed by one stream.

use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use pgbraid_core::schema::Section;
use pgbraid_core::tablesync::{SubscriptionRel, SyncState, consistent_at};

use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::catalog_watcher::{CatalogWatcher, LevelTables};
use super::drift_report::{self, awaits_comparison};
use super::unseen::{NewTables, Unseen};
use crate::apply::{ApplySession, SharedState, StreamScope, Unknown};
use crate::ddl::capture;
use crate::ddl::switch::{self, Following};
use crate::drift::{self, Look};
use crate::options::{FollowSchema, Options};
use crate::pg::{Connections, Db, Error, Kind, Result, Servers, wait};
use crate::schema::{self, steps};
use crate::source::snapshot::Snapshot;
use crate::source::{continuity, own_publication, server, slot};
use crate::state::status::Drift;
use crate::state::{self, Phase, SlotKind, Subscription, ownership, rels};
use crate::tablesync::refresh::{PublicationRefresh, extend_publication};
use crate::tablesync::worker::{TableSync, TableSyncWorker};
use crate::tablesync::{self, CopyStart, TableCopy};
use crate::unsent;

/// How often a paused daemon looks for the request to resume.
const PAUSED_POLL: Duration = Duration::from_millis(20);

pub struct Supervisor<'a> {
    pub subscription: Subscription,
    /// The snapshot with which the subscription was just created. Its first copy uses it.
    pub first_copy: Option<CopyStart>,
    options: &'a Options,
    servers: &'a Servers,
    shared: &'a SharedState,
    interrupt: &'a Interrupt,
    session: ApplySession<'a>,
    tablesync: Option<TableSyncWorker>,
    unseen: Unseen,
    /// The target has refused a change since a suspicion was last decided. Until that happens, a change of the schema
    /// that is often harmless does not make apply overlook anything.
    has_refusal: bool,
    /// The source's new partitions that `--copy-schema` has failed to create. They are tried again after a refusal.
    uncreated: Vec<u32>,
    level: Mutex<Option<LevelTables>>,
    /// Where the subscription stops following the schema, under `--no-follow-schema`.
    follows_until: Option<Lsn>,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        subscription: Subscription,
        options: &'a Options,
        servers: &'a Servers,
        shared: &'a SharedState,
        target: &mut Db,
        interrupt: &'a Interrupt,
    ) -> Result<Self> {
        let mut session = ApplySession::new(SlotKind::Apply, servers, options.apply(), shared, interrupt);
        session.load_block(target, &subscription.name)?;
        Ok(Self {
            subscription,
            first_copy: None,
            options,
            servers,
            shared,
            interrupt,
            session,
            tablesync: None,
            unseen: Unseen::default(),
            has_refusal: false,
            uncreated: Vec::new(),
            level: Mutex::default(),
            follows_until: None,
        })
    }

    pub fn is_blocked(&self) -> bool {
        self.session.is_blocked()
    }

    /// Takes note of an error that the caller is going to retry.
    pub fn note_error(&mut self, error: &Error) {
        self.session.note_error(error);
        if error.kind == Kind::Transient {
            self.shared.stats().note_trouble(error);
        }
    }

    /// Waits for as long as the subscription is paused, and returns whether it was. The first copy is never paused.
    pub fn wait_while_paused(&mut self, target: &mut Db, on_pause: impl FnOnce()) -> Result<bool> {
        let is_paused = |it: &Subscription| it.paused && it.phase == Phase::Following;
        self.subscription.refresh(target)?;
        if !is_paused(&self.subscription) {
            return Ok(false);
        }
        self.tablesync = None;
        on_pause();
        // The last stream may have been cut off with work under way, so its writers are kept from committing first.
        ownership::terminate_copy_workers(target, &self.subscription)?;
        tracing::info!("paused at {}", ownership::claim(target, &self.subscription, SlotKind::Apply)?.lsn);
        while is_paused(&self.subscription) {
            let version = self.subscription.control_version;
            self.shared.stats().writers = self.options.tuning.with(&self.subscription.settings).writers;
            self.shared.requests().acked_version = version;
            wait::until(self.interrupt, PAUSED_POLL, || {
                Ok((self.shared.requests().latest.version > version).then_some(()))
            })?;
            self.subscription.refresh(target)?;
        }
        tracing::info!("resumed");
        Ok(true)
    }

    /// Returns whether every table has reached `goal`.
    pub fn step(&mut self, both: &mut Connections<'_>, goal: Option<Lsn>) -> Result<bool> {
        let first_snapshot = self.first_copy.take();
        self.subscription.refresh(both.target)?;
        continuity::require_source(both.source, &self.subscription)?;
        match self.subscription.phase {
            Phase::Copying => self.first_copy(both, first_snapshot).map(|()| false),
            _ if self.subscription.paused => Ok(false),
            _ => self.refresh_and_stream(both, goal),
        }
    }

    fn refresh_and_stream(&mut self, both: &mut Connections<'_>, goal: Option<Lsn>) -> Result<bool> {
        self.finish_tablesync(both)?;
        self.shared.update_synchronous(both.source, &self.subscription.name)?;
        let decided = Interrupt::default();
        let was_decided = std::mem::replace(&mut self.shared.suspects().decided, decided.clone()).is_raised();
        self.has_refusal = self.session.has_refusal() || (self.has_refusal && !was_decided);
        self.stop_following_if_due(both)?;
        let refresh = self.refresh(both)?;
        let (consistent_at, progress) =
            (consistent_at(&refresh.rels), self.subscription.progress.unwrap_or_default());
        if !self.session.allows_tablesync(progress) {
            self.end_tablesync(both.target)?;
        }
        // A command may need any object of the schema, so none runs before that is whole.
        let awaits_schema = self.subscription.follows_schema
            && self.subscription.schema_pending
            && self.tablesync.is_none()
            && steps::pending(both.target, &self.subscription.name)?
                .iter()
                .any(|step| step.section <= Section::Rest);
        if awaits_schema && progress >= consistent_at {
            tablesync::allow_foreign_keys(&self.table_copy(), both, &refresh.rels)?;
            return self.build_schema(both.target, Section::Rest).map(|()| false);
        }
        if self.tablesync.is_none() && !awaits_schema && self.session.allows_tablesync(progress) {
            self.start_tablesync(both, &refresh)?;
        }
        let subscription = &self.subscription;
        let is_level_awaited =
            subscription.follows_schema && self.level.lock().as_ref().map(|it| it.lsn) < goal;
        let is_copying = refresh.rels.iter().any(|rel| rel.stage != SyncState::Ready);
        let is_comparing = refresh.rels.iter().any(|rel| awaits_comparison(rel) && Some(rel.compared) < goal);
        let tolerance = |rel: &SubscriptionRel| {
            Some((
                rel.table.oid,
                rel.suspicion.as_ref().filter(|it| it.is_certain() || self.has_refusal)?.tolerance()?,
            ))
        };
        let tolerances: HashMap<_, _> = refresh.rels.iter().filter_map(tolerance).collect();
        // A stream that overlooks differences in a table has to end with the suspicion.
        let awaits_decision = is_comparing || !tolerances.is_empty();
        let stop_at = match &self.tablesync {
            _ if awaits_schema => Some(consistent_at),
            _ if self.follows_until.is_some() => self.follows_until,
            Some(_) => None,
            None if is_copying => None,
            None if !refresh.deferred.is_empty() => None,
            // Foreign keys can be created once all tables show the same moment.
            None if subscription.schema_pending => Some(consistent_at),
            None if is_comparing || is_level_awaited => None,
            None => goal.map(|goal| goal.max(consistent_at)),
        };
        let watcher = CatalogWatcher {
            servers: self.servers,
            subscription,
            shared: self.shared,
            options: self.options.copy(),
            mismatched: refresh.mismatched_oids(),
            level: &self.level,
            is_level_awaited,
        };
        let scope = StreamScope {
            rels: &refresh.rels,
            mismatched: refresh
                .mismatched
                .iter()
                .map(|table| (table.source_oid, table.problem.clone()))
                .collect(),
            deferred: &refresh.deferred,
            // Under `--follow-schema`, the rows of CREATE TABLE AS come before its command.
            refreshed_at: self
                .unseen
                .skipped_before(self.is_synchronous() && !subscription.follows_schema, refresh.refreshed_at),
            tolerances,
            partitions: Some(self.unseen.known_partitions(both.target, subscription)?),
            stop_at,
            stop_before: awaits_schema.then_some(consistent_at),
            has_tablesync: self.tablesync.is_some(),
            stop_soon: self
                .tablesync
                .iter()
                .map(|worker| worker.finished.clone())
                .chain(awaits_decision.then_some(decided))
                .collect(),
            watcher: Some(&|cache, interrupt| watcher.watch(cache, interrupt)),
        };
        let reached = self.session.stream(subscription, both, &scope)?;
        // A command may have left a table to be copied, or a view to be filled.
        let is_interim = subscription.follows_schema
            && (awaits_schema
                || self.follows_until.is_some()
                || !rels::are_all_ready(both.target, &subscription.name)?
                || state::require(both.target, &subscription.name)?.schema_pending
                    != subscription.schema_pending);
        if is_interim || stop_at.is_none_or(|stop| reached < stop) {
            return Ok(false);
        }
        if subscription.schema_pending {
            return self.build_schema(both.target, Section::Analyze).map(|()| false);
        }
        let drift = self.shared.stats().drift.iter().find(|drift| !drift.repairing).map(Drift::problem);
        let problem = refresh.mismatched.first().map(|table| table.problem.clone()).or(drift);
        problem.map_or(Ok(self.session.unknown.is_none()), |problem| Err(Kind::Blocked.because(problem)))
    }

    /// Carries out `--no-follow-schema`, once the commands from before then are applied.
    fn stop_following_if_due(&mut self, both: &mut Connections<'_>) -> Result<()> {
        if self.options.follow_schema != FollowSchema::Off || !self.subscription.follows_schema {
            return Ok(());
        }
        let end = self.follows_until.map_or_else(|| server::mark(both.source), Ok)?;
        self.follows_until = Some(end);
        match Following::read(both, &self.subscription) {
            Ok(_) if self.subscription.progress < Some(end) => return Ok(()),
            Err(error) if error.kind != Kind::Blocked => return Err(error),
            _ => self.end_tablesync(both.target)?,
        }
        switch::off(both, &mut self.subscription)?;
        self.follows_until = None;
        tracing::info!("no longer following the schema");
        Ok(())
    }

    fn end_tablesync(&mut self, target: &mut Db) -> Result<()> {
        self.tablesync = None;
        ownership::terminate_copy_workers(target, &self.subscription)?;
        self.subscription.refresh(target)
    }

    /// The links of a group never take a table in without its stamps.
    fn is_synchronous(&self) -> bool {
        self.subscription.peer.is_none() && self.shared.source().is_synchronous
    }

    fn build_schema(&self, target: &mut Db, last: Section) -> Result<()> {
        schema::build(
            &self.options.schema_copy(self.servers, &self.subscription),
            target,
            last,
            self.interrupt,
        )
    }

    fn table_copy(&self) -> TableCopy<'_> {
        TableCopy::new(self.servers, &self.subscription, self.options.copy())
    }

    /// No stream runs during the first copy, so the apply slot keeps every change.
    fn first_copy(&mut self, both: &mut Connections<'_>, first_snapshot: Option<CopyStart>) -> Result<()> {
        let (subscription, name) = (&self.subscription, &self.options.name);
        continuity::require_slot(
            both.source,
            subscription,
            &subscription.slot,
            subscription.progress.unwrap_or_default(),
        )?;
        self.build_schema(both.target, Section::Tables)?;
        rels::bind_by_name(both.target, name)?;
        // The first snapshot cannot be used for a table that a refresh adds, which may have been published later.
        let rels =
            if first_snapshot.is_some() { rels::load(both.target, name)? } else { self.refresh(both)?.rels };
        if self.options.copy_schema {
            let published: Vec<u32> = rels.iter().map(|rel| rel.table.oid).collect();
            unsent::tables::copy_extension_rows(both, name, &published, self.options.policy())?;
        }
        if server::waits_for(both.source, name)? {
            let problem = Problem::new(
                "the source names this subscription as a synchronous standby, which it cannot be yet",
            )
            .detail(
                "Until the copy is done, commits on the source hang unless another standby confirms them.",
            )
            .hint("Remove the subscription from synchronous_standby_names until pgbraid wait returns.");
            tracing::warn!("{problem}");
        }
        if rels.iter().any(|rel| rel.stage == SyncState::Waiting) {
            self.copy_waiting(both, &rels, first_snapshot)?;
        }
        self.subscription.refresh(both.target)?;
        tablesync::undo_loads(&self.table_copy(), both.target)?;
        self.build_schema(both.target, Section::Attachments)?;
        both.target.transaction(|db| {
            ownership::assert_owner(db, &self.subscription)?;
            state::set_phase(db, name, Phase::Following)
        })
    }

    /// If commands have come since the first snapshot, the tables are left waiting. A later snapshot fits the target's
    /// schema only when the stream has brought those, so a tablesync copies them.
    fn copy_waiting(
        &self,
        both: &mut Connections<'_>,
        rels: &[SubscriptionRel],
        first: Option<CopyStart>,
    ) -> Result<()> {
        let (subscription, copy) = (&self.subscription, &self.table_copy());
        let has_commands = |both: &mut Connections<'_>| {
            Ok::<_, Error>(
                subscription.follows_schema
                    && capture::position(both.source)?
                        != state::ddl::load(both.target, &subscription.name)?.position,
            )
        };
        let (start, waiting) = match first {
            Some(start) => (start, rels::oids_in_state(rels, SyncState::Waiting)),
            None if has_commands(both)? => return Ok(()),
            None => {
                let waiting = tablesync::prepare_copy(copy, both, self.interrupt)?;
                let start = CopyStart::at(Snapshot::take(&self.servers.source, self.interrupt)?);
                if has_commands(both)? {
                    return Ok(());
                }
                (start, waiting)
            }
        };
        continuity::require_history(both.target, subscription, rels, &start.snapshot.source)?;
        state::unblock(both.target, &subscription.name, SlotKind::Apply)?;
        match tablesync::copy(copy, both, &start, &waiting, SyncState::Ready, self.interrupt) {
            Err(error) if error.kind == Kind::Blocked && has_commands(both)? => Ok(()),
            outcome => outcome,
        }
    }

    fn table_sync(&self) -> TableSync {
        let (options, servers, shared) = (self.options, self.servers.clone(), self.shared.clone());
        TableSync {
            servers,
            copy: options.copy(),
            apply: options.apply(),
            shared,
            exit_on_error: options.exit_on_error,
        }
    }

    fn start_tablesync(&mut self, both: &mut Connections<'_>, refresh: &PublicationRefresh) -> Result<()> {
        let subscription = &self.subscription;
        if refresh.rels.iter().all(|rel| rel.stage == SyncState::Ready)
            && subscription.tablesync_progress.is_none()
        {
            // A daemon that was killed at the end of a tablesync may have left the slot.
            slot::remove(both.source, &subscription.slot_of(SlotKind::TableSync), self.interrupt)?;
            return state::unblock(both.target, &subscription.name, SlotKind::TableSync).map(drop);
        }
        if self.shared.source().is_synchronous {
            tracing::warn!(
                "until the tables are copied and have caught up, synchronous commits do not wait for \
                 changes to these tables to reach the target"
            );
        }
        self.tablesync =
            Some(TableSyncWorker::start(self.table_sync(), subscription.clone(), self.interrupt));
        Ok(())
    }

    fn finish_tablesync(&mut self, both: &mut Connections<'_>) -> Result<()> {
        let Some(worker) = self.tablesync.take_if(|worker| worker.finished.is_raised()) else {
            return Ok(());
        };
        worker.outcome()?;
        match self.table_sync().hand_over(&mut self.subscription, both, self.interrupt) {
            // The next tablesync worker meets this error again, and reports it without holding up the apply slot.
            Err(error) if error.kind == Kind::Blocked => {}
            outcome => outcome?,
        }
        self.subscription.refresh(both.target)
    }

    /// Brings the subscription's tables in line with its publications, like `REFRESH PUBLICATION`, and looks for drift.
    fn refresh(&mut self, both: &mut Connections<'_>) -> Result<PublicationRefresh> {
        if let Err(error) = own_publication::restore_updates(both.source, &self.subscription)
            && error.code.is_none()
        {
            return Err(error);
        }
        let unpublished = extend_publication(&self.subscription, both.source)?;
        let mut refresh = self.refresh_tables(both)?;
        // Under `--follow-schema` only the catalog watcher can look, because that needs a running stream.
        let looks = !self.subscription.follows_schema;
        if (looks && self.look(both)?) | self.note_unknown(both, &refresh)? {
            refresh.rels = rels::load(both.target, &self.subscription.name)?;
        }
        self.subscription.refresh(both.target)?;
        if looks && self.subscription.phase == Phase::Following {
            let found = [drift::of_structure(both, &self.subscription, &refresh.rels)?, unpublished].concat();
            drift_report::publish(self.shared, &self.subscription, &refresh, found);
        }
        Ok(refresh)
    }

    fn refresh_tables(&mut self, both: &mut Connections<'_>) -> Result<PublicationRefresh> {
        rels::bind_by_name(both.target, &self.subscription.name)?;
        let mut refresh = self.compare_tables(both)?;
        let missing = refresh.mismatched.iter().filter(|table| table.is_missing());
        if self.create_tables(both, &missing.map(|table| table.source_oid).collect::<Vec<_>>())? {
            refresh = self.compare_tables(both)?;
        }
        if refresh.disturbs_tablesync() {
            self.end_tablesync(both.target)?;
            refresh = self.compare_tables(both)?;
        }
        refresh.record(&self.table_copy(), both, self.interrupt).map(|()| refresh)
    }

    fn compare_tables(&self, both: &mut Connections<'_>) -> Result<PublicationRefresh> {
        let (copy, name) = (&self.table_copy(), &self.subscription.name);
        if !self.subscription.follows_schema {
            return PublicationRefresh::compute(copy, both, self.is_synchronous());
        }
        let last_ddl = state::ddl::load(both.target, name)?.last_commit;
        let published = match self.level.lock().as_ref().filter(|level| level.last_ddl == last_ddl) {
            Some(level) => level.published.clone(),
            None => rels::load(both.target, name)?
                .into_iter()
                .filter(|rel| rel.left.is_none())
                .map(|rel| rel.table)
                .collect(),
        };
        PublicationRefresh::of(copy, both, &published, self.is_synchronous())
    }

    /// Records the changes of the catalogs, and creates new partitions. Returns whether a table has changed.
    fn look(&mut self, both: &mut Connections<'_>) -> Result<bool> {
        let look = Look::take(both, &self.subscription, true)?;
        let earlier = self.uncreated.iter().filter(|_| self.has_refusal);
        let partitions: Vec<u32> = earlier.chain(look.new_partitions()).copied().collect();
        let is_created = self.create_tables(both, &partitions)?;
        match is_created {
            true => self.uncreated.retain(|oid| !partitions.contains(oid)),
            false => self.uncreated.extend(look.new_partitions().iter().filter(|_| self.options.copy_schema)),
        }
        look.record(both.target, &self.subscription)
    }

    /// Deals with the table or partition that has ended the last stream. Returns whether that has changed a table.
    fn note_unknown(&mut self, both: &mut Connections<'_>, refresh: &PublicationRefresh) -> Result<bool> {
        let Some(unknown) = self.session.unknown.take() else { return Ok(false) };
        if matches!(unknown, Unknown::Definition(_)) {
            self.tablesync = None;
        }
        let on_missing = match (self.is_synchronous(), self.options.copy_schema) {
            (false, _) => NewTables::Skip,
            (true, true) => NewTables::JoinIfPresent,
            (true, false) => NewTables::JoinOrBlock,
        };
        self.unseen.note(both, &self.subscription, refresh, unknown, on_missing)
    }

    /// Under `--copy-schema`, creates these tables of the source on the target. Returns whether it has done so.
    fn create_tables(&self, both: &mut Connections<'_>, oids: &[u32]) -> Result<bool> {
        if oids.is_empty() || !self.options.copy_schema {
            return Ok(false);
        }
        match schema::add_tables(
            &self.options.schema_copy(self.servers, &self.subscription),
            both,
            oids,
            self.interrupt,
        ) {
            Err(error) if matches!(error.kind, Kind::Blocked | Kind::Refused) => {
                tracing::warn!("{}", error.problem);
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }
}
