//! `pgbraid run`, and the flags that it shares with `pgbraid group run`.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::ArgMatches;
use clap::parser::ValueSource;
use pgbraid_core::relation::{OnConflict, OnMissing};
use pgbraid_core::text::{Patterns, parse_size};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::common::Common;
use super::values::{Choice, LONGEST_SLOT_NAME, address, listed_name, slot_name};
use crate::apply::{SharedState, spool};
use crate::daemon::{self, metrics};
use crate::options::{CreateOptions, FollowSchema, Options};
use crate::pg::{Kind, Result, Side};
use crate::report::log::LogFormat;
use crate::source::own_publication::{Keyless, Selection};
use crate::state::settings::{
    self, ON_CONFLICT, ON_MISSING, STREAMING, Streaming, Tuning, connections, memory, writers,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub common: Common,

    #[command(flatten)]
    tables: Tables,
    /// Replicate schema changes and sequence values to the target. This installs event triggers on the source
    #[arg(long, help_heading = "Tables")]
    follow_schema: bool,
    /// Switch --follow-schema off again, and remove the event triggers
    #[arg(long, help_heading = "Tables", conflicts_with = "follow_schema")]
    no_follow_schema: bool,

    /// Skip the initial copy; ignored once the subscription exists
    #[arg(long, help_heading = "Start")]
    no_copy: bool,
    /// The name of the replication slot. With --no-copy, the name of an existing slot to use
    /// [default: --name]
    #[arg(long, help_heading = "Start", value_name = "NAME", value_parser = slot_name::<LONGEST_SLOT_NAME>)]
    slot: Option<String>,
    /// The LSN at which to start reading the existing slot that --slot names
    #[arg(long, help_heading = "Start", value_name = "LSN", requires = "slot", requires = "no_copy")]
    start_lsn: Option<Lsn>,
    /// Copy into tables that already hold rows, and never empty them
    #[arg(long, help_heading = "Start")]
    append: bool,
    /// Create missing schema objects on the target with pg_dump. Indexes and constraints are created after
    /// the rows are copied
    #[arg(long, help_heading = "Start")]
    copy_schema: bool,
    /// Keep the target's indexes during the initial copy. This is slower than the default, which builds them
    /// after the copy
    #[arg(long, help_heading = "Start")]
    keep_indexes: bool,

    #[command(flatten)]
    pub daemon: DaemonArgs,
    /// With "strict", transactions commit in the source's order. With "relaxed", independent batches commit
    /// as soon as they finish
    #[arg(long, help_heading = "Apply", value_name = "ORDER", default_value = "strict", value_parser = Choice::words(["strict", "relaxed"]))]
    commit_order: &'static str,
    /// How to handle a large transaction that is still running on the source: "parallel" starts to apply it
    /// immediately, "on" stores it in a spool file until it commits, and "off" receives it only after it
    /// commits
    #[arg(long, help_heading = "Apply", value_name = "MODE", default_value = "parallel", value_parser = Choice::among(STREAMING))]
    streaming: Streaming,
    /// The directory for spool files, which hold transactions that are still running. The files are removed
    /// even if pgbraid is killed [default: TMPDIR or /var/tmp]
    #[arg(long, help_heading = "Apply", value_name = "DIR", value_parser = spool_dir)]
    spool_dir: Option<PathBuf>,
    /// The maximum total size of the spool files. A transaction that does not fit is read from the source
    /// again when it commits
    #[arg(long, help_heading = "Apply", value_name = "SIZE", default_value = "16GB", value_parser = parse_size)]
    spool_limit: u64,
    /// When the source runs PREPARE TRANSACTION, prepare the transaction on the target too
    #[arg(long, help_heading = "Apply")]
    two_phase: bool,
    /// With "any", replicate all changes. With "none", skip changes that the source itself received through
    /// replication [default: any, or the value that was last given]
    #[arg(long, help_heading = "Apply", value_name = "ORIGIN", value_parser = Choice::words(["any", "none"]))]
    origin: Option<&'static str>,
    /// What to do when the key of an inserted row already exists on the target
    #[arg(long, help_heading = "Apply", value_name = "POLICY", default_value = "stop", value_parser = Choice::among(ON_CONFLICT))]
    on_conflict: OnConflict,
    /// What to do when the row to update is missing on the target [default: stop, or skip if the publication
    /// does not publish every kind of change]
    #[arg(long, help_heading = "Apply", value_name = "POLICY", value_parser = Choice::among(ON_MISSING))]
    on_missing: Option<OnMissing>,

    /// Exit when the target has every transaction that was committed before this command started
    #[arg(long)]
    until_caught_up: bool,
}

