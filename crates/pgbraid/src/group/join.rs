//! Makes an empty node a member, by copying another member, the *donor*.
//!
//! One snapshot of the donor gives the rows, their stamps, and the progress of the donor's link from every other node.
//! The new node's links start exactly there, so no write is missed or repeated. That holds only for all tables
//! together, so an interrupted copy starts again from the beginning.

use pgbraid_core::Problem;
use pgbraid_core::group::{NodeRecord, NodeState};
use pgbraid_core::schema::Section;
use pgbraid_core::tablesync::{Admission, CopyMode, Published, SyncState};

use super::facts::NodeFacts;
use super::setup::{Setup, Step};
use super::{Node, links, record, remove, slots, stamps};
use crate::catalog::publication;
use crate::pg::{Connections, Kind, Result, Servers, SourceConnection, Target};
use crate::source::server;
use crate::source::snapshot::Snapshot;
use crate::state::{self, Phase, Subscription, peers, rels};
use crate::{schema, tablesync};

/// Copies a member once every other node has a slot for this node that reaches back far enough.
pub(super) fn step(setup: &mut Setup<'_>, own: &NodeRecord) -> Result<Step> {
    let (group, mut born) = (&setup.config.group, Vec::new());
    for peer in group.peers(setup.node) {
        if let (db, Some(record @ NodeRecord { born: Some(_), .. })) = group.connect(peer, setup.interrupt)? {
            born.push((peer, db, record));
        }
    }
    let Some((donor, db, record)) = born.iter_mut().find(|(.., record)| record.standing == NodeState::Member)
    else {
        return Ok(Step::Awaits("a member to copy from".into()));
    };
    setup.require_listed(record)?;
    let (donor, donor_record, starts) = (*donor, record.clone(), links::applied(db)?);
    for (peer, db, record) in &mut born {
        let start = starts.get(&peer.name).copied().or(record.born).unwrap_or_default();
        match slots::reaches_back(db, &group.link(peer, setup.node), start)? {
            None => return Ok(Step::awaits_run_of(&peer.name)),
            Some(false) if peer.name != donor.name => {
                server::mark(db)?;
                return Ok(Step::Awaits(format!("node {} to catch up with node {}", donor.name, peer.name)));
            }
            Some(_) => {}
        }
    }
    // A pair of nodes has kept no stamps of what it applied, so each write of this node must be later than all that.
    for (_, db, _) in &mut born {
        setup.db.query("SELECT pgbraid.await_clock($1)", &[&db.value::<String>("SELECT now()", &[])?])?;
    }
    drop(born);
    copy_from(setup, own, donor, &donor_record).map(|()| Step::Taken)
}

fn copy_from(setup: &mut Setup<'_>, own: &NodeRecord, donor: &Node, donor_record: &NodeRecord) -> Result<()> {
    let Setup { config, node, interrupt, .. } = *setup;
    for abandoned in links::all(&mut setup.db)? {
        remove::link(&mut setup.db, &abandoned)?;
    }
    let (options, facts) = (config.link_options(donor, node), setup.facts(own)?);
    let (name, purpose) = (options.name.clone(), format!("join {}", options.name));
    let source = &mut options.source.connect(&purpose, interrupt)?;
    let theirs = NodeFacts::of(source, &donor.name, Some(donor_record.clone()), &own.publications)?;
    let stamped = theirs.tables.values().filter(|table| table.is_stamped).map(|table| &table.name);
    if !stamped.eq(facts.tables.keys()) {
        let problem =
            Problem::new(format!("its tables are not those that the group has on node {}", donor.name));
        return Err(Kind::Refused.because(problem.hint("To see them:").command("group check")));
    }
    let mut tables = publication::tables(source, &own.publications)?;
    tables.retain(|table| facts.tables.contains_key(&table.name));
    let start = tablesync::CopyStart::at(Snapshot::take(&options.source, interrupt)?);
    let snapshot = &start.snapshot;
    let other = SourceConnection { server: &options.source, db: source };
    let (target, mut control) = Target::open(&options.target, Some(other), &purpose, interrupt)?;
    control.transaction(|db| {
        links::insert(&options, donor, source, db, snapshot.source.identity.clone(), snapshot.lsn)?;
        // The node refuses writes while it joins, so any rows are those of an earlier attempt.
        let replacement =
            |table: &Published| Admission { mode: CopyMode::Replace, ..Admission::fresh(table.clone()) };
        rels::admit(db, &name, &tables.iter().map(replacement).collect::<Vec<_>>())?;
        state::set_phase(db, &name, Phase::Copying)
    })?;
    // The node has no slots yet, so the rows need no origin.
    let mut subscription = Subscription { is_local_only: false, ..state::require(&mut control, &name)? };
    let servers = Servers { source: options.source.clone(), target };
    let oids: Vec<u32> = tables.iter().map(|table| table.oid).collect();
    tablesync::copy(
        &tablesync::TableCopy::new(&servers, &subscription, options.copy()),
        &mut Connections { source, target: &mut control },
        &start,
        &oids,
        SyncState::Ready,
        interrupt,
    )?;
    subscription.refresh(&mut control)?;
    schema::build(&options.schema_copy(&servers, &subscription), &mut control, Section::Analyze, interrupt)?;

    snapshot.import(source)?;
    for table in &tables {
        stamps::copy(source, table.oid, &mut control, &facts.tables[&table.name])?;
    }
    let mut inherited = links::applied(source)?;
    inherited.insert(donor.name.clone(), snapshot.lsn);
    control.query("SELECT pgbraid.await_clock($1)", &[&source.value::<String>("SELECT now()", &[])?])?;
    source.commit()?;
    drop(start);

    let readers: Vec<&Node> = config.group.peers(node).collect();
    let born = slots::start(&config.group, node, own, &readers, &mut setup.db, interrupt)?.lsn;
    control.transaction(|db| {
        facts.tables.values().try_for_each(|table| stamps::allow_writes(db, &node.name, table))?;
        record::set_start(db, born, None, &inherited)?;
        record::make_member(db)?;
        peers::announce(db, &inherited)?;
        state::set_phase(db, &name, Phase::Following)
    })
}
