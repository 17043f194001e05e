//! `pgbraid set`.

use std::time::Duration;

use pgbraid_core::Problem;

use super::common::{Common, say};
use crate::pg::{Db, Kind, Result, Side};
use crate::state::settings::{Setting, Settings};
use crate::state::{self, control, status};

/// A daemon that is streaming needs less.
const BRIEFLY: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Keys: writers, memory, streaming, spool-limit, on-conflict, on-missing, copy-workers
    #[arg(required = true, value_name = "KEY=VALUE", value_parser = assignment)]
    settings: Vec<(String, String)>,
}

pub(super) fn assignment(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as writers=6")?;
    let key = key.replace('_', "-");
    Setting::parse(&key, value).map(|_| (key, value.into()))
}

pub fn run(args: &Args) -> Result<()> {
    let (name, settings) = (&args.common.name, Settings::from_iter(args.settings.iter().cloned()));
    let target = &mut args.common.connect(Side::Target, "set")?;
    state::require(target, name)?;
    vet(target, name, &settings)?;
    say(give(target, name, &settings)?);
    Ok(())
}

pub(super) fn vet(target: &mut Db, name: &str, settings: &Settings) -> Result<()> {
    let most = control::max_writers(target, name)?;
    if let Some(Ok(Setting::Writers(count))) =
        settings.get("writers").map(|value| Setting::parse("writers", value))
        && count > most
    {
        let problem =
            Problem::new(format!("writers={count} is more than the subscription's --max-writers, {most}"));
        return Err(
            Kind::Usage.because(problem.hint(format!("Start pgbraid run with --max-writers {count} first.")))
        );
    }
    Ok(())
}

/// Stores the settings, and returns the words for when they take effect.
pub(super) fn give(target: &mut Db, name: &str, settings: &Settings) -> Result<String> {
    let number = control::set(target, name, settings)?;
    let condition = status::condition(target, name)?;
    let patience = if condition.is_starting || condition.error.is_some() { Duration::ZERO } else { BRIEFLY };
    let when = match control::wait_for_ack(target, name, number, &super::after(Some(patience))) {
        Ok(true) => "It is in effect.",
        Ok(false) => "It takes effect when pgbraid run starts.",
        Err(error) if error.kind == Kind::Interrupted => "The running daemon will take it up by itself.",
        Err(error) => return Err(error),
    };
    let all: Vec<String> = settings.iter().map(|(key, value)| format!("{key}={value}")).collect();
    Ok(format!("Set {}. {when}", all.join(" ")))
}
