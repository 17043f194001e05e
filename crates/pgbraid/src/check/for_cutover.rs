//! The checks of a subscription that a cutover reuses: for the existing subscription, and for the reverse one.

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::text::{TableName, ident, list};
use pgbraid_pq::Interrupt;

use super::findings::{with_fix, with_full_identity};
use super::{
    Case, CheckedDb, Chosen, Existing, Findings, Stored, capacity, columns, follow_schema, mismatches,
    servers, state,
};
use crate::catalog::published::{self, PublishedRelation};
use crate::options::Options;
use crate::pg::{Db, Result, Side, Target};
use crate::source::own_publication::{self, Keyless, Selection};
use crate::source::server;
use crate::state::{Subscription, install, rels};

/// Checks that the target's tables still match the source's. The stream finds that out only at a table's next change.
pub fn matching_tables(
    options: &Options,
    subscription: &Subscription,
    tables: &[u32],
    source: &mut CheckedDb<'_>,
    target: &mut CheckedDb<'_>,
    findings: &mut Findings,
) -> Result<Vec<PublishedRelation>> {
    let existing = Existing::new(subscription.clone(), rels::load(target.db, &subscription.name)?);
    let stored = Stored::Exists(Box::new(existing));
    let case = Case::new(options, stored, true);
    let relations = published::relations(source.db, tables, &subscription.publications, false)?;
    mismatches::check_source_faults(&relations, findings);
    let mut matched = mismatches::check(&case, &relations, source.db, target, findings)?;
    matched.read_privileges(target.db)?;
    columns::check(&case, &matched, findings);
    Ok(relations)
}

/// Checks the reverse subscription, whose source is `new`. It is to publish `tables`, whose rows are in `leaves`.
pub fn reverse_subscription(
    options: &Options,
    new: &mut Db,
    tables: Vec<u32>,
    leaves: &HashSet<&TableName>,
    has_slot: bool,
    interrupt: &Interrupt,
) -> Findings {
    let (mut findings, mut old_address) = (Findings::default(), "the old server".to_owned());
    findings.require(|findings| {
        let purpose = format!("check {}", options.name);
        let (Target { is_replica, .. }, mut old) =
            Target::open(&options.target.with_encoding_of(new), None, &purpose, interrupt)?;
        let case = Case::new(options, Stored::New, is_replica);
        old_address = old.address();
        let (source, target) = (&mut CheckedDb::of(new)?, &mut CheckedDb::of(&mut old)?);
        if !options.trusts_owners {
            findings.record_error(install::require_trusted_owner(target.db));
        }
        state::check_access(options, target, findings)?;
        if findings.record_error(server::require_logical(source.db)).is_some() {
            findings.record_error(servers::identify(options, source, interrupt));
        }
        capacity::check_replication(&case, has_slot, source.db, findings)?;
        if options.follows_schema() {
            follow_schema::check(options, None, source, findings)?;
        } else if !source.account.may_create && !options.source.is_in_other_database() {
            let problem =
                Problem::new(format!("role {} may not create a publication", ident(&source.account.role)));
            findings.refuse(with_fix(problem, Side::Source, [source.account.grant_create()]));
        }
        let takes_full = options.follows_schema() || options.create.selection.keyless == Some(Keyless::Full);
        let selection = Selection { keyless: takes_full.then_some(Keyless::Full), ..Selection::default() };
        let mut all = own_publication::additions(source.db, "", &selection)?;
        let others = all
            .tables
            .iter()
            .map(|table| &table.name)
            .chain(&all.keyless)
            .filter(|name| !leaves.contains(name));
        let others = list(others.filter(|_| options.follows_schema()));
        findings.refuse((!others.is_empty()).then(|| {
            Problem::new(format!(
                "the subscription follows the schema, so it takes all tables, but only its source has {others}"
            ))
            .hint("Drop or move those tables, or leave --reverse out.")
        }));
        all.tables.retain(|table| leaves.contains(&table.name));
        all.keyless.retain(|name| leaves.contains(name));
        all.could_be_full.retain(|name| leaves.contains(name));
        if let Some(problem) = all.keyless_problem() {
            let problem = Problem { hint: Vec::new(), ..problem }
                .hint("Give each a primary key or, unless it has virtual columns, run this on the source:");
            findings.refuse(with_full_identity(problem, &all.could_be_full));
        }
        let chosen = Chosen { publications: Vec::new(), additions: all.tables, oids: tables };
        super::examine_tables(&case, &chosen, source, Some(target), findings)
    });
    findings.locate(Side::Source, &new.address());
    findings.locate(Side::Target, &old_address);
    findings
}
