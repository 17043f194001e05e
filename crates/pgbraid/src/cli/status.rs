//! The arguments and output of `pgbraid status`, which shows a subscription's state and lag.

use std::io::{IsTerminal, Write};
use std::time::Duration;

use indicatif::HumanDuration;
use pgbraid_core::text::{format_size, list, printable, printable_json};
use pgbraid_pq::Interrupt;

use super::common::Common;
use crate::pg::{Kind, Result, Side};
use crate::report::hints;
use crate::subscription::status::{CutoverStage, IndexBuild, Status, StatusReader};

const WATCH_EVERY: Duration = Duration::from_secs(1);
/// A shorter lag is too young to have a trend.
const NOTABLE_LAG_SECONDS: f64 = 5.0;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Print one JSON object on one line
    #[arg(long)]
    json: bool,
    /// Print the status again every second, until interrupted
    #[arg(long)]
    watch: bool,
}

pub(super) fn reader(common: &Common) -> Result<StatusReader> {
    Ok(StatusReader::new(&common.name, common.server(Side::Source), common.server(Side::Target)?))
}

pub fn run(args: &Args, stop: &Interrupt) -> Result<()> {
    let (mut reader, mut has_printed) = (reader(&args.common)?, false);
    loop {
        let text = match reader.read(stop) {
            Ok(status) if args.json => format!("{}\n", printable_json(&serde_json::json!(status))),
            Ok(status) => describe(&status),
            Err(error) if error.kind == Kind::Interrupted && args.watch => return Ok(()),
            Err(error) if error.kind == Kind::Transient && has_printed => {
                tracing::warn!("{}", error.problem);
                String::new()
            }
            Err(error) => return Err(error),
        };
        let is_screen = args.watch && std::io::stdout().is_terminal() && !text.is_empty();
        let separator = match (args.json, is_screen) {
            (false, true) => CLEAR_SCREEN,
            (false, false) if has_printed => "\n",
            _ => "",
        };
        has_printed = std::io::stdout().write_all(format!("{separator}{text}").as_bytes()).is_ok();
        if !args.watch || !has_printed || stop.sleep(WATCH_EVERY).is_err() {
            return Ok(());
        }
    }
}

