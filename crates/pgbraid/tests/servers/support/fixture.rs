//! A source, a target and the subscription between them.

use std::collections::HashMap;
use std::io::Write;
use std::process::Command;
use std::rc::Rc;

use pgbraid_sandbox::{Cluster, Daemon, Outcome, Shutdown, Subscriber, require_equal};

use super::pool::Lease;
use super::{Db, assert_says, hints, until};

/// The figures in a daemon's last line, by name.
pub type Counters = HashMap<String, u64>;

/// Every output of pgbraid that the fixture reads is checked for passwords, and for commands that cannot be pasted.
pub struct Fixture {
    daemon: Option<Daemon>,
    /// The test's own sessions, as the superuser.
    pub source: Db,
    pub target: Db,
    /// Where pgbraid connects, as whom, and the subscription's name: at first `sub`.
    pub subscriber: Subscriber,
    /// Given to every `run` and `check`.
    pub flags: Vec<String>,
    lease: Rc<Lease>,
}

impl Fixture {
    /// Two databases with this schema, and a publication `pub` of all tables for `run` to follow.
    #[track_caller]
    pub fn new(schema: &str) -> Self {
        let mut fixture = Self::unpublished(schema);
        fixture.publish("FOR ALL TABLES");
        fixture
    }

    /// Two databases with this schema. Left like this, `run` makes its own publication.
    #[track_caller]
    pub fn unpublished(schema: &str) -> Self {
        let fixture = Self::with_databases("", "");
        fixture.on_both(schema);
        fixture
    }

    /// Two empty databases, with these options of `CREATE DATABASE`.
    #[track_caller]
    pub fn with_databases(source: &str, target: &str) -> Self {
        let lease = Rc::new(Lease::take());
        let [source, target] =
            [(0, source), (1, target)].map(|(side, options)| lease.servers()[side].create_database(options));
        Self::between(lease, source.unwrap().into(), target.unwrap().into(), "sub")
    }

    /// A source database of this name, with these options of `CREATE DATABASE`. The target's server has no database yet.
    #[track_caller]
    pub fn without_target(name: &str, options: &str) -> Self {
        let lease = Rc::new(Lease::take());
        lease.servers()[0].admin().run(&format!("CREATE DATABASE {name} {options}")).unwrap();
        let [source, target] = lease.servers().each_ref().map(|server| server.database(name).into());
        Self::between(lease, source, target, "sub")
    }

    /// Another subscription on the same servers, with the same flags.
    pub fn another(&self, name: &str, source: &Db, target: &Db) -> Self {
        let mut other = Self::between(Rc::clone(&self.lease), source.clone(), target.clone(), name);
        other.flags.clone_from(&self.flags);
        other
    }

    fn between(lease: Rc<Lease>, source: Db, target: Db, name: &str) -> Self {
        let subscriber = Subscriber {
            program: env!("CARGO_BIN_EXE_pgbraid").into(),
            source: (*source).clone(),
            target: (*target).clone(),
            name: name.into(),
        };
        Self { daemon: None, source, target, subscriber, flags: Vec::new(), lease }
    }

    /// Creates the publication `pub` for `run` to follow. `what` follows its name.
    #[track_caller]
    pub fn publish(&mut self, what: &str) {
        self.source.run(&format!("CREATE PUBLICATION pub {what}"));
        self.flags.push("--publication=pub".into());
    }

    #[track_caller]
    pub fn on_both(&self, sql: &str) {
        self.source.run(sql);
        self.target.run(sql);
    }

    /// No other test uses this server. The test must leave it running.
    pub fn source_server(&self) -> &Cluster {
        &self.lease.servers()[0]
    }

    pub fn target_server(&self) -> &Cluster {
        &self.lease.servers()[1]
    }

    #[track_caller]
    pub fn crash_source(&self) {
        self.source_server().restart(Shutdown::Immediate).unwrap();
    }

    #[track_caller]
    pub fn crash_target(&self) {
        self.target_server().restart(Shutdown::Immediate).unwrap();
    }

