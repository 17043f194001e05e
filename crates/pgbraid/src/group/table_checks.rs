//! Finds what would keep a table from becoming equal on all nodes.

use std::collections::BTreeSet;

use pgbraid_core::Problem;
use pgbraid_core::group::{Series, interleaved};
use pgbraid_core::text::{TableName, excerpt, ident, list};

use super::facts::{Followed, KeySequence, NodeFacts, TableFacts};
use crate::check::Findings;
use crate::state::stamped;

/// How many differences between two nodes one finding lists.
const SHOWN: usize = 10;

pub(super) fn of_table(name: &TableName, nodes: &[NodeFacts], findings: &mut Findings) {
    let (having, lacking): (Vec<_>, Vec<_>) = nodes.iter().partition(|facts| facts.tables.contains_key(name));
    if !lacking.is_empty() {
        let lacking = list(lacking.iter().map(|facts| &facts.node));
        findings.refuse(Problem::new(format!("{name} is not published on node {lacking}")).hint(
            "Create the table on every node, and add it to the publication there. Or remove it from the publication on every node.",
        ));
    }
    let tables: Vec<(&str, &TableFacts)> =
        having.iter().map(|facts| (&*facts.node, &facts.tables[name])).collect();
    let Some(&(first_node, first)) = tables.first() else { return };
    let shape = |table: &TableFacts| (table.columns.clone(), table.key.clone());
    if let Some((node, other)) = tables.iter().find(|(_, table)| shape(table) != shape(first)) {
        let message = format!(
            "{name} has other columns, types or another primary key on node {node} than on node {first_node}"
        );
        let only =
            [(first_node, first, *other), (node, other, first)].into_iter().flat_map(|(node, has, lacks)| {
                let columns =
                    has.columns.iter().filter(move |(name, kind)| lacks.columns.get(*name) != Some(kind));
                columns
                    .map(move |(name, kind)| format!("Only node {node} has column {} {kind}.", ident(name)))
            });
        findings.refuse(
            only.take(SHOWN)
                .fold(Problem::new(message), Problem::detail)
                .hint("Make them the same on every node."),
        );
    }
    for &(node, table) in tables.iter().filter(|(_, table)| shape(table) == shape(first)) {
        let only = |pick: fn(&TableFacts) -> &BTreeSet<String>, message: String| {
            let sides = [(first_node, first, table), (node, table, first)].into_iter();
            let lines = sides.flat_map(|(node, has, lacks)| {
                pick(has)
                    .difference(pick(lacks))
                    .map(move |rule| format!("Only node {node} has {}.", excerpt(rule)))
            });
            Some(lines.take(SHOWN).fold(Problem::new(message), Problem::detail))
                .filter(|it| !it.detail.is_empty())
        };
        let other = |what| format!("{name} has other {what} on node {node} than on node {first_node}");
        findings.refuse(only(|it| &it.rules, other("constraints, collations or types")).map(|problem| {
            problem.hint("Make them the same on every node, or one change could give different results.")
        }));
        findings.warn(
            only(|it| &it.partitioning, other("partitions"))
                .map(|problem| problem.hint("A link blocks if its target has no partition for a row.")),
        );
    }
    for facts in &having {
        of_node(facts, &facts.tables[name], findings);
        if let Some(peer) = peer_with_old_table(facts, name, &tables) {
            let node = &facts.node;
            let message =
                format!("{name} was created or published anew on node {node}, and not on node {peer}");
            findings.refuse(
                Problem::new(message)
                    .detail("The new table would lack the rows that the other nodes have kept.")
                    .hint("Drop and create the table on every node. To keep the rows instead, remove that node from the group, empty its")
                    .hint("tables, and let it join again. To remove the node:")
                    .command(format!("group drop --only {node}")),
            );
        }
    }
    first.sequences.iter().for_each(|sequence| of_sequence(sequence, &tables, findings));
    if let Some((_, table)) = tables.iter().find(|(_, table)| !table.other_unique.is_empty()) {
        let message =
            format!("two nodes can give one value of {} to different rows", list(&table.other_unique));
        let hint = "If that happens, the links block until you change one of the rows, on any node. To avoid it, \
             create such values on one node only.";
        findings.warn(Problem::new(message).hint(hint));
    }
    if tables.iter().any(|(_, table)| table.has_foreign_key) {
        findings.warn(
            Problem::new(format!("foreign keys of {name} are checked only on the node that writes")).hint(
                "A delete on another node can remove the row that a foreign key refers to. Mark \
                     referenced rows as deleted first, and remove them later.",
            ),
        );
    }
}

/// A peer that still has the table which was replicated into an earlier table of this name on this node.
fn peer_with_old_table<'a>(
    facts: &'a NodeFacts,
    name: &TableName,
    tables: &[(&str, &TableFacts)],
) -> Option<&'a str> {
    let is_kept = |followed: &Followed| {
        tables.iter().any(|(node, table)| {
            (*node, table.oid) == (&*followed.peer, followed.oid)
                && table.entries.iter().any(|entry| followed.entries.contains(entry))
        })
    };
    facts.orphans.iter().find(|it| it.name == *name && is_kept(it)).map(|it| &*it.peer)
}

