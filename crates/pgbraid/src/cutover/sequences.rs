//! Carries the sequences over, which the stream leaves out.

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::cutover::{Position, Sequence, carry, ends_sooner, heirs};
use pgbraid_core::text::{TableName, ident, join, list, literal};
use serde::Deserialize;

use super::fence::Relative;
use crate::catalog::target;
use crate::check::{Account, Findings, Peer, merged, with_fix};
use crate::pg::{Connections, Db, Kind, Result, Side};

/// Sequences in one statement. Each takes a place in the server's lock table.
const AT_ONCE: usize = 100;

#[derive(Deserialize)]
struct Found {
    sequence: Sequence,
    may_reach: bool,
    may_read: bool,
    may_set: bool,
}

/// Which of the target's sequences go on from which of the source's.
#[derive(Default)]
pub struct Sequences {
    source: Vec<Sequence>,
    target: Vec<Sequence>,
    /// Places in those two.
    pairs: Vec<(usize, usize)>,
    /// Those that the target lacks, and that fill no column, or one of a partitioned table that it lacks too.
    pub missing: Vec<TableName>,
}

impl Sequences {
    pub fn examine(
        source: &mut Peer<'_>,
        target: &mut Peer<'_>,
        tables: &[Relative],
        findings: &mut Findings,
    ) -> Result<Self> {
        let sql = include_str!("sequences.sql");
        let (ours, theirs): (Vec<Found>, Vec<Found>) = (source.db.rows(sql, &[])?, target.db.rows(sql, &[])?);
        let heirs = heirs(&definitions(&ours), &definitions(&theirs));
        let (carried, orphans): (Vec<_>, Vec<_>) =
            ours.iter().zip(heirs).partition(|(_, heirs)| !heirs.is_empty());

        // The application inserts through a partitioned table, also if only its partitions are published.
        let above: Vec<&TableName> =
            tables.iter().filter(|it| it.is_partitioned && !it.is_published).map(|it| &it.name).collect();
        let shared = above
            .iter()
            .zip(target::describe_named(target.db, &above)?)
            .filter_map(|(&name, it)| it.map(|_| name));
        let published: HashSet<&TableName> =
            tables.iter().filter(|table| table.is_published).map(|table| &table.name).chain(shared).collect();
        let orphans = || orphans.iter().map(|(found, _)| &found.sequence);
        findings.refuse(merged(orphans().filter_map(|sequence| lacking(sequence, &published))));
        let is_missed = |it: &&Sequence| it.columns.iter().all(|(table, _)| above.contains(&table));
        let missing = orphans().filter(is_missed).map(|it| it.name.clone()).collect();

        let mut places: Vec<usize> = carried.iter().flat_map(|(_, heirs)| heirs).copied().collect();
        places.sort_unstable();
        places.dedup();
        let (ours, theirs): (Vec<&Found>, Vec<&Found>) = (
            carried.iter().map(|(found, _)| *found).collect(),
            places.iter().map(|&at| &theirs[at]).collect(),
        );
        let is_allowed = check_privileges(&source.account, Side::Source, &ours, findings)
            & check_privileges(&target.account, Side::Target, &theirs, findings);
        let pairs = carried.iter().enumerate().flat_map(|(from, (_, heirs))| {
            heirs.iter().filter_map(|heir| places.binary_search(heir).ok()).map(move |to| (from, to))
        });
        let owned = |all: Vec<&Found>| all.into_iter().map(|found| found.sequence.clone()).collect();
        let sequences = Self { pairs: pairs.collect(), source: owned(ours), target: owned(theirs), missing };
        let sooner =
            |&(from, to): &(usize, usize)| ends_sooner(&sequences.source[from], &sequences.target[to]);
        let trial = match is_allowed {
            true => sequences.moves(&mut Connections { source: source.db, target: target.db }).map(drop),
            false => Ok(()),
        };
        if findings.note(trial).is_some() {
            findings.warn(merged(sequences.pairs.iter().filter_map(sooner)));
        }
        Ok(sequences)
    }

    /// How many there are on the target.
    pub fn count(&self) -> usize {
        self.target.len()
    }

