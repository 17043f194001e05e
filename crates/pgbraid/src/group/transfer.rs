//! Gives a node the writes that it lacks straight from other nodes' tables, with no stream.
//!
//! A stamp stays until every node has its write, so the stamps name all rows that may differ. Each such row is read, and
//! merged under its stamp's time and node as a link would have done.
//!
//! The order of the writes is not known any more, and one may take a unique value that another has freed. So in a table
//! with a second unique index, all rows that lose are deleted before any is inserted.

use std::collections::BTreeMap;

use pgbraid_core::apply::Write;
use pgbraid_core::group::{Keyed, NO_NODE, Stamp, link_name};
use pgbraid_core::protocol::{Cell, Format, Tuple};
use pgbraid_core::relation::{Access, Table};
use pgbraid_core::statement::{Method, PEER_SETTING, stamp_table};
use pgbraid_core::text::{TableName, literal};
use pgbraid_core::{Lsn, Problem};

use super::links;
use super::session::{GroupTable, NodeSession};
use crate::pg::{Db, Kind, Result};
use crate::privilege;
use crate::privilege::scan::{Scanned, Scanner};

/// The rows are read in chunks. The first is small, and the others are sized to hold about [`CHUNK_BYTES`] if all their
/// rows are as large as the largest so far.
const FIRST_ROWS: usize = 8;
const MOST_ROWS: usize = 1000;
const CHUNK_BYTES: usize = 8 << 20;

/// A node that writes are taken from.
pub struct Donor<'a, 'n> {
    pub session: &'a mut NodeSession<'n>,
    /// A condition for the stamps `s` that the other node may lack.
    pub condition: String,
    /// The session sees every transaction that commits before this, and no other that has changed the group's tables.
    pub lsn: Lsn,
    /// Set if the session reads under a snapshot, and has not locked the tables.
    pub scanner: Option<&'a Scanner>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    Delete,
    Write,
}

/// Merges the donors' writes into `to`, and moves its links from them past those writes.
pub fn run(donors: &mut [Donor<'_, '_>], to: &mut NodeSession<'_>) -> Result<()> {
    for pass in [Pass::Delete, Pass::Write] {
        for donor in donors.iter_mut() {
            let context =
                format!("cannot give node {} the writes of node {}", to.node.name, donor.session.node.name);
            let condition = donor.condition();
            let names = tables_with_stamps(donor.session, &condition)?;
            names
                .iter()
                .try_for_each(|name| merge_table(donor, to, name, pass))
                .map_err(|it| it.context(context))?;
        }
    }
    donors.iter().try_for_each(|donor| links::advance(&mut to.db, &donor.session.node.name, donor.lsn))
}

impl Donor<'_, '_> {
    /// A stamp that only holds a key's place has no row of its own.
    fn condition(&self) -> String {
        format!("s.node <> {} AND {}", literal(NO_NODE), self.condition)
    }

    /// How to read a table's rows without running its owner's code as pgbraid's role.
    fn access(&mut self, table: &Table) -> Result<Access> {
        let Some(scanner) = self.scanner else { return Ok(table.access.clone()) };
        let (db, scanned) = (&mut self.session.db, scanned(&self.session.tables[&table.name]));
        scanned.lock(db)?;
        let altered =
            || Kind::Transient.because(Problem::new(format!("{} was altered meanwhile", table.name)));
        scanner.access(db, scanned)?.ok_or_else(altered)
    }
}

/// The tables in which some stamp `s` meets the condition.
pub fn tables_with_stamps(session: &mut NodeSession<'_>, condition: &str) -> Result<Vec<TableName>> {
    let names: Vec<&TableName> = session.tables.keys().collect();
    let each = session.tables.values().enumerate().map(|(place, table)| {
        format!("({place}, EXISTS (SELECT FROM {} s WHERE {condition}))", stamp_table(table.described.oid))
    });
    let mut found = Vec::new();
    for tests in each.collect::<Vec<_>>().chunks(MOST_ROWS) {
        let sql = format!("SELECT place FROM (VALUES {}) t(place, has_any) WHERE has_any", tests.join(", "));
        found.extend(session.db.column::<usize>(&sql, &[])?.into_iter().map(|place| names[place].clone()));
    }
    Ok(found)
}

