//! The result of `verify`: as text, as JSON, and as an exit status.

use std::collections::BTreeMap;

use pgbraid_core::text::{NAMED, TableName, excerpt, join, list, shell_word, table_command};
use pgbraid_core::verify::{Counts, Difference, Expectation, Verdict};
use pgbraid_core::{Lsn, Problem};
use serde_json::{Value, json};

use super::align::Stall;
use crate::pg::{Kind, Result};
use crate::report::hints;
use crate::state::status::Drift;

#[derive(Default)]
pub struct TableResult {
    /// The table's OID on the source.
    pub oid: u32,
    pub name: TableName,
    pub verdict: Verdict,
    pub expectation: Option<Expectation>,
    /// The row counts of the source and of the target, if the table was read.
    pub rows: Option<[u64; 2]>,
    pub counts: Counts,
    pub repaired: Counts,
    /// The names of the key's columns.
    pub key: Vec<String>,
    /// Some of the rows that differ: each one's key, or its text if there is no key.
    pub shown: Vec<(Difference, Vec<Option<String>>)>,
    /// Why the table could not be compared or repaired.
    pub problem: Option<Problem>,
    /// Whether that is because the table was altered each time that it was to be read.
    pub is_outdated: bool,
}

impl TableResult {
    pub fn new(name: &TableName, verdict: Verdict) -> Self {
        Self { name: name.clone(), verdict, ..Self::default() }
    }

    pub fn unknown(name: &TableName, problem: Problem) -> Self {
        Self { problem: Some(problem), ..Self::new(name, Verdict::Unknown) }
    }

    fn problem_text(&self) -> Option<String> {
        self.problem.as_ref().map(|problem| hints::complete(&problem.to_string()))
    }

    fn excuse(&self) -> Option<&'static str> {
        let is_needed = self.verdict == Verdict::Excused || self.counts[Difference::Extra] > 0;
        self.expectation.filter(|_| is_needed).and_then(Expectation::excuse)
    }

    fn lines(&self) -> Vec<String> {
        let verdict = match self.verdict {
            Verdict::Equal => return Vec::new(),
            Verdict::Excused => "differs as expected",
            Verdict::Repaired => "is repaired",
            Verdict::Behind => "differs, perhaps only because the target is behind",
            Verdict::Unknown => "was not compared",
            Verdict::Differs => "differs",
        };
        let rows = self
            .rows
            .map(|[source, target]| format!(": {source} row(s) on the source, {target} on the target"));
        let counts =
            if self.counts == Counts::default() { String::new() } else { format!("; {}", self.counts) };
        let mut lines = vec![format!("{} {verdict}{}{counts}", self.name, rows.unwrap_or_default())];
        for (kind, values) in &self.shown {
            let values = join(values.iter().map(|value| value.as_deref().map_or("null".into(), excerpt)));
            let row = if self.key.is_empty() { values } else { format!("({})=({values})", join(&self.key)) };
            lines.push(format!("  {:7} {row}", kind.word()));
        }
        let is_fault = |&kind: &Difference| self.expectation.is_some_and(|it| it.forbids(kind));
        let faults: u64 = Difference::ALL.into_iter().filter(is_fault).map(|kind| self.counts[kind]).sum();
        let unshown = faults - self.shown.len() as u64;
        lines.extend((unshown > 0 && !self.shown.is_empty()).then(|| format!("  and {unshown} more")));
        lines.extend(self.excuse().map(|excuse| format!("  {excuse}")));
        let has_remains = self.verdict != Verdict::Repaired && self.repaired != Counts::default();
        lines.extend(has_remains.then(|| format!("  repaired so far: {}", self.repaired)));
        let problem = self.problem_text().unwrap_or_default();
        lines.extend(problem.lines().map(|line| format!("  {line}")));
        lines
    }

    fn json(&self) -> Value {
        let counts = |counts: Counts| BTreeMap::from(Difference::ALL.map(|kind| (kind.word(), counts[kind])));
        let row = |(kind, values): &(Difference, Vec<Option<String>>)| {
            let key: BTreeMap<_, _> = self.key.iter().zip(values).collect();
            match self.key[..] {
                [] => json!({ "difference": kind.word(), "row": values.first() }),
                _ => json!({ "difference": kind.word(), "key": key }),
            }
        };
        json!({
            "schema": self.name.schema,
            "table": self.name.table,
            "verdict": self.verdict,
            "source_rows": self.rows.map(|rows| rows[0]),
            "target_rows": self.rows.map(|rows| rows[1]),
            "differences": counts(self.counts),
            "repaired": counts(self.repaired),
            "rows": self.shown.iter().map(row).collect::<Vec<_>>(),
            "note": self.problem_text().or(self.excuse().map(Into::into)),
        })
    }
}

