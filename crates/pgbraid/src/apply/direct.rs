//! Applies a group's writes in the caller's transaction, outside any stream.

use std::sync::Arc;

use pgbraid_core::apply::{Step, Write};
use pgbraid_core::relation::Table;
use pgbraid_core::statement::{Method, encode};

use super::pipeline::{JobError, Pipeline, SessionState};
use crate::pg::{Db, Error, Kind, Result};

/// Keeps one connection's prepared statements.
#[derive(Default)]
pub struct DirectWriter(SessionState);

impl DirectWriter {
    pub fn merge(
        &mut self,
        db: &mut Db,
        table: &Arc<Table>,
        writes: Vec<Write>,
        method: Method,
    ) -> Result<()> {
        let step = Step::Merge { table: Arc::clone(table), writes, rewrite: false };
        let mut pipeline = Pipeline::new(db, &mut self.0);
        let sent = encode(&step, method, &mut |statement, subject| pipeline.apply(statement, subject));
        match sent.and_then(|()| pipeline.connection().map(drop)) {
            Ok(()) => Ok(()),
            Err(JobError::Refused(failure)) if failure.transient => {
                Err(Kind::Transient.because(failure.problem))
            }
            Err(JobError::Refused(failure)) => {
                Err(Error { code: failure.sqlstate, ..Kind::Blocked.because(failure.problem) })
            }
            Err(JobError::Broken(error)) => Err(error),
            Err(JobError::FinishedExternally) => unreachable!("no prepared transaction is finished"),
        }
    }
}
