//! The arguments and output of `pgbraid cutover`.

use std::time::Duration;

use pgbraid_core::Problem;
use pgbraid_core::text::{list, parse_duration};
use pgbraid_pq::Interrupt;

use super::common::{Common, Consent, say, suggest};
use super::values::Choice;
use crate::cutover::{self, Abort, Hooks, Plan, Request, Takeover, Waiver, explain_interruption};
use crate::options::Options;
use crate::pg::{Kind, Result, Server, Side};
use crate::report::hints;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Prepare a subscription from the target back to the source, so that you can go back with a second
    /// cutover
    #[arg(long)]
    reverse: bool,
    /// Make every check and comparison, print the plan, and change nothing; exit status 3 if the cutover would be refused
    #[arg(long, conflicts_with = "abort")]
    dry_run: bool,
    /// Cut over even if there are problems of these kinds. --yes does not waive any problem
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = Choice::<Waiver>::of_enum())]
    waive: Vec<Waiver>,
    /// Run table code, such as triggers and index expressions, as pgbraid's role instead of the table's
    /// owner. Applies to the comparison, the copies and the reverse subscription
    #[arg(long)]
    trust_table_owners: bool,
    /// Create pgbraid's own tables for the reverse subscription even if a FOR ALL TABLES publication on the
    /// source would send them to a subscriber
    #[arg(long, requires = "reverse")]
    publish_state: bool,
    /// Undo the cutover and exit with status 5 if it has to wait this long. Time spent comparing and copying
    /// does not count
    #[arg(long, value_name = "DURATION", default_value = "1min", value_parser = parse_duration)]
    timeout: Duration,
    /// Allow writes on the source again, after a cutover was killed or after its subscription was dropped
    #[arg(long)]
    abort: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    hooks: Hooks,
}

pub fn run(mut args: Args, stop: &Interrupt) -> Result<()> {
    let (hooks, args) = (std::mem::take(&mut args.hooks), &args);
    if args.abort {
        return abort(args, &hooks, stop).map_err(|error| explain_interruption(error, stop));
    }
    let common = &args.common;
    // Only the daemon's own options decide whether it trusts the table owners, so that is not checked here.
    let forward = options(args, common.server(Side::Source)?, common.server(Side::Target)?, true);
    let source = common.server_as(Side::Target, Side::Source)?;
    let target = common.server_as(Side::Source, Side::Target)?;
    let reverse = args.reverse.then(|| options(args, source, target, args.trust_table_owners));
    let confirm = |plan: &Plan| {
        for line in &plan.omissions {
            tracing::warn!("{}", Problem::new(format!("not replicated: {line}")));
        }
        let count = plan.tables.len();
        let what = format!("stop writes to {count} table(s) on the source, and hand over to the target");
        args.consent.obtain_unless(&what, stop)
    };
    let (timeout, waived, trusts_owners) = (args.timeout, args.waive.clone(), args.trust_table_owners);
    let request = Request { forward, reverse, timeout, waived, trusts_owners, hooks };
    if args.dry_run {
        return dry_run(&request, stop);
    }
    let confirm = (!args.consent.yes).then_some(confirm);
    let has_reverse = cutover::run(&request, stop, confirm, say_taken_over)?;
    say(
        "The source refuses writes to those tables. The subscription's slot is dropped, and its daemon exits.",
    );
    if has_reverse {
        let trust = if args.trust_table_owners { " --trust-table-owners" } else { "" };
        say("The reverse subscription is ready, and keeps WAL on the target until it runs.");
        suggest("Start it with this command:", &(hints::in_other_direction("run") + trust));
    } else if args.reverse {
        let message = "there is no reverse subscription: the target took over in a cutover without --reverse";
        let problem = Problem::new(message)
            .detail("The target may have accepted writes since then, and no slot has kept them.");
        return Err(Kind::Refused.because(problem));
    }
    Ok(())
}

/// The options of a `pgbraid run --no-copy` between these servers.
fn options(args: &Args, source: Server, target: Server, trusts_owners: bool) -> Options {
    let mut options = Options { trusts_owners, ..Options::new(&args.common.name, source, target) };
    (options.create.no_copy, options.create.publishes_state) = (true, args.publish_state);
    options
}

fn dry_run(request: &Request, stop: &Interrupt) -> Result<()> {
    let Some((plan, findings)) = cutover::dry_run(request, stop)? else {
        say("The target has taken over already. Without --dry-run, the command finishes what is left.");
        return Ok(());
    };
    let unless = |waiver, step: String| (!request.waived.contains(&waiver)).then_some(step);
    let unsent = list(plan.unsent.iter().map(|pair| pair.name()));
    let steps = [
        unless(Waiver::Rows, format!("compare the rows of {} table(s)", plan.tables.len())),
        unless(Waiver::LargeObjects, "copy any large objects".into()),
        (!unsent.is_empty()).then(|| format!("copy the rows of {unsent}")),
        unless(Waiver::MaterializedViews, "refresh the materialized views that differ".into()),
        Some("analyze the tables whose statistics are old".into()),
        request.reverse.as_ref().map(|_| "prepare the reverse subscription".into()),
        Some(format!("stop writes to {} table(s), and apply the last commits", plan.fenced.len())),
        Some(format!("set {} sequence(s), and hand over to the target", plan.sequences.target.len())),
    ];
    say("The cutover would:");
    steps.into_iter().flatten().for_each(|step| say(format!("  {step}")));
    plan.omissions.iter().for_each(|line| say(format!("Not replicated: {line}")));
    say("");
    super::check::report(findings, false)
}

fn say_taken_over(Takeover { plan, stopped, large_objects }: Takeover<'_>) {
    let pause = match stopped {
        Some(since) => format!("Writes were stopped for {:.3} s.", since.elapsed().as_secs_f64()),
        None => "An earlier attempt had stopped writes.".into(),
    };
    say(format!("The target has taken over: send the application there. {pause}"));
    if let Some(plan) = plan {
        let (tables, sequences) = (plan.tables.len(), plan.sequences.target.len());
        say(format!("It has every commit to {tables} table(s), and {sequences} sequence(s)."));
        if large_objects + plan.unsent.len() > 0 {
            say(format!(
                "It also has {large_objects} large object(s), and the rows of {} table(s) that replication does not cover.",
                plan.unsent.len()
            ));
        }
        plan.omissions.iter().for_each(|line| say(format!("Not replicated: {line}")));
    }
}

fn abort(args: &Args, hooks: &Hooks, stop: &Interrupt) -> Result<()> {
    let (name, interrupt) = (&args.common.name, &stop.with_timeout(args.timeout));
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
    if !lifted.fences.is_empty() {
        cutover::report_failure(hooks);
    }
    let hint = "Some triggers of the fence are left, but they do not block writes. To remove them, run this command again later.";
    lifted.remove_triggers(interrupt).map_err(|error| error.map(|problem| problem.hint(hint)))?;
    if !lifted.fences.is_empty() {
        say("The fence's triggers are removed.");
    }
    Ok(())
}
