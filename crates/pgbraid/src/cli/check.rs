//! The arguments and output of `pgbraid check`, which lists the problems that would stop `run`.

use std::io::Write;

use clap::ArgMatches;
use pgbraid_core::Problem;
use pgbraid_core::text::printable;
use serde_json::{Value, json};

use super::run;
use crate::check::{self, Findings};
use crate::pg::{Kind, Result};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args<Run: clap::Args = run::Args> {
    #[command(flatten)]
    pub run: Run,
    /// Print one JSON object on one line
    #[arg(long)]
    pub json: bool,
}

pub fn run(args: Args, matches: &ArgMatches) -> Result<()> {
    report(check::inspect(args.run.options(matches)?), args.json)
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
    std::io::stdout().write_all(text.as_bytes()).ok();
    if errors.is_empty() { Ok(()) } else { Err(Kind::Faults.because(Problem::new(summary))) }
}

fn as_json(problem: &Problem) -> Value {
    let (sql, hint) = problem.hint.iter().partition(|line| line.starts_with(' '));
    let lines =
        |lines: Vec<&String>| lines.iter().map(|line| printable(line.trim_start())).collect::<Vec<_>>();
    json!({
        "message": printable(&problem.message),
        "detail": lines(problem.detail.iter().collect()),
        "hint": lines(hint),
        "sql": lines(sql),
    })
}
