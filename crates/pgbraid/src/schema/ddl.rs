//! Creates one object of a copied schema, so that nobody has more access to it than on the source at any moment.

use pgbraid_core::Problem;
use pgbraid_core::relation::{Access, Denial, Restriction};
use pgbraid_core::schema::{SchemaStep, Section};
use pgbraid_core::text::{ident, join};

use crate::pg::sqlstate;
use crate::pg::{Db, Error, Kind, Result};
use crate::privilege::{self, Standing};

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
/// The warnings with which a `REVOKE` or a `GRANT` does nothing.
const NOT_GRANTED: [&str; 2] = [sqlstate::PRIVILEGE_NOT_REVOKED, sqlstate::PRIVILEGE_NOT_GRANTED];

/// How a step went.
pub enum Outcome {
    /// The object was created, or existed.
    Done,
    /// It was created, and belongs to pgbraid's role.
    Unowned(Problem),
    /// It was not created, and the rows can be replicated without it.
    LeftOut(Problem),
}

/// Runs a step. Call it in a transaction.
pub fn run(db: &mut Db, step: &SchemaStep, trusts_owners: bool) -> Result<Outcome> {
    let is_among = |error: &Error, codes: &[&str]| codes.iter().any(|code| error.has_code(code));
    // The dump has written its constants in this format.
    db.execute("SET LOCAL lc_monetary = 'C'; SET LOCAL check_function_bodies = off")?;
    match attempt(db, |db| create(db, step, trusts_owners))? {
        Ok(outcome) => Ok(outcome),
        // The step is all that is left of the user's index, and what has its name may be anything.
        Err(error) if step.wave == Section::SetAside => Err(error),
        Err(error) if is_among(&error, &EXISTS) && !step.optional => Ok(Outcome::Done),
        Err(error) if step.optional => {
            attempt(db, |db| grant(db, &step.access_sql))?.ok();
            Ok(Outcome::LeftOut(*error.problem))
        }
        // An index depends on no other table, so what it lacks is a fault of the target.
        Err(error) if step.wave != Section::Indexes && is_among(&error, &LACKS) => {
            Ok(Outcome::LeftOut(*error.problem))
        }
        Err(error) if step.lends_privileges && error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {
            Ok(Outcome::LeftOut(*error.problem))
        }
        Err(error) => Err(error),
    }
}

/// Undoes `work` if the server refuses it. Any other error is the outer one.
fn attempt<T>(db: &mut Db, work: impl FnOnce(&mut Db) -> Result<T>) -> Result<Result<T>> {
    db.execute("SAVEPOINT step")?;
    match work(db) {
        Ok(value) => db.execute("RELEASE step").map(|_| Ok(value)),
        Err(error) if error.kind == Kind::Blocked => {
            db.execute("ROLLBACK TO step; RELEASE step").map(|_| Err(error))
        }
        Err(error) => Err(error),
    }
}

fn create(db: &mut Db, step: &SchemaStep, trusts_owners: bool) -> Result<Outcome> {
    match foreign_owner(db, step, step.runs_as_owner && !trusts_owners)? {
        Some(owner) => create_as(db, step, owner)?,
        None => grant(db, &step.sql)?,
    }
    revoke_default_privileges(db, step)?;
    grant(db, &step.access_sql)?;
    if step.owner_sql.is_empty() {
        return Ok(Outcome::Done);
    }
    // Only a superuser may give an object to a role that could not have created it.
    let given = match attempt(db, |db| db.execute(&step.owner_sql))? {
        Err(error) if error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) => {
            attempt(db, |db| with_create_privilege(db, step, |db| db.execute(&step.owner_sql)))?
        }
        outcome => outcome,
    };
    match given {
        Ok(_) => Ok(Outcome::Done),
        Err(error)
            if step.lends_privileges
                && !privilege::standing(db, &step.owner)?.is_some_and(|it| it.is_trusted) =>
        {
            Err(error.context("it would act with pgbraid's privileges unless it has its owner"))
        }
        Err(error) => Ok(Outcome::Unowned(*error.problem)),
    }
}

/// The step's owner, if that matters and it lacks pgbraid's privileges.
fn foreign_owner(db: &mut Db, step: &SchemaStep, matters: bool) -> Result<Option<Standing>> {
    Ok(if matters { privilege::standing(db, &step.owner)?.filter(|owner| !owner.is_trusted) } else { None })
}

fn create_as(db: &mut Db, step: &SchemaStep, Standing { role, obstacle, .. }: Standing) -> Result<()> {
    match obstacle {
        // Tables that pgbraid could not give away have no code, and only pgbraid can add any.
        Some(Restriction::NotMember) if step.wave == Section::ForeignKeys => return grant(db, &step.sql),
        Some(obstacle) => {
            let denial =
                Denial { owner: role, code: vec!["its expressions and their types".into()], obstacle };
            let problem = denial.explain("it may run code".into(), db.side(), &db.role()?);
            return Err(Error {
                code: Some(sqlstate::INSUFFICIENT_PRIVILEGE.into()),
                ..Kind::Blocked.because(problem)
            });
        }
        None => {}
    }
    let access = Access::AsOwner(role);
    privilege::enable(db, [&access])?;
    let created = with_create_privilege(db, step, |db| {
        privilege::execute(db, &access, &step.sql).and_then(|()| privilege::settle(db, &access))
    });
    created.map_err(|error| match error.has_code(sqlstate::INSUFFICIENT_PRIVILEGE) {
        true => error.map(|problem| {
            problem.hint(format!("It runs as {}, unless you pass --trust-table-owners.", ident(&step.owner)))
        }),
        false => error,
    })
}

/// Lets the step's owner create objects in its schema while `work` runs. No other session sees the grant.
fn with_create_privilege<T>(
    db: &mut Db,
    step: &SchemaStep,
    work: impl FnOnce(&mut Db) -> Result<T>,
) -> Result<T> {
    let sql = "SELECT privilege FROM pg_namespace n, pg_roles r, unnest(ARRAY['USAGE', 'CREATE']) privilege
               WHERE (nspname, rolname) = ($1, $2) AND NOT has_schema_privilege(r.oid, n.oid, privilege)";

    let lacking: Vec<String> = if step.wave == Section::ForeignKeys {
        Vec::new()
    } else {
        db.column(sql, &[&step.schema_name, &step.owner])?
    };
    if lacking.is_empty() {
        return work(db);
    }
    let (privileges, owner) =
        (format!("{} ON SCHEMA {}", join(lacking), ident(&step.schema_name)), ident(&step.owner));
    // Two transactions cannot change one schema's privileges at once.
    db.execute(&format!(
        "SELECT pg_advisory_xact_lock(hashtextextended('pgbraid grant', 0)); GRANT {privileges} TO {owner}"
    ))?;
    let value = work(db)?;
    db.execute(&format!("REVOKE {privileges} FROM {owner}")).map(|_| value)
}

/// Runs statements, and fails where the server only warns that it has not granted or revoked something.
fn grant(db: &mut Db, sql: &str) -> Result<()> {
    if sql.is_empty() {
        return Ok(());
    }
    db.connection.take_notices();
    db.execute(sql)?;
    let warning =
        db.connection.take_notices().into_iter().find(|notice| NOT_GRANTED.contains(&notice.code.as_str()));
    warning.map_or(Ok(()), |warning| Err(db.refusal(&warning)))
}

/// Takes back what the target's default privileges have granted on the new object. The dump has the source's grants.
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
    grant(db, &format!("REVOKE ALL ON {} FROM {}", step.grantable, join(grantees)))
}
