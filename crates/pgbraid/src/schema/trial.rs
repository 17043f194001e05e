//! Creates the source's schema on an empty target in a transaction that is rolled back, to find what another version of
//! PostgreSQL does not accept.

use pgbraid_core::Problem;
use pgbraid_core::schema::{SchemaStep, Section};
use pgbraid_pq::Interrupt;

use super::ddl::{self, Outcome};
use super::roles;
use super::whole::plan_database;
use crate::pg::{Connections, Db, Kind, Result, Server, sqlstate};
use crate::source::own_publication::Selection;

/// The locks that a step can take. All are held until the end, and other sessions need room in the lock table too.
const LOCKS_FOR_STEP: usize = 8;

#[derive(Default)]
pub struct Trial {
    /// The objects that would block the copy, each with the cause.
    pub refused: Vec<(String, Problem)>,
    /// The objects that would be left out.
    pub left_out: Vec<(String, Problem)>,
    /// How many steps there was no room to try.
    pub untried: usize,
}

pub fn run(
    source: &Server,
    both: &mut Connections<'_>,
    tables: &[u32],
    selection: Option<Selection>,
    trusts_owners: bool,
    interrupt: &Interrupt,
) -> Result<Trial> {
    let mut steps = plan_database(source, both, tables, selection, false, interrupt)?;
    steps.retain(|step| step.section <= Section::Rest);
    steps.sort_by_key(|step| (step.section, step.id));
    let roles = roles::plan(both, tables)?;
    let sql =
        "SELECT current_setting('max_locks_per_transaction')::int * current_setting('max_connections')::int";
    let room = steps.len().min(both.target.value::<usize>(sql, &[])? / LOCKS_FOR_STEP);
    both.target.execute("BEGIN READ WRITE")?;
    let outcome = both.target.execute(&format!("SELECT; {}", roles.statements.concat()));
    let outcome = outcome.and_then(|_| try_steps(both.target, &steps[..room], trusts_owners));
    both.target.execute("ROLLBACK")?;
    Ok(Trial { untried: steps.len() - room, ..outcome? })
}

fn try_steps(db: &mut Db, steps: &[SchemaStep], trusts_owners: bool) -> Result<Trial> {
    let mut trial = Trial::default();
    for step in steps {
        match ddl::run(db, step, trusts_owners) {
            Ok(Outcome::Created | Outcome::Existed | Outcome::Unowned(_)) => {}
            // The rows cannot be copied without their table.
            Ok(Outcome::LeftOut(cause)) if step.creates_table() => {
                trial.refused.push((step.object.clone(), cause))
            }
            Ok(Outcome::LeftOut(cause)) => trial.left_out.push((step.object.clone(), cause)),
            // That follows from a table that was refused.
            Err(error) if error.has_code(sqlstate::UNDEFINED_TABLE) && !trial.refused.is_empty() => {}
            Err(error) if error.kind == Kind::Blocked => {
                trial.refused.push((step.object.clone(), *error.problem))
            }
            Err(error) => return Err(error),
        }
    }
    Ok(trial)
}
