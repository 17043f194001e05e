//! Finds the tables that the subscription covers, and checks that its publications exist or can be created.

use pgbraid_core::Problem;
use pgbraid_core::text::{TableName, ident};

use super::findings::{with_fix, with_full_identity};
use super::{Case, CheckedDb, Findings};
use crate::catalog::candidates::Candidate;
use crate::catalog::publication;
use crate::options::Options;
use crate::pg::{Db, Kind, Result, Side};
use crate::source::continuity;
use crate::source::own_publication::{self, Additions, selection_of};

#[derive(Default)]
pub struct Chosen {
    /// The publications that exist already.
    pub publications: Vec<String>,
    /// The tables to add to the subscription's own publication.
    pub additions: Vec<Candidate>,
    /// The OIDs of the published tables and of the additions.
    pub oids: Vec<u32>,
}

pub fn choose(case: &Case<'_>, source: &mut CheckedDb<'_>, findings: &mut Findings) -> Result<Chosen> {
    let (options, errors_before) = (case.options, findings.errors.len());
    let mut chosen = Chosen::default();
    if let Some(existing) = case.existing() {
        let subscription = &existing.subscription;
        findings.record_error(continuity::require_publications(source.db, subscription));
        chosen.publications.clone_from(&subscription.publications);
        if let Some(mut selection) = selection_of(subscription) {
            selection.keyless = options.create.selection.keyless.or(selection.keyless);
            let additions = own_publication::additions(source.db, &subscription.name, &selection)?;
            findings.warn(keyless(&additions));
            chosen.additions = additions.tables;
        }
    } else if options.create.publications.is_empty() {
        chosen.additions = check_own(case, source, findings)?;
    } else {
        let hint = "Create it first, or leave --publication out to have pgbraid make its own.";
        let missing = publication::find_missing(source.db, &options.create.publications)?;
        findings.errors.extend(missing.map(|problem| Kind::Fatal.because(problem.hint(hint))));
        chosen.publications.clone_from(&options.create.publications);
    }
    if !chosen.publications.is_empty() {
        let published = publication::tables(source.db, &chosen.publications)?;
        chosen.oids.extend(published.iter().map(|table| table.oid));
    }
    chosen.oids.extend(chosen.additions.iter().map(|table| table.oid));
    if chosen.oids.is_empty() && findings.errors.len() == errors_before {
        let problem = Problem::new("the subscription covers no table yet");
        findings.warn(problem.hint("Check the database in --source, and --publication or --table."));
    }
    Ok(chosen)
}

/// The tables that a new subscription would have, each with its OID.
pub fn chosen_tables(options: &Options, source: &mut Db) -> Result<Vec<(u32, TableName)>> {
    Ok(match &options.create.publications[..] {
        [] => {
            let additions = own_publication::additions(source, "", &options.create.selection)?;
            additions.tables.into_iter().map(|it| (it.oid, it.name)).collect()
        }
        names => publication::tables(source, names)?.into_iter().map(|it| (it.oid, it.name)).collect(),
    })
}

/// Checks that the subscription's own publication can be created, and returns its tables.
fn check_own(case: &Case<'_>, source: &mut CheckedDb<'_>, findings: &mut Findings) -> Result<Vec<Candidate>> {
    let (options, account) = (case.options, &source.account);
    if case.is_new() && publication::exists(source.db, &options.name)? {
        findings.refuse(
            Problem::new(format!("the source already has a publication \"{}\"", options.name))
                .hint("Pass it as --publication to use it, or choose another --name."),
        );
    }
    if !account.may_create && !options.follows_schema() {
        let problem = Problem::new(format!(
            "cannot create a publication: role {} lacks CREATE on the source's database",
            ident(&account.role)
        ));
        let problem = with_fix(problem, Side::Source, [account.grant_create()]);
        findings.refuse(problem.hint("Or have another role make one, and pass it as --publication."));
    }
    // No publication has an empty name, so no table counts as published already.
    let additions = own_publication::additions(source.db, "", &options.create.selection)?;
    findings.refuse(additions.unmatched_problem());
    findings.refuse(keyless(&additions));
    Ok(additions.tables)
}

fn keyless(additions: &Additions) -> Option<Problem> {
    let problem = additions.keyless_problem()?;
    if additions.could_be_full.is_empty() {
        return Some(problem);
    }
    let problem = problem.hint("To do what --keyless full does, run this on the source:");
    Some(with_full_identity(problem, &additions.could_be_full))
}
