//! Decides which roles `pgbraid clone` creates, and what it gives them beyond their names and memberships.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::SourceRole;
use super::database::setting;
use crate::text::{ident, join, literal};

/// The attributes that reach beyond one database.
const SERVER_WIDE: [&str; 3] = ["SUPERUSER", "CREATEROLE", "REPLICATION"];

/// There is no `Debug`, because of the password.
#[derive(Clone, Default, Deserialize)]
pub struct RoleDetails {
    /// Such as `LOGIN` and `CREATEDB`.
    pub attributes: BTreeSet<String>,
    connection_limit: i32,
    valid_until: Option<String>,
    /// Its hash, if it has one that can be read.
    password: Option<String>,
    comment: Option<String>,
    /// Each as `name=value`.
    settings: BTreeSet<String>,
    /// Whether it uses the database in a way that no object shows: it is connected, owns a large object, and so on.
    is_user: bool,
    owns_large_objects: bool,
}

/// Marks the roles as named that use the database, themselves or as members of another.
pub fn name_users(
    roles: &mut BTreeMap<String, SourceRole>,
    details: &BTreeMap<String, RoleDetails>,
    owner: &str,
) {
    for (name, role) in roles.iter_mut() {
        role.is_named |= details.get(name).is_some_and(|it| it.is_user) || name == owner;
        role.is_owner |= name == owner || details.get(name).is_some_and(|it| it.owns_large_objects);
    }
    loop {
        let is_new =
            |role: &SourceRole| !role.is_named && role.member_of.keys().any(|group| roles[group].is_named);
        let members: Vec<String> =
            roles.iter().filter(|(_, role)| is_new(role)).map(|(name, _)| name.clone()).collect();
        if members.is_empty() {
            return;
        }
        roles.iter_mut().for_each(|(name, role)| role.is_named |= members.contains(name));
    }
}

/// A statement that completes a new role.
pub struct Completion {
    pub sql: String,
    /// Whether it gives a privilege over other databases too.
    pub is_server_wide: bool,
    /// The statement for a message, without any secret.
    pub shown: String,
}

impl Completion {
    pub fn new(sql: String) -> Self {
        Self { shown: sql.clone(), sql, is_server_wide: false }
    }
}

impl RoleDetails {
    pub fn can_log_in(&self) -> bool {
        self.attributes.contains("LOGIN")
    }

    pub fn lacks_password(&self) -> bool {
        self.can_log_in() && self.password.is_none()
    }

    /// Any of the statements may be refused without harm to the others.
    pub fn completions(&self, name: &str) -> Vec<Completion> {
        let role = format!("ROLE {}", ident(name));
        let alter = |clause: &str| Completion::new(format!("ALTER {role} {clause};"));
        let attributes = self
            .attributes
            .iter()
            .map(|it| Completion { is_server_wide: SERVER_WIDE.contains(&&**it), ..alter(it) });
        let password = |hash: &String| Completion {
            shown: format!("ALTER {role} PASSWORD '...';"),
            ..alter(&format!("PASSWORD {}", literal(hash)))
        };
        // An application's own setting has a dot in its name, and may hold a secret.
        let stored =
            |assignment: &String| match assignment.split_once('=').filter(|(name, _)| name.contains('.')) {
                Some((name, _)) => Completion {
                    shown: setting(&role, &format!("{name}=...")),
                    ..Completion::new(setting(&role, assignment))
                },
                None => Completion::new(setting(&role, assignment)),
            };
        attributes
            .chain(
                (self.connection_limit >= 0)
                    .then(|| alter(&format!("CONNECTION LIMIT {}", self.connection_limit))),
            )
            .chain(self.valid_until.iter().map(|time| alter(&format!("VALID UNTIL {}", literal(time)))))
            .chain(self.password.iter().map(password))
            .chain(
                self.comment
                    .iter()
                    .map(|text| Completion::new(format!("COMMENT ON {role} IS {};", literal(text)))),
            )
            .chain(self.settings.iter().map(stored))
            .collect()
    }

    /// How the target's role differs from the source's. Two hashes of one password differ unless one is a copy.
    pub fn differences(&self, on_target: &Self, reads_password: bool) -> Vec<String> {
        let key = |assignment: &String| assignment.split('=').next().unwrap_or_default().to_owned();
        let settings: BTreeSet<String> =
            self.settings.symmetric_difference(&on_target.settings).map(key).collect();
        let kinds = [
            ("lacks", join(self.attributes.difference(&on_target.attributes))),
            ("also has", join(on_target.attributes.difference(&self.attributes))),
            ("differs in the setting", join(settings)),
            (
                "may have another",
                join(
                    self.password
                        .iter()
                        .filter(|_| reads_password && self.password != on_target.password)
                        .map(|_| "password"),
                ),
            ),
        ];
        kinds
            .into_iter()
            .filter(|(_, names)| !names.is_empty())
            .map(|(verb, names)| format!("{verb} {names}"))
            .collect()
    }
}
