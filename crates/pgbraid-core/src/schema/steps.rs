//! Turns the entries of a dump into steps: in which section each object is created, and with whose privileges.

use hashbrown::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

use super::closure::wholes;
use super::user_code::steps_that_run_code;
use super::{Entry, FENCE_PREFIX};
use crate::text::{ident, literal};

/// Entries that describe the dump or the database, and no object in it.
const NOT_OBJECTS: [&str; 5] = ["ENCODING", "STDSTRINGS", "SEARCHPATH", "DATABASE", "DATABASE PROPERTIES"];
/// Entries that only annotate an object, and may name a role or provider that the target lacks.
const ANNOTATIONS: [&str; 4] = ["COMMENT", "ACL", "DEFAULT ACL", "SECURITY LABEL"];
/// Kinds for which `DROP kind name` has a matching `ALTER kind name OWNER TO`.
const OWNED: [&str; 23] = [
    "AGGREGATE",
    "COLLATION",
    "CONVERSION",
    "DOMAIN",
    "EVENT TRIGGER",
    "FOREIGN DATA WRAPPER",
    "FOREIGN TABLE",
    "FUNCTION",
    "MATERIALIZED VIEW",
    "OPERATOR",
    "OPERATOR CLASS",
    "OPERATOR FAMILY",
    "PROCEDURAL LANGUAGE",
    "PROCEDURE",
    "SCHEMA",
    "SEQUENCE",
    "SERVER",
    "STATISTICS",
    "TABLE",
    "TEXT SEARCH CONFIGURATION",
    "TEXT SEARCH DICTIONARY",
    "TYPE",
    "VIEW",
];

/// A group of steps, like a `--section` of `pg_restore` but finer. Each section is complete before the next starts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Section {
    /// Tables and what they need, before the rows.
    #[default]
    Tables,
    /// The target's own indexes, which were dropped so that the rows load faster.
    SetAside,
    /// Indexes and the constraints within one table, after the rows.
    Indexes,
    /// Makes the indexes of partitioned tables valid. Changes can be applied once this section is done.
    Attachments,
    /// Runs only when all tables are at the same LSN of the source.
    ForeignKeys,
    /// Triggers, rules, policies, comments and privileges.
    Rest,
    /// Fills materialized views, once every table has its rows.
    Views,
    Analyze,
}

impl Section {
    /// Whether the section's steps can run in any order.
    pub fn is_parallel(self) -> bool {
        matches!(self, Self::SetAside | Self::Indexes | Self::ForeignKeys | Self::Analyze)
    }
}

/// Statements that run in one transaction. This is a row of `pgbraid.schema_step`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SchemaStep {
    pub id: u32,
    #[serde(rename = "wave")]
    pub section: Section,
    /// What the step creates, as messages name it.
    pub object: String,
    pub sql: String,
    /// The `ALTER ... OWNER TO` statement, or empty.
    pub owner_sql: String,
    /// Whether the rows can be replicated without the object.
    pub optional: bool,
    /// Revokes PUBLIC's privileges. This commits with the object, even if the object's grants fail.
    pub access_sql: String,
    /// The object as `REVOKE` names it, if default privileges apply to it.
    pub grantable: String,
    pub owner: String,
    pub schema_name: String,
    /// Whether the step may run code that a user wrote.
    pub runs_as_owner: bool,
    /// Whether the object acts with its owner's privileges, as a view or a `SECURITY DEFINER` function does.
    pub lends_privileges: bool,
    /// The ids of the steps that must be done first, because this one would widen access without them.
    pub needs: Vec<u32>,
    /// Why the step was left out, if it was.
    pub left_out: Option<String>,
    /// While this is false, the step waits for the user to confirm it.
    pub is_trusted: bool,
    /// The ids of the steps that create what this one is a part of. It is not stored.
    #[serde(skip)]
    pub part_of: Vec<u32>,
    /// For a step that attaches a partition, the id of the step that creates the parent. It is not stored.
    #[serde(skip)]
    pub attaches_to: Option<u32>,
}

