//! `/metrics`, `/healthz`, and the example rules and dashboard that rely on them.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;

use pgbraid_sandbox::{Daemon, Shutdown};
use regex_lite::Regex;

use crate::streams::rows;
use crate::support::{Fixture, assert_says, until};

const ITEM: &str = "CREATE TABLE item (id int PRIMARY KEY, note text)";

/// Values by name. A state's name is followed by its label, as in `pgbraid_state{state="blocked"}`.
type Samples = BTreeMap<String, f64>;

pub struct Endpoint(SocketAddr);

impl Endpoint {
    /// Where a daemon's log says that it serves.
    pub fn of(daemon: &Daemon) -> Self {
        let announcement = Regex::new(r"serving metrics on http://(\S+)/metrics").unwrap();
        until("the address in the log", || announcement.is_match(&daemon.log()));
        let address: SocketAddr = announcement.captures(&daemon.log()).unwrap()[1].parse().unwrap();
        assert_eq!(address.ip(), Ipv4Addr::LOCALHOST);
        Self(address)
    }

    fn send(&self, request: &str) -> TcpStream {
        let mut server = TcpStream::connect(self.0).unwrap();
        server.write_all(request.as_bytes()).unwrap();
        server
    }

    /// The status and the body.
    fn ask(&self, method: &str, path: &str) -> (u16, String) {
        let mut answer = String::new();
        let request = format!("{method} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
        self.send(&request).read_to_string(&mut answer).unwrap();
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        assert_says(head, &["Content-Type: text/plain; version=0.0.4"]);
        assert!(method == "HEAD" || head.contains(&format!("Content-Length: {}\r\n", body.len())), "{head}");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
    }

    #[track_caller]
    pub fn await_health(&self, status: u16, state: &str) -> Samples {
        let wanted = (status, format!("{state}\n"));
        until(&format!("/healthz to say {state}"), || self.ask("GET", "/healthz") == wanted);
        self.await_samples("the same state", |now| now[&format!("pgbraid_state{{state=\"{state}\"}}")] == 1.0)
    }

    #[track_caller]
    fn await_samples(&self, what: &str, holds: impl Fn(&Samples) -> bool) -> Samples {
        let mut samples = Samples::new();
        until(what, || {
            let (status, text) = self.ask("GET", "/metrics");
            assert_eq!(status, 200, "{text}");
            samples = parse(&text);
            holds(&samples)
        });
        samples
    }
}

/// Fails unless the text keeps to Prometheus's format and its conventions for names.
fn parse(text: &str) -> Samples {
    let sample = Regex::new(
        r#"^(pgbraid(?:_[a-z]+)+)\{(?:(state="\w+"|pid="\d+",query="[^"]*"),)?subscription="sub"\} (\S+)$"#,
    )
    .unwrap();
    let mut samples = Samples::new();
    for line in text.lines().filter(|line| !line.starts_with("# HELP ") && !line.starts_with("# TYPE ")) {
        let parts = sample.captures(line).unwrap_or_else(|| panic!("{line:?} is no sample"));
        let name = &parts[1];
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        assert_says(text, &[&format!("# HELP {name} "), &format!("# TYPE {name} {kind}\n")]);
        assert!(
            !["_count", "_sum", "_bucket", "_ms", "_kb", "_mb"].iter().any(|end| name.ends_with(end)),
            "{name}"
        );
        let key = parts.get(2).map_or(name.into(), |label| format!("{name}{{{}}}", label.as_str()));
        assert!(samples.insert(key, parts[3].parse().unwrap()).is_none(), "{line} is there twice");
    }
    let states = samples.iter().filter(|(key, _)| key.starts_with("pgbraid_state{"));
    assert_eq!(states.map(|(_, value)| value).sum::<f64>(), 1.0, "{text}");
    samples
}

fn serving() -> (Fixture, Endpoint) {
    let mut f = Fixture::new(ITEM);
    f.follow(&["--metrics=0"]);
    let endpoint = Endpoint::of(f.daemon());
    endpoint.await_samples("a look at the source", |now| now.contains_key("pgbraid_retained_wal_bytes"));
    (f, endpoint)
}

#[test]
fn counters_lag_and_health_follow_a_block_and_its_end() {
    let (mut f, endpoint) = serving();
    assert_eq!(endpoint.await_health(200, "streaming")["pgbraid_changes_total"], 0.0);
    f.source.run(&rows(1, 7));
    let applied = endpoint.await_samples("the changes to count", |now| now["pgbraid_changes_total"] == 7.0);
    assert!(applied["pgbraid_received_bytes_total"] > 7.0 * 32.0, "{applied:?}");
    assert_eq!([applied["pgbraid_writers"], applied["pgbraid_tables"]], [4.0, 1.0]);

    f.target.run(&rows(8, 8));
    f.source.run(&rows(8, 8));
    endpoint.await_health(503, "blocked");
    endpoint.await_samples("lag", |now| now["pgbraid_lag_seconds"] > 0.5 && now["pgbraid_lag_bytes"] > 0.0);
    f.target.run("DELETE FROM item WHERE id = 8");
    f.settle();
    endpoint.await_health(200, "streaming");
    endpoint.await_samples("no lag, and counters that outlast the stream", |now| {
        now["pgbraid_lag_seconds"] + now["pgbraid_lag_bytes"] == 0.0 && now["pgbraid_changes_total"] >= 8.0
    });
}

#[test]
fn a_table_counts_as_drifted_until_its_remedy_has_run() {
    let (f, endpoint) = serving();
    assert_eq!(endpoint.await_health(200, "streaming")["pgbraid_drifted_tables"], 0.0);
    for (db, tables) in [(&f.source, 1.0), (&f.target, 0.0)] {
        db.run("ALTER TABLE item RENAME note TO remark");
        endpoint.await_samples("the drift to count", |now| now["pgbraid_drifted_tables"] == tables);
    }
}

#[test]
fn a_standby_is_healthy_and_has_no_lag_until_the_target_is_lost() {
    let (f, owner) = serving();
    let second = Daemon::spawn(f.command(&["run", "--metrics=0"])).unwrap();
    let standby = Endpoint::of(&second);
    assert!(!standby.await_health(200, "standby").contains_key("pgbraid_lag_seconds"));

    f.target_server().stop(Shutdown::Immediate).unwrap();
    standby.await_health(503, "blocked");
    owner.await_health(503, "blocked");
    owner.await_samples("lag to grow unseen", |now| now["pgbraid_lag_seconds"] > 2.0);
    f.target_server().start().unwrap();
    until("one to stream and one to stand by", || {
        let mut states = [&owner, &standby].map(|endpoint| endpoint.ask("GET", "/healthz").1);
        states.sort();
        states == ["standby\n", "streaming\n"]
    });
}

#[test]
fn the_example_rules_and_dashboard_use_only_metrics_that_exist() {
    let (_f, endpoint) = serving();
    let samples = endpoint.await_health(200, "streaming");
    let used = Regex::new(r#"(pgbraid_\w+)(\{state="\w+")?"#).unwrap();
    let read = |file: &str| {
        std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../monitoring").join(file))
            .unwrap()
    };
    let dashboard: serde_json::Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    assert!(
        dashboard["panels"].as_array().unwrap().iter().all(|panel| panel["targets"][0]["expr"].is_string())
    );
    for text in [read("alerts.yml"), read("dashboard.json")] {
        assert!(used.find_iter(&text).count() >= 3);
        for name in used.find_iter(&text).map(|found| found.as_str()) {
            let is_it =
                |key: &String| key.trim_end_matches('}') == name || key.starts_with(&format!("{name}{{"));
            assert!(samples.keys().any(is_it), "there is no metric {name}");
        }
    }
}

#[test]
fn odd_requests_harm_neither_replication_nor_other_clients() {
    let (mut f, endpoint) = serving();
    let _unfinished = [
        endpoint.send(""),
        endpoint.send("POST /metrics HTTP/1.1\r\nContent-Length: 5000\r\n\r\n"),
        endpoint.send("POST /metrics HTTP/1.1\r\nContent-Length: 4000000000000000000\r\n\r\n"),
        endpoint.send("\u{16}\u{3}\u{1}\0\n\n"),
    ];
    endpoint.await_health(200, "streaming");
    assert_eq!(endpoint.ask("HEAD", "/healthz?verbose"), (200, String::new()));
    assert_eq!(endpoint.ask("GET", "/").0, 404);
    let status_line = |request: &str| BufReader::new(endpoint.send(request)).lines().next().unwrap().unwrap();
    // HAProxy's health check sends no Host header.
    assert_eq!(status_line("GET /healthz HTTP/1.0\r\n\r\n"), "HTTP/1.0 200 OK");
    assert_eq!(status_line("GET healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"), "HTTP/1.1 404 Not Found");
    assert_eq!(status_line(&format!("{:a<16384}", "GET /")), "HTTP/1.1 431 Request Header Fields Too Large");
    until("an answer that has not waited for a crowd of silent clients", || {
        let crowd: Vec<TcpStream> = (0..100).map(|_| endpoint.send("")).collect();
        assert_eq!(endpoint.ask("GET", "/healthz").0, 200);
        crowd[60].set_nonblocking(true).unwrap();
        crowd[60].peek(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    });
    let mut slow = endpoint.send("GET /");
    until("a client that never finishes its request to be dropped", || slow.write_all(b"a").is_err());
    f.source.run(&rows(1, 1));
    f.settle();
}

#[test]
fn a_port_that_is_taken_is_wrong_usage() {
    let (f, taken) = (Fixture::new(ITEM), TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let address = taken.local_addr().unwrap();
    f.expect(&["run", &format!("--metrics={}", address.port())], 2, &[&format!("--metrics on {address}")]);
    assert!(f.slots().is_empty());
}
