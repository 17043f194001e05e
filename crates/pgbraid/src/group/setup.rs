//! Makes a node a member of the group. Each step is recorded, so the setup can be interrupted at any point.
//!
//! A founder's tables are stamped before its slots start, and their rows are compared as of that start. So every write
//! is either part of the rows that all founders share, or is stamped and sent to the other nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::group::{NodeRecord, NodeState, NodeSummary, Objection, initial_state, objection};
use pgbraid_core::text::list;
use pgbraid_pq::Interrupt;

use super::facts::NodeFacts;
use super::{GroupOptions, Node, check, join, record, slots, stamps};
use crate::pg::wait::{self, WaitNotice};
use crate::pg::{Db, Kind, Lock, Result, sqlstate};
use crate::privilege::scan::Scanner;
use crate::state::retry::Retry;
use crate::state::{SlotKind, ownership};

const POLL: Duration = Duration::from_millis(100);

pub(super) enum Step {
    Taken,
    /// The step has to be repeated. The text completes "waiting for".
    Awaits(String),
}

impl Step {
    pub(super) fn awaits_run_of(node: &str) -> Self {
        Self::Awaits(format!("pgbraid group run to serve node {node} with this list of nodes"))
    }
}

pub(super) struct Setup<'a> {
    pub config: &'a GroupOptions,
    pub node: &'a Node,
    pub db: Db,
    pub interrupt: &'a Interrupt,
}

pub(super) fn make_member(config: &GroupOptions, node: &Node, interrupt: &Interrupt) -> Result<()> {
    let mut retry = Retry::new(SlotKind::Apply, true);
    loop {
        let connected = config.group.connect(node, interrupt);
        match connected.and_then(|(db, _)| Setup { config, node, db, interrupt }.run()) {
            Err(error) if !error.has_code(sqlstate::CONNECTION_REJECTED) => {
                retry.after(error, None, interrupt)?
            }
            outcome => return outcome,
        }
    }
}

