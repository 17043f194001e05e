//! Explains a statement that the target refused.

use std::sync::Arc;

use pgbraid_core::apply::{Effect, Failure, Row, describe_key};
use pgbraid_core::ddl::Ddl;
use pgbraid_core::protocol::Format;
use pgbraid_core::relation::{Misfit, OnMissing, Table};
use pgbraid_core::statement::{ALTERED, CLOCK_AHEAD, LOSSY_VALUE, MISCOUNT, Subject};
use pgbraid_core::text::{ident, list};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Diagnostic;

use super::pipeline::JobError;
use crate::ddl::Stopped;
use crate::load::with_widen_hint;
use crate::pg::{Db, Kind, sqlstate};

/// `subject` is `None` for a statement that is about the whole transaction, such as COMMIT.
pub fn explain(db: &Db, diagnostic: &Diagnostic, subject: Option<Subject<'_>>) -> Box<Failure> {
    let error = db.server_error(diagnostic);
    let (table, error) = match subject {
        None => (None, error.context("cannot commit")),
        Some(Subject::Set(table)) => {
            (Some(table), error.context(format!("cannot apply changes to {}", table.name)))
        }
        Some(Subject::Change(change)) => match &change.effect {
            Effect::Row(table, row) => {
                (Some(table), error.map(|cause| row_problem(db, diagnostic, table, row, cause)))
            }
            Effect::Truncate(truncate) => {
                let tables = list(truncate.tables.iter().map(|table| &table.name));
                (None, error.context(format!("cannot truncate {tables}")))
            }
            Effect::Ddl(ddl) => (None, error.context(format!("cannot run {}", ddl.tag))),
            Effect::Skipped(_) => (None, error.context("cannot record a skipped change")),
        },
    };
    let commit = if let Some(Subject::Change(change)) = subject { Some(change.commit) } else { None };
    let clashes =
        matches!(diagnostic.code.as_str(), sqlstate::UNIQUE_VIOLATION | sqlstate::EXCLUSION_VIOLATION);
    let clash = table.filter(|_| clashes).map(Arc::clone);
    let clashing = match subject {
        Some(Subject::Change(change)) if clashes => {
            Some((change.clone(), db.charset.decode(&diagnostic.constraint)))
        }
        _ => None,
    };
    let transient = sqlstate::is_transient(&diagnostic.code);
    let (table, misfit) = (table.map(|table| table.oid), misfit(diagnostic));
    Box::new(Failure {
        commit,
        table,
        clash,
        clashing,
        misfit,
        transient,
        sqlstate: error.code,
        problem: *error.problem,
        ..Failure::default()
    })
}

/// The end of a job whose command has not run.
pub fn of_ddl(ddl: &Arc<Ddl>, commit: Lsn, stopped: Stopped) -> JobError {
    let failure = Failure { commit: Some(commit), ddl: Some(Arc::clone(ddl)), ..Failure::default() };
    JobError::Refused(Box::new(match stopped {
        Stopped::AwaitsTablesync => Failure { awaits_tablesync: true, ..failure },
        Stopped::Failed(error) if error.kind != Kind::Blocked && error.code.is_none() => {
            return JobError::Broken(error);
        }
        Stopped::Failed(error) => Failure {
            transient: error.kind == Kind::Transient,
            sqlstate: error.code,
            problem: *error.problem,
            ..failure
        },
    }))
}

fn misfit(diagnostic: &Diagnostic) -> Option<Misfit> {
    match diagnostic.code.as_str() {
        sqlstate::NOT_NULL_VIOLATION => Some(Misfit::Null),
        sqlstate::CHECK_VIOLATION if diagnostic.constraint.is_empty() => Some(Misfit::NoPartition),
        code => (code == LOSSY_VALUE || sqlstate::is_data_exception(code)).then_some(Misfit::Value),
    }
}

fn row_problem(db: &Db, diagnostic: &Diagnostic, table: &Table, row: &Row, cause: Problem) -> Problem {
    let doing = match row.operation() {
        "insert" => format!("cannot insert into {}", table.name),
        "update" => format!("cannot update {}", table.name),
        _ => format!("cannot delete from {}", table.name),
    };
    let is_missing = diagnostic.code == MISCOUNT && row.old.is_some();
    let mut problem = match is_missing {
        true => Problem::new(format!("{doing}: the row is missing on the target")),
        false => Problem { message: format!("{doing}: {}", cause.message), ..cause },
    };
    if table.format == Format::Text {
        let cells = table.columns.iter().zip(row.keyed().cells()).enumerate();
        let key = cells.filter(|(at, _)| table.key.is_empty() || table.is_key(*at));
        let key = describe_key(key.map(|(_, (column, cell))| (&*column.name, cell)), db.charset);
        problem = problem.detail(format!("The source's row has {key}."));
    }
    if !diagnostic.constraint.is_empty() {
        problem = problem
            .detail(format!("The constraint is {}.", ident(&db.charset.decode(&diagnostic.constraint))));
    }
    let hint = match diagnostic.code.as_str() {
        _ if is_missing && table.on_missing == OnMissing::Insert => {
            "Insert the row on the target. pgbraid cannot insert it, because the source did not send an unchanged TOASTed value."
        }
        _ if is_missing => {
            return problem
                .hint("Insert the row on the target, or change the policy --on-missing. To insert such rows from now on:")
                .command("set on-missing=insert")
                .hint("To leave such updates out from now on:")
                .command("set on-missing=skip");
        }
        LOSSY_VALUE => return with_widen_hint(problem),
        ALTERED => "pgbraid reads the table's definition again.",
        sqlstate::INSUFFICIENT_PRIVILEGE if table.access.role().is_some() => {
            "The table has code, such as triggers or index expressions, so pgbraid applies changes as \
             the table's owner. Grant the missing privilege to the owner. To apply changes as \
             pgbraid's role instead, pass --trust-table-owners."
        }
        CLOCK_AHEAD => {
            "The change is applied when this node's clock reaches the time of the change. Set both nodes' clocks with NTP."
        }
        sqlstate::UNIQUE_VIOLATION if row.old.is_none() && table.stamps.is_none() => {
            return problem
                .hint("Delete or change the target's row. If it has the same key, you can instead change the policy --on-conflict.")
                .hint("To overwrite such rows from now on:")
                .command("set on-conflict=source-wins")
                .hint("To keep such rows from now on:")
                .command("set on-conflict=target-wins");
        }
        sqlstate::UNIQUE_VIOLATION | sqlstate::EXCLUSION_VIOLATION => {
            "Delete or change the target's row that conflicts with this change."
        }
        sqlstate::INSUFFICIENT_PRIVILEGE => {
            "The role needs SELECT, INSERT, UPDATE, DELETE and TRUNCATE on the table, and BYPASSRLS under row security."
        }
        _ => "Change the target's table so that it accepts the row.",
    };
    problem.hint(hint)
}
