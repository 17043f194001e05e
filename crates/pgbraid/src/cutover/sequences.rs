//! Sets the target's sequences from the source's, because logical replication does not send them.

use std::collections::BTreeSet;

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::cutover::{Sequence, SequenceState, continued, counterparts, ends_sooner};
use pgbraid_core::text::{TableName, ident, join, list, literal};
use serde::Deserialize;

use super::fence::FencedTable;
use crate::catalog::target;
use crate::check::{Account, CheckedDb, Findings, merged, with_fix};
use crate::pg::{Connections, Db, Kind, Result, Side};

/// The most sequences in one statement. Each takes an entry in the server's lock table.
const AT_ONCE: usize = 100;

/// A row of `sequences.sql`.
#[derive(Deserialize)]
struct SequenceRow {
    sequence: Sequence,
    may_reach: bool,
    may_read: bool,
    may_set: bool,
}

/// Which of the target's sequences continue from which of the source's.
#[derive(Default)]
pub struct Sequences {
    source: Vec<Sequence>,
    pub target: Vec<Sequence>,
    /// Indexes into `source` and `target`.
    pairs: Vec<(usize, usize)>,
    /// The sequences that the target lacks and does not need: they fill no column, or only columns of partitioned
    /// tables that the target lacks too.
    pub missing: Vec<TableName>,
    /// Whether pgbraid has been moving the target's sequences. One that is ahead then has not given out those values.
    were_followed: bool,
}

impl Sequences {
    pub fn examine(
        source: &mut CheckedDb<'_>,
        target: &mut CheckedDb<'_>,
        tables: &[FencedTable],
        were_followed: bool,
        findings: &mut Findings,
    ) -> Result<Self> {
        let sql = include_str!("sequences.sql");
        let (ours, theirs): (Vec<SequenceRow>, Vec<SequenceRow>) =
            (source.db.rows(sql, &[])?, target.db.rows(sql, &[])?);
        let [from, to] = [&ours, &theirs].map(|rows| Vec::from_iter(rows.iter().map(|row| &row.sequence)));
        let matches = counterparts(&from, &to);
        // Only the sequences that have a counterpart are kept, so the indexes change.
        let kept = Vec::from_iter(BTreeSet::from_iter(matches.concat()));
        let (mut matched, mut unmatched, mut pairs) = (Vec::new(), Vec::new(), Vec::new());
        for (found, matches) in ours.iter().zip(&matches) {
            pairs.extend(matches.iter().map(|at| (matched.len(), kept.partition_point(|it| it < at))));
            if matches.is_empty() { unmatched.push(&found.sequence) } else { matched.push(found) }
        }

        // The application inserts through a partitioned table even if only its partitions are published.
        let above: Vec<&TableName> =
            tables.iter().filter(|it| it.is_partitioned && !it.is_published).map(|it| &it.name).collect();
        let on_target = target::describe_named(target.db, &above)?;
        let shared = above.iter().zip(on_target).filter_map(|(&name, it)| it.map(|_| name));
        let published: HashSet<&TableName> =
            tables.iter().filter(|table| table.is_published).map(|table| &table.name).chain(shared).collect();
        findings.refuse(merged(unmatched.iter().filter_map(|sequence| lacking(sequence, &published))));
        unmatched.retain(|it| it.columns.iter().all(|(table, _)| above.contains(&table)));
        let missing = unmatched.iter().map(|it| it.name.clone()).collect();

        let theirs: Vec<&SequenceRow> = kept.iter().map(|&at| &theirs[at]).collect();
        let is_allowed = check_privileges(&source.account, Side::Source, &matched, findings)
            & check_privileges(&target.account, Side::Target, &theirs, findings);
        let owned = |all: Vec<&SequenceRow>| all.into_iter().map(|found| found.sequence.clone()).collect();
        let sequences = Self { pairs, source: owned(matched), target: owned(theirs), missing, were_followed };
        let sooner =
            |&(from, to): &(usize, usize)| ends_sooner(&sequences.source[from], &sequences.target[to]);
        let both = &mut Connections { source: source.db, target: target.db };
        if !is_allowed || findings.record_error(sequences.moves(both)).is_some() {
            findings.warn(merged(sequences.pairs.iter().filter_map(sooner)));
        }
        Ok(sequences)
    }