pub struct Report {
    /// The subscription.
    pub name: String,
    pub is_repair: bool,
    pub is_group_link: bool,
    /// The LSNs of the last comparison's snapshots.
    pub source_lsn: Lsn,
    pub target_lsn: Lsn,
    pub stall: Option<Stall>,
    pub results: Vec<TableResult>,
}

impl Report {
    /// Drift that needs the user makes its table differ, whatever the comparison of its rows has found.
    pub(super) fn add_drift(&mut self, drift: &Drift) {
        let known = self.results.iter().position(|result| result.name == drift.table);
        // The comparison knows better than a mere suspicion, unless the table's rows are not judged.
        let is_unjudged = |result: &TableResult| {
            result.verdict == Verdict::Excused && result.expectation == Some(Expectation::Nothing)
        };
        if drift.repairing && !known.is_some_and(|at| is_unjudged(&self.results[at])) {
            return;
        }
        let at = known.unwrap_or_else(|| {
            self.results.push(TableResult::new(&drift.table, Verdict::Differs));
            self.results.len() - 1
        });
        let result = &mut self.results[at];
        if result.verdict != Verdict::Differs || result.problem.is_none() {
            (result.verdict, result.problem) = (Verdict::Differs, Some(drift.problem()));
        }
    }
    fn with(&self, verdict: Verdict) -> Vec<&TableName> {
        self.results.iter().filter(|it| it.verdict == verdict).map(|it| &it.name).collect()
    }

    fn verdict(&self) -> Verdict {
        self.results.iter().map(|result| result.verdict).max().unwrap_or(Verdict::Equal)
    }

    pub fn lines(&self) -> Vec<String> {
        let labels = [
            (Verdict::Equal, "equal"),
            (Verdict::Excused, "different as expected"),
            (Verdict::Repaired, "repaired"),
            (Verdict::Behind, "undecided"),
            (Verdict::Unknown, "not compared"),
            (Verdict::Differs, "different"),
        ];
        let counted = labels.map(|(verdict, label)| (self.with(verdict).len(), label));
        let tally = join(
            counted.iter().filter(|(count, _)| *count > 0).map(|(count, label)| format!("{count} {label}")),
        );
        let rows: u64 = self.results.iter().filter_map(|result| result.rows).map(|rows| rows[0]).sum();
        let summary = match self.results.len() {
            0 => format!("Subscription \"{}\" has no tables.", self.name),
            tables => format!("Of {tables} table(s) with {rows} row(s) at {}: {tally}.", self.source_lsn),
        };
        self.results.iter().flat_map(TableResult::lines).chain([summary]).collect()
    }

    pub fn json(&self) -> Value {
        json!({
            "name": self.name,
            "verdict": self.verdict(),
            "source_lsn": self.source_lsn,
            "target_lsn": self.target_lsn,
            "tables": self.results.iter().map(TableResult::json).collect::<Vec<_>>(),
        })
    }