pub fn scanned(GroupTable { described, .. }: &GroupTable) -> Scanned<'_> {
    let is_partitioned = described.is_partitioned();
    Scanned { oid: described.oid, name: &described.name, is_partitioned, exposure: &described.exposure }
}

fn merge_table(
    donor: &mut Donor<'_, '_>,
    to: &mut NodeSession<'_>,
    name: &TableName,
    pass: Pass,
) -> Result<()> {
    let differs = || {
        let problem = Problem::new(format!("{name} is not the same on both nodes"));
        problem.hint("To see how it differs:").command("group check")
    };
    let bound = |session: &NodeSession<'_>| {
        session
            .tables
            .get(name)
            .ok_or_else(differs)
            .and_then(|it| it.bound.clone())
            .map_err(|it| Kind::Refused.because(it))
    };
    let (theirs, ours) = (bound(donor.session)?, bound(to)?);
    let columns = |table: &Table| {
        table.columns.iter().map(|it| (it.name.clone(), it.stored_type.clone())).collect::<Vec<_>>()
    };
    let is_alike = columns(&theirs) == columns(&ours) && theirs.stamps == ours.stamps;
    let keyed = Keyed::of(&theirs).filter(|_| is_alike).ok_or_else(|| Kind::Refused.because(differs()))?;
    if pass == Pass::Delete && !ours.hidden_dependencies {
        return Ok(());
    }
    let (access, link) =
        (donor.access(&theirs)?, link_name(&to.record.group, &donor.session.node.name, &to.node.name));
    let (query, from) = (keyed.stamps(theirs.oid, &donor.condition()), &mut donor.session.db);
    from.execute(&format!("DECLARE stamps NO SCROLL CURSOR FOR SELECT to_json(stamp) FROM ({query}) stamp"))?;
    let (mut count, mut largest) = (FIRST_ROWS, 1);
    loop {
        let stamps: Vec<Stamp> = from.query_json(&format!("FETCH {count} stamps"), &[])?;
        if stamps.is_empty() {
            return from.execute("CLOSE stamps").map(drop);
        }
        let (rows, method) = match pass {
            Pass::Delete => (vec![None; stamps.len()], Method::Unrecorded),
            Pass::Write => (read_rows(from, &theirs, &access, &stamps)?, Method::Replay),
        };
        largest = rows.iter().flatten().map(|row| row.as_bytes().len()).fold(largest, usize::max);
        count = (CHUNK_BYTES / largest).clamp(1, MOST_ROWS.min(4 * count));
        let mut by_node: BTreeMap<&str, Vec<Write>> = BTreeMap::new();
        for (stamp, row) in stamps.iter().zip(rows) {
            by_node.entry(&stamp.node).or_default().push(keyed.write(stamp, row, donor.lsn, from.charset));
        }
        for (node, writes) in by_node {
            to.db.set(&[(PEER_SETTING, node), ("pgbraid.subscription", &link)])?;
            // Checks and triggers run in the database's own time zone, as for a link.
            to.db.with_settings(&[("TimeZone", None)], |db| to.writer.merge(db, &ours, writes, method))?;
        }
    }
}

/// The row for each stamp's key, if it has one.
pub fn read_rows(
    db: &mut Db,
    table: &Table,
    access: &Access,
    stamps: &[Stamp],
) -> Result<Vec<Option<Tuple>>> {
    let (query, width) = (Keyed::of(table).expect("it has stamps").rows(stamps), table.columns.len());
    let found = db.execute(&privilege::select(access, &query, &vec!["text"; 1 + width]))?;
    let mut rows = vec![None; stamps.len()];
    for row in 0..found.len() {
        let place = db.charset.decode(found.get(row, 0).unwrap_or_default()).parse::<usize>();
        let slot = place.ok().and_then(|place| rows.get_mut(place.checked_sub(1)?));
        let cells = (1..=width).map(|column| found.get(row, column).map_or(Cell::Null, Cell::Value));
        *slot.ok_or_else(|| db.unexpected("a row that was not asked for"))? =
            Some(Tuple::new(cells, Format::Text));
    }
    Ok(rows)
}
