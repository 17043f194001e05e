//! An upgrade and its rollback through PgBouncer, with the recipe in the docs. No client sees an error.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::*;
use crate::clone::uncloned;
use crate::follow_schema::assert_alike;
use crate::support::{Background, ledger, until};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const PASSWORD: &str = "app-s3cret";
const NOBODY: u32 = 65534;

struct PgBouncer {
    folder: tempfile::TempDir,
    port: u16,
    _process: Daemon,
}

impl PgBouncer {
    /// Serves the source's database. `next.ini` is for the target's.
    fn start(f: &Fixture) -> Self {
        let program = pgbraid_sandbox::run(&mut Command::new(format!("{ROOT}/scripts/pgbouncer"))).unwrap();
        let folder =
            tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o755)).tempdir().unwrap();
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let settings = format!(
            "[databases]\n%include shop.ini\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\npool_mode = transaction\n\
             auth_type = scram-sha-256\nauth_file = users\nadmin_users = app\nignore_startup_parameters = options\n"
        );
        fs::write(folder.path().join("pgbouncer.ini"), settings).unwrap();
        fs::write(folder.path().join("users"), format!("\"app\" \"{PASSWORD}\"\n")).unwrap();
        fs::write(folder.path().join("shop.ini"), route(f.source_server().port())).unwrap();
        let mut command = Command::new(program.trim());
        command.arg("pgbouncer.ini").current_dir(&folder);
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        Self { port, _process: Daemon::spawn(command).unwrap(), folder }
    }

    /// Runs the recipe, with these flags added.
    fn cut_over(&self, f: &mut Fixture, to: u16, flags: &str) {
        fs::write(self.folder.path().join("shop-new.ini"), route(to)).unwrap();
        let page = fs::read_to_string(format!("{ROOT}/docs/cutover.md")).unwrap();
        let recipe = page
            .split("```")
            .find(|block| block.contains("PAUSE shop"))
            .unwrap()
            .trim_start_matches("sh")
            .trim();
        let recipe = recipe.replacen("pgbraid cutover", &format!("\"$0\" cutover --name sub {flags}"), 1);
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &recipe]).arg(&f.subscriber.program).current_dir(&self.folder);
        shell.envs(f.command(&["cutover"]).get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.env("PATH", format!("{}:/bin:/usr/bin", f.target.installation.bin.display()));
        shell.env(
            "POOLER",
            format!("host=127.0.0.1 port={} dbname=pgbouncer user=app password={PASSWORD}", self.port),
        );
        f.expect_of(Daemon::spawn(shell).unwrap(), 0, &["The target has taken over"]);
        f.await_exit(0, &["is cut over"]);
    }
}

fn route(port: u16) -> String {
    format!("shop = host=127.0.0.1 port={port} dbname=shop\n")
}

#[test]
fn an_upgrade_and_its_rollback_under_load_and_migrations_show_no_error_and_lose_no_commit() {
    let mut f = uncloned("", &format!(
        "CREATE ROLE app LOGIN PASSWORD '{PASSWORD}'; ALTER DATABASE shop OWNER TO app; GRANT CREATE ON SCHEMA public TO app; SET ROLE app;
         {} CREATE TABLE receipt (file oid); CREATE UNLOGGED TABLE hit (n serial);",
        ledger::SCHEMA
    ));
    let (old, new) = (f.source_server().port(), f.target_server().port());
    let pooler = PgBouncer::start(&f);
    let app = Db::from(f.source.login_as("app", PASSWORD).through(pooler.port));
    until("PgBouncer to listen", || app.attempt("SELECT").is_ok());
    let commits = Arc::new(AtomicU64::new(0));
    let clients = Background::repeat((1..=2).map(|clerk| {
        let (app, commits) = (app.clone(), Arc::clone(&commits));
        move || {
            app.run(&format!(
                "SELECT pg_sleep(0.01), transfer({clerk}); INSERT INTO receipt VALUES (lo_from_bytea(0, 'paid')); INSERT INTO hit DEFAULT VALUES"
            ));
            commits.fetch_add(1, Ordering::Relaxed);
            true
        }
    }));
    let migrate = |sql: &str| {
        app.run(sql);
        clients.await_more(10);
    };
    f.start_clone(&[]);
    f.wait();
    migrate("ALTER TABLE entry ADD token uuid DEFAULT gen_random_uuid()");
    migrate("CREATE INDEX CONCURRENTLY ON entry (payer)");
    pooler.cut_over(&mut f, new, "--reverse");

    let mut back = way_back(&f);
    migrate("ALTER TABLE account ADD opened timestamptz DEFAULT now()");
    migrate("CREATE TABLE top AS SELECT id FROM account ORDER BY random() LIMIT 3");
    pooler.cut_over(&mut back, old, "--reverse");

    let mut again = way_back(&back);
    clients.await_more(10);
    drop(clients);
    again.wait();
    assert_alike(&f);
    let counts = ["entry", "hit", "receipt WHERE lo_get(file) = 'paid'"].map(|rows| f.source.count(rows));
    assert_eq!(counts, [commits.load(Ordering::Relaxed); 3]);
}