/// Under `REPLICA IDENTITY FULL`, PostgreSQL 18 refuses updates unless every generated column is published.
fn of_identity(table: &TableFacts, problem: impl Fn(&str) -> Problem) -> Option<Problem> {
    if table.takes_full && table.has_virtual {
        return Some(
            problem("has a virtual generated column, which cannot be used with REPLICA IDENTITY FULL")
                .detail("A group needs REPLICA IDENTITY FULL for this table, and PostgreSQL would then refuse updates and deletes on it.")
                .hint("Replace the column with a stored one, or take the table out of the publication."),
        );
    }
    let publish = |name: &String| {
        format!("ALTER PUBLICATION {} SET (publish_generated_columns = stored);", ident(name))
    };
    let full = table.lack_full.iter().map(|name| format!("ALTER TABLE {name} REPLICA IDENTITY FULL;"));
    let problem = match (table.takes_full && !table.omit_generated.is_empty(), table.lack_full.is_empty()) {
        (false, true) => return None,
        (false, false) => problem("needs REPLICA IDENTITY FULL")
            .detail("An update that wins a conflict must include the key and all column values, including unchanged TOASTed values."),
        (true, _) => problem("needs REPLICA IDENTITY FULL, with its generated columns published")
            .detail("With REPLICA IDENTITY FULL, PostgreSQL refuses updates and deletes on the table if a \
                 publication leaves out its generated columns."),
    };
    let statements = table.omit_generated.iter().map(publish).chain(full);
    Some(crate::check::with_statements(problem.hint("Run this there:"), statements))
}

fn of_node(facts: &NodeFacts, table: &TableFacts, findings: &mut Findings) {
    let name = &table.name;
    let problem = |cause: &str| Problem::new(format!("{name} on node {} {cause}", facts.node));
    if table.key.is_empty() {
        findings.refuse(
            problem("has no primary key, or a deferrable one")
                .detail("The nodes could not tell which writes are to the same row.")
                .hint("Give the table a primary key that is not deferrable on every node, or take the table out of the publication."),
        );
    }
    if table.is_rekeyed {
        findings.refuse(stamped::rekeyed_problem(&format!("node {}", facts.node), name));
    }
    findings.refuse(of_identity(table, problem));
    if table.is_filtered {
        findings.refuse(
            problem("is published only in part")
                .hint("Publish it with no row filter and no column list, and with every kind of change."),
        );
    }
    if table.is_subscribed {
        findings.refuse(
            problem("is written by a built-in subscription, whose changes the other nodes would not get")
                .hint("Drop that subscription, or replace it with pgbraid run."),
        );
    }
    if !table.is_stamped && !table.is_owned {
        findings.refuse(
            problem("belongs to another role").hint("Connect as its owner, who can create its triggers."),
        );
    }
    if table.is_stamped && !table.has_triggers {
        let enable = |event| format!("ALTER TABLE {name} ENABLE ALWAYS TRIGGER pgbraid_stamp_{event};");
        let problem = problem("has lost its pgbraid triggers, or they are not always enabled")
            .detail("Without these triggers, an older write can overwrite a newer one.")
            .hint("Run this there:");
        findings.refuse(["insert", "update", "delete"].map(enable).into_iter().fold(problem, Problem::run));
    }
    if !table.is_stamped && table.has_pages && facts.record.as_ref().is_some_and(|it| it.born.is_some()) {
        findings.refuse(written_early(&facts.node, name));
    }
}

pub fn written_early(node: &str, name: &TableName) -> Problem {
    Problem::new(format!("{name} on node {node} was written before it was added to the group"))
        .detail("The other nodes may lack its rows.")
        .hint("Save the table's rows, and TRUNCATE the table on every node that allows it. After pgbraid group wait")
        .hint("returns, insert the rows on one node. Or take the table out of the publication on every node.")
}

fn of_sequence(sequence: &KeySequence, tables: &[(&str, &TableFacts)], findings: &mut Findings) {
    let remedies = separations(sequence, tables);
    if remedies.is_empty() {
        return;
    }
    let problem =
        Problem::new(format!("sequence {} can give the same value on two nodes", sequence.name)).detail(
            format!("Rows that get the same {} would replace or block each other.", ident(&sequence.column)),
        );
    let problem = remedies.into_iter().fold(problem, |problem, (node, sql)| {
        problem.hint(format!("Run this on node {node}, while no node uses the sequence:")).run(sql)
    });
    findings.add(sequence.is_whole_key, problem);
}

/// If a sequence can give one value on two nodes, the statement for each node that prevents it.
pub(super) fn separations<'a>(
    sequence: &KeySequence,
    tables: &[(&'a str, &TableFacts)],
) -> Vec<(&'a str, String)> {
    let own = |table: &'_ TableFacts| {
        let found = table.sequences.iter().find(|other| other.column == sequence.column)?;
        Some((found.name.clone(), found.series?))
    };
    let drawn: Vec<(&str, (String, Series))> =
        tables.iter().filter_map(|&(node, table)| Some((node, own(table)?))).collect();
    let all: Vec<Series> = drawn.iter().map(|(_, (_, series))| *series).collect();
    let may_meet = (0..all.len()).any(|at| all[..at].iter().any(|earlier| earlier.may_meet(all[at])));
    let each = |(place, (node, (name, _))): (usize, (&'a str, (String, _)))| {
        let (step, next) = interleaved(&all, place);
        (node, format!("ALTER SEQUENCE {name} INCREMENT {step} RESTART {next};"))
    };
    drawn.into_iter().enumerate().filter(|_| may_meet).map(each).collect()
}
