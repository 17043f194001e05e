//! The arguments of `pgbraid group run` and `pgbraid group check`.

use std::net::SocketAddr;

use clap::ArgMatches;
use clap::builder::NonEmptyStringValueParser;
use pgbraid_pq::Interrupt;

use super::{Nodes, named};
use crate::apply::SharedState;
use crate::cli::run::{address, explicit, writer_counts};
use crate::daemon::metrics;
use crate::group::{self, GroupOptions};
use crate::options::{CreateOptions, Options};
use crate::pg::Result;
use crate::report::log::LogFormat;
use crate::state::settings::{Streaming, Tuning, connections, memory};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: Nodes,
    /// Publications that hold the same tables on every node
    #[arg(long, required = true, value_name = "A,B", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    publication: Vec<String>,
    /// Write to this node only, and leave each of the others to a process of its own
    #[arg(long, value_name = "NAME")]
    local: Option<String>,
    /// Run the code on each table as pgbraid's role, and not as the table's owner
    #[arg(long)]
    trust_table_owners: bool,
    /// Create pgbraid's own tables although a FOR ALL TABLES publication sends them to a subscriber
    #[arg(long)]
    publish_state: bool,
    /// Exit on an error that a person must fix, in place of waiting for that
    #[arg(long)]
    exit_on_error: bool,
    /// Serve /metrics and /healthz here; a bare port means loopback
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    metrics: Option<SocketAddr>,
    /// The form of log lines
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// Connections that apply at once, 1 to 64
    #[arg(long, help_heading = "Each link", value_name = "N", default_value_t = 4, value_parser = connections)]
    writers: usize,
    /// The most writers that pgbraid group set may ask for [default: 8, or --writers if that is more]
    #[arg(long, help_heading = "Each link", value_name = "N", value_parser = connections)]
    max_writers: Option<usize>,
    /// The bound on memory for changes, whatever the backlog
    #[arg(long, help_heading = "Each link", value_name = "SIZE", default_value = "256MB", value_parser = memory)]
    memory: usize,
    /// Connections that copy at once into a node that joins
    #[arg(long, help_heading = "Each link", value_name = "N", default_value_t = 4, value_parser = connections)]
    copy_workers: usize,
    /// When far behind, decode the backlog through SQL on a temporary copy of the slot
    #[arg(long, help_heading = "Each link", value_name = "MODE", default_value = "auto", value_parser = ["auto", "off"])]
    bulk_decoding: String,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct CheckArgs {
    /// Print one JSON object on one line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    run: Args,
}

impl Args {
    fn config(&self, matches: &ArgMatches) -> Result<GroupOptions> {
        let group = self.nodes.group()?;
        let server = group.nodes[0].server();
        let (writers, max_writers) = writer_counts(self.writers, self.max_writers, matches)?;
        let options = Options {
            create: CreateOptions {
                publications: self.publication.clone(),
                publishes_state: self.publish_state,
                ..CreateOptions::default()
            },
            tuning: Tuning {
                writers,
                max_writers,
                memory: self.memory,
                copy_workers: self.copy_workers,
                streaming: Streaming::Off,
                ..Tuning::default()
            },
            trusts_owners: self.trust_table_owners,
            exit_on_error: self.exit_on_error,
            decodes_in_bulk: self.bulk_decoding == "auto",
            explicit: explicit(matches),
            ..Options::new(&group.name, server.clone(), server)
        };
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
    if let Some(address) = args.metrics {
        metrics::serve(address, states.clone())?;
    }
    group::run(&config, &local, &states, stop)
}

pub fn check(args: &CheckArgs, matches: &ArgMatches) -> Result<()> {
    let config = args.run.config(matches)?;
    crate::cli::check::report(group::check::inspect(&config, &Interrupt::default()), args.json)
}
