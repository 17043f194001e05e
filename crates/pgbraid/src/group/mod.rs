//! An active-active group: a subscription, here called a link, from every node to every other.
//!
//! Each node is looked after by itself. Its thread brings it into the group, keeps it, and runs the
//! links into it, and writes to no other node. So one process can serve all nodes, or each its own.

pub mod check;
mod facts;
pub mod faults;
mod join;
pub mod links;
mod maintenance;
mod record;
pub mod remove;
mod setup;
mod slots;
pub mod stamps;

use std::sync::{Mutex, PoisonError};

use pgbraid_core::Problem;
use pgbraid_core::group::{Record, link_name};
use pgbraid_pq::Interrupt;

use crate::apply::SharedState;
use crate::options::Options;
use crate::pg::{Db, Error, Kind, READ_TIMEOUT, Result, Server, Side};

/// It has no `Debug`, since the string may hold a password.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub conninfo: String,
}

pub struct Group {
    pub name: String,
    /// In order of their names.
    pub nodes: Vec<Node>,
}

impl Node {
    pub fn server(&self) -> Server {
        Server::node(self.conninfo.clone())
    }

    /// Names the node in an error.
    pub fn blame(&self, error: Error) -> Error {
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

    /// Connects, and reads the node's record. It refuses a database that is another node.
    pub fn visit(&self, node: &Node, interrupt: &Interrupt) -> Result<(Db, Option<Record>)> {
        let open = || {
            let mut db = node.server().connect(&format!("group {}", self.name), interrupt)?;
            db.connection.set_timeout(READ_TIMEOUT);
            match record::load(&mut db)? {
                Some(record) if (&record.group, &record.name) != (&self.name, &node.name) => {
                    let problem = Problem::new(format!(
                        "its database is node {} of group \"{}\"",
                        record.name, record.group
                    ));
                    Err(Kind::Refused
                        .because(problem.hint("Correct --node or --name. A database can be in one group.")))
                }
                record => Ok((db, record)),
            }
        };
        open().map_err(|error| node.blame(error))
    }
}

/// A group with what `group run` was asked.
pub struct GroupOptions {
    pub group: Group,
    /// What all links share. Its name and servers stand for none of them.
    pub options: Options,
}

impl GroupOptions {
    pub fn options(&self, from: &Node, to: &Node) -> Options {
        let source = Server::new(Side::Source, from.conninfo.clone());
        let target = Server::new(Side::Target, to.conninfo.clone());
        let known_slots = self.group.peers(to).map(|reader| self.group.link(to, reader)).collect();
        let mut options = Options { name: self.group.link(from, to), source, target, ..self.options.clone() };
        options.create.known_slots = known_slots;
        options
    }
}

/// What the threads of one `group run` share.
struct Run<'a> {
    mesh: &'a GroupOptions,
    /// The board of each link, by its name.
    boards: &'a [(String, SharedState)],
    stop: Interrupt,
    failure: Mutex<Option<Error>>,
}

impl Run<'_> {
    /// Runs `work` on a thread whose log lines have this label. Its error ends all threads.
    fn spawn<'scope>(
        &'scope self,
        scope: &'scope std::thread::Scope<'scope, '_>,
        label: String,
        work: impl FnOnce() -> Result<()> + Send + 'scope,
    ) -> Result<()> {
        let thread = std::thread::Builder::new().name(label.clone()).spawn_scoped(scope, move || {
            if let Some(error) = work().err().filter(|error| error.kind != Kind::Interrupted) {
                self.failure
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .get_or_insert(error.context(label));
                self.stop.raise();
            }
        });
        Ok(thread.map(drop)?)
    }
}

/// Looks after these nodes until `stop` is raised, or an error cannot be retried.
pub fn run(
    mesh: &GroupOptions,
    local: &[&Node],
    boards: &[(String, SharedState)],
    stop: &Interrupt,
) -> Result<()> {
    let run = &Run { mesh, boards, stop: stop.child(), failure: Mutex::default() };
    std::thread::scope(|scope| {
        let started = local.iter().try_for_each(|&node| {
            run.spawn(scope, format!("node {}", node.name), move || {
                setup::admit(mesh, node, &run.stop)?;
                maintenance::keep(run, node, scope)
            })
        });
        started.inspect_err(|_| run.stop.raise())
    })?;
    run.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
}
