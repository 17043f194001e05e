//! `pgbraid cutover`.

use std::time::{Duration, Instant};

use pgbraid_core::Problem;
use pgbraid_core::text::{parse_duration, shell_word};
use pgbraid_pq::Interrupt;

use super::common::{Common, Consent, say};
use crate::cutover::abort::Abort;
use crate::cutover::{Cutover, Plan, Request, explain_interruption, within};
use crate::options::Options;
use crate::pg::{Error, Kind, Result, Server, Side};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Prepare a subscription in the other direction, so that a second cutover is the rollback
    #[arg(long)]
    reverse: bool,
    /// As for run, on the way back
    #[arg(long, requires = "reverse")]
    trust_table_owners: bool,
    /// As for run, on the way back
    #[arg(long, requires = "reverse")]
    publish_state: bool,
    /// Take the cutover back, with exit status 5, if the target has not taken over after this long
    #[arg(long, value_name = "DURATION", default_value = "1min", value_parser = parse_duration)]
    timeout: Duration,
    /// Lift the fence of a cutover that was killed, or of one whose subscription has been dropped
    #[arg(long)]
    abort: bool,
    #[command(flatten)]
    consent: Consent,
}

pub fn run(args: &Args, stop: &Interrupt) -> Result<()> {
    if args.abort {
        return abort(args, stop).map_err(|error| explain_interruption(error, stop));
    }
    let (source, target) = (args.common.server(Side::Source)?, args.common.server(Side::Target)?);
    let backward = (
        args.common.server_as(Side::Target, Side::Source)?,
        args.common.server_as(Side::Source, Side::Target)?,
    );
    let request = Request {
        // Whom the daemon trusts is its own affair.
        forward: options(args, (source, target), true)?,
        backward: args.reverse.then(|| options(args, backward, args.trust_table_owners)).transpose()?,
        timeout: args.timeout,
    };
    let mut cutover = Cutover::open(&request, stop).map_err(|error| explain_interruption(error, stop))?;
    if cutover.subscription.phase.is_cut_over() {
        cutover.resume().map_err(unfinished)?;
        return conclude(args, &mut cutover, None, None);
    }
    let mut plan = match cutover.examine() {
        Ok(plan) => plan,
        Err(error) => return Err(cutover.give_up(error)),
    };
    if !args.consent.is_given() {
        plan.omissions
            .iter()
            .for_each(|line| tracing::warn!("{}", Problem::new(format!("not replicated: {line}"))));
        let count = plan.tables.len();
        args.consent.obtain_unless(
            &format!("stop writes to {count} table(s) on the source, and hand over to the target"),
            stop,
        )?;
        cutover.renew();
    }
    match cutover.switch(&mut plan) {
        Ok(stopped) => conclude(args, &mut cutover, Some(&plan), stopped),
        Err(error) => Err(cutover.give_up(error)),
    }
}

/// What `pgbraid run --no-copy` would have between these servers.
fn options(args: &Args, servers: (Server, Server), trusts_table_owners: bool) -> Result<Options> {
    let mut options = Options::new(&args.common.name, servers.0, servers.1);
    options.trusts_owners = trusts_table_owners;
    (options.create.no_copy, options.create.publishes_state) = (true, args.publish_state);
    Ok(options)
}

/// All that comes after the commit point. There is no plan if an earlier attempt passed that.
fn conclude(
    args: &Args,
    cutover: &mut Cutover<'_>,
    plan: Option<&Plan>,
    stopped: Option<Instant>,
) -> Result<()> {
    cutover.admit_writes().map_err(unfinished)?;
    let pause = match stopped {
        Some(since) => format!("Writes were stopped for {:.3} s.", since.elapsed().as_secs_f64()),
        None => "An earlier attempt had stopped writes.".into(),
    };
    say(format!("The target has taken over: send the application there. {pause}"));
    if let Some(Plan { tables, sequences, omissions, .. }) = plan {
        say(format!(
            "It has every commit to {} table(s), and {} sequence(s).",
            tables.len(),
            sequences.count()
        ));
        omissions.iter().for_each(|line| say(format!("Not replicated: {line}")));
    }
    let has_way_back = cutover.finish().map_err(unfinished)?;
    say(
        "The source refuses writes to those tables. The subscription's slot is dropped, and its daemon exits.",
    );
    if has_way_back {
        let word = |side| args.common.server(side).map(|server| shell_word(&server.for_program(&[]).public));
        let (name, source, target) = (&args.common.name, word(Side::Target)?, word(Side::Source)?);
        let trust = if args.trust_table_owners { " --trust-table-owners" } else { "" };
        say(
            "The way back is ready, and keeps WAL on the target until it runs. Start it, with any passwords:",
        );
        say(format!("  pgbraid run --name {name} --source {source} --target {target}{trust}"));
    } else if args.reverse {
        let problem =
            Problem::new("there is no way back: the target took over in a cutover without --reverse")
                .detail("It may have taken writes since, which no slot has kept.");
        return Err(Kind::Refused.because(problem));
    }
    Ok(())
}

/// Exit status 5 says that the cutover was taken back, so no error after the commit point has it.
fn unfinished(error: Error) -> Error {
    Error { kind: Kind::Refused, ..error }
        .context("the target has taken over, but the cutover is not finished")
        .map(|problem| problem.hint("Run the same command again. Until then the source's slot may keep WAL."))
}

fn abort(args: &Args, stop: &Interrupt) -> Result<()> {
    let (name, interrupt) = (&args.common.name, &within(args.timeout, stop));
    let (source, target) = (&args.common.server(Side::Source)?, args.common.server(Side::Target));
    let consequence = format!(
        "let the source take writes again, although subscription \"{name}\" was cut over and is gone"
    );
    let mut lifted = Abort { name, source, target, former: None, interrupt }
        .lift(|| args.consent.obtain_unless(&consequence, interrupt))?;
    say(match lifted.was_closed {
        true => "The fence is lifted: the source takes writes again.",
        false => "No fence of this subscription stops writes on the source.",
    });
    lifted.remove_triggers(interrupt).map_err(|error| {
        error.map(|problem| {
            problem.hint("Some triggers are left, and let all writes through. Run it again later.")
        })
    })?;
    if lifted.has_triggers() {
        say("The fence's triggers are removed.");
    }
    Ok(())
}
