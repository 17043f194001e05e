//! The properties of a database itself, and the statements that give them to another.

use serde::Deserialize;

use super::{Fact, differences};
use crate::text::{ident, join, literal};

/// The settings whose values are lists of names. Each name has to be written as a string of its own.
const NAME_LISTS: [&str; 4] =
    ["search_path", "temp_tablespaces", "local_preload_libraries", "session_preload_libraries"];

/// What every role may do with a new database.
const PUBLIC_PRIVILEGES: [&str; 2] = ["CONNECT", "TEMPORARY"];

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Database {
    pub name: String,
    pub owner: String,
    pub encoding: String,
    pub locale: Locale,
    connection_limit: i32,
    comment: Option<String>,
    /// Each as its role, if it has one, and `name=value`.
    settings: Vec<(Option<String>, String)>,
    /// Each as its role or `None` for PUBLIC, its privilege, and whether it has the grant option. The owner's are left out.
    grants: Vec<(Option<String>, String, bool)>,
    /// The role that has read this. It is pgbraid's, and need not exist on another server.
    reader: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
pub struct Locale {
    pub collate: String,
    pub ctype: String,
    /// `libc`, `icu` or `builtin`.
    pub provider: String,
    /// The locale of the last two.
    pub name: Option<String>,
    rules: Option<String>,
}

impl Locale {
    /// A text that two locales share if they sort and classify alike, however they are spelt.
    pub fn describe(&self) -> String {
        let spelling = |name: &str| name.to_lowercase().replace("utf-8", "utf8").replace("posix", "c");
        let (collate, ctype) = (spelling(&self.collate), spelling(&self.ctype));
        match &self.name {
            Some(name) => format!("{} {name} {}", self.provider, self.rules.as_deref().unwrap_or_default())
                .trim_end()
                .into(),
            None if collate == ctype => collate,
            None => format!("{collate} with ctype {ctype}"),
        }
    }
}

/// The statement that stores a setting, given as `name=value`. `holder` is such as `ROLE app`.
pub fn setting(holder: &str, assignment: &str) -> String {
    let (name, value) = assignment.split_once('=').unwrap_or((assignment, ""));
    if !NAME_LISTS.contains(&&*name.to_lowercase()) {
        return format!("ALTER {holder} SET {} TO {};", ident(name), literal(value));
    }
    let mut is_quoted = false;
    let items = value.split(|c| {
        is_quoted ^= c == '"';
        c == ',' && !is_quoted
    });
    let unquoted = |item: &str| match item.strip_prefix('"').and_then(|it| it.strip_suffix('"')) {
        Some(inner) => literal(&inner.replace("\"\"", "\"")),
        None => literal(&item.to_ascii_lowercase()),
    };
    let items: Vec<String> = items.map(str::trim).map(unquoted).collect();
    // Nobody could connect if a library were missing, so each is tried first.
    let loads = items
        .iter()
        .filter(|it| name.ends_with("libraries") && *it != "E''")
        .map(|it| format!("LOAD {it}; "));
    format!("{}ALTER {holder} SET {} TO {};", loads.collect::<String>(), ident(name), join(&items))
}

impl Database {
    pub fn creation(&self, name: &str) -> String {
        let Locale { collate, ctype, provider, name: locale, rules } = &self.locale;
        let mut options = vec![
            ("ENCODING".into(), &self.encoding),
            ("LC_COLLATE".into(), collate),
            ("LC_CTYPE".into(), ctype),
        ];
        options.extend(locale.iter().map(|locale| (format!("{provider}_LOCALE"), locale)));
        options.extend(rules.iter().map(|rules| ("ICU_RULES".into(), rules)));
        let options: String =
            options.iter().map(|(key, value): &(String, _)| format!(" {key} {}", literal(value))).collect();
        format!("CREATE DATABASE {} TEMPLATE template0 OWNER {}{options}", ident(name), ident(&self.owner))
    }

    /// What the database lacks after [`Self::creation`].
    pub fn completion(&self, name: &str) -> Vec<Fact> {
        let grants = PUBLIC_PRIVILEGES.map(|privilege| (None, privilege.into(), false)).into();
        let new = Self { connection_limit: -1, comment: None, settings: Vec::new(), grants, ..self.clone() };
        differences(&self.facts(name), &new.facts(name)).into_iter().map(|it| it.fact).collect()
    }

    /// The statements in the facts are for the database with this name.
    pub fn facts(&self, name: &str) -> Vec<Fact> {
        let database = format!("DATABASE {}", ident(name));
        let fact = |subject: &str, definition: &str, fix: String, is_optional| Fact {
            subject: format!("{subject} of the database"),
            definition: definition.into(),
            part_of: String::new(),
            is_optional,
            fix,
        };
        let (owner, limit) = (ident(&self.owner), self.connection_limit.to_string());
        let mut facts = vec![
            fact("locale", &literal(&self.locale.describe())[1..], String::new(), false),
            fact("encoding", &self.encoding, String::new(), true),
            fact("owner", &owner, format!("ALTER {database} OWNER TO {owner};"), true),
            fact("connection limit", &limit, format!("ALTER {database} CONNECTION LIMIT {limit};"), true),
        ];
        for comment in self.comment.iter().map(|it| literal(it)) {
            facts.push(fact("comment", &comment, format!("COMMENT ON {database} IS {comment};"), true));
        }
        let is_ours = |role: &Option<String>| role.as_ref() == Some(&self.reader);
        for (role, privilege, has_option) in &self.grants {
            let to = role.as_deref().map_or("PUBLIC".into(), ident);
            let fix = format!(
                "GRANT {privilege} ON {database} TO {to}{};",
                if *has_option { " WITH GRANT OPTION" } else { "" }
            );
            facts.push(fact(&format!("grant of {privilege} to {to}"), "", fix, is_ours(role)));
        }
        for privilege in PUBLIC_PRIVILEGES {
            if !self.grants.iter().any(|(role, it, _)| role.is_none() && it == privilege) {
                let fix = format!("REVOKE {privilege} ON {database} FROM PUBLIC;");
                facts.push(fact(&format!("revocation of {privilege} from PUBLIC"), "", fix, false));
            }
        }
        for (role, assignment) in &self.settings {
            let (key, value) = assignment.split_once('=').unwrap_or_default();
            let (holder, whose) = match role.as_deref().map(ident) {
                Some(role) => (format!("ROLE {role} IN {database}"), format!(" for role {role}")),
                None => (database.clone(), String::new()),
            };
            let subject = format!("setting {}{whose}", key.to_lowercase());
            facts.push(fact(&subject, &literal(value), setting(&holder, assignment), is_ours(role)));
        }
        facts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_setting_stays_data() {
        for (assignment, expected) in [
            (r#"search_path="$user", "a, ""b""", C;x"#, r#""search_path" TO E'$user', E'a, "b"', E'c;x';"#),
            (r#"search_path="""#, r#""search_path" TO E'';"#),
            ("app.note=it's=1, 2", r#""app.note" TO E'it''s=1, 2';"#),
        ] {
            assert_eq!(setting("ROLE r", assignment), format!("ALTER ROLE r SET {expected}"));
        }
    }
}
