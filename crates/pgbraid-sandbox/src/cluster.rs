//! Creates, starts and stops one temporary server.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Database, Error, Installation, Result, run};

/// The user and group `nobody`, under which a server runs when we are root.
const NOBODY: u32 = 65534;

const SETTINGS: [(&str, &str); 9] = [
    ("listen_addresses", "127.0.0.1"),
    ("unix_socket_directories", ""),
    ("wal_level", "logical"),
    ("max_connections", "200"),
    ("max_prepared_transactions", "20"),
    ("max_replication_slots", "40"),
    ("max_wal_senders", "20"),
    ("max_wal_size", "20GB"),
    ("checkpoint_timeout", "30min"),
];

/// A shell script that stops and removes the server when its input closes. That happens even if this process is killed.
const CLEANUP_SCRIPT: &str =
    r#"trap '' INT TERM HUP; read -r _; "$1" -D "$2/data" -m immediate stop; cd /; rm -rf "$2""#;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shutdown {
    Fast,
    /// Like a crash.
    Immediate,
}

/// A server that is removed when this is dropped.
#[derive(Debug)]
pub struct Cluster {
    pub installation: Installation,
    folder: PathBuf,
    port: u16,
    password: String,
    databases: AtomicU32,
    cleanup: Child,
}

impl Cluster {
    /// Creates a server with these settings, and starts it.
    pub fn new(installation: &Installation, settings: &[(&str, &str)]) -> Result<Self> {
        let cluster = Self::without_data(installation, format!("{:032x}", fastrand::u128(..)))?;
        let password_file = cluster.folder.join("password");
        fs::write(&password_file, &cluster.password)?;
        let mut initdb = cluster.command("initdb");
        initdb.args(["--auth=scram-sha-256", "--username=postgres", "--encoding=UTF8", "--locale=C"]);
        run(initdb.args(["--no-sync", "--pwfile"]).arg(password_file))?;
        cluster.append_settings(&[&SETTINGS[..], settings].concat())?;
        cluster.start().map(|()| cluster)
    }

    /// Starts a streaming standby of this server.
    pub fn standby(&self) -> Result<Self> {
        let standby = Self::without_data(&self.installation, self.password.clone())?;
        let mut backup = standby.command("pg_basebackup");
        backup.args(["--write-recovery-conf", "--checkpoint=fast", "--no-sync"]);
        run(backup.args(["--dbname", &self.admin().conninfo()]))?;
        standby.append_settings(&[("hot_standby_feedback", "on")])?;
        standby.start().map(|()| standby)
    }

    fn without_data(installation: &Installation, password: String) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let temporary = tempfile::Builder::new()
            .prefix("pgbraid-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir()?;
        let mut cleanup = Command::new("sh");
        cleanup
            .args(["-c", CLEANUP_SCRIPT, "pgbraid-janitor"])
            .arg(installation.bin.join("pg_ctl"))
            .arg(temporary.path());
        give_to_server_user(temporary.path())?;
        as_server_user(&mut cleanup, temporary.path()).process_group(0);
        let cleanup = cleanup.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let (installation, folder) = (installation.clone(), temporary.keep());
        Ok(Self { installation, folder, port, password, databases: AtomicU32::new(0), cleanup })
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.installation.command(program);
        as_server_user(&mut command, &self.folder).arg("-D").arg(self.folder.join("data"));
        command
    }

    fn append_settings(&self, settings: &[(&str, &str)]) -> Result {
        let mut file = fs::OpenOptions::new().append(true).open(self.folder.join("data/postgresql.conf"))?;
        settings.iter().try_for_each(|(name, value)| writeln!(file, "{name} = '{value}'"))?;
        Ok(writeln!(file, "port = {}", self.port)?)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Writes a file that only the server may read into the server's folder, and returns the path.
    pub fn install(&self, name: &str, contents: &str) -> Result<PathBuf> {
        let path = self.folder.join(name);
        fs::write(&path, contents)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        give_to_server_user(&path).map(|()| path)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn start(&self) -> Result {
        self.start_with(&[])
    }

    pub fn start_with(&self, environment: &[(&str, &Path)]) -> Result {
        let start =
            || run(self.command("pg_ctl").args(["-l", "log", "start"]).envs(environment.iter().copied()));
        // PostgreSQL's bug 17731: if an unlogged table's files were made and removed since the last checkpoint, crash
        // recovery can fail once. The second start succeeds.
        let has_met_bug = || self.log().lines().rev().take(20).any(|line| line.ends_with(": File exists"));
        let started = start().or_else(|error| if has_met_bug() { start() } else { Err(error) });
        started.map(drop).map_err(|error| Error(format!("{error}\n{}", self.log())))
    }

    pub fn stop(&self, how: Shutdown) -> Result {
        let mode = if how == Shutdown::Fast { "fast" } else { "immediate" };
        run(self.command("pg_ctl").args(["-m", mode, "stop"])).map(drop)
    }

    pub fn restart(&self, how: Shutdown) -> Result {
        self.stop(how).and_then(|()| self.start())
    }

    pub fn promote(&self) -> Result {
        run(self.command("pg_ctl").arg("promote")).map(drop)
    }

    /// Changes a setting that needs no restart.
    pub fn configure(&self, name: &str, value: &str) -> Result {
        self.admin().script(&format!("ALTER SYSTEM SET {name} = '{value}'; SELECT pg_reload_conf();"))
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join("log")).unwrap_or_default()).into_owned()
    }

    pub fn admin(&self) -> Database {
        self.database("postgres")
    }

    /// An existing database, as the superuser.
    pub fn database(&self, name: &str) -> Database {
        Database::new(&self.installation, &[self.port], name, &self.password)
    }

    /// A new database. `options` follow its name in `CREATE DATABASE`.
    pub fn create_database(&self, options: &str) -> Result<Database> {
        let name = format!("db{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.admin().run(&format!("CREATE DATABASE {name} {options}"))?;
        Ok(self.database(&name))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // `wait` first closes the script's input.
        self.cleanup.wait().ok();
        // If only root may write to the temporary directory, the script can empty our folder but not remove it.
        fs::remove_dir(&self.folder).ok();
    }
}

fn give_to_server_user(path: &Path) -> Result {
    let owner = rustix::process::geteuid().is_root().then_some(NOBODY);
    Ok(std::os::unix::fs::chown(path, owner, owner)?)
}

fn as_server_user<'a>(command: &'a mut Command, folder: &Path) -> &'a mut Command {
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(folder)
}
