//! The periodic tasks of a member: start its links, add new tables and nodes, prune stamps, watch the clock, and finish
//! an interrupted `group alter`.
//!
//! Every task can be repeated and none depends on another, so a peer that is down delays only the tasks that need it.

use std::collections::BTreeMap;
use std::thread::Scope;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::apply::MAX_RECORDED;
use pgbraid_core::group::{NodeRecord, NodeState, PeerSample, PruneHorizon};
use pgbraid_core::text::printable;

use super::facts::NodeFacts;
use super::{GroupRun, Node, check, links, prepared, record, slots, stamps, table_checks};
use crate::catalog::publication;
use crate::check::Findings;
use crate::daemon;
use crate::pg::{Db, Kind, Result};
use crate::source::{server, slot};
use crate::state::{self, Phase, stamped};

/// The pause between two cycles while some link is still to be started.
const STARTUP_PAUSE: Duration = Duration::from_millis(100);
/// Afterwards, the pause is this many times as long as the cycle before it, within the two bounds below.
const PAUSE_FACTOR: u32 = 10;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// The nodes' table definitions are compared this often, and whenever a table is new.
const COMPARE_EVERY: Duration = Duration::from_secs(60);
/// A node's clock was set back if it loses more than this against pgbraid's monotonic clock within one cycle.
const STEP_BACK_SECONDS: f64 = 1.0;

struct Maintenance<'a> {
    run: &'a GroupRun<'a>,
    node: &'a Node,
    db: Option<Db>,
    peers: BTreeMap<&'a str, Peer>,
    /// The time before which every other node has all the writes that this node has.
    sent: PruneHorizon,
    compared_at: Instant,
    /// The node's clock in seconds, and the moment just after it was read.
    clock: Option<(f64, Instant)>,
    /// The errors of this cycle, and of the one before.
    errors: Vec<Problem>,
    previous_errors: Vec<Problem>,
    /// What the last comparison of the table definitions found.
    faults: Vec<Problem>,
}

#[derive(Default)]
struct Peer {
    db: Option<Db>,
    is_linked: bool,
    horizon: PruneHorizon,
}

pub(super) fn run<'a>(run: &'a GroupRun<'a>, node: &'a Node, scope: &'a Scope<'a, '_>) -> Result<()> {
    let peers = run.config.group.peers(node).map(|peer| (peer.name.as_str(), Peer::default())).collect();
    let (db, sent, clock, errors, previous_errors, faults) = Default::default();
    let compared_at = Instant::now();
    let mut tasks =
        Maintenance { run, node, db, peers, sent, compared_at, clock, errors, previous_errors, faults };
    loop {
        let started = Instant::now();
        tasks.cycle(scope)?;
        run.stop.sleep(match tasks.peers.values().all(|peer| peer.is_linked) {
            true => (PAUSE_FACTOR * started.elapsed()).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
            false => STARTUP_PAUSE,
        })?;
    }
}