impl SchemaStep {
    /// Views are granted as tables too, and the attachment of a partition is also named "table".
    pub fn creates_table(&self) -> bool {
        self.object.starts_with("table ") && self.grantable.starts_with("TABLE ")
    }

    /// A step that the rows can do without.
    pub fn optional(section: Section, object: String, sql: String) -> Self {
        Self { section, object, sql, optional: true, is_trusted: true, ..Self::default() }
    }

    /// Fills a materialized view, unless it is gone or populated by then. `oid` is an expression for its OID.
    pub fn filling(name: &str, oid: &str) -> Self {
        let view = format!("SELECT oid FROM pg_class WHERE oid = {oid} AND NOT relispopulated");
        Self::optional(Section::Views, format!("rows of {name}"), refresh(&view))
    }
}

/// Refreshes the materialized view whose OID this query gives, if it gives one.
pub fn refresh(view: &str) -> String {
    format!("DO {};", literal(&include_str!("refresh.sql").replace("{query}", view)))
}

/// The steps for a dump's entries, and then those in `more`.
pub fn plan_steps(mut entries: Vec<Entry>, more: impl IntoIterator<Item = SchemaStep>) -> Vec<SchemaStep> {
    let is_of_database =
        |entry: &Entry| ANNOTATIONS.contains(&&*entry.kind) && entry.name.starts_with("DATABASE ");
    let fence = format!(" EXECUTE FUNCTION pgbraid.{FENCE_PREFIX}");
    let is_own = |entry: &Entry| match &*entry.kind {
        "TRIGGER" => entry.create.contains(&fence),
        "EVENT TRIGGER" => entry.create.contains(" EXECUTE FUNCTION pgbraid."),
        _ => false,
    };
    entries.retain(|entry| !NOT_OBJECTS.contains(&&*entry.kind) && !is_of_database(entry) && !is_own(entry));
    let run_code = steps_that_run_code(&entries);
    let sections = sections(&entries);
    entries.sort_by_key(rank);

    let places: HashMap<u32, usize> = entries.iter().enumerate().map(|(at, entry)| (entry.id, at)).collect();

    let mut steps: Vec<SchemaStep> =
        entries.iter().zip(1..).map(|(entry, id)| step(entry, id, sections[&entry.id], &run_code)).collect();
    let wholes = wholes(&entries);
    for (entry, step) in entries.iter().zip(&mut steps) {
        let step_id = |id: &u32| places.get(id).map(|&at| at as u32 + 1);
        step.part_of = wholes[&entry.id].iter().filter_map(step_id).collect();
        let others = entry.dependencies.iter().filter_map(step_id).filter(|id| !step.part_of.contains(id));
        let mut parents =
            others.filter(|&id| entry.kind == "TABLE ATTACH" && entries[id as usize - 1].kind == "TABLE");
        step.attaches_to = parents.next();
    }

    // `rank` has sorted the entries that restrict access to a table before those that grant access.
    let mut restrictions: HashMap<usize, Vec<u32>> = HashMap::new();
    for (at, entry) in entries.iter().enumerate() {
        let dependencies = entry.dependencies.iter().filter_map(|id| places.get(id).copied());
        for subject in dependencies.filter(|&subject| is_about(entry, &entries[subject])) {
            let (id, subject_id) = (steps[at].id, steps[subject].id);
            match &*entry.kind {
                _ if restricts(entry) => restrictions.entry(subject).or_default().push(id),
                "ACL" | "POLICY" => steps[at].needs.extend(restrictions.get(&subject).into_iter().flatten()),
                // A rule acts with the privileges of its table's owner.
                "RULE" => steps[at].needs.push(subject_id),
                _ => {}
            }
            if entry.kind == "ACL" && !steps[subject].owner_sql.is_empty() {
                let revokes = steps[at].access_sql.clone();
                steps[subject].access_sql += &revokes;
            }
        }
    }
    let ids = steps.len() as u32 + 1..;
    steps.extend(more.into_iter().zip(ids).map(|(step, id)| SchemaStep { id, ..step }));
    steps
}