/// The flags that say which tables a subscription has.
#[derive(clap::Args)]
pub struct Tables {
    /// Existing publications to replicate [default: pgbraid creates a publication]
    #[arg(long, help_heading = "Tables", value_name = "A,B", value_delimiter = ',', value_parser = listed_name)]
    pub publication: Vec<String>,
    /// Put only matching tables in the publication that pgbraid creates. Use pg_dump patterns, separated by
    /// commas
    #[arg(long, help_heading = "Tables", value_name = "PATTERN", conflicts_with = "publication")]
    table: Vec<Patterns>,
    /// Leave matching tables out of the publication that pgbraid creates
    #[arg(long, help_heading = "Tables", value_name = "PATTERN", conflicts_with = "publication")]
    exclude_table: Vec<Patterns>,
    /// What to do with a table that has no replica identity, when pgbraid creates the publication
    /// [default: refuse]
    #[arg(long, help_heading = "Tables", conflicts_with = "publication", value_parser = Choice::<Keyless>::of_enum())]
    keyless: Option<Keyless>,
}

impl Tables {
    pub fn selection(&self) -> Selection {
        let [tables, excluded] = [&self.table, &self.exclude_table].map(|lists| Patterns::flatten(lists));
        Selection { tables, excluded, keyless: self.keyless }
    }
}

#[derive(clap::Args)]
pub struct DaemonArgs {
    /// Run table code, such as triggers and index expressions, as pgbraid's role instead of the table's
    /// owner. Use this only if every table owner may have that role's privileges
    #[arg(long, help_heading = "Tables")]
    trust_table_owners: bool,
    /// Create pgbraid's own tables even if a FOR ALL TABLES publication on the target would send them to a
    /// subscriber
    #[arg(long, help_heading = "Start")]
    publish_state: bool,
    /// Number of connections that copy tables in parallel
    #[arg(long, help_heading = "Start", value_name = "N", default_value_t = 4, value_parser = connections)]
    copy_workers: usize,
    /// Number of connections that apply changes in parallel: 1 to 64, or auto, which starts with 4 and adds
    /// more when they are needed
    #[arg(long, help_heading = "Apply", value_name = "N", default_value = "auto", value_parser = writers)]
    writers: WriterCount,
    /// The upper limit on the number of writers, both for --writers auto and for pgbraid set writers=N
    /// [default: 32 for auto; for pgbraid set, 8 or --writers, whichever is higher]
    #[arg(long, help_heading = "Apply", value_name = "N", value_parser = connections)]
    max_writers: Option<usize>,
    /// The maximum memory for received changes, however large the backlog is
    #[arg(long, help_heading = "Apply", value_name = "SIZE", default_value = "256MB", value_parser = memory)]
    memory: usize,
    /// When the target is far behind, decode the backlog with SQL functions on a temporary copy of the slot
    #[arg(long, help_heading = "Apply", value_name = "MODE", default_value = "auto", value_parser = Choice::words(["auto", "off"]))]
    bulk_decoding: &'static str,
    /// Exit on an error that a person must fix, instead of waiting for the fix
    #[arg(long)]
    exit_on_error: bool,
    /// Serve /metrics and /healthz on this address. PORT alone listens on localhost only, and :PORT listens
    /// on every interface
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    pub metrics: Option<SocketAddr>,
    /// The format of log lines
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = Choice::<LogFormat>::of_enum())]
    pub log_format: LogFormat,
}

fn spool_dir(text: &str) -> Result<PathBuf, String> {
    let folder = PathBuf::from(text);
    match spool::create(&folder) {
        Ok(_) => Ok(folder),
        Err(error) => Err(format!("name a folder that this user can write to: {error}")),
    }
}

