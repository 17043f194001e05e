//! `pgbraid schema`.

use pgbraid_core::Problem;
use pgbraid_core::schema::SchemaStep;
use pgbraid_core::text::list;
use pgbraid_pq::Interrupt;

use super::common::{Common, Consent, say};
use crate::pg::{Db, Kind, Result, Side, Target};
use crate::schema::steps;
use crate::state::{self, install};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Run the steps that were left out again
    #[arg(long)]
    retry: bool,
    /// Give up on these steps for good; "all" means all that were left out
    #[arg(long, value_name = "ID,ID", value_delimiter = ',', value_parser = choice)]
    skip: Vec<Choice>,
    /// Show the SQL of the steps that need your confirmation, and let pgbraid run it
    #[arg(long)]
    confirm: bool,
    /// As for run
    #[arg(long, requires = "retry")]
    trust_table_owners: bool,
    #[command(flatten)]
    consent: Consent,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Choice {
    All,
    Id(u32),
}

fn choice(text: &str) -> Result<Choice, String> {
    match text.trim() {
        word if word.eq_ignore_ascii_case("all") => Ok(Choice::All),
        number => number
            .parse()
            .map(Choice::Id)
            .map_err(|_| "give a step's number from pgbraid schema, or all".into()),
    }
}

pub fn run(args: &Args) -> Result<()> {
    let name = &args.common.name;
    let (_, mut db) = Target::open(
        &args.common.server(Side::Target)?,
        None,
        &format!("schema {name}"),
        &Interrupt::default(),
    )?;
    let db = &mut db;
    state::require(db, name)?;
    if !args.skip.is_empty() {
        skip(args, db)?;
    }
    if args.confirm {
        confirm(args, db)?;
    }
    if args.retry {
        retry(args, db)?;
    }
    let steps = steps::all(db, name)?;
    let waiting: Vec<&SchemaStep> =
        steps.iter().filter(|step| step.left_out.is_some() || !step.is_trusted).collect();
    for step in &waiting {
        let confirmation = if step.is_trusted { "" } else { " (needs --confirm)" };
        say(format!(
            "{:>5}  {}{confirmation}: {}",
            step.id,
            step.object,
            step.left_out.as_deref().unwrap_or("not tried yet")
        ));
    }
    match waiting.len() {
        0 => say("No step of the schema is left out."),
        count if args.retry => {
            return Err(Kind::Faults.because(Problem::new(format!("{count} step(s) are still left out"))));
        }
        _ => say("Fix the causes and pass --retry, or give steps up with --skip."),
    }
    Ok(())
}

fn skip(args: &Args, db: &mut Db) -> Result<()> {
    let steps = steps::all(db, &args.common.name)?;
    for choice in &args.skip {
        if let Choice::Id(id) = choice
            && steps.iter().all(|step| step.id != *id)
        {
            let problem = Problem::new(format!("there is no step {id}"))
                .hint("pgbraid schema lists the steps that were left out.");
            return Err(Kind::Refused.because(problem));
        }
    }
    let is_chosen = |step: &&SchemaStep| {
        args.skip.contains(&Choice::Id(step.id))
            || (args.skip.contains(&Choice::All) && step.left_out.is_some())
    };
    let (chosen, others): (Vec<&SchemaStep>, Vec<&SchemaStep>) = steps.iter().partition(is_chosen);
    let ids: Vec<u32> = chosen.iter().map(|step| step.id).collect();
    let freed: Vec<&String> = others
        .iter()
        .filter(|step| step.needs.iter().any(|id| ids.contains(id)))
        .map(|step| &step.object)
        .collect();
    let objects = list(chosen.iter().map(|step| &step.object));
    if !freed.is_empty() {
        args.consent
            .obtain(&format!("let {} be created without {objects}, which may widen access", list(freed)))?;
    }
    steps::remove(db, &args.common.name, &ids)
}

fn confirm(args: &Args, db: &mut Db) -> Result<()> {
    let mut steps = steps::all(db, &args.common.name)?;
    steps.retain(|step| !step.is_trusted);
    if steps.is_empty() {
        return Ok(());
    }
    // A user mapping holds a password. What is hidden cannot hold a call or a statement.
    let password = regex_lite::Regex::new(r"password '[^';()]*'").expect("the pattern is valid");
    for step in &steps {
        say(format!("-- {}: {}", step.id, step.object));
        password
            .replace_all(&format!("{}\n{}", step.sql.trim(), step.owner_sql), "password '...'")
            .lines()
            .for_each(say);
    }
    args.consent.obtain("let pgbraid run these statements on the target")?;
    steps.iter().try_for_each(|step| steps::confirm(db, &args.common.name, step))
}

fn retry(args: &Args, db: &mut Db) -> Result<()> {
    if !args.trust_table_owners {
        install::require_peer_owner(db)?;
    }
    let name = &args.common.name;
    for step in steps::all(db, name)?.iter().filter(|step| step.left_out.is_some() && step.is_trusted) {
        match db.transaction(|db| steps::run(db, name, step, args.trust_table_owners)) {
            Err(error) if error.kind == Kind::Blocked => tracing::warn!("{}", error.problem),
            outcome => drop(outcome?),
        }
    }
    Ok(())
}
