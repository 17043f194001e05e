//! The reasons to refuse a cutover that the user can waive, each by its name.

use clap::ValueEnum;
use pgbraid_core::Problem;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Waiver {
    /// Do not compare the rows
    Rows,
    /// Allow tables that pgbraid status reports as drifted
    Drift,
    /// Allow schema objects that are missing or different on the target
    Schema,
    /// Allow tables, rows and columns that are not published
    LeftBehind,
    /// Allow a source that waits for the subscription as its synchronous standby
    SynchronousStandby,
    /// Do not copy large objects
    LargeObjects,
    /// Do not stop writes to unlogged tables, and do not copy them
    UnloggedTables,
    /// Do not stop writes to the tables of extensions, and do not copy the rows that users added to them
    ExtensionTables,
    /// Do not refresh materialized views
    MaterializedViews,
}

impl Waiver {
    /// Adds the way past a problem of this kind.
    pub fn offer(self, problem: Problem) -> Problem {
        let value = self.to_possible_value().expect("no variant is hidden");
        problem.hint(format!("To cut over anyway, pass --waive {}.", value.get_name()))
    }
}
