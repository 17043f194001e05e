//! Looks after a member: starts the links into it, takes in new tables and nodes, and prunes its stamps.
//!
//! Every chore can be repeated and none depends on another, so a peer that is down holds up only its own.

use std::collections::BTreeMap;
use std::thread::Scope;
use std::time::{Duration, Instant};

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::apply::MAX_RECORDED;
use pgbraid_core::group::{Look, PruneHorizon, Record, Standing};
use pgbraid_core::text::printable;

use super::{Node, Run, check, faults, links, record, slots, stamps};
use crate::catalog::publication;
use crate::check::Findings;
use crate::daemon;
use crate::pg::{Db, Kind, Result};
use crate::source::slot;
use crate::state::stamped;

/// The pause between rounds while links are still to be made, and afterwards.
const PAUSE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));
/// Each pause is at least this many times as long as the round before it.
const PAUSE_FACTOR: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// The nodes' tables are compared this often, and whenever one is new.
const COMPARE_EVERY: Duration = Duration::from_secs(60);
/// A clock that falls behind the keeper's own by more than this within a round was set back.
const STEP_BACK: f64 = 1.0;

struct Maintenance<'a> {
    run: &'a Run<'a>,
    node: &'a Node,
    db: Option<Db>,
    peers: BTreeMap<&'a str, Peer>,
    compared_at: Instant,
    /// The node's clock in seconds, and a moment after it was read.
    clock: Option<(f64, Instant)>,
    /// What has gone wrong in this round, and what had in the one before.
    problems: (Vec<Problem>, Vec<Problem>),
    /// What the last comparison found.
    faults: Vec<Problem>,
}

#[derive(Default)]
struct Peer {
    db: Option<Db>,
    is_linked: bool,
    horizon: PruneHorizon,
}

pub(super) fn keep<'scope>(
    run: &'scope Run<'scope>,
    node: &'scope Node,
    scope: &'scope Scope<'scope, '_>,
) -> Result<()> {
    let group = &run.mesh.group;
    let peers = group.peers(node).map(|peer| (peer.name.as_str(), Peer::default())).collect();
    let (db, clock, problems, faults) = Default::default();
    let mut keeper =
        Maintenance { run, node, db, peers, compared_at: Instant::now(), clock, problems, faults };
    loop {
        let started = Instant::now();
        keeper.round(scope)?;
        let least = if keeper.peers.values().all(|peer| peer.is_linked) { PAUSE.1 } else { PAUSE.0 };
        let pause = if least == PAUSE.0 {
            least
        } else {
            (PAUSE_FACTOR * started.elapsed()).clamp(least, LONGEST_PAUSE)
        };
        run.stop.sleep(pause)?;
    }
}

