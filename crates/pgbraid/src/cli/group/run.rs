//! The arguments of `pgbraid group run` and `pgbraid group check`.

use clap::ArgMatches;
use pgbraid_core::Problem;
use pgbraid_pq::Interrupt;

use super::{Nodes, named};
use crate::apply::SharedState;
use crate::cli::check;
use crate::cli::run::DaemonArgs;
use crate::cli::values::listed_name;
use crate::daemon::metrics;
use crate::group::{self, GroupOptions};
use crate::options::Options;
use crate::pg::{Kind, Result};
use crate::state::settings::Streaming;

pub const CHECKED_PUBLICATIONS: &str =
    "Publications that hold the same tables on every node [default: those of the existing group]";

// The shared flags that `run` lists under three headings are listed under one here.
#[derive(clap::Args)]
#[command(mut_args = |flag| if flag.get_help_heading().is_some() { flag.help_heading("Each link") } else { flag })]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// Publications that hold the same tables on every node
    #[arg(long, required = true, value_name = "A,B", value_delimiter = ',', value_parser = listed_name)]
    publication: Vec<String>,
    /// Apply changes only to this node. Each other node then needs its own pgbraid process
    #[arg(long, value_name = "NAME")]
    local: Option<String>,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

impl Args {
    fn config(&self, matches: &ArgMatches) -> Result<GroupOptions> {
        let group = self.nodes.group()?;
        let server = group.nodes[0].server();
        let mut options = Options::new(&group.name, server.clone(), server);
        options.create.publications = self.publication.clone();
        options.tuning.streaming = Streaming::Off;
        self.daemon.apply_to(&mut options, matches)?;
        Ok(GroupOptions { group, options })
    }
}

pub fn run(args: &Args, matches: &ArgMatches, stop: &Interrupt) -> Result<()> {
    let config = args.config(matches)?;
    let group = &config.group;
    let local = match &args.local {
        Some(name) => vec![named(group, "--local", name)?],
        None => group.nodes.iter().collect(),
    };
    let links = local.iter().flat_map(|to| group.peers(to).map(|from| group.link(from, to)));
    let states: Vec<(String, SharedState)> = links.map(|name| (name, SharedState::default())).collect();
    if let Some(address) = args.daemon.metrics {
        metrics::serve(address, states.clone())?;
    }
    group::run(&config, &local, &states, stop)
}

pub fn check(args: &check::Args<Args>, matches: &ArgMatches) -> Result<()> {
    let mut config = args.run.config(matches)?;
    if config.options.create.publications.is_empty() {
        let record =
            |node| config.group.connect(node, &Interrupt::default()).map(|(_, record)| record).transpose();
        let problem =
            Problem::new("the group does not exist yet").hint("Name its publications with --publication.");
        let stored = config
            .group
            .nodes
            .iter()
            .find_map(record)
            .unwrap_or_else(|| Err(Kind::Usage.because(problem)))?;
        config.options.create.publications = stored.publications;
    }
    check::report(group::check::inspect(&config, &Interrupt::default()), args.json)
}
