//! The arguments and output of `pgbraid verify`.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::schema::Difference;
use pgbraid_core::text::{Patterns, parse_duration, printable_json};
use pgbraid_pq::Interrupt;
use serde_json::json;

use super::common::{Common, say};
use crate::pg::{Connections, Error, Kind, Result, Side, SourceConnection, Target};
use crate::source::server;
use crate::state::settings::connections;
use crate::state::{self, rels};
use crate::subscription::resync::matching;
use crate::verify::{self, Report, Session, Tables, VerifyOptions};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Compare only matching tables; patterns as in pg_dump
    #[arg(long, value_name = "PATTERN")]
    table: Vec<Patterns>,
    /// Insert, update and delete rows on the target until it equals the source
    #[arg(long)]
    repair: bool,
    /// Compare the schemas, and not the rows
    #[arg(long, conflicts_with_all = ["table", "repair"])]
    schema: bool,
    /// Run table code, such as triggers and index expressions, as pgbraid's role instead of the table's
    /// owner. Use this only if every table owner may have that role's privileges
    #[arg(long)]
    trust_table_owners: bool,
    /// Number of connections that read in parallel on each side
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = connections)]
    workers: usize,
    /// Print this many extra, changed and missing rows of each table
    #[arg(long, value_name = "N", default_value_t = 20)]
    show: usize,
    /// Print one JSON object on one line
    #[arg(long)]
    json: bool,
    /// Give up after this long, with exit status 5 [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub fn run(args: &Args, signalled: &Interrupt) -> Result<()> {
    let explain = |error: Error| {
        let error = match error.kind {
            Kind::Interrupted if !signalled.is_raised() => Kind::TimedOut.because(Problem::new("timed out")),
            Kind::Interrupted | Kind::Transient => error,
            _ => return error,
        };
        let outcome = if args.repair {
            "Rows that were already repaired stay repaired."
        } else {
            "Nothing was changed."
        };
        error.context("verify did not finish").map(|problem| problem.detail(outcome))
    };
    if args.schema {
        return report_schema(
            &compare_schemas(args, &signalled.with_timeout(args.timeout)).map_err(explain)?,
            args,
        );
    }
    let report = compare(args, signalled.with_timeout(args.timeout)).map_err(explain)?;
    if args.json {
        say(printable_json(&report.json()));
    } else {
        report.lines().iter().for_each(say);
    }
    report.conclude()
}

fn compare(args: &Args, stop: Interrupt) -> Result<Report> {
    let &Args { ref common, repair, trust_table_owners, workers, show, .. } = args;
    let (source, target) = (common.server(Side::Source)?, common.server(Side::Target)?);
    let options = VerifyOptions { repair, trust_table_owners, workers, show, patience: None };
    let session = &mut Session::open(source, target, &common.name, options, stop)?;
    let rels = rels::load(&mut session.target_db, &common.name)?;
    let chosen: Tables = matching(&rels, &Patterns::flatten(&args.table))?
        .iter()
        .map(|it| (it.oid, it.name.clone()))
        .collect();
    if repair {
        session.begin_repair()?;
    }
    verify::run(session, Some(chosen).filter(|chosen| !chosen.is_empty()))
}

fn compare_schemas(Args { common, .. }: &Args, stop: &Interrupt) -> Result<Vec<Difference>> {
    let (server, purpose) = (&common.server(Side::Source)?, format!("verify {}", common.name));
    let source = &mut server.connect(&purpose, stop)?;
    let (_, mut target) = Target::open(
        &common.server(Side::Target)?,
        Some(SourceConnection { server, db: source }),
        &purpose,
        stop,
    )?;
    let subscription = state::require(&mut target, &common.name)?;
    server::require_same(source, &subscription.source, &common.name)?;
    verify::schema::compare(&mut Connections { source, target: &mut target }, &subscription, &[], stop)
}

fn report_schema(differences: &[Difference], args: &Args) -> Result<()> {
    if args.json {
        let each = |it: &Difference| {
            let kind = if it.found.is_some() { "changed" } else { "missing" };
            json!({ "object": it.fact.subject, "difference": kind, "sql": it.fix() })
        };
        let (verdict, all) = (
            if differences.is_empty() { "equal" } else { "differs" },
            Vec::from_iter(differences.iter().map(each)),
        );
        say(printable_json(&json!({ "name": args.common.name, "verdict": verdict, "differences": all })));
    } else if differences.is_empty() {
        say("The target has all of the source's schema.");
    } else {
        differences.iter().for_each(|it| say(format!("On the target, {it}.")));
    }
    verify::schema::problem(differences)
        .map_or(Ok(()), |it| Err(Kind::Faults.because(Problem { detail: Vec::new(), ..it })))
}
