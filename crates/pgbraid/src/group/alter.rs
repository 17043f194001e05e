//! `pgbraid group alter`: runs statements on all nodes or on none, at a moment when all have the same rows.
//!
//! 1. Wait until the links have nearly caught up.
//! 2. Lock the group's tables on every node. That stops the links too, so the few writes that were still on their way are
//!    transferred in the same transactions.
//! 3. Run the statements, add new tables to the group, and check the result as `group check` does.
//! 4. Prepare on all nodes but the first, commit on the first, and commit the others.

use std::time::{Duration, Instant};

use pgbraid_core::group::{Alteration, AlterationId};
use pgbraid_core::statement::{PEER_SETTING, STAMP_TIME};
use pgbraid_core::text::{TableName, array, excerpt, literal};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::effects::{self, Effects, Leaves};
use super::facts::NodeFacts;
use super::session::{FIRST_LOCK_TIMEOUT, LONGEST_LOCK_TIMEOUT, NodeSession, is_locked};
use super::transfer::{self, Donor};
use super::{Group, check, links, prepared, stamps, table_checks};
use crate::check::Findings;
use crate::drift::Look;
use crate::pg::wait::{self, WaitNotice};
use crate::pg::{Connections, Db, Error, Kind, PINNED_SETTINGS, Result, sqlstate};
use crate::source::server;
use crate::state::Subscription;

/// The links have nearly caught up once they reach a new commit within this time.
const NEAR: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// The statements run under the role's own values of these settings, as they would in psql.
const OWN_SETTINGS: [&str; 6] =
    ["search_path", "TimeZone", "DateStyle", "IntervalStyle", "lc_monetary", "pgbraid.capture"];

struct Attempt<'a> {
    alteration: &'a Alteration,
    nodes: Vec<NodeSession<'a>>,
}

/// Returns for how long writes were held. `deadline` ends only the waits for the links and for the locks.
pub fn run(
    group: &Group,
    alteration: &Alteration,
    trusts_owners: bool,
    deadline: &Interrupt,
) -> Result<Duration> {
    let (mut timeouts, mut locks_all) = (wait::backoff(FIRST_LOCK_TIMEOUT, LONGEST_LOCK_TIMEOUT), false);
    let (mut pending, mut notice) = (Problem::default(), WaitNotice::start());
    let is_retried = |error: &Error| is_locked(error) || error.has_code(sqlstate::OBJECT_IN_USE);
    let outcome = wait::retry(deadline, wait::backoff(FIRST_PAUSE, LONGEST_PAUSE), is_retried, || {
        let nodes = group.nodes.iter().map(|node| NodeSession::open(group, node, trusts_owners));
        let mut attempt = Attempt { alteration, nodes: nodes.collect::<Result<_>>()? };
        let timeout = timeouts.next().unwrap_or(LONGEST_LOCK_TIMEOUT);
        attempt.run(timeout, &mut locks_all, deadline).inspect_err(|error| {
            // The deadline may cut an attempt short at any step, which says less than the lock that the last one met.
            if is_retried(error) || pending.message.is_empty() {
                pending = (*error.problem).clone();
            }
            if is_retried(error) {
                notice.waiting_for("a moment at which the group's tables can be locked");
            }
        })
    });
    outcome.map_err(|error| match error.kind {
        Kind::Interrupted => {
            let timed_out =
                Problem::new("timed out before the group's writes could be held, and nothing was changed");
            let problem =
                [&pending.message].into_iter().chain(&pending.detail).fold(timed_out, Problem::detail);
            Kind::TimedOut
                .because(Problem { hint: pending.hint, ..problem }.hint("To wait longer, pass --timeout."))
        }
        _ => error,
    })
}

/// Runs `work` for all nodes at once, and returns the results in the nodes' order.
fn on_each<'a, T: Send>(
    nodes: &mut [NodeSession<'a>],
    work: impl Fn(usize, &mut NodeSession<'a>) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    std::thread::scope(|scope| {
        let start = |(place, it)| {
            let work = &work;
            scope.spawn(move || {
                let it: &mut NodeSession<'a> = it;
                work(place, it).map_err(|error| it.node.context(error))
            })
        };
        let threads: Vec<_> = nodes.iter_mut().enumerate().map(start).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the process")).collect()
    })
}

