//! Recognises a managed service by its admin role, and rewords the remedies that it does not allow.

use pgbraid_core::Problem;
use pgbraid_core::text::array;

use crate::pg::{Db, Result};

pub struct Service {
    name: &'static str,
    /// The role that stands in for a superuser.
    admin: &'static str,
    /// Where settings are changed, since `ALTER SYSTEM` is refused.
    place: &'static str,
    /// What stands for `wal_level = logical`.
    logical: &'static str,
    /// The role that stands for the attribute `REPLICATION`.
    replication: Option<&'static str>,
}

static SERVICES: [Service; 5] = [
    Service {
        name: "Amazon RDS or Aurora",
        admin: "rds_superuser",
        place: "in its parameter group",
        logical: "Set rds.logical_replication to 1",
        replication: Some("rds_replication"),
    },
    Service {
        name: "Cloud SQL",
        admin: "cloudsqlsuperuser",
        place: "among its database flags",
        logical: "Set cloudsql.logical_decoding to on",
        replication: None,
    },
    Service {
        name: "Azure",
        admin: "azure_pg_admin",
        place: "among its server parameters",
        logical: "Set wal_level to logical",
        replication: None,
    },
    Service {
        name: "Supabase",
        admin: "supabase_privileged_role",
        place: "with the Supabase CLI, if it offers that setting",
        logical: "Set wal_level to logical",
        replication: None,
    },
    Service {
        name: "Neon",
        admin: "neon_superuser",
        place: "in the project's settings, or ask Neon to",
        logical: "Enable logical replication",
        replication: None,
    },
];

/// The services' admin roles, as an array. They may install event triggers.
pub(super) fn admin_roles() -> String {
    array(SERVICES.iter().map(|service| service.admin))
}

/// A server on which pgbraid's role is a superuser is no managed service, whatever roles were restored into it.
pub fn find(db: &mut Db) -> Result<Option<&'static Service>> {
    let sql = "SELECT rolname FROM pg_roles WHERE rolname = ANY ($1::name[]) AND NOT current_setting('is_superuser')::bool";
    let roles: Vec<String> = db.column(sql, &[&admin_roles()])?;
    Ok(SERVICES.iter().find(|service| roles.iter().any(|role| role == service.admin)))
}

impl Service {
    /// Rewords the hints of a finding that is to be fixed on this server, which they call "the source" or the like.
    pub fn reword(&self, problem: &mut Problem, server: &str) {
        let run = format!("Run this on {server}");
        if !problem.hint.iter().any(|line| line.contains(&format!("un this on {server}"))) {
            return;
        }
        let has_setting = problem.hint.iter().any(|line| setting(line).is_some());
        problem.hint.retain(|line| !has_setting || line != "  SELECT pg_reload_conf();");
        for line in &mut problem.hint {
            let role = line.strip_prefix("  ALTER ROLE ").and_then(|rest| rest.strip_suffix(" REPLICATION;"));
            *line = match (setting(line), role.zip(self.replication)) {
                (Some(("wal_level", _)), _) => format!("{} {}.", self.logical, self.place),
                (Some((name, value)), _) => format!("Set {name} to {value} {}.", self.place),
                (_, Some((role, replication))) => format!("  GRANT {replication} TO {role};"),
                _ if has_setting => line.replace(&run, &format!("Change this on {server} ({})", self.name)),
                _ => line.replace("Have a superuser", &format!("Have a member of {}", self.admin)),
            };
        }
    }
}

/// The name and the value, if the line is an `ALTER SYSTEM` statement.
fn setting(line: &str) -> Option<(&str, &str)> {
    line.strip_prefix("  ALTER SYSTEM SET ")?.strip_suffix(';')?.split_once(" = ")
}