impl Setup<'_> {
    fn run(mut self) -> Result<()> {
        self.db.connection.set_timeout(Duration::MAX);
        let (mut has_lock, mut awaited, mut notice) = (false, String::new(), WaitNotice::start());
        wait::until(self.interrupt, POLL, || {
            loop {
                let own = record::load(&mut self.db)?;
                if let Some(own) = &own {
                    self.require_same_options(own)?;
                }
                let step = match own {
                    Some(NodeRecord { standing: NodeState::Member, .. }) => {
                        let lack = check::lacks_functions(&self.config.group, &mut self.db)?;
                        return lack.map_or(Ok(Some(())), |problem| Err(Kind::Refused.because(problem)));
                    }
                    _ if !has_lock => {
                        has_lock = Lock::Owner(ownership::NODE).try_take(&mut self.db)?;
                        if has_lock {
                            Step::Taken
                        } else {
                            Step::Awaits("another pgbraid that is setting it up".into())
                        }
                    }
                    None => self.enter()?,
                    // Only a founder gets here. A node that joins becomes a member in the same transaction that stores
                    // `born`, the LSN at which its slots start.
                    Some(own) if own.born.is_some() => self.compare(&own)?,
                    Some(own) => {
                        self.stamp_tables(&own)?;
                        match own.standing {
                            NodeState::Joining => join::step(&mut self, &own)?,
                            _ => self.start_slots(&own)?,
                        }
                    }
                };
                if let Step::Awaits(what) = step {
                    if what != awaited {
                        (awaited, notice) = (what, WaitNotice::start());
                    }
                    notice.waiting_for(&awaited);
                    return Ok(None);
                }
            }
        })
    }

    fn require_same_options(&self, own: &NodeRecord) -> Result<()> {
        self.require_listed(own)?;
        let sorted = |names: &[String]| names.iter().cloned().collect::<BTreeSet<_>>();
        if sorted(&own.publications) == sorted(&self.config.options.create.publications) {
            return Ok(());
        }
        let names = list(&own.publications);
        let message = format!("the group was made with --publication {names}, and that cannot change");
        let hint = "To change its tables, alter that publication on every node.";
        Err(Kind::Refused.because(Problem::new(message).hint(hint)))
    }

    /// Fails if the record knows a node that no `--node` names.
    pub(super) fn require_listed(&self, record: &NodeRecord) -> Result<()> {
        let is_listed = |name: &&String| self.config.group.nodes.iter().any(|node| node.name == **name);
        let Some(name) = record.readers.iter().find(|name| !is_listed(name)) else { return Ok(()) };
        let problem =
            Problem::new(format!("the group also has node {name}, which no --node names"))
                .hint("Add the node with --node, or in the configuration file.")
                .hint("If the node is permanently lost, add it to this command in the same way, to remove it from the group:")
                .command(format!("group drop --only {name} --force"));
        Err(Kind::Refused.because(problem))
    }

    pub(super) fn facts(&mut self, own: &NodeRecord) -> Result<NodeFacts> {
        NodeFacts::of(&mut self.db, &self.node.name, Some(own.clone()), &own.publications)
    }

    /// Checks the group, and records whether the new node is a founder or joins.
    fn enter(&mut self) -> Result<Step> {
        let Self { config, node, interrupt, .. } = *self;
        check::inspect(config, interrupt).enforce()?;
        let mut summaries = BTreeMap::new();
        for (node, facts) in config.group.nodes.iter().zip(check::read_nodes(config, interrupt)?) {
            let is_empty = facts
                .is_empty(&mut config.group.connect(node, interrupt)?.0, config.options.trusts_owners)?;
            let standing = facts.record.map(|record| record.standing);
            summaries.insert(&node.name, NodeSummary { name: &node.name, standing, is_empty });
        }
        let own = summaries.remove(&node.name).expect("the node is one of the group's");
        let standing = initial_state(own, &summaries.into_values().collect::<Vec<_>>());
        self.db.transaction(|db| record::create(db, config, &node.name, standing))?;
        tracing::info!("{} group \"{}\"", standing.word(), config.group.name);
        Ok(Step::Taken)
    }

    fn stamp_tables(&mut self, own: &NodeRecord) -> Result<()> {
        let is_open = own.standing == NodeState::Founding;
        for table in self.facts(own)?.tables.values().filter(|table| !table.is_stamped) {
            let stamped = self.db.transaction(|db| {
                stamps::stop(db, table.oid)?;
                stamps::start(db, &own.name, table, is_open)?;
                if is_open || !table.has_rows(db, self.config.options.trusts_owners)? {
                    return Ok(());
                }
                let problem = Problem::new("it was written while the node was joining");
                Err(Kind::Refused.because(
                    problem.hint("Move the table's rows to another node, and empty the table on this node."),
                ))
            });
            stamped.map_err(|error| error.context(format!("cannot add {} to the group", table.name)))?;
        }
        Ok(())
    }

    /// Creates a founder's slots, and stores the digests of its rows as of their start.
    fn start_slots(&mut self, own: &NodeRecord) -> Result<Step> {
        let (facts, group) = (self.facts(own)?, &self.config.group);
        let peers: Vec<&Node> = group.peers(self.node).collect();
        let snapshot = slots::start(group, self.node, own, &peers, &mut self.db, self.interrupt)?;
        let trusts_owners = self.config.options.trusts_owners;
        let scanner =
            Scanner::new(&self.node.server(), format!("group {}", group.name), trusts_owners, self.interrupt);
        let contents = facts.contents(&mut self.db, &snapshot, &scanner)?;
        record::set_start(&mut self.db, snapshot.lsn, Some(&contents), &BTreeMap::new())?;
        Ok(Step::Taken)
    }

    /// Makes a founder a member, if its rows equal the other founders' and every peer's slot for it has all writes.
    fn compare(&mut self, own: &NodeRecord) -> Result<Step> {
        let (group, mut others) = (&self.config.group, Vec::new());
        let refusal = |problem: Problem| {
            let hint = "Remove that node from the group, empty its tables, and start again. The node then \
                 copies the rows from another node. To remove the node:";
            Err(Kind::Refused.because(problem.hint(hint).command(format!("group drop --only {}", own.name))))
        };
        let mut awaited = None;
        for peer in group.peers(self.node) {
            let (mut db, record) = group.connect(peer, self.interrupt)?;
            if let Some(born) = record.as_ref().and_then(|record| record.born) {
                match slots::reaches_back(&mut db, &group.link(peer, self.node), born)? {
                    Some(true) => {}
                    Some(false) => {
                        let message = format!("it holds rows, and node {} has run without it", peer.name);
                        return refusal(Problem::new(message));
                    }
                    None => awaited = Some(peer.name.as_str()),
                }
            }
            others.push((peer.name.as_str(), record));
        }
        match objection(own, &others).or(awaited.map(Objection::Awaits)) {
            Some(Objection::Awaits(name)) => Ok(Step::awaits_run_of(name)),
            Some(Objection::Differs(name, tables)) => {
                let message = format!("its rows differ from those of node {name} in {}", list(tables));
                let rule = "Nodes that already hold rows must hold the same rows, and must get no writes until the group has started.";
                refusal(Problem::new(message).detail(rule))
            }
            None => record::make_member(&mut self.db).map(|()| Step::Taken),
        }
    }
}