/// A moment on one node. A transaction with an earlier commit time commits before `lsn`, unless it is `running`.
struct Mark {
    time: String,
    running: Vec<String>,
    lsn: Lsn,
}

impl Mark {
    fn take(db: &mut Db) -> Result<Self> {
        // The snapshot lists a transaction as running only once a later one has ended.
        let time = db.value("SELECT now() FROM pg_current_xact_id()", &[])?;
        let running = db.column("SELECT pg_snapshot_xip(pg_current_snapshot())::text", &[])?;
        Ok(Self { time, running, lsn: server::mark(db)? })
    }

    /// The condition for the stamps of the node's own writes that may have committed after the mark.
    fn later_writes(&self) -> String {
        let (time, running) = (literal(&self.time), literal(&array(&self.running)));
        format!(
            "s.is_local AND {STAMP_TIME} >= (SELECT least({time}::timestamptz, min(pg_xact_commit_timestamp(id::xid)))
                                             FROM unnest({running}::xid8[]) id)"
        )
    }
}

impl Attempt<'_> {
    /// `locks_all` is set if a statement has had to wait for readers, and makes the next attempt hold them too.
    fn run(
        &mut self,
        lock_timeout: Duration,
        locks_all: &mut bool,
        deadline: &Interrupt,
    ) -> Result<Duration> {
        let (alteration, count) = (self.alteration, self.nodes.len());
        on_each(&mut self.nodes, |place, it| require_ready(it, count, place > 0).and_then(|()| it.begin()))?;
        // Earlier drift is recorded first, because the look at the end takes every change as harmless.
        self.on_each_link(|from, to, link| {
            let look =
                Look::take(&mut Connections { source: &mut from.side, target: &mut to.side }, link, true)?;
            look.record(&mut to.side, link).map(drop)
        })?;
        let marks = self.drain(deadline)?;

        let (held, is_all) = (Instant::now(), *locks_all);
        let is_exclusive = |name: &TableName| is_all || alteration.names(&name.table);
        on_each(&mut self.nodes, |_, it| it.lock_tables(lock_timeout, is_exclusive))?;
        // The marker makes the last commits durable, and the transaction's ID too, by which the decision is looked up.
        let ends =
            on_each(&mut self.nodes, |_, it| it.take_over_links().and_then(|()| server::mark(&mut it.side)))?;
        on_each(&mut self.nodes, |_, it| it.require_same_tables())?;
        self.transfer(&marks, &ends)?;
        let before = on_each(&mut self.nodes, |_, it| execute(it, alteration))
            .inspect_err(|it| *locks_all |= is_locked(it));
        before
            .and_then(|before| self.complete(&before))
            .map_err(|it| it.map(|it| it.detail("No node was changed.")))?;
        self.on_each_link(|from, to, link| {
            let look = Look::take(&mut Connections { source: &mut from.db, target: &mut to.db }, link, true)?;
            look.without_suspicions().store(&mut to.db, link)
        })?;
        self.commit().map(|()| held.elapsed())
    }

    /// Calls `work` with the source, the target and the state of every link.
    fn on_each_link(
        &mut self,
        work: impl Fn(&mut NodeSession<'_>, &mut NodeSession<'_>, &Subscription) -> Result<()>,
    ) -> Result<()> {
        for place in 0..self.nodes.len() {
            for link in links::all(&mut self.nodes[place].side)? {
                let peer = self.nodes.iter().position(|it| link.peer.as_ref() == Some(&it.node.name));
                if let Some(Ok([from, to])) = peer.map(|peer| self.nodes.get_disjoint_mut([peer, place])) {
                    work(from, to, &link).map_err(|error| to.node.context(error))?;
                }
            }
        }
        Ok(())
    }

    /// Waits until the links reach new marks quickly, or no more quickly than before. Returns the last marks.
    fn drain(&mut self, deadline: &Interrupt) -> Result<Vec<Mark>> {
        let (names, mut previous): (Vec<&str>, _) =
            (self.nodes.iter().map(|it| &*it.node.name).collect(), Duration::MAX);
        loop {
            let (started, marks) =
                (Instant::now(), on_each(&mut self.nodes, |_, it| Mark::take(&mut it.side))?);
            on_each(&mut self.nodes, |_, it| {
                let (mut behind, mut notice) = ("", WaitNotice::start());
                let reached = wait::until(deadline, wait::growing(Duration::from_millis(1)), || {
                    let progress = links::progress(&mut it.side)?;
                    let is_behind = |(name, mark): &(&&str, &Mark)| {
                        **name != it.node.name && progress.get(**name) < Some(&mark.lsn)
                    };
                    let Some((name, _)) = names.iter().zip(&marks).find(is_behind) else {
                        return Ok(Some(()));
                    };
                    behind = name;
                    notice.waiting_for(format_args!("the link from node {name} to node {}", it.node.name));
                    Ok(None)
                });
                let lagging = Problem::new(format!("the link from node {behind} has not caught up"))
                    .hint("Check that pgbraid group run is running. To see why the link is behind:")
                    .command("group status");
                reached.map_err(
                    |error| if error.kind == Kind::Interrupted { error.map(|_| lagging) } else { error },
                )
            })?;
            let took = started.elapsed();
            if took < NEAR || took >= std::mem::replace(&mut previous, took) {
                return Ok(marks);
            }
        }
    }

    fn transfer(&mut self, marks: &[Mark], ends: &[Lsn]) -> Result<()> {
        for place in 0..self.nodes.len() {
            let mut donors: Vec<Donor<'_, '_>> = (self.nodes.iter_mut().zip(marks).zip(ends))
                .map(|((session, mark), &lsn)| Donor {
                    session,
                    condition: mark.later_writes(),
                    lsn,
                    scanner: None,
                })
                .collect();
            let to = donors.remove(place).session;
            transfer::run(&mut donors, to)?;
        }
        Ok(())
    }

    /// Adds the new tables to the group, and refuses a result that would make the nodes differ.
    fn complete(&mut self, before: &[Leaves]) -> Result<()> {
        let read = |_, it: &mut NodeSession<'_>| {
            NodeFacts::of(&mut it.db, &it.node.name, Some(it.record.clone()), &it.record.publications)
        };
        let mut facts = on_each(&mut self.nodes, read)?;
        let mut separations = Vec::new();
        for table in facts[0]
            .tables
            .values()
            .filter(|table| !self.nodes[0].tables.values().any(|it| it.described.oid == table.oid))
        {
            let all: Vec<_> =
                facts.iter().filter_map(|it| Some((&*it.node, it.tables.get(&table.name)?))).collect();
            separations.extend(table.sequences.iter().flat_map(|it| table_checks::separations(it, &all)));
        }
        let has_changed = on_each(&mut self.nodes, |place, it| {
            for (_, sql) in separations.iter().filter(|(node, _)| *node == it.node.name) {
                it.db.execute(sql)?;
            }
            let tables = facts[place].tables.values();
            let due: Vec<_> = tables
                .filter(|table| (!table.is_stamped || table.is_rekeyed) && !table.key.is_empty())
                .collect();
            for table in &due {
                stamps::stop(&mut it.db, table.oid)?;
                stamps::start(&mut it.db, &it.node.name, table, true)?;
            }
            stamps::guard(&mut it.db, None).map(|()| !due.is_empty())
        })?;
        if has_changed.contains(&true) {
            facts = on_each(&mut self.nodes, read)?;
        }
        let mut findings = Findings::default();
        check::of_tables(&facts, &mut findings);
        let add_to_statements = |error: Error| {
            let advice = "The statements are rolled back. Add the fix to your statements, once and not for each node, and run the command again.";
            error.map(|it| Problem { hint: [vec![advice.into()], it.hint].concat(), ..it })
        };
        Findings { warnings: Vec::new(), ..findings }.enforce().map_err(add_to_statements)?;

        let effects = on_each(&mut self.nodes, |place, it| {
            Effects::since(&before[place], &mut it.db, &it.record.publications)
        })?;
        let sums = on_each(&mut self.nodes, |place, it| effects[place].sums(&mut it.db, &effects))?;
        let first = &self.nodes[0].node.name;
        sums.iter()
            .zip(&self.nodes)
            .try_for_each(|(theirs, it)| sums[0].require_equal(theirs, [first, &it.node.name]))
    }

    fn commit(&mut self) -> Result<()> {
        on_each(&mut self.nodes, |_, it| it.finish_writing())?;
        let (coordinator, others) = self.nodes.split_first_mut().expect("a group has nodes");
        let xid = coordinator.db.value("SELECT pg_current_xact_id()::text::int8", &[])?;
        let id = |it: &NodeSession<'_>| AlterationId {
            coordinator: coordinator.node.name.clone(),
            xid,
            node: it.node.name.clone(),
        };
        let ids: Vec<AlterationId> = others.iter().map(id).collect();
        let prepare = |place: usize, it: &mut NodeSession<'_>| {
            it.db.execute(&format!("PREPARE TRANSACTION {}", literal(&ids[place].to_string()))).map(drop)
        };
        let finish = |others: &mut [NodeSession<'_>], commits| {
            on_each(others, |place, it| prepared::finish(&mut it.side, &ids[place], commits))
        };
        let unfinished = |error: Error, outcome: &str| {
            let problem = error
                .problem
                .detail(outcome)
                .hint("pgbraid group run finishes the change on the other nodes. Writes on those nodes wait until then.");
            Kind::Blocked.because(problem)
        };
        if let Err(error) = on_each(others, prepare) {
            finish(others, false).map_err(|error| unfinished(error, "The statements are rolled back."))?;
            return Err(error.map(|problem| problem.detail("No node was changed.")));
        }
        let unknown = "If the statements have committed on this node, they commit on all nodes. Otherwise they commit on no node.";
        coordinator.db.commit().map_err(|error| unfinished(coordinator.node.context(error), unknown))?;
        finish(others, true).map(drop).map_err(|error| unfinished(error, "The statements have committed."))
    }
}

