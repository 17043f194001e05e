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
                .hint("For those that should follow all along, run this on the source. It locks and rewrites them:"),
            omitted.unlogged.iter().map(|table| format!("ALTER TABLE {table} SET LOGGED;")),
        ));
    }
    if !omitted.materialized.is_empty() && !follows_schema {
        findings.warn(
            Problem::new(format!("materialized views are not replicated: {}", list(&omitted.materialized)))
                .hint("Refresh them on the target once pgbraid wait returns, and whenever the source's are. pgbraid cutover does that too."),
        );
    }
    let (domains, removals): (Vec<String>, Vec<String>) =
        unvalidated::of_domains(source)?.into_iter().unzip();
    if !domains.is_empty() {
        let problem = Problem::new(format!("these domains have a NOT VALID check: {}", list(domains)))
            .detail("The target checks each value that it is sent. So an update of a row with an older, invalid value blocks.")
            .hint("Validate the checks on the source. Or run this on the target, and add them again after a cutover:");
        findings.warn(with_statements(problem, removals));
    }
    if omitted.has_large_objects {
        let hint = "pgbraid cutover copies them.";
        findings.warn(Problem::new("large objects are not replicated, and the source has some").hint(hint));
    }
    Ok(())
}
