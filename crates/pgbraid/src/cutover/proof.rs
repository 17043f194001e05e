//! Compares every row before a cutover, while the source takes writes.

use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::{Request, Waiver};
use crate::check::SHOWN;
use crate::pg::{Kind, Result};
use crate::verify::{self, Session, VerifyOptions};

const WORKERS: usize = 4;
/// How many rows of each kind are quoted for a table.
const ROWS_SHOWN: usize = 3;

/// Only the wait for a common moment counts against the timeout, because the scan takes as long as the data needs.
pub fn require_equal_rows(request: &Request, stop: &Interrupt) -> Result<()> {
    if request.waives(Waiver::Rows) {
        return Ok(());
    }
    let forward = &request.forward;
    let options = VerifyOptions {
        repair: false,
        trust_table_owners: request.trusts_owners,
        workers: WORKERS,
        show: ROWS_SHOWN,
        patience: Some(request.timeout),
    };
    let session =
        Session::open(forward.source.clone(), forward.target.clone(), &forward.name, options, stop.clone());
    let report = session.and_then(|mut session| verify::rows(&mut session)).map_err(|error| match error.kind {
        Kind::Interrupted if stop.is_raised() => error,
        Kind::Interrupted => error.map(|problem| {
            let doing = "It was waiting to compare the rows. Before that, every open transaction that has written \
                 on the source's server must end.";
            Waiver::Rows.offer(problem.detail(doing))
        }),
        _ => error.context("cannot compare the rows").map(|problem| Waiver::Rows.offer(problem)),
    })?;
    report.conclude().map_err(|error| {
        let problem = report.lines().into_iter().take(2 * SHOWN).fold(*error.problem, Problem::detail);
        Kind::Refused.because(Waiver::Rows.offer(problem))
    })
}