/// The section of each entry, by its id. `entries` are in the dump's order.
fn sections(entries: &[Entry]) -> HashMap<u32, Section> {
    let mut sections = HashMap::new();
    for entry in entries {
        let own = match &*entry.kind {
            "ACL" if !opens_rows(entry) => Section::Tables,
            kind if ANNOTATIONS.contains(&kind) => Section::Rest,
            _ if !entry.is_post_data => Section::Tables,
            "INDEX" | "CONSTRAINT" => Section::Indexes,
            "INDEX ATTACH" => Section::Attachments,
            "FK CONSTRAINT" => Section::ForeignKeys,
            _ => Section::Rest,
        };
        // A view that groups by a key waits for that key, and so do its indexes and grants. `Rest` keeps the dump's order.
        let waits = entry.dependencies.iter().any(|id| sections.get(id) > Some(&own));
        sections.insert(entry.id, if waits { Section::Rest } else { own });
    }
    sections
}

/// Whether an ACL, a policy, a rule or row security belongs to `object`, on which it depends.
fn is_about(entry: &Entry, object: &Entry) -> bool {
    match &*entry.kind {
        "ACL" => object.kind != "ACL",
        "POLICY" | "ROW SECURITY" | "RULE" => {
            matches!(&*object.kind, "TABLE" | "VIEW")
                && entry.schema == object.schema
                && entry.name.starts_with(&object.name)
        }
        _ => false,
    }
}

/// Replaces the characters of each quoted identifier with `_`, so that none of them looks like syntax.
fn masked(sql: &str) -> String {
    let mut is_quoted = false;
    let mask = |byte: u8| {
        is_quoted ^= byte == b'"';
        if is_quoted || !byte.is_ascii() { '_' } else { char::from(byte) }
    };
    sql.bytes().map(mask).collect()
}

fn restricts(entry: &Entry) -> bool {
    // CREATE POLICY name ON table AS RESTRICTIVE
    let has_clause =
        |sql: &str| sql.split_whitespace().nth(6).is_some_and(|it| it.starts_with("RESTRICTIVE"));
    entry.kind == "ROW SECURITY" || (entry.kind == "POLICY" && has_clause(&masked(&entry.create)))
}

/// Whether the entry grants access to rows. Other grants are made early, since the owners' code may need them.
fn opens_rows(entry: &Entry) -> bool {
    entry.kind == "ACL" && ["TABLE ", "COLUMN "].iter().any(|kind| entry.name.starts_with(kind))
}

/// Entries keep the dump's order within a rank.
fn rank(entry: &Entry) -> u8 {
    match &*entry.kind {
        "POLICY" if !restricts(entry) => 1,
        "COMMENT" | "SECURITY LABEL" => 2,
        "ACL" if opens_rows(entry) => 2,
        "DEFAULT ACL" => 3,
        _ => 0,
    }
}

/// The statements of an ACL that take privileges from PUBLIC.
fn public_revokes(acl: &str) -> String {
    let mut start = 0;
    let statements = masked(acl);
    let revokes = statements.split_inclusive(';').filter_map(|statement| {
        start += statement.len();
        let is_revoke = statement.trim_start().starts_with("REVOKE ") && statement.ends_with(" FROM PUBLIC;");
        is_revoke.then(|| &acl[start - statement.len()..start])
    });
    revokes.collect()
}

