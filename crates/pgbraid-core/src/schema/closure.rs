//! Picks from a dump what some tables need: their own parts, and the types, functions and parents that those depend on.

use hashbrown::{HashMap, HashSet};

use super::Entry;
use crate::text::TableName;

/// The kinds of entry that belong to a table, a domain or a sequence.
const PARTS: [&str; 13] = [
    "CHECK CONSTRAINT",
    "CONSTRAINT",
    "DEFAULT",
    "FK CONSTRAINT",
    "INDEX",
    "POLICY",
    "ROW SECURITY",
    "RULE",
    "SEQUENCE",
    "SEQUENCE OWNED BY",
    "STATISTICS",
    "TABLE ATTACH",
    "TRIGGER",
];

/// The ids of the objects that each entry is a part of, by the entry's id. Most entries have one, or none.
pub(super) fn wholes(entries: &[Entry]) -> HashMap<u32, Vec<u32>> {
    let by_id: HashMap<u32, &Entry> = entries.iter().map(|entry| (entry.id, entry)).collect();
    let of = |entry: &Entry| -> Vec<u32> {
        let needed = entry.dependencies.iter().filter_map(|id| by_id.get(id).copied());
        let holders = needed.clone().filter(|it| matches!(&*it.kind, "TABLE" | "DOMAIN" | "SEQUENCE"));
        // The name of most parts starts with that of their table.
        let is_named = |it: &&Entry| {
            it.schema == entry.schema && format!("{} ", entry.name).starts_with(&format!("{} ", it.name))
        };
        let whole = match &*entry.kind {
            "INDEX ATTACH" => return needed.filter(|it| it.kind == "TABLE").map(|it| it.id).collect(),
            "ACL" | "COMMENT" | "SECURITY LABEL" => needed.clone().next(),
            "INDEX" | "STATISTICS" | "SEQUENCE" => holders.clone().find(|it| it.kind == "TABLE"),
            kind if PARTS.contains(&kind) => holders.filter(is_named).max_by_key(|it| it.name.len()),
            _ => None,
        };
        whole.map(|it| it.id).into_iter().collect()
    };
    entries.iter().map(|entry| (entry.id, of(entry))).collect()
}

/// The entries for these tables, in the dump's order. `has_schema` says whether the target has a schema already.
pub fn needed_by(
    mut entries: Vec<Entry>,
    tables: &[TableName],
    has_schema: impl Fn(&str) -> bool,
) -> Vec<Entry> {
    entries.retain(|entry| !(entry.kind == "SCHEMA" && has_schema(&entry.name)));
    let wholes = wholes(&entries);
    let is_wanted =
        |it: &&Entry| it.kind == "TABLE" && tables.contains(&TableName::new(&it.schema, &it.name));
    let mut needed: HashSet<u32> = entries.iter().filter(is_wanted).map(|entry| entry.id).collect();
    let mut count = 0;
    while std::mem::replace(&mut count, needed.len()) < needed.len() {
        // An extension that exists is not refused, so its comment would be set again.
        for entry in entries.iter().filter(|entry| !entry.name.starts_with("EXTENSION ")) {
            let wholes = &wholes[&entry.id];
            if needed.contains(&entry.id)
                || (!wholes.is_empty() && wholes.iter().all(|id| needed.contains(id)))
            {
                needed.extend(entry.dependencies.iter().chain([&entry.id]));
            }
        }
    }
    entries.retain(|entry| needed.contains(&entry.id));
    entries
}

/// Leaves out the entries for these objects, each given by its catalog and its OID, and those that depend on them.
/// Returns what it has left out, but for parts and annotations.
///
/// A policy stays, although it will fail, because the table's grants have to wait for it.
pub fn without(entries: &mut Vec<Entry>, objects: &HashSet<(u32, u32)>) -> Vec<String> {
    let (mut gone, mut names) = (HashSet::new(), Vec::new());
    entries.retain(|entry| {
        let is_dependent =
            objects.contains(&entry.object) || entry.dependencies.iter().any(|id| gone.contains(id));
        let stays = !is_dependent || matches!(&*entry.kind, "POLICY" | "TABLE");
        if !stays {
            gone.insert(entry.id);
            let is_worth_naming = matches!(
                &*entry.kind,
                "VIEW" | "MATERIALIZED VIEW" | "FUNCTION" | "FK CONSTRAINT" | "RULE" | "TRIGGER"
            );
            names.extend(is_worth_naming.then(|| format!("{} {}", entry.kind.to_lowercase(), entry.name)));
        }
        stays
    });
    names
}