fn require_ready(it: &mut NodeSession<'_>, nodes: usize, prepares: bool) -> Result<()> {
    let problem = if it.record.readers.len() + 1 != nodes {
        Problem::new("the nodes of its group differ from the nodes given with --node")
            .hint("Name every node.")
    } else if prepares && it.db.value("SELECT current_setting('max_prepared_transactions') = '0'", &[])? {
        Problem::new("max_prepared_transactions is 0, so the nodes cannot commit together")
            .hint("Run this on that node, then restart it:")
            .run("ALTER SYSTEM SET max_prepared_transactions = 10;")
    } else {
        return Ok(());
    };
    Err(Kind::Refused.because(problem))
}

/// Runs the statements, and returns the tables as they were before.
fn execute(it: &mut NodeSession<'_>, alteration: &Alteration) -> Result<Leaves> {
    let before = effects::leaves(&mut it.db, &it.record.publications)?;
    // With this set, the triggers neither stamp rows nor refuse TRUNCATE.
    it.db.set(&[(PEER_SETTING, &it.node.name)])?;
    let mut settings = OWN_SETTINGS.map(|name| (name, None)).to_vec();
    settings.extend(it.is_replica.then_some(("session_replication_role", Some("origin"))));
    let run = |db: &mut Db| {
        let kept: Vec<&str> =
            PINNED_SETTINGS.iter().map(|(name, _)| *name).chain(["client_encoding"]).collect();
        db.keeping_settings(&kept, |db| {
            db.with_settings(&settings, |db| {
                for statement in &alteration.statements {
                    let name = |problem: Problem| {
                        problem.detail(format!("The statement is: {}", excerpt(statement)))
                    };
                    db.execute(statement).map_err(|error| error.map(name))?;
                }
                db.execute("SET CONSTRAINTS ALL IMMEDIATE; RESET ROLE").map(drop)
            })
        })
    };
    match it.db.attempt(run)? {
        // The triggers depend on the key's columns. All nodes are equal now, so they can do without the stamps.
        Err(error) if error.problem.detail.iter().any(|line| line.contains("pgbraid_stamp_")) => {
            it.tables.values().try_for_each(|table| stamps::stop(&mut it.db, table.described.oid))?;
            run(&mut it.db)?
        }
        outcome => outcome?,
    }
    Ok(before)
}