    /// Fails unless every table is known to be as it should be.
    pub fn conclude(&self) -> Result<()> {
        let (verdict, name) = (self.verdict(), &self.name);
        let tables = list(self.with(verdict));
        let (kind, problem) = match verdict {
            Verdict::Equal | Verdict::Excused | Verdict::Repaired => return Ok(()),
            Verdict::Behind => {
                (Kind::Refused, Problem::new(format!("cannot tell whether {tables} would be equal")))
            }
            Verdict::Unknown => (Kind::Refused, Problem::new(format!("could not compare {tables}"))),
            Verdict::Differs => {
                let differing =
                    self.results.iter().filter(|it| it.verdict == verdict && it.counts != Counts::default());
                let with_rows: Vec<TableName> = differing.map(|it| it.name.clone()).take(NAMED).collect();
                let problem = Problem::new(format!("the target differs from the source in {tables}"));
                let problem = match (with_rows.is_empty(), self.is_repair) {
                    (true, _) => problem,
                    _ if self.is_group_link => {
                        problem.hint("On a node that has the correct version of a row, write that row again. The write is replicated to all nodes.")
                    }
                    (false, false) => {
                        let flag = |table: &TableName| format!(" --table {}", shell_word(&table.to_string()));
                        problem
                            .hint("To make the rows of these tables equal, which also deletes the extra ones:")
                            .command(format!("verify --name {name} --repair{}", String::from_iter(with_rows.iter().map(flag))))
                    }
                    (false, true) => self
                        .hint_after_repair(problem)
                        .hint("To empty these tables and copy them again:")
                        .command(table_command(name, "resync", &with_rows)),
                };
                (Kind::Faults, problem)
            }
        };
        Err(kind.because(match &self.stall {
            Some(stall) if !self.with(Verdict::Behind).is_empty() => self.explain(problem, stall),
            _ => problem,
        }))
    }

    fn hint_after_repair(&self, problem: Problem) -> Problem {
        let differing = || self.results.iter().filter(|it| it.verdict == Verdict::Differs);
        let problem = match differing().any(|it| it.problem.is_some()) {
            true => problem.hint("Fix the cause that is shown, and repair again."),
            false => problem,
        };
        let is_keyless_gap = |it: &&TableResult| {
            it.problem.is_none() && it.key.is_empty() && it.counts[Difference::Missing] > 0
        };
        match list(differing().filter(is_keyless_gap).map(|it| &it.name)) {
            tables if tables.is_empty() => problem,
            tables => problem
                .detail(format!("Without a key, the repair cannot find a missing row that the source keeps updating in {tables}."))
                .hint("To have the next update insert such a row, run this, and then repair again:")
                .command(format!("set --name {} on-missing=insert", self.name)),
        }
    }

    fn explain(&self, problem: Problem, stall: &Stall) -> Problem {
        let Self { name, source_lsn: source, target_lsn: target, .. } = self;
        let problem = problem.detail(format!(
            "The source is at {source} and the target at {target}, so the target may only lack changes that are not applied yet."
        ));
        match stall {
            Stall::Stopped(start) => {
                start.add_to(problem.detail("No daemon runs the subscription.")).hint("Then verify again.")
            }
            Stall::Paused => problem
                .detail("The subscription is paused.")
                .hint("Resume it, and verify again:")
                .command(format!("resume --name {name}")),
            Stall::Blocked(error) => {
                let cause = error.lines().next().unwrap_or_default();
                let problem = problem.detail(format!("The subscription is blocked: {cause}"));
                if !error.contains("--on-missing") && !error.contains("--on-conflict") {
                    return problem.hint("To see how to fix it:").command(format!("status --name {name}"));
                }
                let mut lacking =
                    self.results.iter().filter(|it| it.counts[Difference::Missing] > 0).peekable();
                // Only a table with a key can lack a value that the insert needs.
                let is_keyless = lacking.peek().is_some() && lacking.all(|it| it.key.is_empty());
                let policy = if is_keyless { "insert" } else { "skip" };
                problem
                    .hint("If a missing row blocks the subscription, get past that row, and then repair:")
                    .command(format!("set --name {name} on-missing={policy}"))
                    .command(format!("wait --name {name}"))
                    .command(format!("verify --name {name} --repair"))
                    .command(format!("set --name {name} on-missing=stop"))
                    .hint("For a key that exists already, set on-conflict=source-wins in the same way.")
            }
        }
    }
}
