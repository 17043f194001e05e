//! Decides with whose privileges a table's statements run.
//!
//! A table's owner can attach code to it in many places, and that code runs as whoever uses the table. So the
//! statements run as pgbraid's role only where the owner has that role's privileges already, or where everything
//! attached is on a short list of what is harmless. Anywhere else they run as the owner.

use serde::Deserialize;

use crate::Problem;
use crate::text::{ident, list};

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Role {
    pub oid: u32,
    pub name: String,
}

impl Role {
    /// A call of the temporary function that runs a command as this role. `command` and `arguments` are SQL
    /// expressions.
    pub fn call(&self, command: &str, arguments: &str, returns_rows: bool) -> String {
        format!("pg_temp.pgbraid_as_{}({command}::text, {arguments}::text[], {returns_rows})", self.oid)
    }

    /// The statement that fires the transaction's deferred triggers as this role.
    pub fn fire_deferred_triggers(&self) -> String {
        format!("SELECT pg_temp.pgbraid_settle_{}()", self.oid)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Runs {
    /// The code runs when any statement on the table is planned.
    Plan,
    /// The code runs when a value of one of the table's types is read from text.
    Type,
    Write,
}

/// Something attached to a table that is not known to be harmless.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Code {
    pub what: String,
    pub runs: Runs,
    /// If the code is a default, its column. A default does not run if the source sends that column.
    pub default_of: Option<String>,
}

/// What keeps pgbraid from running statements as a table's owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restriction {
    /// A partition or a parent belongs to a role that lacks the owner's privileges.
    SeveralOwners,
    /// The server is a standby, so it cannot create the temporary function that changes the role.
    Standby,
    NotMember,
    NoTemp,
    /// The owner could alter pgbraid's temporary function from another session.
    ReachesAllSchemas,
    /// The table's row security applies to its owner too.
    ForcedRowSecurity,
    /// In a group, pgbraid's role has to read the key from text, and the key's type has code.
    KeyType,
}

/// Who could have attached code to a table, and what is attached.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Exposure {
    pub owner: Role,
    /// Whether the owners of the table, its partitions and its parents all have pgbraid's privileges.
    pub is_trusted: bool,
    pub code: Vec<Code>,
    /// Why statements cannot run as the owner, if they cannot.
    pub obstacle: Option<Restriction>,
    /// The OIDs of the table and its partitions.
    pub family: Vec<u32>,
    /// A hash of the table's name, owner and columns. Unless the table is trusted, it covers the code too.
    pub fingerprint: i64,
}

/// What a statement does with a table.
#[derive(Debug, Clone, Copy)]
pub enum Use<'a> {
    /// Reads rows, and has no values as parameters.
    Scan,
    /// Reads the rows with given keys.
    LookUp,
    /// May write, and gives values for these columns.
    Write(&'a [&'a str]),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Access {
    /// As pgbraid's role, whatever is attached.
    #[default]
    Trusted,
    /// As pgbraid's role, after a check that no code has been attached since the table was bound.
    Guarded,
    AsOwner(Role),
}

impl Access {
    /// The role that statements run as, unless it is pgbraid's.
    pub fn role(&self) -> Option<&Role> {
        if let Self::AsOwner(role) = self { Some(role) } else { None }
    }
}

/// A table's code could run only with more privileges than its owner has.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Denial {
    pub owner: Role,
    pub code: Vec<String>,
    pub obstacle: Restriction,
}

impl Exposure {
    pub fn code_for(&self, usage: Use<'_>) -> impl Iterator<Item = &Code> {
        self.code.iter().filter(move |code| match usage {
            Use::Scan => code.runs == Runs::Plan,
            Use::LookUp => code.runs != Runs::Write,
            Use::Write(sent) => !code.default_of.as_deref().is_some_and(|column| sent.contains(&column)),
        })
    }

    /// The fastest access that gives the owner no more privileges. `trusts_owners` is `--trust-table-owners`.
    pub fn access(&self, usage: Use<'_>, trusts_owners: bool) -> Result<Access, Denial> {
        if self.is_trusted || trusts_owners {
            return Ok(Access::Trusted);
        }
        match (self.code_for(usage).next(), self.obstacle) {
            (None, _) => Ok(Access::Guarded),
            (Some(_), None) => Ok(Access::AsOwner(self.owner.clone())),
            (Some(_), Some(obstacle)) => Err(self.denial(usage, obstacle)),
        }
    }

    pub(crate) fn denial(&self, usage: Use<'_>, obstacle: Restriction) -> Denial {
        let code = self.code_for(usage).map(|code| code.what.clone()).collect();
        Denial { owner: self.owner.clone(), code, obstacle }
    }
}

impl Denial {
    /// The error message. `doing` is a text like "cannot read X", and `role` is pgbraid's role on the server `side`.
    pub fn explain(&self, doing: String, side: &str, role: &str) -> Problem {
        let (owner, role) = (ident(&self.owner.name), ident(role));
        let problem =
            Problem::new(format!("{doing}: its owner {owner} would gain the privileges of {role}")).detail(
                format!("The table has code that pgbraid cannot run as the owner: {}.", list(&self.code)),
            );
        match self.obstacle {
            Restriction::SeveralOwners => problem.hint("Give the table, its partitions and its parents the same owner."),
            Restriction::Standby => problem.hint("Running code as the owner needs a temporary function, which a standby cannot create. Connect to the primary."),
            Restriction::NotMember => problem.hint(format!("Run this on the {side}:")).run(format!("GRANT {owner} TO {role};")),
            Restriction::NoTemp => problem.hint(format!("Grant {owner} the privilege TEMPORARY on the {side}'s database.")),
            Restriction::ReachesAllSchemas => problem.hint(format!(
                "Revoke pg_read_all_data and pg_write_all_data from {owner} and its members, who could alter pgbraid's function with them."
            )),
            Restriction::ForcedRowSecurity => problem.detail("The table has FORCE ROW LEVEL SECURITY, which would limit the owner to some of its rows."),
            Restriction::KeyType => problem.hint("In a group, use only built-in types for the columns of the primary key."),
        }
        .hint("If you trust the owner with those privileges, pass --trust-table-owners.")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_code_that_the_use_can_run_counts() {
        let default = Code { what: "default".into(), runs: Runs::Write, default_of: Some("a".into()) };
        let exposure = Exposure { code: vec![default], ..Exposure::default() };
        assert_eq!(exposure.access(Use::Scan, false), Ok(Access::Guarded));
        assert_eq!(exposure.access(Use::Write(&["a"]), false), Ok(Access::Guarded));
        assert_eq!(exposure.access(Use::Write(&["b"]), false), Ok(Access::AsOwner(Role::default())));
        let barred = Exposure { obstacle: Some(Restriction::NotMember), ..exposure };
        assert_eq!(barred.access(Use::Write(&["b"]), false).unwrap_err().code, ["default"]);
        assert_eq!(barred.access(Use::Write(&["b"]), true), Ok(Access::Trusted));
    }
}
