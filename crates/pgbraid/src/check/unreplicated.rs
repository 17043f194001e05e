//! Warns of the source's data that logical decoding never sends, or that the target may refuse.

use pgbraid_core::Problem;
use pgbraid_core::text::list;

use super::findings::{Findings, with_statements};
use crate::catalog::{unreplicated, unvalidated};
use crate::pg::{Db, Result};

pub fn check(source: &mut Db, follows_schema: bool, findings: &mut Findings) -> Result<()> {
    let omitted = unreplicated::find(source)?;
    if !omitted.unlogged.is_empty() {
        findings.warn(with_statements(
            Problem::new(format!("unlogged tables are not replicated: {}", list(&omitted.unlogged)))
                .detail("pgbraid cutover copies their rows.")
                .hint("To replicate such a table continuously, run this on the source. The statement locks and rewrites the table:"),
            omitted.unlogged.iter().map(|table| format!("ALTER TABLE {table} SET LOGGED;")),
        ));
    }
    if !omitted.materialized.is_empty() && !follows_schema {
        findings.warn(
            Problem::new(format!("materialized views are not replicated: {}", list(&omitted.materialized)))
                .hint(
                    "Refresh the views on the target after pgbraid wait returns, and whenever you refresh \
                     them on the source. pgbraid cutover also refreshes them.",
                ),
        );
    }
    let (domains, removals): (Vec<String>, Vec<String>) =
        unvalidated::of_domains(source)?.into_iter().unzip();
    if !domains.is_empty() {
        let problem = Problem::new(format!("these domains have a NOT VALID check: {}", list(domains)))
            .detail("The target checks every value that it receives. So an update of a row that holds an \
                 older, invalid value blocks replication.")
            .hint("Validate the checks on the source. Or run this on the target to drop the checks, and add them again after a cutover:");
        findings.warn(with_statements(problem, removals));
    }
    if omitted.has_large_objects {
        let hint = "pgbraid cutover copies them.";
        findings.warn(Problem::new("large objects are not replicated, and the source has some").hint(hint));
    }
    Ok(())
}
