//! `/metrics` and `/healthz`. Both answer from the board, so a server that hangs does not hold them up.

use std::net::SocketAddr;
use std::time::SystemTime;

use pgbraid_core::Problem;
use prometheus::{GaugeVec, IntCounter, Opts, Registry, TextEncoder};
use tiny_http::{Header, Response, Server};

use crate::board::Board;
use crate::error::{Kind, Result};
use crate::target::status::STATES;

/// Serves until the process ends.
pub fn serve(address: SocketAddr, name: String, board: Board) -> Result<()> {
    let server = Server::http(address).map_err(|error| {
        let problem = Problem::new(format!("cannot serve --metrics on {address}: {error}"));
        Kind::Usage.because(problem.hint("Choose a free port, and an address of this machine."))
    })?;
    tracing::info!("serving metrics on http://{}/metrics", server.server_addr());
    std::thread::spawn(move || {
        for request in server.incoming_requests() {
            let (status, body) = match request.url().split('?').next() {
                Some("/metrics") => {
                    render(&name, &board).map_or_else(|error| (500, error.to_string()), |text| (200, text))
                }
                Some("/healthz") => match state(&board) {
                    "blocked" => (503, "blocked\n".into()),
                    state => (200, format!("{state}\n")),
                },
                _ => (404, "Try /metrics or /healthz.\n".into()),
            };
            let kind = Header::from_bytes("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                .expect("it is ASCII");
            request.respond(Response::from_string(body).with_status_code(status).with_header(kind)).ok();
        }
    });
    Ok(())
}

/// As `pgbraid status` says it, but of this process, which may be a standby or still starting.
fn state(board: &Board) -> &'static str {
    let notes = board.notes();
    let report = notes.report();
    match notes.owned {
        _ if notes.is_standby => "standby",
        None if report.trouble.is_none() => "starting",
        _ => notes.condition.state(Some(&report)),
    }
}

fn render(name: &str, board: &Board) -> prometheus::Result<String> {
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

    let notes = board.notes();
    let (report, condition) = (notes.report(), &notes.condition);
    let source = report.source.filter(|_| !notes.is_standby);
    let clock = SystemTime::UNIX_EPOCH.elapsed().map_or(0.0, |time| time.as_secs_f64());
    let lag = |time: f64| report.behind_since.map_or(0.0, |since| (time - since).max(0.0));
    let values = [
        (
            "lag_bytes",
            "WAL of the source that the target has not reached.",
            source.map(|it| it.position.0.saturating_sub(notes.reached().0) as f64),
        ),
        (
            "lag_seconds",
            "Age of the oldest change that the target lacks.",
            source.map(|it| lag(if report.trouble.is_some() { clock } else { it.time })),
        ),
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
    for (name, help, count) in notes.all_counters().all() {
        let counter = IntCounter::new(
            format!("{}_total", if name == "bytes" { "received_bytes" } else { name }),
            help,
        )?;
        counter.inc_by(count);
        registry.register(Box::new(counter))?;
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
