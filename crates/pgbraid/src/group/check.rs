//! `pgbraid group check`: finds everything that would prevent a group from working, and changes nothing.

use std::collections::BTreeSet;

use pgbraid_core::Problem;
use pgbraid_core::text::TableName;
use pgbraid_pq::Interrupt;

use super::facts::NodeFacts;
use super::{Group, GroupOptions, Node, record, table_checks};
use crate::catalog::{database, publication};
use crate::check::{self, Findings, managed, origins};
use crate::options::{CreateOptions, Options};
use crate::pg::{Db, Result};
use crate::source::{server, slot};

const OLDEST_NODE: u32 = 160_000;

pub(super) fn read_nodes(config: &GroupOptions, interrupt: &Interrupt) -> Result<Vec<NodeFacts>> {
    let each = |node: &Node| {
        let (mut db, record) = config.group.connect(node, interrupt)?;
        NodeFacts::of(&mut db, &node.name, record, &config.options.create.publications)
            .map_err(|error| node.context(error))
    };
    config.group.nodes.iter().map(each).collect()
}

pub(super) fn of_tables(nodes: &[NodeFacts], findings: &mut Findings) {
    let names: BTreeSet<&TableName> = nodes.iter().flat_map(|facts| facts.tables.keys()).collect();
    names.into_iter().for_each(|name| table_checks::of_table(name, nodes, findings));
}

/// Checks the nodes and their tables, and if that finds no error, the links.
pub fn inspect(config: &GroupOptions, interrupt: &Interrupt) -> Findings {
    let (mut findings, mut seen) = (Findings::default(), Vec::new());
    for node in &config.group.nodes {
        findings.require(|findings| {
            let db = &mut config.group.connect(node, interrupt)?.0;
            origins::require_own_backends(&node.server(), db, interrupt)
                .and_then(|()| of_node(config, node, db, &mut seen, findings))
                .map_err(|error| node.context(error))
        });
    }
    if seen.len() == config.group.nodes.len()
        && let Some(nodes) = findings.record_error(read_nodes(config, interrupt))
    {
        of_tables(&nodes, &mut findings);
    }
    if findings.errors.is_empty() {
        for (from, to) in config.group.pairs() {
            findings.require(|findings| of_link(config, from, to, findings, interrupt));
        }
    }
    findings
}

/// The privileges that only a group of three or more nodes needs, if the role lacks them.
pub(super) fn lacks_functions(group: &Group, db: &mut Db) -> Result<Option<Problem>> {
    if group.nodes.len() > 2 { origins::lacks_group_functions(db) } else { Ok(None) }
}

/// A node that has been checked, and with which the later ones are compared.
struct Seen {
    name: String,
    /// Equal for two nodes only if they are the same database.
    identity: (String, String),
    encoding: String,
    locale: String,
}

fn of_node(
    config: &GroupOptions,
    node: &Node,
    db: &mut Db,
    seen: &mut Vec<Seen>,
    findings: &mut Findings,
) -> Result<()> {
    let service = managed::find(db)?;
    let mut refuse = |mut problem: Problem| {
        service.inspect(|service| service.reword(&mut problem, origins::NODE));
        findings.refuse(Problem { message: format!("node {}: {}", node.name, problem.message), ..problem })
    };
    if db.version() < OLDEST_NODE {
        let problem = Problem::new(format!("it runs PostgreSQL {}", db.version() / 10_000));
        refuse(problem.hint("A group needs 16 or later."));
        return Ok(());
    }
    if db.value("SELECT pg_is_in_recovery()", &[])? {
        refuse(Problem::new("it is a standby").hint("Name its primary."));
    }
    if !db.value::<bool>("SELECT current_setting('track_commit_timestamp')::bool", &[])? {
        refuse(
            Problem::new("track_commit_timestamp is off, so it cannot tell which write came last")
                .hint("Run this on that node, then restart it:")
                .run("ALTER SYSTEM SET track_commit_timestamp = on;"),
        );
    }
    let writers = config.options.tuning.writers * (config.group.nodes.len() - 1);
    origins::shortfalls(db, writers, origins::NODE)?.into_iter().for_each(&mut refuse);
    lacks_functions(&config.group, db)?.into_iter().for_each(&mut refuse);
    publication::find_missing(db, &config.options.create.publications)?.into_iter().for_each(&mut refuse);
    let identity = (
        server::system_identifier(db)?,
        db.value("SELECT concat(current_database(), pg_postmaster_start_time())", &[])?,
    );
    let encoding = db.connection.reported(c"server_encoding");
    if let Some(Seen { name, .. }) = seen.iter().find(|other| other.identity == identity) {
        refuse(Problem::new(format!("it is the same database as node {name}")).hint("Correct --node."));
    }
    if let Some(Seen { name: other, encoding: theirs, .. }) =
        seen.first().filter(|it| it.encoding != encoding)
    {
        let problem =
            Problem::new(format!("its encoding is {encoding}, but the encoding of node {other} is {theirs}"));
        refuse(problem.hint("Create all databases with the same encoding."));
    }
    let locale = database::properties(db)?.locale.describe();
    if let Some(Seen { name: other, locale: theirs, .. }) = seen.first().filter(|it| it.locale != locale) {
        refuse(
            Problem::new(format!("its locale is {locale}, but the locale of node {other} is {theirs}"))
                .detail("A row that one node accepts could break a unique index or a check on the other.")
                .hint("Create all databases with the same locale."),
        );
    }
    seen.push(Seen { name: node.name.clone(), identity, encoding, locale });
    Ok(())
}

/// Runs the checks of `pgbraid check` for a link. A warning that an earlier link had is left out.
fn of_link(
    config: &GroupOptions,
    from: &Node,
    to: &Node,
    findings: &mut Findings,
    interrupt: &Interrupt,
) -> Result<()> {
    let (options, db) = (config.link_options(from, to), &mut config.group.connect(from, interrupt)?.0);
    if has_begun(db, &options.name, to)? {
        return Ok(());
    }
    // Origins have been checked for the node as a whole.
    let create = CreateOptions { no_copy: true, is_local_only: Some(false), ..options.create };
    let Findings { errors, warnings } = check::inspect(Options { create, ..options });
    // Another process may have created the link's slot meanwhile, which the checks take for someone else's slot.
    if has_begun(db, &config.group.link(from, to), to)? {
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

/// Whether the link is being created or is running. Such a link reports its own errors.
fn has_begun(source: &mut Db, link: &str, to: &Node) -> Result<bool> {
    // The source adds a node to `readers` before it creates that node's slot, so a slot without that entry is not the
    // link's.
    Ok(slot::find(source, link)?.is_some()
        && record::load(source)?.is_some_and(|record| record.readers.contains(&to.name)))
}
