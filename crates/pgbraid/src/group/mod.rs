//! An active-active group: a subscription, here called a link, from every node to every other.
//!
//! Each node has its own thread, which makes it a member (`setup`, `join`) and then runs its `maintenance`, which
//! starts the links into it. That thread writes to no other node. So one process can serve all nodes, or each can have
//! its own.

pub mod alter;
pub mod check;
mod effects;
mod facts;
mod held_places;
mod join;
pub mod links;
mod maintenance;
mod prepared;
mod record;
pub mod remove;
mod session;
mod setup;
mod slots;
mod stamps;
pub mod status;
mod survivors;
mod table_checks;
mod transfer;

use std::sync::OnceLock;

use pgbraid_core::Problem;
use pgbraid_core::group::{NodeRecord, link_name};
use pgbraid_pq::Interrupt;

use crate::apply::SharedState;
use crate::options::Options;
use crate::pg::{Db, Error, Kind, READ_TIMEOUT, Result, Server, Side};

/// It has no `Debug`, because the connection string may hold a password.
pub struct Node {
    pub name: String,
    pub conninfo: String,
}

pub struct Group {
    pub name: String,
    /// Sorted by name.
    pub nodes: Vec<Node>,
}

impl Node {
    pub fn server(&self) -> Server {
        Server::node(self.conninfo.clone())
    }

    /// Adds the node's name to an error.
    pub fn context(&self, error: Error) -> Error {
        error.context(format!("node {}", self.name))
    }
}

impl Group {
    pub fn link(&self, from: &Node, to: &Node) -> String {
        link_name(&self.name, &from.name, &to.name)
    }

    pub fn peers<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Node> + Clone {
        self.nodes.iter().filter(|peer| peer.name != node.name)
    }

    /// The source and the target of every link.
    pub fn pairs(&self) -> impl Iterator<Item = (&Node, &Node)> {
        self.nodes.iter().flat_map(|from| self.peers(from).map(move |to| (from, to)))
    }

    /// Connects, and reads the node's record. Fails if the database is another node, or is in another group.
    pub fn connect(&self, node: &Node, interrupt: &Interrupt) -> Result<(Db, Option<NodeRecord>)> {
        let open = || {
            let mut db = node.server().connect(&format!("group {}", self.name), interrupt)?;
            db.connection.set_timeout(READ_TIMEOUT);
            match record::load(&mut db)? {
                Some(record) if (&record.group, &record.name) != (&self.name, &node.name) => {
                    let (name, group) = (record.name, record.group);
                    let problem = Problem::new(format!("its database is node {name} of group \"{group}\""));
                    let hint = "Correct --node or --name. A database can be in only one group.";
                    Err(Kind::Refused.because(problem.hint(hint)))
                }
                record => Ok((db, record)),
            }
        };
        open().map_err(|error| node.context(error))
    }
}

/// A group, and the options of `group run`.
pub struct GroupOptions {
    pub group: Group,
    /// The options that all links share. The name and the servers in it are placeholders.
    pub options: Options,
}

impl GroupOptions {
    fn link_options(&self, from: &Node, to: &Node) -> Options {
        let source = Server::new(Side::Source, from.conninfo.clone());
        let target = Server::new(Side::Target, to.conninfo.clone());
        let known_slots = self.group.peers(to).map(|reader| self.group.link(to, reader)).collect();
        let mut options = Options { name: self.group.link(from, to), source, target, ..self.options.clone() };
        options.create.known_slots = known_slots;
        options
    }
}

/// What the threads of one `group run` share.
struct GroupRun<'a> {
    config: &'a GroupOptions,
    /// The name and the shared state of each link that this process runs.
    links: &'a [(String, SharedState)],
    stop: Interrupt,
    first_error: OnceLock<Error>,
}

impl GroupRun<'_> {
    /// Runs `work` on a thread whose log lines have this label. An error of `work` ends all threads.
    fn spawn<'scope>(
        &'scope self,
        scope: &'scope std::thread::Scope<'scope, '_>,
        label: String,
        work: impl FnOnce() -> Result<()> + Send + 'scope,
    ) -> Result<()> {
        let thread = std::thread::Builder::new().name(label.clone()).spawn_scoped(scope, move || {
            if let Err(error) = work()
                && error.kind != Kind::Interrupted
            {
                self.first_error.set(error.context(label)).ok();
                self.stop.raise();
            }
        });
        Ok(thread.map(drop)?)
    }
}

/// Serves the `local` nodes until `stop` is raised, or an error cannot be retried.
pub fn run(
    config: &GroupOptions,
    local: &[&Node],
    links: &[(String, SharedState)],
    stop: &Interrupt,
) -> Result<()> {
    let run = &GroupRun { config, links, stop: stop.child(), first_error: OnceLock::new() };
    std::thread::scope(|scope| {
        let started = local.iter().try_for_each(|&node| {
            run.spawn(scope, format!("node {}", node.name), move || {
                setup::make_member(config, node, &run.stop)?;
                maintenance::run(run, node, scope)
            })
        });
        started.inspect_err(|_| run.stop.raise())
    })?;
    run.first_error.get().cloned().map_or(Ok(()), Err)
}