fn describe(status: &Status) -> String {
    let mut text = String::new();
    let mut line = |label: &str, value: &str| text += &format!("{label:<14}{}\n", printable(value));
    let size = |bytes: Option<u64>| bytes.map_or("unknown".into(), format_size);
    line("Subscription", &status.name);
    let synchronous = if status.synchronous { ", as a synchronous standby" } else { "" };
    match (status.running, status.paused) {
        (true, _) => {
            line("State", &format!("{}, with {} writer(s){synchronous}", status.state, status.writers))
        }
        (false, false) => line("State", "stopped: no daemon is running"),
        (false, true) => line("State", "stopped: no daemon is running, and one that starts will be paused"),
    }
    if !status.running && status.cutover.is_none() {
        line("", "The slot keeps WAL on the source for as long as no daemon runs.");
        status.start_hint.iter().for_each(|text| line("", text));
    }
    if let Some(reason) = status.writers_reason.as_ref().filter(|_| status.state == "streaming") {
        line("Writers", &format!("{}: {reason}", status.writers));
    }
    if let Some(stage) = status.cutover {
        for (index, text) in hints::complete(describe_cutover(stage)).lines().enumerate() {
            line(if index == 0 { "Cutover" } else { "" }, text);
        }
    }
    line("Applied", &status.applied_lsn.map_or("nothing yet".into(), |lsn| lsn.to_string()));
    let lag_time = match (status.lag_seconds, status.catch_up_seconds) {
        (None, _) => String::new(),
        (Some(0.0), _) => ", 0 s".into(),
        (Some(seconds), None) if seconds < NOTABLE_LAG_SECONDS => format!(", {seconds:.1} s"),
        (Some(seconds), None) => format!(", {seconds:.1} s, not catching up"),
        (Some(seconds), Some(left)) => {
            format!(", {seconds:.1} s, catching up in {}", HumanDuration(Duration::from_secs(left as u64)))
        }
    };
    line("Lag", &format!("{}{lag_time}", size(status.lag_bytes)));
    if let Some(node) = &status.waiting_for_node {
        line(
            "Waiting",
            &format!("for writes of node {node}, which the source has applied and the target has not"),
        );
    }
    line("Retained WAL", &size(status.retained_wal_bytes));
    if let Some(error) = &status.source_error {
        line("Source", &format!("as the daemon last saw it: {error}"));
    }

    let tables =
        |state| status.tables.iter().filter(move |table| table.state == state).map(|table| &table.name);
    line("Tables", &format!("{} of {} ready", tables("ready").count(), status.tables.len()));
    for (label, names) in [
        ("  to copy", list(tables("waiting"))),
        ("  catching up", list(tables("joining"))),
        ("  demoted", list(&status.demoted_tables)),
    ] {
        if !names.is_empty() {
            line(label, &names);
        }
    }
    if status.follows_schema {
        line(
            "Schema",
            &format!("followed, {} command(s) so far", status.counters.get("ddl_commands").unwrap_or(&0)),
        );
    }
    if let Some(IndexBuild { table, phase, percent, seconds }) = &status.index_build {
        let percent = percent.map(|percent| format!(", {percent}%")).unwrap_or_default();
        line("Index build", &format!("on {table}, for {seconds:.0} s: {phase}{percent}"));
    }
    if !status.left_out.is_empty() {
        let objects = list(status.left_out.iter().map(|step| &step.object));
        line("Left out", &format!("{objects}; to see why:"));
        line("", &hints::complete("  pgbraid schema"));
    }

    let count = |name: &str| status.counters.get(name).copied().unwrap_or_default();
    let [batches, transactions, changes, saved] =
        ["batches", "transactions", "changes", "collapsed"].map(count);
    let batch_size = transactions as f64 / batches.max(1) as f64;
    line("Batches", &format!("{batches} with {transactions} transactions, {batch_size:.1} in each"));
    line("Changes", &format!("{changes}, of which collapsing saved {saved}"));
    let [rows, turns] = ["row_waits", "order_waits"].map(count);
    line(
        "Waits",
        &format!("{rows} rows waited for an earlier batch, {turns} batches waited to commit in order"),
    );
    let [replays, obstructions, demotions] = ["replays", "obstructions", "demotions"].map(count);
    line("Replays", &format!("{replays}, with {obstructions} obstructions and {demotions} demotions"));
    let [all, early, failed] = ["streams", "speculations", "failed_speculations"].map(count);
    let open = format!("{} open in {}", status.open_streams, format_size(status.spooled_bytes));
    line("Streams", &format!("{open}; {all} in all, {early} applied early, {failed} rolled back"));
    let [messages, bytes, empty] = ["messages", "bytes", "empty"].map(count);
    line("Received", &format!("{messages} messages, {}, {empty} empty transactions", format_size(bytes)));
    if count("conflicts") > 0 {
        line("Conflicts", &count("conflicts").to_string());
    }
    if status.prepared_transactions > 0 {
        line("Prepared", &status.prepared_transactions.to_string());
    }
    if !status.settings.is_empty() {
        line("Set", &list(status.settings.iter().map(|(key, value)| format!("{key}={value}"))));
    }
    for drift in &status.drift {
        line("Drift", &drift.table);
        drift.cause.lines().chain(drift.remedy.lines()).for_each(|text| line("", &format!("  {text}")));
    }
    for (index, error_line) in status.error.iter().flat_map(|error| error.lines()).enumerate() {
        line(if index == 0 { "Error" } else { "" }, error_line);
    }
    text
}

fn describe_cutover(stage: CutoverStage) -> &'static str {
    match stage {
        CutoverStage::Preparing => {
            "the source still accepts writes; if no cutover is running, remove the fence:\n  pgbraid cutover --abort"
        }
        CutoverStage::Fenced => {
            "the source refuses writes; if no cutover is running, run your pgbraid cutover command again, or \
             let the source accept writes:\n  pgbraid cutover --abort"
        }
        CutoverStage::Switched => {
            "the target has taken over, but after a rollback both sides may refuse writes; if no \
             cutover is running, run your pgbraid cutover command again to finish"
        }
        CutoverStage::Finished => "finished: the target has taken over",
    }
}