fn step(entry: &Entry, id: u32, section: Section, run_code: &HashSet<u32>) -> SchemaStep {
    let (kind, optional) = (&*entry.kind, ANNOTATIONS.contains(&&*entry.kind));
    let named = entry.drop.strip_prefix("DROP ").map(|name| name.trim_end().trim_end_matches(';'));
    let named = named.map(|name| name.strip_suffix(" CASCADE").unwrap_or(name));
    let has_owner = OWNED.contains(&kind) && !entry.owner.is_empty();
    let relation = format!("{}.{}", ident(&entry.schema), ident(&entry.name));
    let sql = match &*entry.access_method {
        "" => entry.create.clone(),
        method if entry.is_partitioned => {
            format!("{}ALTER TABLE {relation} SET ACCESS METHOD {};", entry.create, ident(method))
        }
        method => format!("SET LOCAL default_table_access_method = {};\n{}", literal(method), entry.create),
    };
    SchemaStep {
        id,
        section,
        object: format!("{} {}", kind.to_lowercase(), entry.name),
        sql,
        owner_sql: match named {
            Some(name) if has_owner => format!("ALTER {name} OWNER TO {};", ident(&entry.owner)),
            _ => String::new(),
        },
        optional,
        // Revoke nothing early if a GRANT gives PUBLIC some privileges back, as for the schema public.
        access_sql: if kind == "ACL" && !entry.create.contains(" TO PUBLIC;") {
            public_revokes(&entry.create)
        } else {
            String::new()
        },
        grantable: match kind {
            "TABLE" | "VIEW" | "MATERIALIZED VIEW" | "FOREIGN TABLE" => format!("TABLE {relation}"),
            "SEQUENCE" => format!("SEQUENCE {relation}"),
            "FUNCTION" | "PROCEDURE" | "SCHEMA" | "TYPE" | "DOMAIN" => named.unwrap_or_default().into(),
            _ => String::new(),
        },
        owner: entry.owner.clone(),
        schema_name: entry.schema.clone(),
        runs_as_owner: run_code.contains(&entry.id),
        lends_privileges: match kind {
            "FUNCTION" | "PROCEDURE" => entry.create.contains(" SECURITY DEFINER"),
            _ => matches!(kind, "VIEW" | "MATERIALIZED VIEW"),
        },
        is_trusted: true,
        ..SchemaStep::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(id: u32, kind: &str, name: &str, create: &str, dependencies: &[u32]) -> Entry {
        Entry {
            id,
            kind: kind.into(),
            name: name.into(),
            create: create.into(),
            drop: format!("DROP {kind} {name};"),
            owner: "app".into(),
            is_post_data: matches!(kind, "POLICY" | "ROW SECURITY"),
            dependencies: dependencies.into(),
            ..Entry::default()
        }
    }

    #[test]
    fn what_opens_a_table_needs_all_that_restricts_it() {
        let open = r#"CREATE POLICY "a ON b AS RESTRICTIVE" ON t USING (true);"#;
        let hide = r#"CREATE POLICY "h i" ON t AS RESTRICTIVE USING (false);"#;
        let entries = vec![
            entry(7, "TABLE", "t", "", &[]),
            entry(8, "ACL", "TABLE t", "GRANT SELECT ON TABLE t TO clerk;", &[7]),
            entry(9, "POLICY", "t open", open, &[7]),
            entry(10, "POLICY", "t hide", hide, &[7]),
            entry(11, "ROW SECURITY", "t", "", &[7]),
        ];
        let steps = plan_steps(entries, []);
        let order: Vec<_> = steps.iter().map(|step| (&*step.object, &step.needs[..])).collect();
        let expected: [(&str, &[u32]); 5] = [
            ("table t", &[]),
            ("policy t hide", &[]),
            ("row security t", &[]),
            ("policy t open", &[2, 3]),
            ("acl TABLE t", &[2, 3]),
        ];
        assert_eq!(order, expected);
    }

    #[test]
    fn a_function_is_closed_to_public_as_it_is_created() {
        let revoke = r#"REVOKE ALL ON FUNCTION "é; x"() FROM PUBLIC;"#;
        let acl = format!("{revoke}\nGRANT ALL ON FUNCTION \"é; x\"() TO absent;\n");
        let entries = vec![entry(1, "FUNCTION", "f()", "", &[]), entry(2, "ACL", "FUNCTION f()", &acl, &[1])];
        assert_eq!(plan_steps(entries, [])[0].access_sql, revoke);
    }
}
