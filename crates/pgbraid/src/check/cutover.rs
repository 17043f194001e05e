//! The checks of a subscription that a cutover needs too.

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::cutover::Gate;
use pgbraid_core::text::{TableName, ident, list};
use pgbraid_pq::Interrupt;

use super::findings::{with_fix, with_statements};
use super::{
    Case, Chosen, Existing, Findings, Peer, Standing, access, capacity, columns, fit, servers, state,
};
use crate::catalog::fences;
use crate::catalog::published::{self, Layout};
use crate::options::Options;
use crate::pg::{Db, Result, Side, Target};
use crate::source::own_publication::{self, Selection};
use crate::source::server;
use crate::state::{Subscription, install, rels};

/// Whether the target's tables still fit the source's, which the stream finds out only at their next change.
pub fn drift(
    options: &Options,
    subscription: &Subscription,
    tables: &[u32],
    (source, target): (&mut Peer<'_>, &mut Peer<'_>),
    findings: &mut Findings,
) -> Result<Vec<Layout>> {
    let existing = Existing::new(subscription.clone(), rels::load(target.db, &subscription.name)?);
    let case = Case {
        options,
        is_local_only: false,
        standing: Standing::Exists(Box::new(existing)),
        is_replica: true,
    };
    let layouts = published::layouts(source.db, tables, &subscription.publications, false)?;
    fit::check_layouts(&layouts, findings);
    let matched = fit::check(&case, &layouts, target, findings)?;
    columns::check(&case, &matched.pairs, &access::load(target.db, &matched.pairs)?, findings);
    Ok(layouts)
}

/// What stands in the way of a subscription from `new` with these options. It is to publish `tables`, whose rows are in `leaves`.
pub fn way_back(
    options: &Options,
    new: &mut Db,
    (tables, leaves): (Vec<u32>, &HashSet<&TableName>),
    has_slot: bool,
    interrupt: &Interrupt,
) -> Findings {
    let mut findings = Findings::default();
    findings.attempt(|findings| {
        let purpose = format!("check {}", options.name);
        let (Target { is_replica, .. }, mut old) = Target::open(&options.target.speaking_as(new), None, &purpose, interrupt)?;
        let case = Case { options, is_local_only: false, standing: Standing::New, is_replica };
        let (source, target) = (&mut Peer::of(new)?, &mut Peer::of(&mut old)?);
        if !options.trusts_owners {
            findings.note(install::require_peer_owner(target.db));
        }
        state::check_access(options, target, findings)?;
        if findings.note(server::require_logical(source.db)).is_some() {
            findings.note(servers::identify(options, source, interrupt));
        }
        capacity::check_replication(&case, has_slot, source.db, findings)?;
        if !source.account.may_create {
            let problem = Problem::new(format!("role {} may not create a publication", ident(&source.account.role)));
            findings.refuse(with_fix(problem, Side::Source, [source.account.grant_create()]));
        }
        let mut all = own_publication::additions(source.db, "", &Selection::default())?;
        all.tables.retain(|table| leaves.contains(&table.name));
        all.keyless.retain(|name| leaves.contains(name));
        all.could_be_full.retain(|name| leaves.contains(name));
        findings.refuse((!all.keyless.is_empty()).then(|| {
            with_statements(
                Problem::new(format!("these tables have no usable replica identity: {}", list(&all.keyless)))
                    .detail("Publishing them as they are would make the application's UPDATEs and DELETEs on them fail.")
                    .hint("Give each a primary key or, unless it has virtual columns, run this on the source:"),
                all.could_be_full.iter().map(|table| format!("ALTER TABLE {table} REPLICA IDENTITY FULL;")),
            )
        }));
        let chosen = Chosen { publications: Vec::new(), additions: all.tables, oids: tables };
        super::examine_tables(&case, &chosen, source, Some(target), findings)
    });
    findings
}

/// A new subscription from a source that was handed over could only send the way back's changes round again.
pub(super) fn check_unfenced(name: &str, source: &mut Db, findings: &mut Findings) -> Result<()> {
    if fences::all(source, name)?.iter().any(|fence| fence.gate >= Gate::Sealed) {
        let problem =
            Problem::new(format!("the source was handed over by a cutover of a subscription \"{name}\""));
        findings
            .refuse(problem.hint("Choose another --name, or lift its fence with pgbraid cutover --abort."));
    }
    Ok(())
}
