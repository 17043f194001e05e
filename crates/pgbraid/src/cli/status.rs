//! `pgbraid status`.
//!
//! It reads the state, the daemon's last report there, and the source if it can reach it.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::IsTerminal;
use std::time::Duration;

use indicatif::HumanDuration;
use pgbraid_core::Lsn;
use pgbraid_core::cutover::Gate;
use pgbraid_core::text::{format_size, list, printable, printable_json};
use pgbraid_pq::Interrupt;
use serde::Serialize;

use super::common::{Common, require_source};
use crate::catalog::fences;
use crate::pg::{Db, Kind, READ_TIMEOUT, Result, Side};
use crate::schema::steps::{self, LeftOut};
use crate::source::server;
use crate::state::settings::Settings;
use crate::state::status::{self, SourceSample, Stored};
use crate::state::{self, Phase, Subscription, ownership, rels};

const WATCH_EVERY: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Print one JSON object on one line
    #[arg(long)]
    json: bool,
    /// Print it again every second, until interrupted
    #[arg(long)]
    watch: bool,
}

#[derive(Serialize)]
struct Table {
    name: String,
    state: &'static str,
}

/// How far a cutover has come.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
enum Cutover {
    Preparing,
    Fenced,
    Switched,
    Finished,
}

#[derive(Serialize)]
pub(super) struct Status {
    name: String,
    pub(super) state: &'static str,
    cutover: Option<Cutover>,
    running: bool,
    paused: bool,
    synchronous: bool,
    pub(super) writers: usize,
    applied_lsn: Option<Lsn>,
    source_lsn: Option<Lsn>,
    pub(super) lag_bytes: Option<u64>,
    pub(super) lag_seconds: Option<f64>,
    catch_up_seconds: Option<f64>,
    retained_wal_bytes: Option<u64>,
    pub(super) error: Option<String>,
    /// Why the figures of the source are the daemon's last ones, and not fresh.
    source_error: Option<String>,
    tables: Vec<Table>,
    demoted_tables: Vec<String>,
    left_out: Vec<LeftOut>,
    open_streams: usize,
    spooled_bytes: u64,
    prepared_transactions: usize,
    settings: Settings,
    pub(super) counters: BTreeMap<String, u64>,
}

pub fn run(args: &Args, stop: &Interrupt) -> Result<()> {
    let (mut target, mut source, mut has_printed) = (None, None, false);
    loop {
        let text = match gather(&args.common, (&mut source, &mut target), stop) {
            Ok(status) if args.json => format!("{}\n", printable_json(&serde_json::json!(status))),
            Ok(status) => describe(&status).expect("a string takes any text"),
            Err(error) if error.kind == Kind::Interrupted && args.watch => return Ok(()),
            Err(error) if error.kind == Kind::Transient && has_printed => {
                tracing::warn!("{}", error.problem);
                target = None;
                String::new()
            }
            Err(error) => return Err(error),
        };
        let is_screen = args.watch && !args.json && std::io::stdout().is_terminal() && !text.is_empty();
        let before = if is_screen {
            CLEAR_SCREEN
        } else if has_printed && !args.json {
            "\n"
        } else {
            ""
        };
        has_printed =
            std::io::Write::write_all(&mut std::io::stdout(), format!("{before}{text}").as_bytes()).is_ok();
        if !args.watch || !has_printed || stop.sleep(WATCH_EVERY).is_err() {
            return Ok(());
        }
    }
}

fn connected<'a>(
    common: &Common,
    side: Side,
    db: &'a mut Option<Db>,
    stop: &Interrupt,
) -> Result<&'a mut Db> {
    let mut open = db
        .take()
        .map_or_else(|| common.server(side)?.connect(&format!("status {}", common.name), stop), Ok)?;
    open.connection.set_timeout(READ_TIMEOUT);
    Ok(db.insert(open))
}

fn sight(source: &mut Db, subscription: &Subscription) -> Result<(SourceSample, Option<Cutover>)> {
    require_source(source, subscription)?;
    let fence = fences::find(source, &subscription.name, &subscription.token)?;
    let cutover =
        fence.map(|fence| if fence.gate == Gate::Open { Cutover::Preparing } else { Cutover::Fenced });
    Ok((server::glance(source, &subscription.slot)?.into(), cutover))
}

