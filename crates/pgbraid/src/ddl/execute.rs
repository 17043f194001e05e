//! Runs a command's statements on the target, as the role that ran the command on the source.

use pgbraid_core::Problem;
use pgbraid_core::ddl::{Ddl, Statements};
use pgbraid_core::relation::{Access, Denial, Restriction};
use pgbraid_core::text::{ident, join, literal};

use crate::pg::{Db, Kind, Result, SEARCH_PATH_HINT};
use crate::privilege::{self, RoleAccess};

pub struct Executor<'a> {
    ddl: &'a Ddl,
    /// How the role is kept from becoming pgbraid's. With [`Access::Trusted`], `SET ROLE` is enough.
    access: Access,
    /// The role that runs the command, or `None` for pgbraid's own.
    role: Option<&'a str>,
}

impl<'a> Executor<'a> {
    pub fn new(db: &mut Db, ddl: &'a Ddl, trusts_owners: bool) -> Result<Self> {
        let name = ident(&ddl.role);
        let Some(RoleAccess { role, is_trusted, obstacle }) = privilege::role_access(db, &ddl.role)? else {
            return Err(Kind::Blocked.because(Problem::new(format!("the target has no role {name}"))));
        };
        let sql = "SELECT rolsuper FROM pg_roles WHERE rolname = $1";
        if !trusts_owners && !ddl.is_superuser && db.value(sql, &[&ddl.role])? {
            let problem = Problem::new(format!("role {name} is a superuser only on the target"))
                .hint("Make the role NOSUPERUSER on the target, or pass --trust-table-owners.");
            return Err(Kind::Blocked.because(problem));
        }
        let access = match obstacle {
            None if !is_trusted => Access::AsOwner(role),
            // The source's superuser could have run the command as pgbraid's role there.
            Some(Restriction::NotMember) if ddl.is_superuser && ddl.ignores_role() => {
                return Ok(Self { ddl, access: Access::Trusted, role: None });
            }
            Some(Restriction::NotMember) => {
                let problem = Problem::new(format!("pgbraid cannot act as role {name}"));
                return Err(Kind::Blocked.because(match ddl.is_superuser {
                    true => problem.hint(
                        "That role is a superuser. Have a superuser run the statement on the target, and then skip the statement.",
                    ),
                    false => problem
                        .hint("Run this on the target:")
                        .run(format!("GRANT {name} TO {};", ident(&db.role()?))),
                }));
            }
            Some(obstacle) if !(is_trusted || trusts_owners) => {
                let denial = Denial { owner: role, code: vec!["the command".into()], obstacle };
                let hint = denial.explain(String::new(), db.side(), &db.role()?).hint;
                return Err(Kind::Blocked.because(Problem {
                    hint,
                    ..Problem::new(format!("pgbraid cannot act as role {name}"))
                }));
            }
            _ => Access::Trusted,
        };
        Ok(Self { ddl, access, role: Some(&ddl.role) })
    }

    pub fn run(&self, db: &mut Db, statements: &Statements) -> Result<()> {
        if let Some(sql) = &statements.original {
            let settings = self.ddl.settings.iter().map(|(name, value)| (&**name, &**value));
            self.run_under(db, sql, &settings.collect::<Vec<_>>())?;
        }
        statements.generated.iter().try_for_each(|sql| self.run_under(db, sql, &[("lc_monetary", "C")]))
    }

    /// Only the role's own block has the settings, because its `search_path` must not apply to pgbraid's statements.
    pub fn run_under(&self, db: &mut Db, sql: &str, settings: &[(&str, &str)]) -> Result<()> {
        // A subscription that reads from the target gets the command too.
        let settings = [settings, &[("check_function_bodies", "off"), ("pgbraid.capture", "on")]].concat();
        let each = |(name, value): &(&str, &str)| {
            format!("pg_catalog.set_config({}, {}, true)", literal(name), literal(value))
        };
        let block = format!(
            "DO {}",
            literal(&format!(
                "BEGIN PERFORM {}; EXECUTE {}; END",
                join(settings.iter().map(each)),
                literal(sql)
            ))
        );
        let sql = match (self.access.role(), self.role) {
            (Some(role), _) => format!("SELECT {}", role.call(&literal(&block), "NULL", false)),
            (None, Some(role)) => format!("SET LOCAL ROLE {}; {block}", ident(role)),
            (None, None) => block,
        };
        privilege::enable(db, [&self.access])?;
        let names: Vec<&str> = settings.iter().map(|(name, _)| *name).chain(["role"]).collect();
        let outcome = db.keeping_settings(&names, |db| match self.role {
            Some(_) => db.execute(&sql).map(drop),
            None => db.execute_grants(&sql),
        });
        // The block counts as a function, but it has the source's search_path.
        outcome.map_err(|mut error| {
            error.problem.hint.retain(|line| line != SEARCH_PATH_HINT);
            error
        })?;
        privilege::fire_deferred_triggers(db, &self.access)
    }
}
