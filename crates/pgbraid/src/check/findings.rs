//! Collects errors and warnings, and keeps each short however many tables it is about.

use pgbraid_core::Problem;

use super::managed;
use crate::pg::{Db, Error, Kind, Result, Side, sqlstate};

/// How many tables or statements one finding spells out.
pub const SHOWN: usize = 20;

#[derive(Debug, Default)]
pub struct Findings {
    pub errors: Vec<Error>,
    pub warnings: Vec<Problem>,
}

impl Findings {
    pub fn refuse(&mut self, problem: impl Into<Option<Problem>>) {
        self.errors.extend(problem.into().map(|problem| Kind::Refused.because(problem)));
    }

    pub fn warn(&mut self, problem: impl Into<Option<Problem>>) {
        self.warnings.extend(problem.into());
    }

    /// Adds an error if the problem is certain to cause a failure, and otherwise a warning.
    pub fn add(&mut self, is_certain: bool, problem: impl Into<Option<Problem>>) {
        if is_certain { self.refuse(problem) } else { self.warn(problem) }
    }

    /// Records the error, if there is one. After a lost connection every check fails with the same error, which is
    /// recorded once.
    pub fn record_error<T>(&mut self, outcome: Result<T>) -> Option<T> {
        let is_known = |error: &Error| self.errors.iter().any(|known| known.problem == error.problem);
        let new_error = outcome.as_ref().err().filter(|error| !is_known(error));
        self.errors.extend(new_error.cloned());
        outcome.ok()
    }

    /// Runs a check whose failure is an error.
    pub fn require<T>(&mut self, check: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        let outcome = check(self);
        self.record_error(outcome)
    }

    /// Runs a check that replication can do without. If the server refuses its query, that is only a warning.
    pub fn check_or_warn<T>(&mut self, what: &str, check: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        match check(self) {
            Err(error) if error.kind == Kind::Blocked => {
                self.warn(*error.context(format!("cannot check {what}")).problem);
                None
            }
            outcome => self.record_error(outcome),
        }
    }

    /// Adds to each finding where the side is that it is to be fixed on, unless it says so already.
    pub fn locate(&mut self, side: Side, address: &str) {
        let errors = self.errors.iter_mut().map(|error| &mut *error.problem);
        for problem in errors.chain(&mut self.warnings) {
            let names = |text: &String, side: Side| text.contains(&format!("the {side}"));
            let hints_name =
                |side| problem.hint.iter().any(|line| !line.starts_with(' ') && names(line, side));
            let is_about = match [Side::Source, Side::Target].into_iter().any(hints_name) {
                true => hints_name(side),
                false => names(&problem.message, side),
            };
            let start = format!("Here, the {side} is ");
            if is_about && !problem.detail.iter().any(|line| line.starts_with(&start)) {
                problem.detail.push(format!("{start}on {address}."));
            }
        }
    }

    /// Words the remedies for the managed service that this side is on, if it is on one.
    pub fn reword_for(&mut self, side: Side, db: &mut Db) {
        if let Ok(Some(service)) = managed::find(db) {
            let errors = self.errors.iter_mut().map(|error| &mut *error.problem);
            errors
                .chain(&mut self.warnings)
                .for_each(|problem| service.reword(problem, &format!("the {side}")));
        }
    }

    /// Logs the findings. The last error is returned instead, with the exit status of the most serious one.
    ///
    /// If all errors are transient, nothing is logged, since the checks will run again.
    pub fn enforce(mut self) -> Result<()> {
        if self.errors.iter().any(|error| error.kind == Kind::Interrupted) {
            return Err(Error::interrupted());
        }
        let may_pass =
            |error: &Error| error.kind == Kind::Transient && !error.has_code(sqlstate::CONNECTION_REJECTED);
        if !self.errors.is_empty() && self.errors.iter().all(may_pass) {
            return Err(self.errors.swap_remove(0));
        }
        self.warnings.iter().for_each(|problem| tracing::warn!("{problem}"));
        let is_fatal = self.errors.iter().any(|error| error.kind == Kind::Fatal);
        let Some(last) = self.errors.pop() else { return Ok(()) };
        self.errors.iter().for_each(|error| tracing::error!("{}", error.problem));
        Err(Error { kind: if is_fatal { Kind::Fatal } else { Kind::Refused }, ..last })
    }
}

