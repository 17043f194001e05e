//! Brings a node into the group. Each step is recorded, so any of them can be cut short.
//!
//! A founder's tables are stamped before its slots start, and are compared as of that start. So every
//! write is either in what all founders share, or stamped and on its way to the others.

use std::collections::BTreeMap;
use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::group::{Objection, Record, Sight, Standing, first_standing, objection};
use pgbraid_core::text::list;
use pgbraid_pq::Interrupt;

use super::facts::Facts;
use super::{GroupOptions, Node, check, join, record, slots, stamps};
use crate::pg::sqlstate;
use crate::pg::{Db, Kind, Result};
use crate::privilege::scan::Scanner;
use crate::state::retry::Retry;
use crate::state::{SlotKind, ownership};

const POLL: Duration = Duration::from_millis(100);
/// What a node waits for is logged after this many polls.
const QUIET_POLLS: u32 = 20;

/// How a step ended.
pub(super) enum Step {
    Taken,
    /// It has to wait for this.
    Awaits(String),
}

pub(super) struct Setup<'a> {
    pub mesh: &'a GroupOptions,
    pub node: &'a Node,
    pub db: Db,
    pub interrupt: &'a Interrupt,
}

/// Returns once the node is a member.
pub(super) fn admit(mesh: &GroupOptions, node: &Node, interrupt: &Interrupt) -> Result<()> {
    let mut retry = Retry::new(SlotKind::Apply, true);
    loop {
        match mesh.group.visit(node, interrupt).and_then(|(db, _)| Setup { mesh, node, db, interrupt }.run())
        {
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
        let (mut is_ours, mut waited) = (false, (String::new(), 0));
        loop {
            let own = record::load(&mut self.db)?;
            own.as_ref().map_or(Ok(()), |own| self.require_same_choices(own))?;
            let step = match own {
                Some(Record { standing: Standing::Member, .. }) => return Ok(()),
                _ if !is_ours => {
                    is_ours = ownership::try_lock(&mut self.db, ownership::NODE)?;
                    if is_ours {
                        Step::Taken
                    } else {
                        Step::Awaits("another pgbraid that is setting it up".into())
                    }
                }
                None => self.enter()?,
                Some(own) => {
                    self.stamp_tables(&own)?;
                    match (own.standing, own.born) {
                        (Standing::Joining, _) => join::step(&mut self, &own)?,
                        (_, None) => self.be_born(&own)?,
                        (_, Some(_)) => self.compare(&own)?,
                    }
                }
            };
            if let Step::Awaits(what) = step {
                waited = if waited.0 == what { (what, waited.1 + 1) } else { (what, 0) };
                if waited.1 == QUIET_POLLS {
                    tracing::info!("waiting for {}", waited.0);
                }
                self.interrupt.sleep(POLL)?;
            }
        }
    }

    fn require_same_choices(&self, own: &Record) -> Result<()> {
        self.require_listed(own)?;
        let sorted = |names: &[String]| names.iter().cloned().collect::<std::collections::BTreeSet<_>>();
        if sorted(&own.publications) == sorted(&self.mesh.options.create.publications) {
            return Ok(());
        }
        let problem = Problem::new(format!(
            "the group was made with --publication {}, and that cannot change",
            list(&own.publications)
        ));
        Err(Kind::Refused
            .because(problem.hint("To change its tables, alter that publication on every node.")))
    }

    /// Refuses a list of nodes that lacks one which this record knows.
    pub(super) fn require_listed(&self, record: &Record) -> Result<()> {
        let is_listed = |name: &&String| self.mesh.group.nodes.iter().any(|node| node.name == **name);
        record.readers.iter().find(|name| !is_listed(name)).map_or(Ok(()), |name| {
            let problem = Problem::new(format!("the group also has node {name}, which no --node names"))
                .hint(format!("Name it. If it is gone for good, run pgbraid group drop --only {name}."));
            Err(Kind::Refused.because(problem))
        })
    }

    pub(super) fn facts(&mut self, own: &Record) -> Result<Facts> {
        Facts::of(&mut self.db, &self.node.name, Some(own.clone()), &own.publications)
    }

    fn enter(&mut self) -> Result<Step> {
        let Self { mesh, node, interrupt, .. } = *self;
        check::inspect(mesh, interrupt).enforce()?;
        let mut sights = BTreeMap::new();
        for (node, facts) in mesh.group.nodes.iter().zip(check::survey(mesh, interrupt)?) {
            let is_empty =
                facts.is_empty(&mut mesh.group.visit(node, interrupt)?.0, mesh.options.trusts_owners)?;
            let standing = facts.record.map(|record| record.standing);
            sights.insert(&node.name, Sight { name: &node.name, standing, is_empty });
        }
        let own = sights.remove(&node.name).expect("the node is one of the group's");
        let standing = first_standing(own, &sights.into_values().collect::<Vec<_>>());
        self.db.transaction(|db| {
            record::create(db, (&mesh.group.name, &node.name), standing, &mesh.options.create.publications)
        })?;
        tracing::info!("{} group \"{}\"", standing.word(), mesh.group.name);
        Ok(Step::Taken)
    }

    fn stamp_tables(&mut self, own: &Record) -> Result<()> {
        if own.born.is_some() {
            return Ok(());
        }
        let is_open = own.standing == Standing::Founding;
        for table in self.facts(own)?.tables.values().filter(|table| !table.is_stamped) {
            let stamped = self.db.transaction(|db| {
                stamps::stop(db, table.oid)?;
                stamps::start(db, &own.name, table, is_open)?;
                if is_open || !table.has_rows(db, self.mesh.options.trusts_owners)? {
                    return Ok(());
                }
                let problem = Problem::new("it was written while the node was joining");
                Err(Kind::Refused.because(problem.hint("Move its rows to another node, and empty it here.")))
            });
            stamped.map_err(|error| error.context(format!("cannot take in {}", table.name)))?;
        }
        Ok(())
    }

    fn be_born(&mut self, own: &Record) -> Result<Step> {
        let (facts, group) = (self.facts(own)?, &self.mesh.group);
        let peers: Vec<&Node> = group.peers(self.node).collect();
        let snapshot = slots::start(group, (self.node, own), &peers, &mut self.db, self.interrupt)?;
        let trusts_owners = self.mesh.options.trusts_owners;
        let scanner =
            Scanner::new(&self.node.server(), format!("group {}", group.name), trusts_owners, self.interrupt);
        let contents = facts.contents(&mut self.db, &snapshot, &scanner)?;
        record::set_birth(&mut self.db, snapshot.position, Some(&contents), &BTreeMap::new())
            .map(|()| Step::Taken)
    }

    fn compare(&mut self, own: &Record) -> Result<Step> {
        let (group, mut others) = (&self.mesh.group, Vec::new());
        let refusal = |problem: Problem| {
            let hint = format!(
                "Run pgbraid group drop --only {}, empty that node's tables, and start again: it then copies.",
                own.name
            );
            Err(Kind::Refused.because(problem.hint(hint)))
        };
        let mut awaited = None;
        for peer in group.peers(self.node) {
            let (mut db, record) = group.visit(peer, self.interrupt)?;
            if let Some(born) = record.as_ref().and_then(|record| record.born) {
                match slots::reaches_back(&mut db, &group.link(peer, self.node), born)? {
                    Some(true) => {}
                    Some(false) => {
                        return refusal(Problem::new(format!(
                            "it holds rows, and node {} has run without it",
                            peer.name
                        )));
                    }
                    None => awaited = Some(peer.name.as_str()),
                }
            }
            others.push((peer.name.as_str(), record));
        }
        match objection(own, &others).or(awaited.map(Objection::Awaits)) {
            Some(Objection::Awaits(name)) => {
                Ok(Step::Awaits(format!("pgbraid group run to serve node {name} with this list of nodes")))
            }
            Some(Objection::Differs(name, tables)) => refusal(
                Problem::new(format!("its rows differ from those of node {name} in {}", list(tables)))
                    .detail(
                        "Nodes that hold rows must be equal, and take no writes until the group has started.",
                    ),
            ),
            None => record::make_member(&mut self.db).map(|()| Step::Taken),
        }
    }
}
