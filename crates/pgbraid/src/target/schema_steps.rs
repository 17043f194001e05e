//! The objects that the copy has still to create. A step leaves the list in the transaction that runs it.

use pgbraid_core::dump::{SchemaStep, Wave};
use pgbraid_core::sql::literal;

use super::state::Subscription;
use crate::db::Db;
use crate::error::{Error, Kind, Result};

/// The object exists already: a relation, a schema, a function, anything else, a primary key, a partition.
const EXISTS: [&str; 6] = ["42P07", "42P06", "42723", "42710", "42P16", "42809"];
/// A table, type or function that the object needs does not exist.
const LACKS: [&str; 3] = ["42P01", "42704", "42883"];

pub fn store(db: &mut Db, subscription: &str, steps: &[SchemaStep]) -> Result<()> {
    let sql = "INSERT INTO pgbraid.schema_step
               SELECT $1, id, wave, object, sql, owner_sql, optional FROM json_populate_recordset(NULL::pgbraid.schema_step, $2)";
    db.query(
        sql,
        &[subscription, &serde_json::to_string(steps).expect("steps hold only strings and numbers")],
    )
    .map(drop)
}

pub fn pending(db: &mut Db, subscription: &str) -> Result<Vec<SchemaStep>> {
    db.rows("SELECT * FROM pgbraid.schema_step WHERE subscription = $1 ORDER BY id", &[subscription])
}

/// The statement that takes a step off the list.
pub fn removal(subscription: &Subscription, step: &SchemaStep) -> String {
    format!(
        "DELETE FROM pgbraid.schema_step WHERE subscription = {} AND id = {}",
        literal(&subscription.name),
        step.id
    )
}

/// How a step went.
pub enum Outcome {
    Created,
    /// It was created, and belongs to pgbraid's role.
    Unowned(Error),
    Existed,
    /// It was left out: it is optional, or needs something that is not copied.
    Omitted(Error),
}

/// Runs a step. Call it in a transaction.
pub fn run(db: &mut Db, step: &SchemaStep) -> Result<Outcome> {
    // An index depends on no other table, so what it lacks is a fault of the target.
    let may_be_left_out =
        |error: &Error| step.wave != Wave::Indexes && LACKS.iter().any(|code| error.has_code(code));
    let outcome = match attempt(db, &step.sql) {
        Ok(()) if step.owner_sql.is_empty() => Outcome::Created,
        Ok(()) => attempt(db, &step.owner_sql).map_or_else(Outcome::Unowned, |()| Outcome::Created),
        // The step is all that is left of the user's index, and what has its name may be anything.
        Err(error) if step.wave == Wave::SetAside => return Err(error),
        Err(error) if EXISTS.iter().any(|code| error.has_code(code)) => Outcome::Existed,
        Err(error) if step.optional || may_be_left_out(&error) => Outcome::Omitted(error),
        Err(error) => return Err(error),
    };
    match outcome {
        Outcome::Unowned(error) | Outcome::Omitted(error) if error.kind != Kind::Blocked => Err(error),
        outcome => Ok(outcome),
    }
}

fn attempt(db: &mut Db, sql: &str) -> Result<()> {
    db.execute("SAVEPOINT step")?;
    db.execute(sql).map(drop).or_else(|error| db.execute("ROLLBACK TO step").and(Err(error)))
}

/// Adds the way out to the error of a step that a person must mend.
pub fn explain(error: Error, subscription: &Subscription, step: &SchemaStep) -> Error {
    let hint = match step.wave {
        Wave::SetAside => {
            "Mend the cause. To do without it, or if you have created it yourself, run this on the target:"
        }
        _ => "Mend the cause, or create it yourself. To do without it, run this on the target:",
    };
    match error.kind {
        Kind::Blocked => {
            error.map(|problem| problem.hint(hint).run(format!("{};", removal(subscription, step))))
        }
        _ => error,
    }
}