/// Groups items by their key, in order of appearance. There must be few keys.
pub fn grouped<K: PartialEq, T>(items: impl IntoIterator<Item = (K, T)>) -> Vec<(K, Vec<T>)> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for (key, item) in items {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, group)) => group.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups
}

/// One problem for several of a kind, with the advice for the first few.
pub fn merged(problems: impl IntoIterator<Item = Problem>) -> Option<Problem> {
    fn extend(lines: &mut Vec<String>, more: Vec<String>) {
        for line in more {
            if !lines.contains(&line) {
                lines.push(line);
            }
        }
    }
    let mut problems = problems.into_iter();
    let mut first = problems.next()?;
    for Problem { message, detail, hint } in problems.by_ref().take(SHOWN - 1) {
        first.detail.push(format!("Also: {message}."));
        extend(&mut first.detail, detail);
        extend(&mut first.hint, hint);
    }
    Some(match problems.count() {
        0 => first,
        more => first.detail(format!(
            "There are {more} more problems of this kind, which are listed once these are fixed."
        )),
    })
}

/// Adds the first few statements.
pub fn with_statements(problem: Problem, statements: impl IntoIterator<Item = String>) -> Problem {
    let mut statements = statements.into_iter();
    let problem = statements.by_ref().take(SHOWN).fold(problem, Problem::run);
    match statements.count() {
        0 => problem,
        more => {
            problem.hint(format!("There are {more} more statements, which are listed once these have run."))
        }
    }
}

/// Adds the statements that fix a problem, and where to run them.
pub fn with_fix(problem: Problem, side: Side, statements: impl IntoIterator<Item = String>) -> Problem {
    with_statements(problem.hint(format!("Run this on the {side}:")), statements)
}

/// Adds the statements that give these tables `REPLICA IDENTITY FULL`.
pub fn with_full_identity(problem: Problem, tables: &[impl std::fmt::Display]) -> Problem {
    with_statements(problem, tables.iter().map(|table| format!("ALTER TABLE {table} REPLICA IDENTITY FULL;")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(kinds: &[Kind]) -> Option<Kind> {
        let mut findings = Findings::default();
        findings.warn(Problem::new("a warning"));
        findings.errors.extend(kinds.iter().map(|kind| kind.because(Problem::new("an error"))));
        findings.enforce().err().map(|error| error.kind)
    }

    #[test]
    fn the_gravest_error_decides_and_only_passing_ones_are_tried_again() {
        assert_eq!(outcome(&[]), None);
        assert_eq!(outcome(&[Kind::Transient, Kind::Transient]), Some(Kind::Transient));
        assert_eq!(outcome(&[Kind::Blocked, Kind::Transient]), Some(Kind::Refused));
        assert_eq!(outcome(&[Kind::Fatal, Kind::Refused]), Some(Kind::Fatal));
        assert_eq!(outcome(&[Kind::Fatal, Kind::Interrupted]), Some(Kind::Interrupted));
    }

    #[test]
    fn many_problems_become_one_of_bounded_length() {
        let each =
            |n| Problem::new(format!("t{n} is bad")).detail("Why.").hint("Run:").run(format!("FIX {n};"));
        let problem = merged((0..10_000).map(each)).unwrap();
        assert_eq!((problem.detail.len(), problem.hint.len()), (SHOWN + 1, SHOWN + 1));
        assert!(problem.detail[SHOWN].contains("9980 more"));
    }
}