    /// The target's sequences that have to be set, with their new values.
    fn moves(&self, both: &mut Connections<'_>) -> Result<Vec<(&TableName, SequenceState)>> {
        let (ours, before) = (states(both.source, &self.source)?, states(both.target, &self.target)?);
        let (mut after, mut problems) = (before.clone(), Vec::new());
        for &(_, to) in self.pairs.iter().filter(|_| self.were_followed) {
            after[to] = self.target[to].unused();
        }
        for &(from, to) in &self.pairs {
            match continued(&self.source[from], ours[from], &self.target[to], after[to]) {
                Ok(state) => after[to] = state,
                Err(problem) => problems.push(problem),
            }
        }
        if let Some(problem) = merged(problems) {
            return Err(Kind::Refused.because(problem));
        }
        let moved = (0..after.len()).filter(|&at| after[at] != before[at]);
        Ok(moved.map(|at| (&self.target[at].name, after[at])).collect())
    }

    /// Sets the target's sequences. The session's next durable commit makes them durable.
    pub fn set_on_target(&self, both: &mut Connections<'_>) -> Result<()> {
        for moves in self.moves(both)?.chunks(AT_ONCE) {
            let calls = moves.iter().map(|(name, SequenceState { last_value, is_called })| {
                format!("setval({}, '{last_value}', {is_called})", literal(&name.to_string()))
            });
            both.target.execute(&format!("SET LOCAL synchronous_commit = off; SELECT {}", join(calls)))?;
        }
        Ok(())
    }
}

/// Reads the sequences themselves, because `pg_sequences` shows no value for one that was restarted and not called
/// since.
fn states(db: &mut Db, sequences: &[Sequence]) -> Result<Vec<SequenceState>> {
    let mut states = Vec::with_capacity(sequences.len());
    for some in sequences.chunks(AT_ONCE) {
        let read =
            |it: &Sequence| format!("(SELECT json_build_array(last_value, is_called) FROM {})", it.name);
        let sql = format!("SELECT unnest(ARRAY[{}])", join(some.iter().map(read)));
        states.extend(db.column::<SequenceState>(&sql, &[])?);
    }
    Ok(states)
}

/// The error for a missing sequence, if the application's inserts on the target need it.
fn lacking(sequence: &Sequence, published: &HashSet<&TableName>) -> Option<Problem> {
    let (table, column) = sequence.columns.iter().find(|(table, _)| published.contains(table))?;
    let (name, column) = (&sequence.name, ident(column));
    let problem =
        Problem::new(format!("the target lacks sequence {name}, which fills column {column} of {table}"));
    let default = format!("nextval({})", literal(&name.to_string()));
    let attach = format!("ALTER TABLE {table} ALTER COLUMN {column} SET DEFAULT {default};");
    Some(with_fix(problem, Side::Target, [sequence.creation(), attach]))
}

/// Returns whether the role has all the privileges that it needs.
fn check_privileges(
    account: &Account,
    side: Side,
    sequences: &[&SequenceRow],
    findings: &mut Findings,
) -> bool {
    let those = |holds: &dyn Fn(&SequenceRow) -> bool| -> Vec<&TableName> {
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
        let schemas: BTreeSet<String> = closed.iter().map(|name| ident(&name.schema)).collect();
        let grant = |schema: &String| account.grant(privileges, &format!("ALL SEQUENCES IN SCHEMA {schema}"));
        findings.refuse(with_fix(problem, side, schemas.iter().map(grant)));
    }
    unreachable.is_empty() && closed.is_empty()
}
