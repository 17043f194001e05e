//! The subcommands of `pgbraid group`, and the `--node` arguments that they share.

mod alter;
mod drop;
mod run;
mod status;

use std::collections::BTreeSet;

use clap::ArgMatches;
use pgbraid_core::Problem;
use pgbraid_core::apply::MOST_NODES;
use pgbraid_core::group::LONGEST_NAME;
use pgbraid_core::text::plain_word;
use pgbraid_pq::Interrupt;

use super::common::{Common, say};
use super::values::{DEFAULT_NAME, slot_name};
use super::{check, on_signal, set, wait};
use crate::group::status::wait_until_ready;
use crate::group::{Group, Node, links};
use crate::pg::{Kind, Result};
use crate::state::settings::Settings;

const KEYS: [&str; 2] = ["writers", "memory"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add new nodes to the group, and replicate each node's writes to all other nodes
    Run(Box<run::Args>),
    /// List every problem that would stop pgbraid group run, and change nothing
    #[command(mut_arg("publication", |flag| flag.required(false).help(run::CHECKED_PUBLICATIONS)))]
    Check(Box<check::Args<run::Args>>),
    /// Wait until every committed transaction has reached all nodes
    Wait(wait::Args<Nodes>),
    /// Show each node and each link
    Status(status::Args),
    /// Run a schema change on all nodes or on none; writes wait for a short time
    Alter(alter::Args),
    /// Change options of every link (a link replicates from one node to another)
    Set(SetArgs),
    /// Remove the group's links, slots and triggers, and leave the data
    Drop(drop::Args),
}

#[derive(clap::Args)]
pub struct Nodes {
    /// A node's name and its libpq connection string; give it once for each node
    #[arg(long, required = true, value_name = "NAME=CONNINFO")]
    node: Vec<String>,
    /// The name of the group. Each link between two nodes is a subscription named GROUP_FROM_to_TO
    #[arg(long, default_value = DEFAULT_NAME, value_parser = slot_name::<LONGEST_NAME>)]
    name: String,
}

#[derive(clap::Args)]
pub struct SetArgs {
    #[command(flatten)]
    nodes: Nodes,
    /// The options to change. Keys: writers, memory
    #[arg(required = true, value_name = "KEY=VALUE", value_parser = assignment)]
    settings: Vec<(String, String)>,
}

fn assignment(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, _)) if !KEYS.contains(&&*plain_word(key)) => {
            Err(format!("a group's keys are {}", KEYS.join(", ")))
        }
        _ => set::assignment(text),
    }
}

impl Nodes {
    /// The strings are checked here and not by the argument parser, whose errors would quote a password.
    fn group(&self) -> Result<Group> {
        let refuse = |message: String| {
            let hint =
                "Write each as --node 'east=host=db1 dbname=shop' or --node east=postgresql://db1/shop.";
            Err(Kind::Usage.because(Problem::new(message).hint(hint)))
        };
        if !(2..=MOST_NODES).contains(&self.node.len()) {
            let count = self.node.len();
            return refuse(format!("a group has 2 to {MOST_NODES} nodes, and --node names {count}"));
        }
        let mut nodes = Vec::new();
        for (text, number) in self.node.iter().zip(1..) {
            let (name, conninfo) = text.split_once('=').unwrap_or_default();
            let (name, conninfo) =
                match (slot_name::<LONGEST_NAME>(name), pgbraid_pq::tidy_conninfo(conninfo)) {
                    (Ok(name), Ok(conninfo)) if conninfo.contains(['=', ':']) => (name, conninfo),
                    (Err(cause), _) => {
                        return refuse(format!("--node number {number} does not start with a name: {cause}"));
                    }
                    (_, conninfo) => {
                        let cause = conninfo.err().unwrap_or("it has no option".into());
                        return refuse(format!(
                            "--node number {number} has no valid connection string after its name: {cause}"
                        ));
                    }
                };
            nodes.push(Node { name, conninfo });
        }
        nodes.sort_by(|left, right| left.name.cmp(&right.name));
        if let Some(pair) = nodes.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return refuse(format!("--node names {} twice", pair[0].name));
        }
        let group = Group { name: self.name.clone(), nodes };
        let links: BTreeSet<String> = group.pairs().map(|(from, to)| group.link(from, to)).collect();
        if links.len() < group.pairs().count() {
            return refuse(
                "two links would have the same name, because a node's name contains \"to\"".into(),
            );
        }
        Ok(group)
    }
}

/// The node that an option names.
fn named<'a>(group: &'a Group, option: &str, name: &str) -> Result<&'a Node> {
    group.nodes.iter().find(|node| node.name == name).ok_or_else(|| {
        let known = pgbraid_core::text::list(group.nodes.iter().map(|node| &node.name));
        let problem = Problem::new(format!("{option} {name} is not among the nodes"));
        Kind::Usage.because(problem.hint(format!("They are {known}.")))
    })
}

/// The arguments that would name this link in a command for a single subscription.
fn as_subscription(group: &Group, from: &Node, to: &Node) -> Common {
    Common {
        source: Some(from.conninfo.clone()),
        target: Some(to.conninfo.clone()),
        name: group.link(from, to),
        direction: None,
    }
}

pub fn dispatch(command: Command, matches: &ArgMatches) -> Result<()> {
    let matches = matches.subcommand().map_or(matches, |(_, matches)| matches);
    match command {
        Command::Run(args) => run::run(&args, matches, &on_signal()?),
        Command::Check(args) => run::check(&args, matches),
        Command::Wait(args) => wait_for_all(&args),
        Command::Status(args) => status::run(&args),
        Command::Alter(args) => alter::run(&args),
        Command::Set(args) => set_all(&args),
        Command::Drop(args) => drop::run(&args),
    }
}

fn wait_for_all(args: &wait::Args<Nodes>) -> Result<()> {
    let (group, deadline) = (args.subject.group()?, Interrupt::default().with_timeout(args.timeout));
    wait_until_ready(&group, &deadline)?;
    group.pairs().try_for_each(|(from, to)| wait::until(&as_subscription(&group, from, to), &deadline))
}

/// Every link is checked before any is changed.
fn set_all(args: &SetArgs) -> Result<()> {
    let (group, settings) = (args.nodes.group()?, Settings::from_iter(args.settings.iter().cloned()));
    let mut targets = Vec::new();
    for node in &group.nodes {
        let (mut db, record) = group.connect(node, &Default::default())?;
        let absent =
            Problem::new("it is not in the group").hint("pgbraid group run adds the node to the group.");
        record.ok_or_else(|| node.context(Kind::Refused.because(absent)))?;
        let links = links::check_settings(&mut db, &settings).map_err(|error| node.context(error))?;
        targets.push((links, db));
    }
    for (links, db) in &mut targets {
        for link in links {
            say(format!("{}: {}", link.name, set::give(db, &link.name, &settings)?));
        }
    }
    Ok(())
}
