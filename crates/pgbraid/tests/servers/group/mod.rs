//! Active-active groups. They need PostgreSQL 16, so most tests use the newest version that is installed.

mod alter;
mod backlog;
mod causal;
mod conflicts;
mod drift;
mod lifecycle;
mod migration;
mod origins;
mod seeded;
mod tables;

use std::ops::Index;
use std::process::Command;

use pgbraid_sandbox::{Cluster, Daemon, Installation, Outcome, require_equal};

use crate::support::{Db, assert_says, hints, until};

const NAMES: [&str; 3] = ["a", "b", "c"];

/// `pad` is stored out of line, so an update that leaves it alone does not send it.
const ITEM: &str = "
    CREATE TABLE item (id int PRIMARY KEY, note text, pad text);
    ALTER TABLE item ALTER pad SET STORAGE EXTERNAL, REPLICA IDENTITY FULL";

fn server(settings: &[(&str, &str)]) -> Cluster {
    server_of(&Installation::find(None).unwrap(), settings)
}

fn server_of(installation: &Installation, settings: &[(&str, &str)]) -> Cluster {
    let usual = [
        ("fsync", "off"),
        ("autovacuum", "off"),
        ("shared_buffers", "32MB"),
        ("track_commit_timestamp", "on"),
    ];
    let origins = (installation.version >= 18).then_some(("max_active_replication_origins", "40"));
    let cluster = Cluster::new(installation, &[&usual[..], origins.as_slice(), settings].concat()).unwrap();
    let admin = cluster.admin();
    admin
        .run(&format!("SET scram_iterations = 1; ALTER ROLE postgres PASSWORD '{}'", admin.password()))
        .unwrap();
    cluster
}

/// Nodes named a, b and c, each with a publication `pub`.
struct Nodes {
    daemons: Vec<Daemon>,
    all: Vec<Db>,
    /// How many of the nodes the commands name.
    listed: usize,
    servers: Vec<Cluster>,
}

impl Index<usize> for Nodes {
    type Output = Db;

    fn index(&self, at: usize) -> &Db {
        &self.all[at]
    }
}

impl Nodes {
    /// Databases of one server.
    fn new(count: usize, schema: &str) -> Self {
        Self::on(vec![server(&[])], count, schema)
    }

    fn on(servers: Vec<Cluster>, count: usize, schema: &str) -> Self {
        let create = |at: usize| Db::from(servers[at % servers.len()].create_database("").unwrap());
        let nodes =
            Self { daemons: Vec::new(), all: (0..count).map(create).collect(), listed: count, servers };
        nodes.on_all(&format!("{schema}; CREATE PUBLICATION pub FOR TABLES IN SCHEMA public"));
        nodes
    }

    #[track_caller]
    fn on_all(&self, sql: &str) {
        self.all.iter().for_each(|node| node.run(sql));
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pgbraid"));
        command.arg("group").args(arguments);
        for (name, node) in NAMES.iter().zip(&self.all).take(self.listed) {
            command.arg(format!("--node={name}={}", node.conninfo()));
        }
        command.args(matches!(arguments[0], "run" | "check").then_some("--publication=pub"));
        command
    }

    #[track_caller]
    fn finish(&self, command: Command, status: i32, phrases: &[&str]) -> String {
        let Outcome { status: found, text } = Daemon::spawn(command).unwrap().finish().unwrap();
        assert_eq!(found, Some(status), "pgbraid printed:\n{text}");
        assert!(
            self.all.iter().all(|node| !text.contains(node.password())),
            "a password was printed:\n{text}"
        );
        hints::assert_valid_commands(&text);
        assert_says(&text, phrases);
        text
    }

    #[track_caller]
    fn expect(&self, arguments: &[&str], status: i32, phrases: &[&str]) -> String {
        self.finish(self.command(arguments), status, phrases)
    }

    /// The command that `text` suggests, for nodes on one server.
    #[track_caller]
    fn pasted(&self, text: &str, start: &str, more: &str) -> Command {
        let mut command = hints::pasted(&self.command(&["status"]), text, start, more);
        command.env("PGPASSWORD", self[0].password());
        command
    }

    /// Runs a command for one subscription on the link between two nodes.
    #[track_caller]
    fn on_link(
        &self,
        (from, to): (usize, usize),
        arguments: &[&str],
        status: i32,
        phrases: &[&str],
    ) -> String {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pgbraid"));
        command.args(arguments).arg(format!("--name=pgbraid_{}_to_{}", NAMES[from], NAMES[to]));
        command.args(["--source", &self[from].conninfo(), "--target", &self[to].conninfo()]);
        self.finish(command, status, phrases)
    }

    fn start(&mut self, flags: &[&str]) {
        self.daemons.push(Daemon::spawn(self.command(&[&["run", "--writers=2"], flags].concat())).unwrap());
    }

    #[track_caller]
    fn follow(&mut self) {
        self.start(&[]);
        self.wait();
    }

    /// Waits until `group status` says this.
    #[track_caller]
    fn await_status(&self, phrase: &str) -> String {
        let mut status = String::new();
        until(&format!("{phrase:?} in the status"), || {
            status = self.expect(&["status"], 0, &[]);
            status.contains(phrase)
        });
        status
    }

    fn kill(&mut self) {
        self.daemons.clear();
    }

    #[track_caller]
    fn wait(&self) {
        self.expect(&["wait", "--timeout=50"], 0, &[]);
    }

    #[track_caller]
    fn await_log(&self, phrase: &str) -> String {
        let log = || self.daemons.iter().map(Daemon::log).collect::<String>();
        until(&format!("{phrase:?} in the log"), || log().contains(phrase));
        log()
    }

    /// Waits for every link, and compares every table but the one that each node keeps for itself.
    #[track_caller]
    fn settle(&self) {
        self.wait();
        self.all[1..self.listed]
            .iter()
            .for_each(|node| require_equal(&self[0], node, &["model.journal"]).unwrap());
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.daemons.iter().for_each(|daemon| eprintln!("the log of a group run:\n{}", daemon.log()));
        }
    }
}

/// The name of the table that holds a table's stamps.
#[track_caller]
fn stamps(node: &Db, table: &str) -> String {
    node.value(&format!("SELECT 'pgbraid.stamp_' || '{table}'::regclass::oid"))
}
