//! Serves `/metrics` and `/healthz`. Both answer from memory, so a PostgreSQL server that hangs does not delay them.
//!
//! Anyone may connect to the port, and that must not harm replication. So only a few clients are served at a time, each
//! with one request, and within limits on size and time. A further client takes the place of the oldest, so slow
//! clients cannot keep a health check out.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use pgbraid_core::Problem;
use pgbraid_core::ddl::without_constants;
use prometheus::proto::MetricFamily;
use prometheus::{GaugeVec, IntCounter, Opts, Registry, TextEncoder};
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, yield_now};
use tokio::time::{sleep, timeout};

use crate::apply::{Role, SharedState};
use crate::pg::{Kind, Result};
use crate::state::status::STATES;

const CLIENTS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 * 1024;
/// How long a client may take to send its request and to read the answer.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause after `accept` has failed, for example because the process has run out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Serves these named subscriptions until the process ends.
pub fn serve(address: SocketAddr, subscriptions: Vec<(String, SharedState)>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let listener = runtime.block_on(TcpListener::bind(address)).map_err(|error| {
        let problem = Problem::new(format!("cannot serve --metrics on {address}: {error}"));
        Kind::Usage.because(problem.hint("Choose a free port, and an address of this machine."))
    })?;
    tracing::info!("serving metrics on http://{}/metrics", listener.local_addr()?);
    std::thread::spawn(move || runtime.block_on(accept(listener, subscriptions.into())));
    Ok(())
}

async fn accept(listener: TcpListener, subscriptions: Arc<[(String, SharedState)]>) {
    let mut clients = VecDeque::<JoinHandle<()>>::new();
    loop {
        let accepted = listener.accept().await;
        clients.retain(|client| !client.is_finished());
        if clients.len() >= CLIENTS {
            clients.pop_front().inspect(JoinHandle::abort);
        }
        let Ok((client, _)) = accepted else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let subscriptions = Arc::clone(&subscriptions);
        clients.push_back(tokio::spawn(async move {
            let service = service_fn(|request| ready(Ok::<_, Infallible>(answer(&request, &subscriptions))));
            let mut http = http1::Builder::new();
            http.keep_alive(false).half_close(true).title_case_headers(true).max_buf_size(MAX_HEAD_BYTES);
            timeout(CLIENT_TIMEOUT, http.serve_connection(TokioIo::new(client), service)).await.ok();
        }));
        // A client that has sent its request is answered before later ones can push it out.
        yield_now().await;
    }
}

fn answer<B>(request: &Request<B>, subscriptions: &[(String, SharedState)]) -> Response<String> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => match render(subscriptions) {
            Ok(text) => (200, text),
            Err(error) => (500, error.to_string()),
        },
        (&Method::GET | &Method::HEAD, "/healthz") => match worst_state(subscriptions) {
            "blocked" => (503, "blocked\n".into()),
            state => (200, format!("{state}\n")),
        },
        _ => (404, "Try GET /metrics or GET /healthz.\n".into()),
    };
    let response =
        Response::builder().status(status).header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8");
    response.body(body).expect("the status and the header are valid")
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
    let lock_wait = stats.condition.lock_wait.as_ref();
    let help = "How long apply has waited for a lock that another session on the target holds, from 5 s on.";
    gauge("lock_wait_seconds", help, lock_wait.map_or(0.0, |wait| wait.seconds as f64))?;
    if let Some(wait) = lock_wait {
        let (help, pid) =
            ("Age of the transaction that holds that lock.", wait.blocker_pid.unwrap_or(0).to_string());
        let age = wait.blocker_seconds.unwrap_or(wait.seconds);
        // Anyone who reaches the port can read the label.
        let query = wait.blocker_query.as_deref().map(without_constants).unwrap_or_default();
        gauges("blocker_age_seconds", help, &["pid", "query"])?
            .with_label_values(&[pid, query])
            .set(age as f64);
    }
    gauge("writers", "Connections that apply changes.", report.writers as f64)?;
    let help = "1 if the source names the subscription as a synchronous standby.";
    gauge("synchronous", help, report.synchronous.into())?;
    gauge("tables", "Tables in the subscription.", stats.condition.tables as f64)?;
    let help = "Tables that are still to be copied or to catch up.";
    gauge("unready_tables", help, stats.condition.unready_tables as f64)?;
    let help = "Tables that differ after a change that is not replicated, or that are being repaired.";
    gauge("drifted_tables", help, report.drift.len() as f64)?;
    let help = "Tables whose changes wait for all earlier changes to the same table.";
    gauge("demoted_tables", help, report.demoted_tables.len() as f64)?;
    gauge("held_bytes", "Memory used by received changes.", report.held_bytes as f64)?;
    gauge("spooled_bytes", "Size of the spool.", report.spooled_bytes as f64)?;
    let help = "Streamed transactions that are still running or are waiting to be applied.";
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