/// The keys of `pgbraid set` that the command line gives.
fn explicit(matches: &ArgMatches) -> Vec<&'static str> {
    let is_given = |id: &str| {
        matches.ids().any(|known| known == id) && matches.value_source(id) == Some(ValueSource::CommandLine)
    };
    settings::KEYS.into_iter().filter(|key| is_given(&key.replace('-', "_"))).collect()
}

/// `None` stands for `auto`. Under its own name, clap would take the type for a flag that may be left out.
type WriterCount = Option<usize>;

impl DaemonArgs {
    /// Sets the options that these flags stand for.
    pub fn apply_to(&self, options: &mut Options, matches: &ArgMatches) -> Result<()> {
        let Self { memory, copy_workers, .. } = *self;
        let writers = self.writers.unwrap_or_default();
        let max_writers = self.max_writers.unwrap_or(writers.max(Tuning::default().max_writers));
        options.explicit = explicit(matches);
        if writers > max_writers && options.explicit.contains(&"writers") {
            let message = format!("--writers {writers} is more than --max-writers {max_writers}");
            return Err(
                Kind::Usage.because(Problem::new(message).hint("Raise --max-writers, or leave it out."))
            );
        }
        let max_auto_writers = self.max_writers.unwrap_or(Tuning::default().max_auto_writers);
        options.tuning = Tuning { max_writers, max_auto_writers, memory, copy_workers, ..options.tuning }
            .with_writers(self.writers);
        options.create.publishes_state = self.publish_state;
        options.trusts_owners = self.trust_table_owners;
        options.exit_on_error = self.exit_on_error;
        options.decodes_in_bulk = self.bulk_decoding == "auto";
        Ok(())
    }
}

impl Args {
    pub fn options(self, matches: &ArgMatches) -> Result<Options> {
        let is_relaxed = self.commit_order == "relaxed";
        if is_relaxed && self.two_phase {
            let problem = Problem::new("--commit-order relaxed cannot be used with --two-phase");
            return Err(Kind::Usage.because(problem.hint("Leave one of them out.")));
        }
        let (selection, publications) = (self.tables.selection(), self.tables.publication);
        let keyless =
            selection.keyless.or((self.follow_schema && publications.is_empty()).then_some(Keyless::Full));
        let Self { common, streaming, spool_limit, on_conflict, on_missing, .. } = self;
        let mut options = Options {
            create: CreateOptions {
                must_exist: common.direction.is_some(),
                publications,
                selection: Selection { keyless, ..selection },
                slot: self.slot,
                start_lsn: self.start_lsn,
                no_copy: self.no_copy,
                append: self.append,
                is_local_only: self.origin.map(|origin| origin == "none"),
                ..CreateOptions::default()
            },
            tuning: Tuning { streaming, spool_limit, on_conflict, on_missing, ..Tuning::default() },
            copy_schema: self.copy_schema,
            follow_schema: match (self.follow_schema, self.no_follow_schema) {
                (true, _) => FollowSchema::On,
                (_, true) => FollowSchema::Off,
                _ => FollowSchema::AsStored,
            },
            keep_indexes: self.keep_indexes,
            spool_dir: self.spool_dir.unwrap_or_else(spool::default_folder),
            two_phase: self.two_phase,
            is_relaxed,
            until_caught_up: self.until_caught_up,
            ..Options::new(&common.name, common.server(Side::Source)?, common.server(Side::Target)?)
        };
        self.daemon.apply_to(&mut options, matches).map(|()| options)
    }
}

pub fn run(args: Args, matches: &ArgMatches, stop: &Interrupt) -> Result<()> {
    let address = args.daemon.metrics;
    serve(&args.options(matches)?, address, stop)
}

/// Runs the daemon, with its metrics at `address`.
pub(super) fn serve(options: &Options, address: Option<SocketAddr>, stop: &Interrupt) -> Result<()> {
    let shared = SharedState::default();
    if let Some(address) = address {
        metrics::serve(address, vec![(options.name.clone(), shared.clone())])?;
    }
    daemon::run(options, &shared, stop)
}
