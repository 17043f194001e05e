//! The reasons to refuse a cutover that the user can waive, each by its name.

use clap::ValueEnum;
use pgbraid_core::Problem;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Waiver {
    /// Do not compare the rows
    Rows,
    /// Allow tables with drift
    Drift,
    /// Allow objects that the target lacks or has otherwise
    Schema,
    /// Allow tables, rows and columns that are not published
    LeftBehind,
    /// Allow a source that waits for the subscription as its synchronous standby
    SynchronousStandby,
    /// Do not copy large objects
    LargeObjects,
    /// Do not fence or copy unlogged tables
    UnloggedTables,
    /// Do not fence or copy the user's rows in the tables of extensions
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
