//! Finds everything that stands in the way of a group, and changes nothing.

use std::collections::BTreeSet;

use pgbraid_core::Problem;
use pgbraid_core::text::TableName;
use pgbraid_pq::Interrupt;

use super::facts::Facts;
use super::{GroupOptions, Node, faults, record};
use crate::catalog::publication;
use crate::check::{self, Findings, origins};
use crate::options::Options;
use crate::pg::{Db, Result};
use crate::source::{server, slot};

const OLDEST_NODE: u32 = 160_000;

/// The facts of every node.
pub(super) fn survey(mesh: &GroupOptions, interrupt: &Interrupt) -> Result<Vec<Facts>> {
    let each = |node: &Node| {
        let (mut db, record) = mesh.group.visit(node, interrupt)?;
        Facts::of(&mut db, &node.name, record, &mesh.options.create.publications)
            .map_err(|error| node.blame(error))
    };
    mesh.group.nodes.iter().map(each).collect()
}

pub(super) fn of_tables(nodes: &[Facts], findings: &mut Findings) {
    let names: BTreeSet<&TableName> = nodes.iter().flat_map(|facts| facts.tables.keys()).collect();
    names.into_iter().for_each(|name| faults::of_table(name, nodes, findings));
}

/// Checks the nodes and their tables, and if that finds no error, the links.
pub fn inspect(mesh: &GroupOptions, interrupt: &Interrupt) -> Findings {
    let (mut findings, mut seen) = (Findings::default(), Vec::new());
    for node in &mesh.group.nodes {
        findings.attempt(|findings| {
            let db = &mut mesh.group.visit(node, interrupt)?.0;
            origins::require_own_backends(&node.server(), db, interrupt)
                .and_then(|()| of_node(mesh, node, db, &mut seen, findings))
                .map_err(|error| node.blame(error))
        });
    }
    if seen.len() == mesh.group.nodes.len()
        && let Some(nodes) = findings.note(survey(mesh, interrupt))
    {
        of_tables(&nodes, &mut findings);
    }
    if findings.errors.is_empty() {
        for (from, to) in mesh.group.pairs() {
            findings.attempt(|findings| of_link(mesh, (from, to), findings, interrupt));
        }
    }
    findings
}

/// A node's name, which database it is, and its encoding.
type Seen = (String, (String, String), String);

fn of_node(
    mesh: &GroupOptions,
    node: &Node,
    db: &mut Db,
    seen: &mut Vec<Seen>,
    findings: &mut Findings,
) -> Result<()> {
    let mut refuse = |problem: Problem| {
        findings.refuse(Problem { message: format!("node {}: {}", node.name, problem.message), ..problem })
    };
    if db.version() < OLDEST_NODE {
        refuse(
            Problem::new(format!("it runs PostgreSQL {}", db.version() / 10_000))
                .hint("A group needs 16 or later."),
        );
        return Ok(());
    }
    if db.value("SELECT pg_is_in_recovery()", &[])? {
        refuse(Problem::new("it is a standby").hint("Name its primary."));
    }
    if !db.value::<bool>("SELECT current_setting('track_commit_timestamp')::bool", &[])? {
        refuse(
            Problem::new("track_commit_timestamp is off, so it cannot tell which write came last")
                .hint("Run this there, then restart it:")
                .run("ALTER SYSTEM SET track_commit_timestamp = on;"),
        );
    }
    let writers = mesh.options.tuning.writers * (mesh.group.nodes.len() - 1);
    origins::shortfalls(db, writers)?.into_iter().for_each(&mut refuse);
    publication::find_missing(db, &mesh.options.create.publications)?.into_iter().for_each(&mut refuse);
    let identity = (
        server::system_identifier(db)?,
        db.value("SELECT concat(current_database(), pg_postmaster_start_time())", &[])?,
    );
    let encoding = db.connection.reported(c"server_encoding");
    if let Some((twin, ..)) = seen.iter().find(|(_, known, _)| *known == identity) {
        refuse(Problem::new(format!("it is the same database as node {twin}")).hint("Correct --node."));
    }
    if let Some((other, _, theirs)) = seen.first().filter(|(.., theirs)| *theirs != encoding) {
        let problem =
            Problem::new(format!("its encoding is {encoding}, and that of node {other} is {theirs}"));
        refuse(problem.hint("Create the databases with one encoding."));
    }
    seen.push((node.name.clone(), identity, encoding));
    Ok(())
}

/// What `pgbraid check` says of a link. A finding that an earlier link had is left out.
fn of_link(
    mesh: &GroupOptions,
    (from, to): (&Node, &Node),
    findings: &mut Findings,
    interrupt: &Interrupt,
) -> Result<()> {
    let (options, db) = (mesh.options(from, to), &mut mesh.group.visit(from, interrupt)?.0);
    if has_begun(db, &options.name, to)? {
        return Ok(());
    }
    // Origins have been checked for the node as a whole.
    let Findings { errors, warnings } = check::inspect(Options {
        create: crate::options::CreateOptions { no_copy: true, is_local_only: Some(false), ..options.create },
        ..options
    });
    // Another node may have begun it meanwhile, and its slot would then look like a stranger's.
    if has_begun(db, &mesh.group.link(from, to), to)? {
        return Ok(());
    }
    let context = format!("from source {} to target {}", from.name, to.name);
    findings.errors.extend(errors.into_iter().map(|error| error.context(&context)));
    for warning in warnings {
        if !findings.warnings.iter().any(|known| known.message.ends_with(&warning.message)) {
            findings.warn(Problem { message: format!("{context}: {}", warning.message), ..warning });
        }
    }
    Ok(())
}

/// Such a link is being made or runs already, and reports its own troubles.
fn has_begun(source: &mut Db, link: &str, to: &Node) -> Result<bool> {
    // A reader is recorded before its slot is made.
    Ok(slot::find(source, link)?.is_some()
        && record::load(source)?.is_some_and(|record| record.readers.contains(&to.name)))
}
