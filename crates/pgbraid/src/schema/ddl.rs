//! Creates one object of a copied schema. At no moment does anyone have more access to the object than on the source.

use pgbraid_core::Problem;
use pgbraid_core::relation::{Access, Denial, Restriction};
use pgbraid_core::schema::{SchemaStep, Section};
use pgbraid_core::text::{ident, join};

use crate::pg::{Db, Error, Kind, Lock, Result, sqlstate};
use crate::privilege::{self, RoleAccess};

/// The object exists already: a relation, a schema, a function, anything else, a primary key, a partition.
const EXISTS: [&str; 6] = [
    sqlstate::DUPLICATE_TABLE,
    sqlstate::DUPLICATE_SCHEMA,
    sqlstate::DUPLICATE_FUNCTION,
    sqlstate::DUPLICATE_OBJECT,
    sqlstate::INVALID_TABLE_DEFINITION,
    sqlstate::WRONG_OBJECT_TYPE,
];
/// A table, type or function that the object needs does not exist.
const LACKS: [&str; 3] =
    [sqlstate::UNDEFINED_TABLE, sqlstate::UNDEFINED_OBJECT, sqlstate::UNDEFINED_FUNCTION];

pub enum Outcome {
    Created,
    Existed,
    /// The object was created, but could not be given to its owner. It belongs to pgbraid's role.
    Unowned(Problem),
    /// The object was not created, and the rows can be replicated without it.
    LeftOut(Problem),
}

/// Runs a step. Call it in a transaction.
pub fn run(db: &mut Db, step: &SchemaStep, trusts_owners: bool) -> Result<Outcome> {
    let is_among = |error: &Error, codes: &[&str]| codes.iter().any(|code| error.has_code(code));
    // `pg_dump` has written its money constants under this locale.
    db.execute(
        "SET LOCAL lc_monetary = 'C'; SET LOCAL check_function_bodies = off; SET LOCAL pgbraid.capture = on",
    )?;
    let error = match db.attempt(|db| create(db, step, trusts_owners))? {
        // A set-aside step is the only record of the user's index. An object with its name may be something else.
        Err(error) if step.section != Section::SetAside => error,
        outcome => return outcome,
    };
    if step.optional {
        db.attempt(|db| db.execute_grants(&step.access_sql))?.ok();
    } else if is_among(&error, &EXISTS) {
        return Ok(Outcome::Existed);
    }
    // The missing object may be a table that is not replicated. But an index needs no other table, so there a missing
    // object is a fault of the target.
    let is_left_out = step.optional
        || (step.section != Section::Indexes && is_among(&error, &LACKS))
        || (step.lends_privileges && error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE));
    if is_left_out { Ok(Outcome::LeftOut(*error.problem)) } else { Err(error) }
}

fn create(db: &mut Db, step: &SchemaStep, trusts_owners: bool) -> Result<Outcome> {
    let runs_as_owner = step.runs_as_owner && !trusts_owners;
    let owner = if runs_as_owner { privilege::role_access(db, &step.owner)? } else { None };
    match owner.filter(|owner| !owner.is_trusted) {
        Some(owner) => create_as(db, step, owner)?,
        None => db.execute_grants(&step.sql)?,
    }
    revoke_default_privileges(db, step)?;
    db.execute_grants(&step.access_sql)?;
    if step.owner_sql.is_empty() {
        return Ok(Outcome::Created);
    }
    // Only a superuser may give an object to a role that could not have created it.
    let given = match db.attempt(|db| db.execute(&step.owner_sql))? {
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {
            db.attempt(|db| with_create_privilege(db, step, |db| db.execute(&step.owner_sql)))?
        }
        outcome => outcome,
    };
    let Err(error) = given else { return Ok(Outcome::Created) };
    if step.lends_privileges && !privilege::role_access(db, &step.owner)?.is_some_and(|it| it.is_trusted) {
        return Err(
            error.context("without its original owner, the object would run with pgbraid's privileges")
        );
    }
    Ok(Outcome::Unowned(*error.problem))
}

/// Runs the step as its owner, who lacks pgbraid's privileges.
fn create_as(db: &mut Db, step: &SchemaStep, RoleAccess { role, obstacle, .. }: RoleAccess) -> Result<()> {
    match obstacle {
        // These tables still belong to pgbraid's role. They have no code, and no other role can add any.
        Some(Restriction::NotMember) if step.section == Section::ForeignKeys => {
            return db.execute_grants(&step.sql);
        }
        Some(obstacle) => {
            let denial =
                Denial { owner: role, code: vec!["its expressions and their types".into()], obstacle };
            let problem = denial.explain("it may run code".into(), db.side(), &db.role()?);
            return Err(Kind::Blocked.because(problem).with_code(sqlstate::INSUFFICIENT_PRIVILEGE));
        }
        None => {}
    }
    let access = Access::AsOwner(role);
    privilege::enable(db, [&access])?;
    let created = with_create_privilege(db, step, |db| {
        privilege::execute(db, &access, &step.sql)
            .and_then(|()| privilege::fire_deferred_triggers(db, &access))
    });
    let hint = format!("It runs as {}, unless you pass --trust-table-owners.", ident(&step.owner));
    created.map_err(|error| error.hint_for(sqlstate::INSUFFICIENT_PRIVILEGE, &hint))
}

/// Lets the step's owner create objects in its schema while `work` runs. No other session sees the grant.
fn with_create_privilege<T>(
    db: &mut Db,
    step: &SchemaStep,
    work: impl FnOnce(&mut Db) -> Result<T>,
) -> Result<T> {
    if step.section == Section::ForeignKeys {
        return work(db);
    }
    let sql = "SELECT privilege FROM pg_namespace n, pg_roles r, unnest(ARRAY['USAGE', 'CREATE']) privilege
               WHERE (nspname, rolname) = ($1, $2) AND NOT has_schema_privilege(r.oid, n.oid, privilege)";
    let lacking: Vec<String> = db.column(sql, &[&step.schema_name, &step.owner])?;
    if lacking.is_empty() {
        return work(db);
    }
    let privileges = format!("{} ON SCHEMA {}", join(lacking), ident(&step.schema_name));
    let owner = ident(&step.owner);
    Lock::SchemaGrant.take_for_transaction(db)?;
    db.execute(&format!("GRANT {privileges} TO {owner}"))?;
    let value = work(db)?;
    db.execute(&format!("REVOKE {privileges} FROM {owner}")).map(|_| value)
}

/// Revokes what the target's default privileges have granted on the new object. The dump has the source's grants.
fn revoke_default_privileges(db: &mut Db, step: &SchemaStep) -> Result<()> {
    let kind = match step.grantable.split(' ').next() {
        Some("TABLE") => "r",
        Some("SEQUENCE") => "S",
        Some("SCHEMA") => "n",
        Some("FUNCTION" | "PROCEDURE") => "f",
        Some("TYPE" | "DOMAIN") => "T",
        _ => return Ok(()),
    };
    let sql = "SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM pg_default_acl, aclexplode(defaclacl)
               WHERE defaclobjtype::text = $1 AND pg_get_userbyid(grantee) NOT IN (current_user, $2) AND (grantee <> 0 OR $1 NOT IN ('f', 'T'))";
    let grantees: Vec<String> = db.column(sql, &[kind, &step.owner])?;
    if grantees.is_empty() {
        return Ok(());
    }
    db.execute_grants(&format!("REVOKE ALL ON {} FROM {}", step.grantable, join(grantees)))
}
