//! Connection strings mean what they mean in `psql`, and poolers work or are refused.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;

use pgbraid_sandbox::{Cluster, Daemon, Shutdown};
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use tempfile::TempDir;

use crate::support::pooler::{Mode, Pooler};
use crate::support::{Fixture, ledger};

const ITEM: &str = "CREATE TABLE item (id serial PRIMARY KEY, note text)";
/// Rows both smaller and larger than a TLS record.
const MORE: &str = "INSERT INTO item (note) SELECT repeat('x', n * n * 20) FROM generate_series(1, 60) n";
const PASSWORD: &str = "s3c:r@t word";
/// It is never looked up, since `hostaddr` comes with it.
const HOST: &str = "db.pgbraid.test";

/// Someone who connects as the role `braid`, with a home folder of their own.
struct User {
    f: Fixture,
    home: TempDir,
}

impl User {
    fn new() -> Self {
        let mut f = Fixture::new(ITEM);
        f.on_both(&format!("CREATE ROLE braid SUPERUSER LOGIN PASSWORD '{PASSWORD}'"));
        // So that the fixture looks for this password in all output.
        f.subscriber.source = f.source.login_as("braid", PASSWORD);
        Self { f, home: tempfile::tempdir().unwrap() }
    }

    fn servers(&self) -> [&Cluster; 2] {
        [self.f.source_server(), self.f.target_server()]
    }

    /// Restarts both servers, so that this line of `pg_hba.conf` is the role's only way in.
    fn admit_only(&self, rule: &str) {
        for server in self.servers() {
            let rules = format!("host all postgres 127.0.0.1/32 scram-sha-256\n{rule}\n");
            install(server, "hba_file", &rules);
            server.restart(Shutdown::Fast).unwrap();
        }
    }

    /// Gives both servers a certificate for [`HOST`], and makes them trust its authority.
    fn secure(&self, authority: &Authority) {
        for server in self.servers() {
            let [certificate, key] = authority.sign(HOST);
            install(server, "ssl_cert_file", &certificate);
            install(server, "ssl_key_file", &key);
            install(server, "ssl_ca_file", &authority.certificate);
            server.configure("ssl", "on").unwrap();
        }
    }

    /// Writes a private file, and returns its path.
    fn keep(&self, name: &str, contents: &str) -> String {
        let path = self.home.path().join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        path.display().to_string()
    }

    /// In `template`, `{side}`, `{folder}`, `{port}` and `{db}` stand for those of each side.
    fn fill(&self, template: &str) -> [String; 2] {
        let [source, target] = self.servers();
        [("source", source, &self.f.source), ("target", target, &self.f.target)].map(|(side, server, db)| {
            let text = template.replace("{side}", side).replace("{db}", &db.name);
            text.replace("{port}", &server.port().to_string())
                .replace("{folder}", &server.folder().display().to_string())
        })
    }

    #[track_caller]
    fn run(&self, template: &str, flags: &[&str], status: i32, phrases: &[&str]) -> String {
        let mut command = self.f.command(&[&["run", "--until-caught-up"], flags].concat());
        command.envs(["PGBRAID_SOURCE", "PGBRAID_TARGET"].into_iter().zip(self.fill(template)));
        command.env("HOME", self.home.path());
        self.f.expect_of(Daemon::spawn(command).unwrap(), status, phrases)
    }

    /// A new subscription does not keep trying what no server will accept.
    #[track_caller]
    fn assert_refused(&self, template: &str, cause: &str) -> String {
        self.run(template, &[], 1, &["cannot connect to the source", cause])
    }

    /// Copies the schema and some rows, and then streams more.
    #[track_caller]
    fn assert_replicates(&self, template: &str) {
        self.f.target.run("DROP TABLE item");
        for _ in 0..2 {
            self.f.source.run(MORE);
            self.run(template, &["--copy-schema", "--exit-on-error"], 0, &[]);
            self.f.assert_equal(&[]);
        }
    }
}