pub(super) fn gather(
    common: &Common,
    (source, target): (&mut Option<Db>, &mut Option<Db>),
    stop: &Interrupt,
) -> Result<Status> {
    let (name, target) = (&common.name, connected(common, Side::Target, target, stop)?);
    let subscription = state::require(target, name)?;
    // The source goes first, so that what it commits meanwhile does not count as lag.
    let fresh = connected(common, Side::Source, source, stop).and_then(|db| sight(db, &subscription));
    let (running, condition) = (ownership::is_locked(target, name)?, status::condition(target, name)?);
    let Stored { age, report } = status::load(target, name)?.unwrap_or_default();
    let last = report.source.map(|last| SourceSample { time: last.time + age, ..last });
    let cutover = match subscription.phase {
        Phase::Switched => Some(Cutover::Switched),
        Phase::Retired => Some(Cutover::Finished),
        _ => fresh.as_ref().ok().and_then(|(_, cutover)| *cutover),
    };
    let is_cut_over = subscription.phase.is_cut_over();
    let (sighting, source_error) = match fresh {
        Ok((fresh, _)) => (Some(fresh), None),
        Err(error) if matches!(error.kind, Kind::Interrupted | Kind::Refused) => return Err(error),
        Err(error) => {
            *source = None;
            // After a cutover the source may well be gone.
            if subscription.phase == Phase::Retired {
                (None, None)
            } else {
                (last, Some(error.problem.message))
            }
        }
    };
    let behind = |(source, applied): (SourceSample, Lsn)| source.position.0.saturating_sub(applied.0);
    let lag_bytes = if is_cut_over { Some(0) } else { sighting.zip(condition.applied).map(behind) };
    // With no daemon to say when the first missing change was made, it may be as old as the last report.
    let since = |now: f64| report.behind_since.or(Some(now - age).filter(|_| !running));
    let lag_seconds = sighting.zip(lag_bytes).map(|(source, bytes)| match since(source.time) {
        Some(since) if bytes > 0 || condition.is_starting => {
            ((source.time - since).max(0.0) * 1000.0).round() / 1000.0
        }
        _ => 0.0,
    });
    let lag_seconds = if is_cut_over { Some(0.0) } else { lag_seconds };
    let state = condition.state(Some(&report).filter(|_| running && !is_cut_over));
    let gain = report.gain.filter(|_| state == "streaming");
    let tables = rels::load(target, name)?.into_iter();
    Ok(Status {
        name: name.clone(),
        state,
        cutover,
        running,
        paused: condition.is_paused,
        synchronous: report.synchronous,
        writers: subscription
            .settings
            .get("writers")
            .and_then(|count| count.parse().ok())
            .filter(|_| !running)
            .unwrap_or(report.writers),
        applied_lsn: condition.applied,
        source_lsn: sighting.map(|source| source.position),
        lag_bytes,
        lag_seconds,
        catch_up_seconds: if lag_seconds == Some(0.0) {
            lag_seconds
        } else {
            lag_bytes.zip(gain).map(|(bytes, gain)| (bytes as f64 / gain).ceil())
        },
        retained_wal_bytes: sighting.and_then(|source| source.retained),
        error: condition.error.or(report.trouble.filter(|_| running)),
        source_error,
        tables: tables
            .map(|member| Table { name: member.table.name.to_string(), state: member.stage.word() })
            .collect(),
        demoted_tables: report.demoted_tables,
        left_out: steps::left_out(target, name)?,
        open_streams: report.open_streams,
        spooled_bytes: report.spooled_bytes,
        prepared_transactions: report.prepared_transactions,
        settings: subscription.settings,
        counters: report.counters,
    })
}

