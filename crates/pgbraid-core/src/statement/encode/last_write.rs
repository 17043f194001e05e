//! For a group's table, asks the target which writes win, and applies those like any other rows.

use std::sync::Arc;

use super::array::Array;
use super::{Emit, Statement, Value, arrays, distinct_rows};
use crate::apply::locality;
use crate::apply::{KeyState, Write, winners};
use crate::protocol::Format;
use crate::relation::{Table, types};
use crate::statement::ConflictQuery;

/// How a step's changes meet the rows that the target has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// A group's writes are judged by their stamps first, and the winners are applied.
    Usual,
    /// A group's writes are applied at once, and the job fails if one should have lost. That saves a round trip and a
    /// lookup of each row. In a group of two nodes, they need no stamps either.
    Optimistic { stamps: bool },
    /// The conflict policies act, and a group's rows are read again once their keys are locked.
    Replay,
    /// Like `Replay`, but a write that loses is not recorded.
    Unrecorded,
}

/// Emits the statements that apply those of the writes that win.
///
/// The stamp query's snapshot is from before it waited for any lock, so it can be wrong about which rows exist. A row count
/// is then wrong and the job fails. That is why a replay always reads the rows again.
pub(super) fn merge<E>(
    table: &Arc<Table>,
    writes: &[Write],
    rewrite: bool,
    method: Method,
    emit: &mut Emit<'_, E>,
) -> Result<(), E> {
    let mut writes: Vec<&Write> = writes.iter().collect();
    writes.sort_by_cached_key(|write| locality(table, write.row.keyed()));
    let latest = writes.iter().map(|write| write.time).max().unwrap_or_default();
    emit(Statement::AwaitClock(Value {
        format: Format::Binary,
        bytes: Some(latest.to_be_bytes().to_vec().into()),
    }))?;
    let mut ask = |query| {
        let (mut answer, values) = (Vec::new(), values(table, query, &writes));
        emit(Statement::ConflictQuery { table, query, values, answer: Some(&mut answer) })?;
        Ok(answer)
    };
    let are_as_expected = match method {
        Method::Optimistic { .. } => true,
        _ => ask(ConflictQuery::Stamp)?.is_empty() && method == Method::Usual,
    };
    let counts = match are_as_expected {
        true => writes.iter().map(|write| write.replaces.into()).collect(),
        false => ask(ConflictQuery::Outcome)?,
    };
    assert_eq!(counts.len(), writes.len(), "the target answers for each write");
    let found = writes.iter().copied().zip(counts.iter().map(|count| match count {
        ..0 => KeyState::Later,
        0 => KeyState::Nothing,
        1.. => KeyState::Row,
    }));
    for has_rows in [false, true] {
        let has_lost =
            |(write, state): &(&Write, _)| *state == KeyState::Later && write.row.new.is_some() == has_rows;
        let (query, lost) = (ConflictQuery::Record { has_rows }, found.clone().filter(has_lost));
        let lost: Vec<&Write> = lost.map(|(write, _)| write).collect();
        if !lost.is_empty() && method != Method::Unrecorded {
            let values = values(table, query, &lost);
            emit(Statement::ConflictQuery { table, query, values, answer: None })?;
        }
    }
    winners(found, rewrite)
        .into_iter()
        .try_for_each(|(verb, rows)| distinct_rows(table, verb, &rows, emit))?;
    let Method::Optimistic { stamps } = method else { return Ok(()) };
    let query = ConflictQuery::Confirm { stamps };
    emit(Statement::ConflictQuery { table, query, values: values(table, query, &writes), answer: None })
}

fn values(table: &Table, query: ConflictQuery, writes: &[&Write]) -> Vec<Value<'static>> {
    let mut values = arrays(table, &query.fields(table), writes.iter().map(|write| &write.row));
    let is_record = matches!(query, ConflictQuery::Record { .. });
    let mut times = Array::of(types::TIMESTAMPTZ, writes.len());
    let mut last = Array::of(if is_record { types::LSN } else { types::BOOL }, writes.len());
    for write in writes {
        times.push(Some(&write.time.to_be_bytes()));
        match is_record {
            true => last.push(Some(&write.commit.0.to_be_bytes())),
            false => last.push(Some(&[write.replaces.into()])),
        }
    }
    values.extend([times.finish(), last.finish()]);
    values
}