    /// Those of the target's that have to move, and where to.
    fn moves(&self, both: &mut Connections<'_>) -> Result<Vec<(&TableName, Position)>> {
        let (ours, before) = (positions(both.source, &self.source)?, positions(both.target, &self.target)?);
        let (mut after, mut problems) = (before.clone(), Vec::new());
        for &(from, to) in &self.pairs {
            match carry((&self.source[from], ours[from]), (&self.target[to], after[to])) {
                Ok(position) => after[to] = position,
                Err(problem) => problems.push(problem),
            }
        }
        if let Some(problem) = merged(problems) {
            return Err(Kind::Refused.because(problem));
        }
        let moved = (0..after.len()).filter(|&at| after[at] != before[at]);
        Ok(moved.map(|at| (&self.target[at].name, after[at])).collect())
    }

    /// Moves the target's. The session's next durable commit makes that durable.
    pub fn carry_over(&self, both: &mut Connections<'_>) -> Result<()> {
        for moves in self.moves(both)?.chunks(AT_ONCE) {
            let calls = moves.iter().map(|(name, Position { last_value, is_called })| {
                format!("setval({}, '{last_value}', {is_called})", literal(&name.to_string()))
            });
            both.target.execute(&format!("SET LOCAL synchronous_commit = off; SELECT {}", join(calls)))?;
        }
        Ok(())
    }
}

fn definitions(all: &[Found]) -> Vec<&Sequence> {
    all.iter().map(|found| &found.sequence).collect()
}

/// Only the sequence itself says where one stands that was restarted and not called since.
fn positions(db: &mut Db, sequences: &[Sequence]) -> Result<Vec<Position>> {
    let mut positions = Vec::with_capacity(sequences.len());
    for some in sequences.chunks(AT_ONCE) {
        let each = some
            .iter()
            .map(|it| format!("(SELECT json_build_array(last_value, is_called) FROM {})", it.name));
        positions.extend(db.column::<Position>(&format!("SELECT unnest(ARRAY[{}])", join(each)), &[])?);
    }
    Ok(positions)
}

/// The error for a sequence without which the target could not take the application's inserts.
fn lacking(sequence: &Sequence, published: &HashSet<&TableName>) -> Option<Problem> {
    let (table, column) = sequence.columns.iter().find(|(table, _)| published.contains(table))?;
    let (name, column) = (&sequence.name, ident(column));
    let problem =
        Problem::new(format!("the target lacks sequence {name}, which fills column {column} of {table}"));
    let default = format!("nextval({})", literal(&name.to_string()));
    let attach = format!("ALTER TABLE {table} ALTER COLUMN {column} SET DEFAULT {default};");
    Some(with_fix(problem, Side::Target, [sequence.creation(), attach]))
}

/// Says whether the role has all that it needs.
fn check_privileges(account: &Account, side: Side, sequences: &[&Found], findings: &mut Findings) -> bool {
    let those = |holds: &dyn Fn(&Found) -> bool| -> Vec<&TableName> {
        sequences.iter().filter(|found| holds(found)).map(|found| &found.sequence.name).collect()
    };
    let unreachable = those(&|found| !found.may_reach);
    findings.refuse(account.lacks_on_schemas(side, "USAGE", &unreachable));
    let closed = those(&|found| !found.may_read || (side == Side::Target && !found.may_set));
    if !closed.is_empty() {
        let privileges = if side == Side::Target { "SELECT, UPDATE" } else { "SELECT" };
        let (role, names) = (ident(&account.role), list(&closed));
        let problem =
            Problem::new(format!("role {role} lacks {privileges} on the {side} for sequences {names}"));
        let mut schemas: Vec<String> = closed.iter().map(|name| ident(&name.schema)).collect();
        schemas.sort();
        schemas.dedup();
        let grant = |schema: &String| account.grant(privileges, &format!("ALL SEQUENCES IN SCHEMA {schema}"));
        findings.refuse(with_fix(problem, side, schemas.iter().map(grant)));
    }
    unreachable.is_empty() && closed.is_empty()
}
