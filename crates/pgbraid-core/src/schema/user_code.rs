//! Finds the statements of a dump that can run code which a user wrote.
//!
//! Parsing a constant of an array, row or range over a domain checks the domain's constraints. The server also calls
//! functions to simplify generated columns and partition keys, and to validate a constraint. Building an index and
//! ANALYZE are safe, because the server switches to the table's owner for them.

use hashbrown::{HashMap, HashSet};

use super::Entry;

/// The kinds whose statements can hold a constant.
const WITH_CONSTANTS: [&str; 18] = [
    "AGGREGATE",
    "CHECK CONSTRAINT",
    "CONSTRAINT",
    "DEFAULT",
    "DOMAIN",
    "FK CONSTRAINT",
    "FOREIGN TABLE",
    "FUNCTION",
    "INDEX",
    "MATERIALIZED VIEW",
    "POLICY",
    "PROCEDURE",
    "RULE",
    "STATISTICS",
    "TABLE",
    "TABLE ATTACH",
    "TRIGGER",
    "VIEW",
];

/// The ids of the entries that can run such code. In `entries`, each entry must follow those that it depends on.
pub(super) fn steps_that_run_code(entries: &[Entry]) -> HashSet<u32> {
    let dependents = |is_code: fn(&Entry) -> bool| {
        let mut found = HashSet::new();
        for entry in entries {
            if is_code(entry) || entry.dependencies.iter().any(|id| found.contains(id)) {
                found.insert(entry.id);
            }
        }
        found
    };
    let on_domains = dependents(|entry| entry.kind == "DOMAIN" && entry.create.contains("CHECK"));
    let mut on_functions = dependents(|entry| entry.kind == "FUNCTION");
    let tables: HashMap<u32, &Entry> =
        entries.iter().filter(|entry| entry.kind == "TABLE").map(|entry| (entry.id, entry)).collect();
    // A query on a table is planned with its indexes and statistics, and with those of its partitions.
    for entry in entries.iter().rev() {
        let affects_plans = matches!(&*entry.kind, "INDEX" | "CONSTRAINT" | "STATISTICS" | "TABLE");
        if affects_plans && on_functions.contains(&entry.id) {
            on_functions.extend(entry.dependencies.iter().filter(|id| tables.contains_key(*id)));
        }
    }
    let runs_code = |entry: &&Entry| {
        let uses = |code: &HashSet<u32>| entry.dependencies.iter().any(|id| code.contains(id));
        let evaluates = match &*entry.kind {
            "TABLE" => {
                entry.create.contains(" GENERATED ALWAYS AS (") || entry.create.contains("PARTITION BY ")
            }
            kind => matches!(kind, "TABLE ATTACH" | "CHECK CONSTRAINT" | "FK CONSTRAINT"),
        };
        // The owner can add code to the target's tables during the copy. So a foreign key between tables of one owner
        // is always validated as that owner, who has all the privileges for it.
        let mut its_tables = entry.dependencies.iter().filter_map(|id| tables.get(id));
        let is_own_key = entry.kind == "FK CONSTRAINT" && its_tables.all(|table| table.owner == entry.owner);
        is_own_key
            || (evaluates && uses(&on_functions))
            || (WITH_CONSTANTS.contains(&&*entry.kind) && uses(&on_domains))
    };
    entries.iter().filter(runs_code).map(|entry| entry.id).collect()
}