impl<'a> Maintenance<'a> {
    /// Logs a task's error, unless the previous cycle had it too. Only a refusal or an interruption is returned.
    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error) if matches!(error.kind, Kind::Interrupted | Kind::Refused) => Err(error),
            Err(error) => {
                if !self.errors.contains(&error.problem) && !self.previous_errors.contains(&error.problem) {
                    tracing::warn!("{}", error.problem);
                }
                self.errors.push(*error.problem);
                Ok(None)
            }
        }
    }

    fn cycle(&mut self, scope: &'a Scope<'a, '_>) -> Result<()> {
        self.previous_errors = std::mem::take(&mut self.errors);
        let opened = self.open();
        let Some((mut db, own)) = self.note(opened)? else { return Ok(()) };
        let finished = self.finish_alterations(&mut db);
        self.note(finished)?;
        // Existing links are started before any peer is contacted, because connecting to a peer that is down takes
        // long.
        for is_new in [false, true] {
            for peer in self.run.config.group.peers(self.node) {
                let linked = if is_new { self.create_link(&mut db, &own, peer) } else { Ok(()) };
                let started = linked.and_then(|()| self.start_link(&mut db, peer, scope));
                self.note(started)?;
            }
        }
        for task in [Self::update_tables, Self::renew_triggers, Self::prune, Self::watch_clock] {
            let done = task(self, &mut db, &own);
            self.note(done)?;
        }
        self.db = Some(db);
        Ok(())
    }

    fn open(&mut self) -> Result<(Db, NodeRecord)> {
        let mut db = match self.db.take() {
            Some(db) => db,
            None => {
                let mut db = self.run.config.group.connect(self.node, &self.run.stop)?.0;
                // The application's writes queue behind DDL that waits for a lock.
                db.set(&[("lock_timeout", "200ms")])?;
                db
            }
        };
        let gone = || Kind::Refused.because(Problem::new("it has been dropped from the group"));
        record::load(&mut db)?.ok_or_else(gone).map(|own| (db, own))
    }

    /// Runs `work` on a connection to a peer. The connection is kept for the next time unless `work` fails.
    fn ask<T>(&mut self, peer: &Node, work: impl FnOnce(&mut Db) -> Result<T>) -> Result<T> {
        let (run, kept) = (self.run, &mut self.peer(peer).db);
        let mut db =
            kept.take().map_or_else(|| run.config.group.connect(peer, &run.stop).map(|(db, _)| db), Ok)?;
        let value = work(&mut db).map_err(|error| peer.context(error))?;
        *kept = Some(db);
        Ok(value)
    }

    fn peer(&mut self, peer: &Node) -> &mut Peer {
        self.peers.get_mut(peer.name.as_str()).expect("every peer has an entry")
    }

    /// Creates a slot for a peer that is entering the group, and a link from the peer once it is a member.
    fn create_link(&mut self, db: &mut Db, own: &NodeRecord, peer: &Node) -> Result<()> {
        if self.peer(peer).is_linked {
            return Ok(());
        }
        let (config, node, stop) = (self.run.config, self.node, &self.run.stop);
        match self.ask(peer, record::load)? {
            Some(member @ NodeRecord { standing: NodeState::Member, .. }) => {
                let start = own.start_for(&member).expect("a member has slots");
                let source = &mut config.group.connect(peer, stop)?.0;
                let options = &config.link_options(peer, node);
                let replication = &mut options.source.connect_for_replication("pgbraid group", stop)?;
                let identity = server::identify(replication)?.identity;
                // The link needs no copy. Its daemon adds the tables.
                db.transaction(|db| {
                    links::insert(options, peer, source, db, identity, start)?;
                    state::set_phase(db, &options.name, Phase::Following)
                })
            }
            Some(_)
                if !own.readers.contains(&peer.name)
                    || slot::find(db, &config.group.link(node, peer))?.is_none() =>
            {
                slots::start(&config.group, node, own, &[peer], db, stop).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn start_link(&mut self, db: &mut Db, peer: &Node, scope: &'a Scope<'a, '_>) -> Result<()> {
        if self.peer(peer).is_linked || !links::progress(db)?.contains_key(&peer.name) {
            return Ok(());
        }
        self.peer(peer).is_linked = true;
        let (run, options) = (self.run, self.run.config.link_options(peer, self.node));
        let (_, shared) = run.links.iter().find(|(name, _)| *name == options.name).expect("all are listed");
        let label = format!("{} to {}", peer.name, self.node.name);
        run.spawn(scope, label, move || daemon::run(&options, shared, &run.stop))
    }

    /// A `group alter` that has died may have left this node's tables locked by a prepared transaction.
    fn finish_alterations(&mut self, db: &mut Db) -> Result<()> {
        for id in prepared::older_than(db, prepared::ABANDONED_AFTER)? {
            let Some(coordinator) =
                self.run.config.group.peers(self.node).find(|it| it.name == id.coordinator)
            else {
                continue;
            };
            if let Some(commits) = self.ask(coordinator, |db| prepared::decision(db, &id))? {
                prepared::finish(db, &id, commits)?;
                let outcome = if commits { "committed" } else { "rolled back" };
                tracing::warn!(
                    "{outcome} an interrupted group alter, because node {} did the same",
                    id.coordinator
                );
            }
        }
        Ok(())
    }

    /// Migrates the triggers one table at a time, because each needs a lock that holds up the application's writes.
    fn renew_triggers(&mut self, db: &mut Db, own: &NodeRecord) -> Result<()> {
        let outdated = stamps::outdated(db)?;
        if outdated.is_empty() {
            return Ok(());
        }
        let facts = NodeFacts::of(db, &own.name, Some(own.clone()), &own.publications)?;
        let mut due = facts
            .tables
            .values()
            .filter(|it| outdated.contains(&it.oid) && it.has_triggers && !it.is_rekeyed);
        due.try_for_each(|table| db.transaction(|db| stamps::renew(db, &own.name, table)))
    }

    /// Follows changes to the publications. A new table is stamped if every node has it and it was never written.
    fn update_tables(&mut self, db: &mut Db, own: &NodeRecord) -> Result<()> {
        let (published, mut stamped) = (publication::tables(db, &own.publications)?, stamped::all(db)?);
        let mut new = HashSet::new();
        for table in &published {
            match stamped.remove(&table.oid) {
                Some(known) if known.entries == table.entries => {}
                Some(known) if known.covers(table) => stamps::refresh(db, table)?,
                Some(_) => stamps::stop(db, table.oid)?,
                None => drop(new.insert(&table.name)),
            }
        }
        for unpublished in stamped.values().filter(|table| !table.is_linked) {
            stamps::stop(db, unpublished.relation)?;
        }
        stamps::unguard(db)?;
        stamps::guard(db, None)?;
        if new.is_empty() && self.compared_at.elapsed() < COMPARE_EVERY {
            return Ok(());
        }
        let nodes = check::read_nodes(self.run.config, &self.run.stop)?;
        let here = nodes.iter().find(|facts| facts.node == own.name).expect("the node is one of the group's");
        for table in here.tables.values().filter(|table| new.contains(&table.name)) {
            let mut findings = Findings::default();
            table_checks::of_table(&table.name, &nodes, &mut findings);
            if findings.errors.is_empty() {
                db.transaction(|db| {
                    stamps::start(db, &own.name, table, true)?;
                    let early = || Kind::Blocked.because(table_checks::written_early(&own.name, &table.name));
                    if table.was_written(db)? { Err(early()) } else { Ok(()) }
                })?;
                tracing::info!("added {} to the group", printable(&table.name.to_string()));
            }
        }
        let mut findings = Findings::default();
        check::of_tables(&nodes, &mut findings);
        let faults: Vec<Problem> = findings.errors.into_iter().map(|error| *error.problem).collect();
        let is_news = |fault: &&Problem| self.faults.iter().all(|known| known.message != fault.message);
        faults.iter().filter(is_news).for_each(|fault| tracing::warn!("{fault}"));
        (self.faults, self.compared_at) = (faults, Instant::now());
        Ok(())
    }

    /// Deletes old conflict records, and the stamps of the writes that every node has and that no write can conflict
    /// with any more.
    ///
    /// No stamp is deleted while some node has a slot here but no link yet, because that node may write once it is a
    /// member.
    fn prune(&mut self, db: &mut Db, own: &NodeRecord) -> Result<()> {
        db.execute(&format!(
            "DELETE FROM pgbraid.conflict c USING pgbraid.subscription s,
                 LATERAL (SELECT id FROM pgbraid.conflict WHERE subscription = s.name ORDER BY id DESC OFFSET {MAX_RECORDED} LIMIT 1) old
             WHERE s.peer IS NOT NULL AND c.subscription = s.name AND c.id <= old.id"
        ))?;
        let (tables, progress) = (stamps::occupied(db)?, links::progress(db)?);
        if tables.is_empty() || !own.readers.iter().all(|reader| progress.contains_key(reader)) {
            return Ok(());
        }
        let mut passed = Some(i64::MAX);
        for (name, &applied) in &progress {
            let Some(peer) = self.run.config.group.nodes.iter().find(|node| node.name == *name) else {
                return Ok(());
            };
            let sample = self.ask(peer, sample)?;
            passed = passed.min(self.peer(peer).horizon.advance(sample, applied));
        }
        let Some(arrived) = passed.filter(|_| !progress.is_empty()) else { return Ok(()) };
        let (sample, confirmed) = (sample(db)?, slots::confirmed(db, own)?);
        let Some(time) =
            self.sent.advance(PeerSample { time: sample.time.min(arrived), ..sample }, confirmed)
        else {
            return Ok(());
        };
        tables.iter().try_for_each(|&oid| stamps::prune(db, oid, time))
    }

    fn watch_clock(&mut self, db: &mut Db, _: &NodeRecord) -> Result<()> {
        let asked = Instant::now();
        let now: f64 = db.value("SELECT extract(epoch FROM clock_timestamp())", &[])?;
        let Some((then, read)) = self.clock.replace((now, Instant::now())) else { return Ok(()) };
        let lost = then + (asked - read).as_secs_f64() - now;
        if lost <= STEP_BACK_SECONDS {
            return Ok(());
        }
        let problem = Problem::new(format!("its clock was set back by {lost:.1} s"))
            .detail("A write in that period can look older than the write that it replaced, so the nodes may differ.")
            .hint("After writes have stopped, compare the nodes. If a row differs, write it again.");
        Err(Kind::Blocked.because(problem))
    }
}

fn sample(db: &mut Db) -> Result<PeerSample> {
    let sql = "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::int8 AS xmin,
                      (extract(epoch FROM now() - timestamptz '2000-01-01 00:00+00') * 1000000)::int8 AS time,
                      pg_current_xact_id()::text::int8 AS new_xid, pg_current_wal_insert_lsn() AS insert_lsn";
    db.row(sql, &[])?.ok_or_else(|| db.unexpected("no row"))
}
