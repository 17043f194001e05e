//! Serves `/metrics` and `/healthz`. Both answer from memory, so a PostgreSQL server that hangs does not delay them.
//!
//! Anyone may connect to the port, and that must not harm replication. So there is a fixed number of threads. Each reads
//! the head of one request, within limits on size and time, ignores any body, and closes the connection after the answer.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant, SystemTime};

use pgbraid_core::Problem;
use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, IntCounter, Opts, Registry, TextEncoder};

use crate::apply::{Role, SharedState};
use crate::pg::{Kind, Result};
use crate::state::status::STATES;

const THREADS: usize = 4;
const MAX_HEAD_BYTES: usize = 16 * 1024;
const MAX_HEADERS: usize = 256;
/// How long a client may take to send its request, and how long a write to it may block.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after `accept` has failed, for example because the process has run out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves these named subscriptions until the process ends.
pub fn serve(address: SocketAddr, subscriptions: Vec<(String, SharedState)>) -> Result<()> {
    let listener = TcpListener::bind(address).map_err(|error| {
        let problem = Problem::new(format!("cannot serve --metrics on {address}: {error}"));
        Kind::Usage.because(problem.hint("Choose a free port, and an address of this machine."))
    })?;
    tracing::info!("serving metrics on http://{}/metrics", listener.local_addr()?);
    for _ in 0..THREADS {
        let (listener, subscriptions) = (listener.try_clone()?, subscriptions.clone());
        std::thread::spawn(move || {
            for client in listener.incoming() {
                match client {
                    Ok(client) => answer(&client, &subscriptions).unwrap_or_default(),
                    Err(_) => std::thread::sleep(ACCEPT_PAUSE),
                }
            }
        });
    }
    Ok(())
}

fn answer(mut client: &TcpStream, subscriptions: &[(String, SharedState)]) -> io::Result<()> {
    let Some((method, path)) = read_request(client)? else {
        return client
            .write_all(b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
    };
    let (status, body) = match (&*method, path.split('?').next()) {
        ("GET" | "HEAD", Some("/metrics")) => match render(subscriptions) {
            Ok(text) => ("200 OK", text),
            Err(error) => ("500 Internal Server Error", error.to_string()),
        },
        ("GET" | "HEAD", Some("/healthz")) => match worst_state(subscriptions) {
            "blocked" => ("503 Service Unavailable", "blocked\n".into()),
            state => ("200 OK", format!("{state}\n")),
        },
        _ => ("404 Not Found", "Try GET /metrics or GET /healthz.\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == "HEAD" { "" } else { &body },
    );
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    client.write_all(response.as_bytes())
}

/// Returns the method and the path, or `None` if the request is malformed, incomplete or too large.
fn read_request(mut client: &TcpStream) -> io::Result<Option<(String, String)>> {
    let (started, mut head, mut length) = (Instant::now(), [0; MAX_HEAD_BYTES], 0);
    loop {
        // This fails once the time that is left is zero.
        client.set_read_timeout(Some(CLIENT_TIMEOUT.saturating_sub(started.elapsed())))?;
        let received = client.read(&mut head[length..])?;
        length += received;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&head[..length]) {
            Ok(httparse::Status::Partial) if received > 0 && length < MAX_HEAD_BYTES => {}
            Ok(httparse::Status::Complete(_)) => {
                return Ok(request.method.map(String::from).zip(request.path.map(String::from)));
            }
            _ => return Ok(None),
        }
    }
}

/// The state as `pgbraid status` shows it, but for this process, which may also be a standby or still starting.
fn state(shared: &SharedState) -> &'static str {
    let report = shared.report();
    match shared.role() {
        Role::Standby => "standby",
        Role::Starting if report.trouble.is_none() => "starting",
        _ => shared.stats().condition.state(Some(&report)),
    }
}

fn worst_state(subscriptions: &[(String, SharedState)]) -> &'static str {
    let states = subscriptions.iter().map(|(_, shared)| state(shared));
    states.max_by_key(|&state| (state == "blocked", state != "streaming")).unwrap_or("starting")
}

/// Prometheus's text format requires all samples of one metric to be together, so the subscriptions are merged.
fn render(subscriptions: &[(String, SharedState)]) -> prometheus::Result<String> {
    let mut families: Vec<MetricFamily> = Vec::new();
    for (name, shared) in subscriptions {
        for mut family in gather(name, shared)? {
            match families.iter_mut().find(|known| known.name() == family.name()) {
                Some(known) => known.mut_metric().extend(family.take_metric()),
                None => families.push(family),
            }
        }
    }
    TextEncoder::new().encode_to_string(&families)
}

fn gather(name: &str, shared: &SharedState) -> prometheus::Result<Vec<MetricFamily>> {
    let registry =
        Registry::new_custom(Some("pgbraid".into()), Some([("subscription".into(), name.into())].into()))?;
    let gauges = |name: &str, help: &str, labels: &[&str]| {
        let gauges = GaugeVec::new(Opts::new(name, help), labels)?;
        registry.register(Box::new(gauges.clone())).map(|()| gauges)
    };
    let (now, states) =
        (state(shared), gauges("state", "1 for the state that the daemon is in.", &["state"])?);
    for state in STATES.into_iter().filter(|&state| state != "stopped").chain(["standby", "starting"]) {
        states.with_label_values(&[state]).set(f64::from(state == now));
    }

    let report = shared.report();
    let stats = shared.stats();
    let clock = SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_secs_f64());
    // While a server cannot be reached, assume that the target lacks everything since the last sample of the source.
    let lag = |seen: f64| {
        let now = if report.trouble.is_some() { clock } else { seen };
        (now - report.behind_since.unwrap_or(seen)).max(0.0)
    };
    let gauge = |name: &str, help: &str, value: f64| {
        gauges(name, help, &[]).map(|gauge| gauge.with_label_values::<&str>(&[]).set(value))
    };
    if let Some(source) = report.source {
        let lag_bytes = source.lsn.0.saturating_sub(stats.reached().0);
        gauge("lag_bytes", "WAL of the source that the target has not reached.", lag_bytes as f64)?;
        gauge("lag_seconds", "Age of the oldest change that the target lacks.", lag(source.time))?;
        if let Some(bytes) = source.retained {
            gauge("retained_wal_bytes", "WAL that the slot keeps on the source.", bytes as f64)?;
        }
    }
    gauge("writers", "Connections that apply changes.", report.writers as f64)?;
    let help = "1 if the source names the subscription as a synchronous standby.";
    gauge("synchronous", help, report.synchronous.into())?;
    gauge("tables", "Tables in the subscription.", stats.condition.tables as f64)?;
    let help = "Tables that are still to be copied or to catch up.";
    gauge("unready_tables", help, stats.condition.unready_tables as f64)?;
    let help = "Tables that wait as a whole for earlier batches.";
    gauge("demoted_tables", help, report.demoted_tables.len() as f64)?;
    gauge("held_bytes", "Memory that received changes hold.", report.held_bytes as f64)?;
    gauge("spooled_bytes", "Size of the spool.", report.spooled_bytes as f64)?;
    let help = "Streamed transactions that are running or wait for their turn.";
    gauge("open_streams", help, report.open_streams as f64)?;
    let help = "Transactions that are prepared on the target now.";
    gauge("prepared_transactions", help, report.prepared_transactions as f64)?;
    for (name, help, count) in stats.counters().all() {
        let name = if name == "bytes" { "received_bytes" } else { name };
        let counter = IntCounter::new(format!("{name}_total"), help)?;
        counter.inc_by(count);
        registry.register(Box::new(counter))?;
    }
    Ok(registry.gather())
}