impl<'a> Maintenance<'a> {
    /// Logs a chore's error, unless the last round had it too. Only a refusal ends the keeper.
    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error) if matches!(error.kind, Kind::Interrupted | Kind::Refused) => Err(error),
            Err(error) => {
                if !self.problems.0.iter().chain(&self.problems.1).any(|known| *known == *error.problem) {
                    tracing::warn!("{}", error.problem);
                }
                self.problems.0.push(*error.problem);
                Ok(None)
            }
        }
    }

    fn round(&mut self, scope: &'a Scope<'a, '_>) -> Result<()> {
        self.problems = (Vec::new(), std::mem::take(&mut self.problems.0));
        let opened = self.open();
        let Some((mut db, own)) = self.note(opened)? else { return Ok(()) };
        // The links that exist start before any peer is asked, since one that is gone takes long to say so.
        for is_new in [false, true] {
            for peer in self.run.mesh.group.peers(self.node) {
                let linked = if is_new { self.link(&mut db, &own, peer) } else { Ok(()) };
                let started = linked.and_then(|()| self.start_link(&mut db, peer, scope));
                self.note(started)?;
            }
        }
        for chore in [Self::tend_tables, Self::prune, Self::watch_clock] {
            let done = chore(self, &mut db, &own);
            self.note(done)?;
        }
        self.db = Some(db);
        Ok(())
    }

    fn open(&mut self) -> Result<(Db, Record)> {
        let mut db = match self.db.take() {
            Some(db) => db,
            None => {
                let mut db = self.run.mesh.group.visit(self.node, &self.run.stop)?.0;
                // The application's writes queue behind DDL that waits.
                db.set(&[("lock_timeout", "200ms")])?;
                db
            }
        };
        let gone = || Kind::Refused.because(Problem::new("it has been dropped from the group"));
        record::load(&mut db)?.ok_or_else(gone).map(|own| (db, own))
    }

    /// Runs `work` on a connection to a peer, which is kept if it succeeds.
    fn ask<T>(&mut self, peer: &Node, work: impl FnOnce(&mut Db) -> Result<T>) -> Result<T> {
        let (run, kept) = (self.run, &mut self.peer(peer).db);
        let mut db =
            kept.take().map_or_else(|| run.mesh.group.visit(peer, &run.stop).map(|(db, _)| db), Ok)?;
        let value = work(&mut db).map_err(|error| peer.blame(error))?;
        *kept = Some(db);
        Ok(value)
    }

    fn peer(&mut self, peer: &Node) -> &mut Peer {
        self.peers.get_mut(peer.name.as_str()).expect("every peer has an entry")
    }

    /// Keeps this node's writes for a peer that is coming in, and reads the peer's once it is a member.
    fn link(&mut self, db: &mut Db, own: &Record, peer: &Node) -> Result<()> {
        if self.peer(peer).is_linked {
            return Ok(());
        }
        let (mesh, node, stop) = (self.run.mesh, self.node, &self.run.stop);
        match self.ask(peer, record::load)? {
            Some(member @ Record { standing: Standing::Member, .. }) => {
                let start = own.start_for(&member).expect("a member is born");
                links::create(mesh, (peer, &mut mesh.group.visit(peer, stop)?.0), (node, db), start, stop)
            }
            Some(_)
                if !own.readers.contains(&peer.name)
                    || slot::find(db, &mesh.group.link(node, peer))?.is_none() =>
            {
                slots::start(&mesh.group, (node, own), &[peer], db, stop).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn start_link(&mut self, db: &mut Db, peer: &Node, scope: &'a Scope<'a, '_>) -> Result<()> {
        if self.peer(peer).is_linked || !links::progress(db)?.contains_key(&peer.name) {
            return Ok(());
        }
        self.peer(peer).is_linked = true;
        let (run, options) = (self.run, self.run.mesh.options(peer, self.node));
        let (_, board) =
            run.boards.iter().find(|(name, _)| *name == options.name).expect("every link has a board");
        run.spawn(scope, format!("{} to {}", peer.name, self.node.name), move || {
            daemon::run(&options, board, &run.stop)
        })
    }

    /// Stamps the tables that are newly published, if every node has them and they were never written.
    fn tend_tables(&mut self, db: &mut Db, own: &Record) -> Result<()> {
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
        stamped
            .values()
            .filter(|left| !left.is_linked)
            .try_for_each(|left| stamps::stop(db, left.relation))?;
        stamps::unguard(db)?;
        stamps::guard(db, None)?;
        if new.is_empty() && self.compared_at.elapsed() < COMPARE_EVERY {
            return Ok(());
        }
        let nodes = check::survey(self.run.mesh, &self.run.stop)?;
        let here = nodes.iter().find(|facts| facts.node == own.name).expect("the node is one of the group's");
        for table in here.tables.values().filter(|table| new.contains(&table.name)) {
            let mut findings = Findings::default();
            faults::of_table(&table.name, &nodes, &mut findings);
            if findings.errors.is_empty() {
                db.transaction(|db| {
                    stamps::start(db, &own.name, table, true)?;
                    let early = || Kind::Blocked.because(faults::written_early(&own.name, &table.name));
                    if table.was_written(db)? { Err(early()) } else { Ok(()) }
                })?;
                tracing::info!("took in {}", printable(&table.name.to_string()));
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

    /// A node that has a slot here may write as soon as it is a member, so it holds every stamp until it is linked.
    fn prune(&mut self, db: &mut Db, own: &Record) -> Result<()> {
        db.execute(&format!(
            "DELETE FROM pgbraid.conflict c USING pgbraid.subscription s,
                 LATERAL (SELECT id FROM pgbraid.conflict WHERE subscription = s.name ORDER BY id DESC OFFSET {MAX_RECORDED} LIMIT 1) old
             WHERE s.peer IS NOT NULL AND c.subscription = s.name AND c.id <= old.id"
        ))?;
        let mut tables = Vec::new();
        for oid in stamps::occupied(db)? {
            tables.extend(stamps::has_any(db, oid)?.then_some(oid));
        }
        let progress = links::progress(db)?;
        if tables.is_empty() || !own.readers.iter().all(|reader| progress.contains_key(reader)) {
            return Ok(());
        }
        let mut passed = Some(i64::MAX);
        for (name, &position) in &progress {
            let Some(peer) = self.run.mesh.group.nodes.iter().find(|node| node.name == *name) else {
                return Ok(());
            };
            let look = self.ask(peer, look)?;
            passed = passed.min(self.peer(peer).horizon.advance(look, position));
        }
        let passed = passed.filter(|_| !progress.is_empty());
        passed.map_or(Ok(()), |time| tables.into_iter().try_for_each(|oid| stamps::prune(db, oid, time)))
    }

    fn watch_clock(&mut self, db: &mut Db, _: &Record) -> Result<()> {
        let asked = Instant::now();
        let now: f64 = db.value("SELECT extract(epoch FROM clock_timestamp())", &[])?;
        let Some((then, read)) = self.clock.replace((now, Instant::now())) else { return Ok(()) };
        let lost = then + (asked - read).as_secs_f64() - now;
        if lost <= STEP_BACK {
            return Ok(());
        }
        let problem = Problem::new(format!("its clock was set back by {lost:.1} s"))
            .detail("A write of that stretch can count as older than the one that it replaced, so nodes may differ.")
            .hint("Compare the nodes once writes have stopped, and write any row that differs again.");
        Err(Kind::Blocked.because(problem))
    }
}

fn look(db: &mut Db) -> Result<Look> {
    let sql = "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::int8 AS oldest,
                      (extract(epoch FROM now() - timestamptz '2000-01-01 00:00+00') * 1000000)::int8 AS time,
                      pg_current_xact_id()::text::int8 AS fresh, pg_current_wal_insert_lsn() AS position";
    db.row(sql, &[])?.ok_or_else(|| db.unexpected("no row"))
}
