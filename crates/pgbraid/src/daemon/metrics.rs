//! `/metrics` and `/healthz`. Both answer from the board, so a server that hangs does not hold them up.
//!
//! The port is open to anyone, and must not be able to harm replication. So a fixed number of threads
//! each read a bounded head of one request, never its body, and hang up after the answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, SystemTime};

use pgbraid_core::Problem;
use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, IntCounter, Opts, Registry, TextEncoder};

use crate::apply::{Role, SharedState};
use crate::pg::{Kind, Result};
use crate::state::status::STATES;

const THREADS: usize = 4;
const LONGEST_HEAD: u64 = 16 * 1024;
/// A client that is silent for this long is dropped.
const CLIENT_TIME: Duration = Duration::from_secs(2);
/// After a failure to accept, as when the process has run out of files.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves until the process ends. Each board comes with its subscription's name.
pub fn serve(address: SocketAddr, boards: Vec<(String, SharedState)>) -> Result<()> {
    let listener = TcpListener::bind(address).map_err(|error| {
        let problem = Problem::new(format!("cannot serve --metrics on {address}: {error}"));
        Kind::Usage.because(problem.hint("Choose a free port, and an address of this machine."))
    })?;
    tracing::info!("serving metrics on http://{}/metrics", listener.local_addr()?);
    for _ in 0..THREADS {
        let (listener, boards) = (listener.try_clone()?, boards.clone());
        std::thread::spawn(move || {
            for client in listener.incoming() {
                match client {
                    Ok(client) => answer(&client, &boards).unwrap_or_default(),
                    Err(_) => std::thread::sleep(ACCEPT_PAUSE),
                }
            }
        });
    }
    Ok(())
}

fn answer(mut client: &TcpStream, boards: &[(String, SharedState)]) -> io::Result<()> {
    client.set_read_timeout(Some(CLIENT_TIME))?;
    client.set_write_timeout(Some(CLIENT_TIME))?;
    let lines = BufReader::new(client.take(LONGEST_HEAD)).split(b'\n');
    let head = lines.take_while(|line| !line.as_ref().is_ok_and(|line| line.trim_ascii().is_empty()));
    let head = head.collect::<io::Result<Vec<_>>>()?;
    let request = String::from_utf8_lossy(head.first().map_or(&[], Vec::as_slice));
    let mut words = request.split([' ', '?']);
    let method = words.next();
    let (status, body) = match (method, words.next()) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match render(boards) {
            Ok(text) => ("200 OK", text),
            Err(error) => ("500 Internal Server Error", error.to_string()),
        },
        (Some("GET" | "HEAD"), Some("/healthz")) => match gravest_state(boards) {
            "blocked" => ("503 Service Unavailable", "blocked\n".into()),
            state => ("200 OK", format!("{state}\n")),
        },
        _ => ("404 Not Found", "Try GET /metrics or GET /healthz.\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body },
    );
    client.write_all(response.as_bytes())
}

/// As `pgbraid status` says it, but of this process, which may be a standby or still starting.
fn state(board: &SharedState) -> &'static str {
    let report = board.report();
    match board.role() {
        Role::Standby => "standby",
        Role::Starting if report.trouble.is_none() => "starting",
        _ => board.stats().condition.state(Some(&report)),
    }
}

fn gravest_state(boards: &[(String, SharedState)]) -> &'static str {
    let states = boards.iter().map(|(_, board)| state(board));
    states.max_by_key(|&state| (state == "blocked", state != "streaming")).unwrap_or("starting")
}

/// The format wants all samples of one name together.
fn render(boards: &[(String, SharedState)]) -> prometheus::Result<String> {
    let mut families: Vec<MetricFamily> = Vec::new();
    for (name, board) in boards {
        for mut family in gather(name, board)? {
            match families.iter_mut().find(|known| known.name() == family.name()) {
                Some(known) => known.mut_metric().extend(family.take_metric()),
                None => families.push(family),
            }
        }
    }
    TextEncoder::new().encode_to_string(&families)
}

fn gather(name: &str, board: &SharedState) -> prometheus::Result<Vec<MetricFamily>> {
    let registry =
        Registry::new_custom(Some("pgbraid".into()), Some([("subscription".into(), name.into())].into()))?;
    let gauges = |name: &str, help: &str, labels: &[&str]| {
        let gauges = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauges.clone())).map(|()| gauges)
    };
    let (now, states) =
        (state(board), gauges("state", "1 for the state that the daemon is in.", &["state"])?);
    for state in STATES.into_iter().filter(|&state| state != "stopped").chain(["standby", "starting"]) {
        states.with_label_values(&[state]).set(f64::from(state == now));
    }

    let report = board.report();
    let notes = board.stats();
    let condition = &notes.condition;
    let source = report.source;
    let clock = SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_secs_f64());
    // While a server is out of reach, the target may lack all that came after the last look at the source.
    let lag = |seen: f64| {
        let now = if report.trouble.is_some() { clock } else { seen };
        (now - report.behind_since.unwrap_or(seen)).max(0.0)
    };
    let values = [
        (
            "lag_bytes",
            "WAL of the source that the target has not reached.",
            source.map(|it| it.position.0.saturating_sub(notes.reached().0) as f64),
        ),
        ("lag_seconds", "Age of the oldest change that the target lacks.", source.map(|it| lag(it.time))),
        (
            "retained_wal_bytes",
            "WAL that the slot keeps on the source.",
            source.and_then(|it| Some(it.retained? as f64)),
        ),
        ("writers", "Connections that apply changes.", Some(report.writers as f64)),
        (
            "synchronous",
            "1 if the source names the subscription as a synchronous standby.",
            Some(f64::from(report.synchronous)),
        ),
        ("tables", "Tables in the subscription.", Some(condition.tables as f64)),
        (
            "unready_tables",
            "Tables that are still to be copied or to catch up.",
            Some(condition.unready_tables as f64),
        ),
        (
            "demoted_tables",
            "Tables that wait as a whole for earlier batches.",
            Some(report.demoted_tables.len() as f64),
        ),
        ("held_bytes", "Memory that received changes hold.", Some(report.held_bytes as f64)),
        ("spooled_bytes", "Size of the spool.", Some(report.spooled_bytes as f64)),
        (
            "open_streams",
            "Streamed transactions that are running or wait for their turn.",
            Some(report.open_streams as f64),
        ),
        (
            "prepared_transactions",
            "Transactions that are prepared on the target now.",
            Some(report.prepared_transactions as f64),
        ),
    ];
    for (name, help, value) in values.into_iter().filter_map(|(name, help, value)| Some((name, help, value?)))
    {
        gauges(name, help, &[])?.with_label_values::<&str>(&[]).set(value);
    }
    for (name, help, count) in notes.counters().all() {
        let counter = IntCounter::new(
            format!("{}_total", if name == "bytes" { "received_bytes" } else { name }),
            help,
        )?;
        counter.inc_by(count);
        registry.register(Box::new(counter))?;
    }
    Ok(registry.gather())
}
