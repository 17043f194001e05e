//! `pgbraid run`.

use std::path::PathBuf;

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use pgbraid_core::Lsn;
use pgbraid_core::bind::Policy;
use pgbraid_core::pattern::Pattern;
use pgbraid_core::table::{OnConflict, OnMissing};
use pgbraid_core::units::parse_size;
use pgbraid_pq::Interrupt;

use super::common::{Common, slot_name};
use crate::context::{Options, Streaming};
use crate::db::Side;
use crate::error::Result;
use crate::report::log::LogFormat;
use crate::source::own_publication::{Keyless, Selection};
use crate::{daemon, spool};

const LEAST_MEMORY: u64 = 1 << 20;
const ON_CONFLICT: [(&str, OnConflict); 3] = [
    ("stop", OnConflict::Stop),
    ("source-wins", OnConflict::SourceWins),
    ("target-wins", OnConflict::TargetWins),
];
const ON_MISSING: [(&str, OnMissing); 3] =
    [("stop", OnMissing::Stop), ("skip", OnMissing::Skip), ("insert", OnMissing::Insert)];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,

    /// Existing publications to follow [default: it creates its own]
    #[arg(long, help_heading = "Tables", value_name = "A,B", value_delimiter = ',', value_parser = NonEmptyStringValueParser::new())]
    publication: Vec<String>,
    /// Put only matching tables in its own publication; patterns as in pg_dump
    #[arg(long, help_heading = "Tables", value_name = "PATTERN", conflicts_with = "publication")]
    table: Vec<Pattern>,
    /// Keep matching tables out of its own publication
    #[arg(long, help_heading = "Tables", value_name = "PATTERN", conflicts_with = "publication")]
    exclude_table: Vec<Pattern>,
    /// What its own publication does with a table that has no replica identity [default: refuse]
    #[arg(long, help_heading = "Tables", conflicts_with = "publication")]
    keyless: Option<Keyless>,
    /// Run triggers and expressions of target tables whose owner has fewer privileges than pgbraid
    #[arg(long, help_heading = "Tables")]
    trust_table_owners: bool,

    /// Skip the initial copy; ignored once the subscription exists
    #[arg(long, help_heading = "Start")]
    no_copy: bool,
    /// The slot's name; with --no-copy, an existing slot to adopt [default: --name]
    #[arg(long, help_heading = "Start", value_name = "NAME", value_parser = slot_name)]
    slot: Option<String>,
    /// Where an adopted slot starts
    #[arg(long, help_heading = "Start", value_name = "LSN", requires = "slot", requires = "no_copy")]
    start_lsn: Option<Lsn>,
    /// Copy into tables that already hold rows, and never empty them
    #[arg(long, help_heading = "Start")]
    append: bool,
    /// Create missing schema objects with pg_dump; indexes and constraints after the load
    #[arg(long, help_heading = "Start")]
    copy_schema: bool,
    /// Connections that copy at once
    #[arg(long, help_heading = "Start", value_name = "N", default_value_t = 4, value_parser = value_parser!(u8).range(1..=64))]
    copy_workers: u8,

    /// Connections that apply at once, 1 to 64
    #[arg(long, help_heading = "Apply", value_name = "N", default_value_t = 4, value_parser = value_parser!(u8).range(1..=64))]
    writers: u8,
    /// The bound on memory for changes, whatever the backlog
    #[arg(long, help_heading = "Apply", value_name = "SIZE", default_value = "256MB", value_parser = memory)]
    memory: usize,
    /// Large transactions that are still running on the source
    #[arg(long, help_heading = "Apply", value_name = "MODE", default_value = "parallel")]
    streaming: Streaming,
    /// Where running transactions are kept, in files that no kill leaves behind [default: TMPDIR or /var/tmp]
    #[arg(long, help_heading = "Apply", value_name = "DIR", value_parser = spool_dir)]
    spool_dir: Option<PathBuf>,
    /// The bound on those files; a transaction that does not fit is read again at its commit
    #[arg(long, help_heading = "Apply", value_name = "SIZE", default_value = "16GB", value_parser = parse_size)]
    spool_limit: u64,
    /// Prepare on the target what the source prepares
    #[arg(long, help_heading = "Apply")]
    two_phase: bool,
    /// When an inserted key already exists
    #[arg(long, help_heading = "Apply", value_name = "POLICY", default_value = "stop", value_parser = one_of(ON_CONFLICT))]
    on_conflict: OnConflict,
    /// When the row to update is not there [default: stop; skip under a partial publish list]
    #[arg(long, help_heading = "Apply", value_name = "POLICY", value_parser = one_of(ON_MISSING))]
    on_missing: Option<OnMissing>,

    /// Exit once all that was committed at the start has arrived
    #[arg(long)]
    until_caught_up: bool,
    /// Exit on an error that a person must mend, in place of waiting for that
    #[arg(long)]
    exit_on_error: bool,
    /// The form of log lines
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

fn memory(text: &str) -> Result<usize, String> {
    match parse_size(text)? {
        bytes if bytes < LEAST_MEMORY => Err("the least is 1MB".into()),
        bytes => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
    }
}

fn spool_dir(text: &str) -> Result<PathBuf, String> {
    let folder = PathBuf::from(text);
    match spool::create(&folder) {
        Ok(_) => Ok(folder),
        Err(error) => Err(format!("name a folder that this user can write to: {error}")),
    }
}

fn one_of<T: Copy + Send + Sync + 'static>(
    choices: [(&'static str, T); 3],
) -> impl TypedValueParser<Value = T> {
    let chosen =
        move |word: String| choices.iter().find(|(known, _)| *known == word).expect("the word was checked").1;
    PossibleValuesParser::new(choices.map(|(word, _)| word)).map(chosen)
}

pub fn run(args: Args, stop: &Interrupt) -> Result<()> {
    let Args { on_conflict, on_missing, trust_table_owners, append, .. } = args;
    let options = Options {
        source: args.common.server(Side::Source)?,
        target: args.common.server(Side::Target)?,
        name: args.common.name,
        publications: args.publication,
        selection: Selection { tables: args.table, excluded: args.exclude_table, keyless: args.keyless },
        slot: args.slot,
        start_lsn: args.start_lsn,
        no_copy: args.no_copy,
        copy_schema: args.copy_schema,
        copy_workers: args.copy_workers.into(),
        writers: args.writers.into(),
        memory: args.memory,
        streaming: args.streaming,
        spool_dir: args.spool_dir.unwrap_or_else(spool::default_folder),
        spool_limit: args.spool_limit,
        two_phase: args.two_phase,
        policy: Policy { on_conflict, on_missing, trust_table_owners, append },
        until_caught_up: args.until_caught_up,
        exit_on_error: args.exit_on_error,
    };
    daemon::run(&options, stop)
}