fn describe(status: &Status) -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    let mut line = |label: &str, value: String| writeln!(text, "{label:<14}{}", printable(&value));
    let count = |name: &str| status.counters.get(name).copied().unwrap_or_default();
    let size = |bytes: Option<u64>| bytes.map_or("unknown".into(), format_size);
    let synchronous = if status.synchronous { ", as a synchronous standby" } else { "" };
    line("Subscription", status.name.clone())?;
    line(
        "State",
        match (status.running, status.paused) {
            (true, _) => format!("{}, with {} writer(s){synchronous}", status.state, status.writers),
            (false, false) => "stopped: no daemon is running".into(),
            (false, true) => "stopped: no daemon is running, and one that starts will be paused".into(),
        },
    )?;
    if let Some(cutover) = status.cutover {
        let words = match cutover {
            Cutover::Preparing => {
                "its fence is open; if none is running, pgbraid cutover --abort removes that"
            }
            Cutover::Fenced => "the source refuses writes; if none is running, run it again or with --abort",
            Cutover::Switched => "the target has taken over; if none is running, run it again to finish",
            Cutover::Finished => "finished: the target has taken over",
        };
        line("Cutover", words.into())?;
    }
    line("Applied", status.applied_lsn.map_or("nothing yet".into(), |position| position.to_string()))?;
    let outlook = match (status.lag_seconds, status.catch_up_seconds) {
        (None, _) => String::new(),
        (Some(0.0), _) => ", 0 s".into(),
        (Some(seconds), None) => format!(", {seconds:.1} s, not catching up"),
        (Some(seconds), Some(left)) => {
            format!(", {seconds:.1} s, catching up in {}", HumanDuration(Duration::from_secs(left as u64)))
        }
    };
    line("Lag", format!("{}{outlook}", size(status.lag_bytes)))?;
    line("Retained WAL", size(status.retained_wal_bytes))?;
    if let Some(error) = &status.source_error {
        line("Source", format!("as the daemon last saw it: {error}"))?;
    }
    let at = |state: &'static str| {
        status.tables.iter().filter(move |table| table.state == state).map(|table| &table.name)
    };
    line("Tables", format!("{} of {} ready", at("ready").count(), status.tables.len()))?;
    for (label, names) in [
        ("  to copy", list(at("waiting"))),
        ("  catching up", list(at("joining"))),
        ("  demoted", list(&status.demoted_tables)),
    ] {
        if !names.is_empty() {
            line(label, names)?;
        }
    }
    if !status.left_out.is_empty() {
        line(
            "Left out",
            format!("{}; see pgbraid schema", list(status.left_out.iter().map(|step| &step.object))),
        )?;
    }
    let (transactions, batches) = (count("transactions"), count("batches"));
    line(
        "Batches",
        format!(
            "{batches} with {transactions} transactions, {:.1} in each",
            transactions as f64 / batches.max(1) as f64
        ),
    )?;
    line("Changes", format!("{}, of which collapsing saved {}", count("changes"), count("collapsed")))?;
    line(
        "Waits",
        format!(
            "{} rows for an earlier batch, {} batches for their turn",
            count("row_waits"),
            count("order_waits")
        ),
    )?;
    line(
        "Replays",
        format!(
            "{}, with {} obstructions and {} demotions",
            count("replays"),
            count("obstructions"),
            count("demotions")
        ),
    )?;
    line(
        "Streams",
        format!(
            "{} open in {}; {} in all, {} applied early, {} rolled back",
            status.open_streams,
            format_size(status.spooled_bytes),
            count("streams"),
            count("speculations"),
            count("failed_speculations")
        ),
    )?;
    line(
        "Received",
        format!(
            "{} messages, {}, {} empty transactions",
            count("messages"),
            format_size(count("bytes")),
            count("empty")
        ),
    )?;
    if count("conflicts") > 0 {
        line("Conflicts", count("conflicts").to_string())?;
    }
    if status.prepared_transactions > 0 {
        line("Prepared", status.prepared_transactions.to_string())?;
    }
    if !status.settings.is_empty() {
        line("Set", list(status.settings.iter().map(|(key, value)| format!("{key}={value}"))))?;
    }
    for (index, part) in status.error.iter().flat_map(|error| error.lines()).enumerate() {
        line(if index == 0 { "Error" } else { "" }, part.into())?;
    }
    Ok(text)
}
