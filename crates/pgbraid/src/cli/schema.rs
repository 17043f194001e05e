//! The arguments and output of `pgbraid schema`, which handles the steps of a copied schema that were left out.

use pgbraid_core::Problem;
use pgbraid_core::schema::SchemaStep;

use super::common::{Common, Consent, say};
use crate::pg::{Kind, Result};
use crate::state;
use crate::subscription::schema_steps::{self, StepChoice};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    common: Common,
    /// Retry the steps that were left out
    #[arg(long)]
    retry: bool,
    /// Skip these steps permanently; "all" means every step that was left out
    #[arg(long, value_name = "ID,ID", value_delimiter = ',', value_parser = choice)]
    skip: Vec<StepChoice>,
    /// Show the SQL of the steps that need your confirmation, and let pgbraid run it
    #[arg(long)]
    confirm: bool,
    /// Run table code, such as triggers and index expressions, as pgbraid's role instead of the table's
    /// owner. Use this only if every table owner may have that role's privileges
    #[arg(long, requires = "retry")]
    trust_table_owners: bool,
    #[command(flatten)]
    consent: Consent,
}

fn choice(text: &str) -> Result<StepChoice, &'static str> {
    match text.trim() {
        word if word.eq_ignore_ascii_case("all") => Ok(StepChoice::AllLeftOut),
        id => id.parse().map(StepChoice::Id).or(Err("give a step's number from pgbraid schema, or all")),
    }
}

pub fn run(args: &Args) -> Result<()> {
    let (name, db) = (&args.common.name, &mut args.common.open_target("schema")?);
    state::require(db, name)?;
    if !args.skip.is_empty() {
        schema_steps::skip(db, name, &args.skip, |consequence| args.consent.obtain(consequence))?;
    }
    if args.confirm {
        schema_steps::confirm(db, name, |steps| review(steps, &args.consent))?;
    }
    if args.retry {
        schema_steps::retry(db, name, args.trust_table_owners)?;
    }
    let waiting = schema_steps::waiting(db, name)?;
    for step in &waiting {
        let confirmation = if step.is_trusted { "" } else { " (needs --confirm)" };
        let cause = step.left_out.as_deref().unwrap_or("not tried yet");
        say(format!("{:>5}  {}{confirmation}: {cause}", step.id, step.object));
    }
    match waiting.len() {
        0 => say("No step of the schema is left out."),
        count if args.retry => {
            return Err(Kind::Faults.because(Problem::new(format!("{count} step(s) are still left out"))));
        }
        _ => say("Fix the causes and pass --retry, or skip steps permanently with --skip."),
    }
    Ok(())
}

/// Prints the steps' SQL, and asks whether it may run.
fn review(steps: &[SchemaStep], consent: &Consent) -> Result<()> {
    // Hide a user mapping's password. The pattern excludes `;()`, so it cannot hide a call or a statement.
    let password = regex_lite::Regex::new(r"password '[^';()]*'").expect("the pattern is valid");
    for step in steps {
        say(format!("-- {}: {}", step.id, step.object));
        let sql = format!("{}\n{}", step.sql.trim(), step.owner_sql);
        password.replace_all(&sql, "password '...'").lines().for_each(say);
    }
    consent.obtain("let pgbraid run these statements on the target")
}
