//! Keeps `pgbraid.schema_step`, the objects still to be created. A step is deleted in the transaction that runs it.

use pgbraid_core::Problem;
use pgbraid_core::schema::{SchemaStep, Section};
use pgbraid_core::text::{array, list};
use serde::{Deserialize, Serialize};

use super::ddl::{self, Outcome};
use crate::pg::{Db, Error, Kind, Result};

/// A step that waits for the user, without its statements.
#[derive(Serialize, Deserialize)]
pub struct LeftOut {
    pub id: u32,
    pub object: String,
    pub cause: String,
}

/// Appends steps whose ids count from 1. Returns the last id of the earlier steps, which is added to each new id.
pub fn store(db: &mut Db, subscription: &str, steps: &[SchemaStep]) -> Result<u32> {
    let sql = "SELECT coalesce(max(id), 0) FROM pgbraid.schema_step WHERE subscription = $1";
    let last: u32 = db.value(sql, &[subscription])?;
    let columns =
        "wave, object, sql, owner_sql, optional, access_sql, grantable, owner, schema_name, runs_as_owner,
                   lends_privileges, left_out, is_trusted";
    let sql = format!(
        "INSERT INTO pgbraid.schema_step (subscription, id, needs, {columns})
         SELECT $1, id + $3, ARRAY(SELECT unnest(needs) + $3), {columns} FROM json_populate_recordset(NULL::pgbraid.schema_step, $2)"
    );
    if !steps.is_empty() {
        let steps = serde_json::to_string(steps).expect("steps hold only strings and numbers");
        db.query(&sql, &[subscription, &steps, &last.to_string()])?;
    }
    Ok(last)
}

/// Every step that is not done, in order.
pub fn all(db: &mut Db, subscription: &str) -> Result<Vec<SchemaStep>> {
    let mut steps: Vec<SchemaStep> =
        db.rows("SELECT * FROM pgbraid.schema_step WHERE subscription = $1", &[subscription])?;
    steps.sort_by_key(|step| (step.section, step.id));
    Ok(steps)
}

/// The steps that have not been left out.
pub fn pending(db: &mut Db, subscription: &str) -> Result<Vec<SchemaStep>> {
    Ok(all(db, subscription)?.into_iter().filter(|step| step.left_out.is_none()).collect())
}

pub fn left_out(db: &mut Db, subscription: &str) -> Result<Vec<LeftOut>> {
    let sql = "SELECT id, object, left_out AS cause FROM pgbraid.schema_step WHERE subscription = $1 AND left_out IS NOT NULL ORDER BY id";
    db.rows(sql, &[subscription])
}

/// The warning, if steps were left out.
pub fn reminder(db: &mut Db, subscription: &str) -> Result<Option<Problem>> {
    let steps = left_out(db, subscription)?;
    Ok((!steps.is_empty()).then(|| {
        Problem::new(format!("the copied schema lacks {}", list(steps.iter().map(|step| &step.object))))
            .hint("To see why, and to try again:")
            .command(format!("schema --name {subscription}"))
    }))
}

pub fn remove(db: &mut Db, subscription: &str, ids: &[u32]) -> Result<()> {
    let sql = "DELETE FROM pgbraid.schema_step WHERE subscription = $1 AND id = ANY ($2::int[])";
    db.query(sql, &[subscription, &array(ids)]).map(drop)
}

/// Marks a step as confirmed, unless its SQL has changed since the user saw it.
pub fn confirm(db: &mut Db, subscription: &str, step: &SchemaStep) -> Result<()> {
    let sql = "UPDATE pgbraid.schema_step SET is_trusted = true WHERE subscription = $1 AND id = $2 AND sql = $3 AND owner_sql = $4";
    db.query(sql, &[subscription, &step.id.to_string(), &step.sql, &step.owner_sql]).map(drop)
}

/// Runs a step, and records how it went. Call it in a transaction.
pub fn run(db: &mut Db, subscription: &str, step: &SchemaStep, trusts_owners: bool) -> Result<Outcome> {
    if !step.is_trusted {
        let problem = Problem::new(format!("the step for {} needs your confirmation", step.object))
            .detail("An earlier pgbraid stored it where other roles could have changed it.")
            .hint("To read its SQL, and to confirm it:")
            .command(format!("schema --name {subscription} --confirm"));
        return Err(Kind::Blocked.because(problem));
    }
    let sql = "SELECT object FROM pgbraid.schema_step WHERE subscription = $1 AND id = ANY ($2::int[])";
    let lacking: Vec<String> = match step.needs[..] {
        [] => Vec::new(),
        _ => db.column(sql, &[subscription, &array(&step.needs)])?,
    };
    let outcome = match lacking[..] {
        [] => ddl::run(db, step, trusts_owners).map_err(|error| explain(error, subscription, step))?,
        _ => Outcome::LeftOut(Problem::new(format!("it would widen access without {}", list(&lacking)))),
    };
    let update = |db: &mut Db, more: &str, cause: &Problem| {
        let sql = format!(
            "UPDATE pgbraid.schema_step SET left_out = $3 {more} WHERE subscription = $1 AND id = $2"
        );
        db.query(&sql, &[subscription, &step.id.to_string(), &cause.message]).map(drop)
    };
    match &outcome {
        Outcome::Created | Outcome::Existed => remove(db, subscription, &[step.id])?,
        Outcome::LeftOut(cause) => update(db, "", cause)?,
        Outcome::Unowned(cause) => {
            // What remains of the step is its change of owner, which the user can try again.
            let rest = ", object = 'owner of ' || object, sql = owner_sql, owner_sql = '', access_sql = '', grantable = '',
                        optional = true, runs_as_owner = false, lends_privileges = false";
            update(db, rest, cause)?
        }
    }
    Ok(outcome)
}

/// Names the object in a step's error and, if a person must fix the cause, says how to skip the step.
fn explain(error: Error, subscription: &str, step: &SchemaStep) -> Error {
    let advice = match step.section {
        Section::SetAside => "Fix the cause. If you do not need the object, or have created it yourself",
        _ => "Fix the cause, or create the object yourself. If you do not need the object",
    };
    let skip = format!("schema --name {subscription} --skip {}", step.id);
    let is_blocked = error.kind == Kind::Blocked;
    error
        .context(format!("cannot create {}", step.object))
        .map(|problem| if is_blocked { problem.hint(format!("{advice}:")).command(skip) } else { problem })
}