/// Points a setting of the server to a file with these contents.
fn install(server: &Cluster, setting: &str, contents: &str) {
    server.configure(setting, &server.install(setting, contents).unwrap().display().to_string()).unwrap();
}

struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

fn subject(name: &str) -> (CertificateParams, KeyPair) {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    (params, KeyPair::generate().unwrap())
}

impl Authority {
    fn new(name: &str) -> Self {
        let (mut params, key) = subject(name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        Self { certificate: params.self_signed(&key).unwrap().pem(), issuer: Issuer::new(params, key) }
    }

    /// A certificate for this name, and its key.
    fn sign(&self, name: &str) -> [String; 2] {
        let (params, key) = subject(name);
        [params.signed_by(&key, &self.issuer).unwrap().pem(), key.serialize_pem()]
    }
}

#[test]
fn scram_takes_the_password_from_a_uri_and_refuses_a_wrong_or_missing_one() {
    let user = User::new();
    let uri =
        |login: &str, options: &str| format!("postgresql://{login}@127.0.0.1:{{port}}/{{db}}?{options}");
    let login = "braid:s3c%3Ar%40t%20word";
    let said = user.assert_refused(&uri("braid:mistyped", ""), "password authentication failed");
    assert!(!said.contains("mistyped"), "{said}");
    user.assert_refused(&uri("braid", ""), "no password supplied");
    user.assert_refused(&uri(login, "require_auth=md5"), "authentication method requirement");
    user.assert_refused(&uri(login, "sslmode=require"), "SSL was required");
    user.assert_refused(&uri(login, "channel_binding=require"), "channel binding");
    user.assert_replicates(&uri(login, "require_auth=scram-sha-256"));
    // A string that was made for another replication client works too.
    user.run(&uri(login, "replication=database"), &[], 0, &[]);
}

#[test]
fn verify_full_refuses_another_host_name_and_another_authority() {
    let (user, authority) = (User::new(), Authority::new("ours"));
    user.secure(&authority);
    user.admit_only("hostssl all braid 127.0.0.1/32 scram-sha-256");
    let conninfo = |host: &str, trusted: &Authority| {
        format!(
            "host={host} hostaddr=127.0.0.1 port={{port}} dbname={{db}} user=braid password='{PASSWORD}' \
             sslmode=verify-full channel_binding=require sslrootcert={}",
            user.keep("root.crt", &trusted.certificate)
        )
    };
    user.assert_refused(&conninfo("other.pgbraid.test", &authority), "does not match host name");
    user.assert_refused(&conninfo(HOST, &Authority::new("theirs")), "certificate verify failed");
    user.assert_replicates(&conninfo(HOST, &authority));
}

#[test]
fn a_client_certificate_takes_the_place_of_a_password() {
    let (user, authority) = (User::new(), Authority::new("ours"));
    user.secure(&authority);
    user.admit_only("hostssl all braid 127.0.0.1/32 cert");
    let bare = "host=127.0.0.1 port={port} dbname={db} user=braid sslmode=require";
    let signed_for = |role: &str| {
        let [certificate, key] = authority.sign(role);
        format!("{bare} sslcert={} sslkey={}", user.keep("me.crt", &certificate), user.keep("me.key", &key))
    };
    user.assert_refused(bare, "requires a valid client certificate");
    user.assert_refused(&signed_for("someone"), "certificate authentication failed");
    let exposed = signed_for("braid");
    fs::set_permissions(user.home.path().join("me.key"), fs::Permissions::from_mode(0o644)).unwrap();
    user.assert_refused(&exposed, "has group or world access");
    user.assert_replicates(&signed_for("braid"));
}

#[test]
fn a_service_file_and_a_password_file_are_read() {
    let user = User::new();
    let services = user.fill("[{side}]\nhost=127.0.0.1\nport={port}\ndbname={db}\nuser=braid\n").concat();
    let passwords = user.fill(&format!("127.0.0.1:{{port}}:{{db}}:braid:{}\n", PASSWORD.replace(':', "\\:")));
    user.keep(".pgpass", &passwords.concat());
    // The file wins over pgbraid's own default, so a bad value shows.
    user.keep(".pg_service.conf", &services.replace("user=", "connect_timeout=soon\nuser="));
    user.assert_refused("service={side}", "\"soon\"");
    user.keep(".pg_service.conf", &services);
    let said = user.assert_refused("service=typo host=127.0.0.1 port={port}", "\"typo\" not found");
    assert_eq!(said.matches("typo").count(), 1, "{said}");
    user.assert_replicates("service={side}");
}

#[test]
fn unix_sockets_carry_the_copy_and_the_stream() {
    let user = User::new();
    for server in user.servers() {
        server.configure("unix_socket_directories", &server.folder().display().to_string()).unwrap();
    }
    user.admit_only("local all braid scram-sha-256");
    user.assert_replicates(&format!(
        "host={{folder}} port={{port}} dbname={{db}} user=braid password='{PASSWORD}'"
    ));
}

#[test]
fn a_listed_host_that_does_not_answer_delays_only_the_first_connection() {
    let mut f = Fixture::new(ITEM);
    let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    f.subscriber.target = f.target.among(&[silent.local_addr().unwrap().port(), f.target_server().port()]);
    f.source.run(MORE);
    let mut command = f.command(&["run", "--until-caught-up"]);
    command.env("PGCONNECT_TIMEOUT", "2");
    let log = f.expect_of(Daemon::spawn(command).unwrap(), 0, &[]);
    f.assert_equal(&[]);
    silent.set_nonblocking(true).unwrap();
    assert_eq!(silent.incoming().map_while(Result::ok).count(), 1, "{log}");
}

#[test]
fn a_transaction_pooler_is_refused_before_anything_is_changed() {
    let mut f = Fixture::new(ITEM);
    for mode in [Mode::Newest, Mode::Oldest] {
        let pooler = Pooler::before(f.target_server().port(), mode);
        f.subscriber.target = f.target.through(pooler.port());
        for command in ["run", "status"] {
            f.expect(&[command], 1, &["--target leads to a pooler", "session mode"]);
        }
    }
    assert!(f.slots().is_empty() && f.target.holds("SELECT to_regnamespace('pgbraid') IS NULL"));
}

#[test]
fn session_poolers_work() {
    let mut f = Fixture::new(ledger::SCHEMA);
    let [source, target] =
        [f.source_server(), f.target_server()].map(|server| Pooler::before(server.port(), Mode::Session));
    (f.subscriber.source, f.subscriber.target) =
        (f.source.through(source.port()), f.target.through(target.port()));
    f.follow(&[]);
    f.source.script("CALL transfers(1, 200)");
    f.settle();
    // A successor must find the walsender by its own process id, and not the pooler's.
    let recorded = f.target.rows("SELECT walsender FROM pgbraid.progress");
    assert_eq!(recorded, f.source.rows("SELECT active_pid FROM pg_replication_slots"));
}

#[test]
fn an_error_has_its_reason_whenever_the_file_descriptors_run_out() {
    let mut f = Fixture::new("CREATE TABLE t (id int PRIMARY KEY)");
    f.catch_up(&[]);
    for limit in [5, 6, 7, 9, 12, 15] {
        let run = f.command(&["run", "--exit-on-error"]);
        let mut shell = std::process::Command::new("/bin/sh");
        shell
            .args(["-c", &format!("ulimit -n {limit}; exec \"$@\""), "sh"])
            .arg(run.get_program())
            .args(run.get_args());
        shell.envs(run.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let daemon = pgbraid_sandbox::Daemon::spawn(shell).unwrap();
        f.until("an error", |_| ["warning: ", "error: "].iter().any(|level| daemon.log().contains(level)));
        let log = daemon.log();
        assert!(log.contains("Too many open files"), "with {limit}: {log}");
    }
}
