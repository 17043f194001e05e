//! An empty node copies a member.
//!
//! One snapshot gives the rows, their stamps, and how far the member has come with every other node.
//! Each link then starts exactly there, so no write is missed or repeated. That holds only for all
//! tables together, so a copy that is cut short starts again.

use std::collections::BTreeMap;

use pgbraid_core::group::{Record, Standing};
use pgbraid_core::schema::Section;
use pgbraid_core::tablesync::{Admission, CopyMode, Published, SyncState};
use pgbraid_core::{Lsn, Problem};

use super::facts::Facts;
use super::setup::{Setup, Step};
use super::{Node, links, record, remove, slots, stamps};
use crate::catalog::publication;
use crate::pg::Servers;
use crate::pg::{Connections, Db, Kind, Result, SourceConnection, Target};
use crate::source::server;
use crate::source::snapshot::Snapshot;
use crate::state::{self, Phase, Subscription, rels};
use crate::{schema, tablesync};

/// How far a member has each other node's writes.
fn positions(db: &mut Db, donor: &Record) -> Result<BTreeMap<String, Lsn>> {
    Ok(donor.inherited.clone().into_iter().chain(links::progress(db)?).collect())
}

pub(super) fn step(setup: &mut Setup<'_>, own: &Record) -> Result<Step> {
    let (group, mut born) = (&setup.mesh.group, Vec::new());
    for peer in group.peers(setup.node) {
        if let (db, Some(record @ Record { born: Some(_), .. })) = group.visit(peer, setup.interrupt)? {
            born.push((peer, db, record));
        }
    }
    let Some((donor, db, record)) = born.iter_mut().find(|(.., record)| record.standing == Standing::Member)
    else {
        return Ok(Step::Awaits("a member to copy from".into()));
    };
    setup.require_listed(record)?;
    let (donor, donor_record, starts) = (*donor, record.clone(), positions(db, record)?);
    for (peer, db, record) in &mut born {
        let start = starts.get(&peer.name).copied().or(record.born).unwrap_or_default();
        match slots::reaches_back(db, &group.link(peer, setup.node), start)? {
            None => {
                return Ok(Step::Awaits(format!(
                    "pgbraid group run to serve node {} with this list of nodes",
                    peer.name
                )));
            }
            Some(false) if peer.name != donor.name => {
                server::mark(db)?;
                return Ok(Step::Awaits(format!("node {} to catch up with node {}", donor.name, peer.name)));
            }
            Some(_) => {}
        }
    }
    drop(born);
    copy_from(setup, own, (donor, &donor_record)).map(|()| Step::Taken)
}

fn copy_from(setup: &mut Setup<'_>, own: &Record, (donor, donor_record): (&Node, &Record)) -> Result<()> {
    let Setup { mesh, node, interrupt, .. } = *setup;
    for abandoned in links::all(&mut setup.db)? {
        remove::link(&mut setup.db, &abandoned)?;
    }
    let (options, facts) = (mesh.options(donor, node), setup.facts(own)?);
    let (name, purpose) = (options.name.clone(), format!("join {}", options.name));
    let source = &mut options.source.connect(&purpose, interrupt)?;
    let theirs = Facts::of(source, &donor.name, Some(donor_record.clone()), &own.publications)?;
    if !theirs
        .tables
        .values()
        .filter(|table| table.is_stamped)
        .map(|table| &table.name)
        .eq(facts.tables.keys())
    {
        let problem =
            Problem::new(format!("its tables are not those that the group has on node {}", donor.name));
        return Err(Kind::Refused.because(problem.hint("pgbraid group check names them.")));
    }
    let mut tables = publication::tables(source, &own.publications)?;
    tables.retain(|table| facts.tables.contains_key(&table.name));
    let snapshot = Snapshot::take(&options.source, interrupt)?;
    let other = SourceConnection { server: &options.source, db: source };
    let (target, mut control) = Target::open(&options.target, Some(other), &purpose, interrupt)?;
    control.transaction(|db| {
        links::insert(
            mesh,
            (donor, source),
            (node, db),
            (snapshot.source.identity.clone(), snapshot.position),
        )?;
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
        &snapshot,
        &oids,
        SyncState::Ready,
        interrupt,
    )?;
    subscription.refresh(&mut control)?;
    schema::build(&options.schema_copy(&servers, &subscription), &mut control, Section::Analyze, interrupt)?;

    snapshot.import(source)?;
    for table in &tables {
        stamps::copy((source, table.oid), (&mut control, &facts.tables[&table.name]))?;
    }
    let mut inherited = positions(source, donor_record)?;
    inherited.insert(donor.name.clone(), snapshot.position);
    control.query("SELECT pgbraid.await_clock($1)", &[&source.value::<String>("SELECT now()", &[])?])?;
    source.commit()?;
    drop(snapshot);

    let peers: Vec<&Node> = mesh.group.peers(node).collect();
    let born = slots::start(&mesh.group, (node, own), &peers, &mut setup.db, interrupt)?.position;
    control.transaction(|db| {
        facts.tables.values().try_for_each(|table| stamps::open(db, &node.name, table))?;
        record::set_birth(db, born, None, &inherited)?;
        record::make_member(db)?;
        state::set_phase(db, &name, Phase::Following)
    })
}
