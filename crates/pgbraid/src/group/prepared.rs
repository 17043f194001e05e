//! Finishes the prepared transactions of `group alter`, as its coordinator has decided.

use pgbraid_core::group::AlterationId;
use pgbraid_core::text::literal;

use crate::pg::{Db, Result, sqlstate};

/// The transactions that have been prepared for longer than a running command needs.
pub fn abandoned(db: &mut Db) -> Result<Vec<AlterationId>> {
    let sql = "SELECT gid FROM pg_prepared_xacts
               WHERE database = current_database() AND starts_with(gid, $1) AND pg_has_role(owner, 'USAGE')
                 AND prepared < now() - interval '1 s'";
    Ok(db
        .column::<String>(sql, &[AlterationId::PREFIX])?
        .iter()
        .filter_map(|gid| AlterationId::parse(gid))
        .collect())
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