    /// A command line of the subscription. `arguments` start with the verb.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.subscriber.command(arguments);
        if matches!(arguments[0], "run" | "check") {
            command.args(&self.flags);
        }
        command
    }

    /// Runs a command that must exit with this status and print these phrases. Returns what it printed.
    #[track_caller]
    pub fn expect(&self, arguments: &[&str], status: i32, phrases: &[&str]) -> String {
        self.expect_of(Daemon::spawn(self.command(arguments)).unwrap(), status, phrases)
    }

    /// Like [`Self::expect`], for the command that `text` suggests. It must succeed.
    #[track_caller]
    pub fn paste(&self, text: &str, start: &str, more: &str) -> String {
        let mut passwords = tempfile::NamedTempFile::new().unwrap();
        for server in self.lease.servers() {
            writeln!(passwords, "*:{}:*:*:{}", server.port(), server.admin().password()).unwrap();
        }
        let mut command = hints::pasted(&self.command(&["status"]), text, start, more);
        command.env("PGPASSFILE", passwords.path());
        self.expect_of(Daemon::spawn(command).unwrap(), 0, &[])
    }

    /// Starts the daemon with the command that `text` suggests.
    #[track_caller]
    pub fn start_pasted(&mut self, text: &str, start: &str) {
        self.adopt(Daemon::spawn(hints::pasted(&self.command(&["status"]), text, start, "")).unwrap());
    }

    /// Takes a running command as the subscription's daemon.
    #[track_caller]
    pub fn adopt(&mut self, daemon: Daemon) {
        assert!(self.daemon.replace(daemon).is_none(), "the daemon is running already");
    }

    /// `pgbraid wait` must time out and say why. On a busy machine, a short timeout can end before it has found out.
    #[track_caller]
    pub fn expect_wait_timeout(&self, phrases: &[&str]) -> String {
        let wait = |milliseconds| self.expect(&["wait", &format!("--timeout={milliseconds}ms")], 5, &[]);
        let explains = |text: &String| phrases.iter().all(|phrase| text.contains(phrase));
        let text = [200, 2000].into_iter().map(wait).find(explains).unwrap_or_else(|| wait(10_000));
        assert_says(&text, phrases);
        text
    }

    /// Like [`Self::expect`], for a command that is already running.
    #[track_caller]
    pub fn expect_of(&self, running: Daemon, status: i32, phrases: &[&str]) -> String {
        let Outcome { status: found, text } = running.finish().unwrap();
        assert_eq!(found, Some(status), "pgbraid printed:\n{text}");
        self.assert_sound(&text);
        assert_says(&text, phrases);
        text
    }

    #[track_caller]
    fn assert_sound(&self, text: &str) {
        for side in [&self.subscriber.source, &self.subscriber.target] {
            assert!(!text.contains(side.password()), "a password was printed:\n{text}");
        }
        hints::assert_valid_commands(text);
    }

    /// Runs `run --until-caught-up`, which creates the subscription if it is new.
    #[track_caller]
    pub fn catch_up(&self, flags: &[&str]) -> Counters {
        counters(&self.expect(&[&["run", "--until-caught-up", "--exit-on-error"], flags].concat(), 0, &[]))
    }

    /// Starts the daemon, and waits for nothing.
    #[track_caller]
    pub fn start(&mut self, flags: &[&str]) {
        assert!(self.daemon.is_none(), "the daemon is running already");
        self.daemon = Some(Daemon::spawn(self.command(&[&["run"], flags].concat())).unwrap());
    }

    /// Starts the daemon as `pgbraid clone`, and waits for nothing.
    #[track_caller]
    pub fn start_clone(&mut self, flags: &[&str]) {
        assert!(self.daemon.is_none(), "the daemon is running already");
        self.daemon = Some(Daemon::spawn(self.command(&[&["clone"], flags].concat())).unwrap());
    }

    /// Starts the daemon, and waits until it has caught up.
    #[track_caller]
    pub fn follow(&mut self, flags: &[&str]) {
        self.start(flags);
        self.wait();
    }

    #[track_caller]
    pub fn daemon(&self) -> &Daemon {
        self.daemon.as_ref().expect("the daemon was started")
    }

    /// Ends the daemon with SIGTERM.
    #[track_caller]
    pub fn stop(&mut self) -> Counters {
        self.daemon().signal(rustix::process::Signal::TERM).unwrap();
        counters(&self.await_exit(0, &[]))
    }

    /// Ends the daemon with SIGKILL.
    #[track_caller]
    pub fn kill(&mut self) {
        self.assert_running();
        self.assert_sound(&self.log());
        self.daemon = None;
    }

    /// Waits for the daemon to exit with this status and these phrases in its log, which is returned.
    #[track_caller]
    pub fn await_exit(&mut self, status: i32, phrases: &[&str]) -> String {
        let daemon = self.daemon.take().expect("the daemon was started");
        self.expect_of(daemon, status, phrases)
    }

    fn assert_running(&mut self) {
        let has_exited = self.daemon.as_mut().is_some_and(|daemon| daemon.has_exited().unwrap());
        assert!(!has_exited, "the daemon has exited");
    }

    /// Waits for a condition, during which the daemon must stay up.
    #[track_caller]
    pub fn until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        until(what, || {
            self.assert_running();
            holds(self)
        });
    }

    /// What the daemon has printed since it started.
    #[track_caller]
    pub fn log(&self) -> String {
        self.daemon().log()
    }

    /// Waits for the daemon to print a phrase, and returns its log.
    #[track_caller]
    pub fn await_log(&mut self, phrase: &str) -> String {
        self.until(&format!("{phrase:?} in the log"), |fixture| fixture.log().contains(phrase));
        self.log()
    }

    /// Waits until the state holds an error with this phrase. Returns the commit LSN, if any, and the error.
    #[track_caller]
    pub fn await_blocked(&mut self, phrase: &str) -> (String, String) {
        let sql = format!(
            "SELECT commit_lsn, error FROM pgbraid.blocked WHERE subscription = '{}'",
            self.subscriber.name
        );
        let mut found = None;
        self.until(&format!("an error with {phrase:?}"), |fixture| {
            found = fixture.target.attempt(&sql).into_iter().flatten().find(|row| row.contains(phrase));
            found.is_some()
        });
        let row = found.unwrap_or_default();
        row.split_once('|').map(|(lsn, error)| (lsn.into(), error.into())).expect("it has two columns")
    }

    /// Runs `pgbraid wait`.
    #[track_caller]
    pub fn wait(&mut self) {
        let mut wait = Daemon::spawn(self.command(&["wait"])).unwrap();
        self.until("pgbraid wait to return", |_| wait.has_exited().unwrap());
        self.expect_of(wait, 0, &[]);
    }

    /// Waits until the daemon has caught up, and compares every table.
    #[track_caller]
    pub fn settle(&mut self) {
        self.wait();
        self.assert_equal(&[]);
    }

    /// Compares every table of the source but those named.
    #[track_caller]
    pub fn assert_equal(&self, but: &[&str]) {
        require_equal(&self.source, &self.target, but).unwrap();
    }

    /// Compares the answers to a query, which must have some.
    #[track_caller]
    pub fn assert_same(&self, sql: &str) {
        let expected = self.source.rows(sql);
        assert!(!expected.is_empty(), "the source has no rows for {sql}");
        assert_eq!(self.target.rows(sql), expected, "the target (left) differs from the source in {sql}");
    }

    /// The names of the slots on the source's server.
    #[track_caller]
    pub fn slots(&self) -> Vec<String> {
        self.source.rows("SELECT slot_name FROM pg_replication_slots ORDER BY 1")
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if let Some(daemon) = self.daemon.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("the log of subscription {}:\n{}", self.subscriber.name, daemon.log());
        }
    }
}

#[track_caller]
pub fn counters(log: &str) -> Counters {
    let Some((_, figures)) = log.lines().rev().find_map(|line| line.split_once(" stopped ")) else {
        panic!("the daemon did not print its counters:\n{log}");
    };
    let figures = figures.split(' ').filter_map(|figure| figure.split_once('='));
    figures.filter_map(|(name, value)| Some((name.into(), value.parse().ok()?))).collect()
}
