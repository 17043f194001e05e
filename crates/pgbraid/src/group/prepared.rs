//! Finishes the prepared transactions of `group alter`, as its coordinator has decided.

use pgbraid_core::Problem;
use pgbraid_core::group::AlterationId;
use pgbraid_core::text::literal;
use pgbraid_pq::Interrupt;

use super::Group;
use crate::pg::{Db, Kind, Result, sqlstate};

/// A transaction that has been prepared for this long has outlived its command.
pub const ABANDONED_AFTER: &str = "1 s";

/// The transactions that have been prepared for longer than `age`.
pub fn older_than(db: &mut Db, age: &str) -> Result<Vec<AlterationId>> {
    let sql = "SELECT gid FROM pg_prepared_xacts
               WHERE database = current_database() AND starts_with(gid, $1) AND pg_has_role(owner, 'USAGE')
                 AND prepared < now() - $2::interval";
    Ok(db
        .column::<String>(sql, &[AlterationId::PREFIX, age])?
        .iter()
        .filter_map(|gid| AlterationId::parse(gid))
        .collect())
}

/// Finishes every such transaction on a node, or fails if its coordinator cannot say how.
pub fn finish_all(group: &Group, db: &mut Db) -> Result<()> {
    for id in older_than(db, "0")? {
        let coordinator = group.nodes.iter().find(|node| node.name == id.coordinator);
        let coordinator = coordinator.and_then(|node| group.connect(node, &Interrupt::default()).ok());
        let problem = Problem::new("a group alter has not finished, and keeps the group's tables locked");
        match coordinator.map(|(mut db, _)| decision(&mut db, &id)).transpose()? {
            Some(Some(commits)) => finish(db, &id, commits)?,
            Some(None) => return Err(Kind::Refused.because(problem.hint("Let it end first."))),
            None => {
                let gid = literal(&id.to_string());
                let problem = problem
                    .detail(format!("Only node {} knows whether the group alter has committed, and that node cannot be reached.", id.coordinator))
                    .hint("If that node is permanently lost, check whether any other node has the schema change. If one has it, run this:")
                    .run(format!("COMMIT PREPARED {gid};"))
                    .hint("Otherwise run this:")
                    .run(format!("ROLLBACK PREPARED {gid};"));
                return Err(Kind::Refused.because(problem));
            }
        }
    }
    Ok(())
}

/// Whether the coordinator has committed. `None` while its transaction is open.
pub fn decision(coordinator: &mut Db, id: &AlterationId) -> Result<Option<bool>> {
    let sql = "SELECT nullif(pg_xact_status($1::xid8), 'in progress') = 'committed'";
    coordinator.value(sql, &[&id.xid.to_string()])
}

/// Succeeds also if another process has finished it.
pub fn finish(db: &mut Db, id: &AlterationId, commits: bool) -> Result<()> {
    let verb = if commits { "COMMIT" } else { "ROLLBACK" };
    match db.execute(&format!("{verb} PREPARED {}", literal(&id.to_string()))) {
        Err(error) if error.has_code(sqlstate::UNDEFINED_OBJECT) => Ok(()),
        outcome => outcome.map(drop),
    }
}
