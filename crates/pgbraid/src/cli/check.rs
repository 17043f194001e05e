//! The arguments and output of `pgbraid check`, which lists the problems that would stop `run`.

use std::io::Write;

use clap::ArgMatches;
use pgbraid_core::Problem;
use pgbraid_core::text::printable;
use serde_json::{Value, json};

use super::run;
use crate::check::{self, Findings};
use crate::cutover::reverse;
use crate::options::Options;
use crate::pg::{Kind, Result, Side};
use crate::report::hints;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args<Run: clap::Args = Subject> {
    #[command(flatten)]
    pub run: Run,
    /// Print one JSON object on one line
    #[arg(long)]
    pub json: bool,
}

#[derive(clap::Args)]
pub struct Subject {
    /// Run the checks for pgbraid clone; the target database does not have to exist yet
    #[arg(long)]
    clone: bool,
    /// Also check what cutover --reverse will need
    #[arg(long)]
    reverse: bool,
    #[command(flatten)]
    run: run::Args,
}

pub fn run(Args { run: Subject { clone, reverse, run }, json }: Args, matches: &ArgMatches) -> Result<()> {
    let (new, old) = (
        run.common.server_as(Side::Target, Side::Source)?,
        run.common.server_as(Side::Source, Side::Target)?,
    );
    let mut options = run.options(matches)?;
    if clone {
        super::clone::choose(&mut options);
    }
    let mut findings = check::inspect(options.clone());
    if reverse {
        let mut back =
            Options { trusts_owners: options.trusts_owners, ..Options::new(&options.name, new, old) };
        (back.create.no_copy, back.create.publishes_state) = (true, options.create.publishes_state);
        let back = reverse::check_ahead(&options, back);
        back.errors.into_iter().for_each(|error| _ = findings.record_error(Err::<(), _>(error)));
        findings.warnings.extend(back.warnings);
    }
    report(findings, json)
}

/// Prints the findings, and fails if one is an error.
pub(super) fn report(Findings { errors, warnings }: Findings, json: bool) -> Result<()> {
    let errors: Vec<Problem> = errors.into_iter().map(|error| *error.problem).collect();
    let summary = format!("found {} error(s) and {} warning(s)", errors.len(), warnings.len());
    let text = if json {
        let all = |problems: &[Problem]| problems.iter().map(as_json).collect::<Vec<_>>();
        format!("{}\n", json!({ "errors": all(&errors), "warnings": all(&warnings) }))
    } else {
        let listed = errors.iter().map(|problem| format!("error: {problem}\n\n"));
        let listed = listed.chain(warnings.iter().map(|problem| format!("warning: {problem}\n\n")));
        listed.chain(errors.is_empty().then(|| format!("{summary}\n"))).collect()
    };
    // A closed pipe must not change the exit status.
    std::io::stdout().write_all(hints::complete(&text).as_bytes()).ok();
    if errors.is_empty() { Ok(()) } else { Err(Kind::Faults.because(Problem::new(summary))) }
}

fn as_json(problem: &Problem) -> Value {
    let (sql, hint) =
        problem.hint.iter().partition(|line| line.starts_with(' ') && !line.starts_with("  pgbraid "));
    let lines = |lines: Vec<&String>| {
        lines.iter().map(|line| printable(hints::complete(line).trim_start())).collect::<Vec<_>>()
    };
    json!({
        "message": printable(&problem.message),
        "detail": lines(problem.detail.iter().collect()),
        "hint": lines(hint),
        "sql": lines(sql),
    })
}
