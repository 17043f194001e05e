//! The arguments and output of `pgbraid set`, which changes options of a running subscription.

use pgbraid_core::relation::{OnConflict, OnMissing};
use pgbraid_core::text::plain_word;

use super::common::{Common, say, suggest};
use crate::pg::{Db, Result, Side};
use crate::state;
use crate::state::settings::{Setting, Settings};
use crate::subscription::requests::{self, Reply};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// The options to change. Keys: writers, memory, streaming, spool-limit, on-conflict, on-missing,
    /// copy-workers
    #[arg(required = true, value_name = "KEY=VALUE", value_parser = assignment)]
    settings: Vec<(String, String)>,
}

pub(super) fn assignment(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as writers=6")?;
    let key = plain_word(key);
    Setting::parse(&key, value).map(|_| (key, value.trim().into()))
}

pub fn run(args: &Args) -> Result<()> {
    let (name, settings) = (&args.common.name, Settings::from_iter(args.settings.iter().cloned()));
    let target = &mut args.common.connect(Side::Target, "set")?;
    state::require(target, name)?;
    requests::check_writers(target, name, &settings)?;
    say(give(target, name, &settings)?);
    for (key, value) in &settings {
        if let Ok(
            Setting::OnConflict(OnConflict::SourceWins | OnConflict::TargetWins)
            | Setting::OnMissing(OnMissing::Insert | OnMissing::Skip),
        ) = Setting::parse(key, value)
        {
            suggest(
                "This holds for every later row too. To stop at such rows again:",
                &format!("set {key}=stop"),
            );
        }
    }
    Ok(())
}

/// Stores the settings, and returns a message that says when they take effect.
pub(super) fn give(target: &mut Db, name: &str, settings: &Settings) -> Result<String> {
    let when = match requests::set(target, name, settings)? {
        Reply::Acknowledged => "It is in effect.",
        Reply::NoDaemon => "It takes effect when pgbraid run starts.",
        Reply::TimedOut => "The running daemon will apply the new value by itself.",
    };
    let all: Vec<String> = settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
    Ok(format!("Set {}. {when}", all.join(" ")))
}
