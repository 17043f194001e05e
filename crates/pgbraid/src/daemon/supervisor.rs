//! The daemon's repeated step: the first copy, or a refresh of its tables followed by one stream.

use std::time::Duration;

use pgbraid_core::schema::Section;
use pgbraid_core::tablesync::{SyncState, consistent_at};
use pgbraid_core::text::TableName;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::catalog_watcher::CatalogWatcher;
use crate::apply::{ApplySession, SharedState, StreamScope};
use crate::options::Options;
use crate::pg::{Connections, Db, Error, Kind, Result, Servers, wait};
use crate::schema;
use crate::source::snapshot::Snapshot;
use crate::source::{continuity, server, slot};
use crate::state::{self, Phase, SlotKind, Subscription, ownership, rels};
use crate::tablesync::refresh::{PublicationRefresh, extend_publication};
use crate::tablesync::worker::{TableSync, TableSyncWorker};
use crate::tablesync::{self, CopyStart, TableCopy};

/// How often a paused daemon looks for the request to resume.
const PAUSED_POLL: Duration = Duration::from_millis(20);
/// One refresh warns of at most this many tables.
const MOST_WARNINGS: usize = 10;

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
    /// The source OIDs of the mismatched tables that the user has been warned of.
    warned: Vec<u32>,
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
            warned: Vec::new(),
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
        let refresh = self.refresh(both)?;
        if self.tablesync.is_none() {
            self.start_tablesync(both, &refresh)?;
        }
        let (subscription, consistent_at) = (&self.subscription, consistent_at(&refresh.rels));
        let stop_at = match &self.tablesync {
            Some(_) => None,
            None if !refresh.deferred.is_empty() => None,
            // Foreign keys can be created once all tables show the same moment.
            None if subscription.schema_pending => Some(consistent_at),
            None => goal.map(|goal| goal.max(consistent_at)),
        };
        let watcher = CatalogWatcher {
            servers: self.servers,
            subscription,
            options: self.options.copy(),
            mismatched: refresh.mismatched_oids(),
        };
        let scope = StreamScope {
            rels: &refresh.rels,
            mismatched: refresh
                .mismatched
                .iter()
                .map(|table| (table.source_oid, table.problem.clone()))
                .collect(),
            deferred: &refresh.deferred,
            refreshed_at: refresh.refreshed_at,
            stop_at,
            stop_before: None,
            stop_soon: self.tablesync.as_ref().map(|worker| worker.finished.clone()).unwrap_or_default(),
            watcher: Some(&|cache, interrupt| watcher.watch(cache, interrupt)),
        };
        let reached = self.session.stream(subscription, both, &scope)?;
        if stop_at.is_none_or(|stop| reached < stop) {
            return Ok(false);
        }
        if subscription.schema_pending {
            return self.build_schema(both.target, Section::Analyze).map(|()| false);
        }
        refresh.mismatched.first().map_or(Ok(true), |table| Err(Kind::Blocked.because(table.problem.clone())))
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
        if server::waits_for(both.source, name)? {
            let problem = Problem::new(
                "the source names this subscription as a synchronous standby, which it cannot be yet",
            )
            .detail(
                "Until the copy is done, commits on the source hang unless another standby confirms them.",
            )
            .hint("Take it out of synchronous_standby_names until pgbraid wait returns.");
            tracing::warn!("{problem}");
        }
        let mut waiting = rels::oids_in_state(&rels, SyncState::Waiting);
        if !waiting.is_empty() {
            if first_snapshot.is_none() {
                waiting = tablesync::prepare_copy(&self.table_copy(), both, self.interrupt)?;
            }
            let take = || Snapshot::take(&self.servers.source, self.interrupt).map(CopyStart::at);
            let start = first_snapshot.map_or_else(take, Ok)?;
            continuity::require_history(both.target, &self.subscription, &rels, &start.snapshot.source)?;
            state::unblock(both.target, name, SlotKind::Apply)?;
            tablesync::copy(&self.table_copy(), both, &start, &waiting, SyncState::Ready, self.interrupt)?;
        }
        self.subscription.refresh(both.target)?;
        self.build_schema(both.target, Section::Attachments)?;
        both.target.transaction(|db| {
            ownership::assert_owner(db, &self.subscription)?;
            state::set_phase(db, name, Phase::Following)
        })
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
                "until the tables have joined, synchronous commits do not wait for their changes to them"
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

    /// Brings the subscription's tables in line with its publications, like `REFRESH PUBLICATION`.
    fn refresh(&mut self, both: &mut Connections<'_>) -> Result<PublicationRefresh> {
        extend_publication(&self.subscription, both.source)?;
        rels::bind_by_name(both.target, &self.subscription.name)?;
        let mut refresh = PublicationRefresh::compute(&self.table_copy(), both)?;
        if self.create_missing_tables(both, &refresh)? {
            refresh = PublicationRefresh::compute(&self.table_copy(), both)?;
        }
        if refresh.disturbs_tablesync() {
            self.tablesync = None;
            ownership::terminate_copy_workers(both.target, &self.subscription)?;
            self.subscription.refresh(both.target)?;
            refresh = PublicationRefresh::compute(&self.table_copy(), both)?;
        }
        refresh.record(&self.table_copy(), both, self.interrupt)?;
        self.subscription.refresh(both.target)?;
        for table in refresh
            .mismatched
            .iter()
            .filter(|table| !self.warned.contains(&table.source_oid))
            .take(MOST_WARNINGS)
        {
            tracing::warn!(
                "{}",
                table
                    .problem
                    .clone()
                    .detail("It is newly published. Its first change will block replication.")
            );
        }
        self.warned = refresh.mismatched_oids();
        Ok(refresh)
    }

    /// Under `--copy-schema`, creates the newly published tables on the target. Returns whether it has created any.
    fn create_missing_tables(
        &self,
        both: &mut Connections<'_>,
        refresh: &PublicationRefresh,
    ) -> Result<bool> {
        let missing = refresh.mismatched.iter().filter(|table| table.is_missing);
        let (names, oids): (Vec<TableName>, Vec<u32>) =
            missing.map(|table| (table.name.clone(), table.source_oid)).unzip();
        if names.is_empty() || !self.options.copy_schema {
            return Ok(false);
        }
        match schema::add_tables(
            &self.options.schema_copy(self.servers, &self.subscription),
            both,
            &names,
            &oids,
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
