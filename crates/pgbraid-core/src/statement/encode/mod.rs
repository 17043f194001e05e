//! Turns steps into statements and their parameters.
//!
//! Values are never parsed. They are copied from the tuple into an array, a COPY row or a parameter.

mod array;
mod copy;
mod last_write;

use std::borrow::Cow;
use std::sync::Arc;

use hashbrown::HashMap;

use self::array::Array;
pub use self::array::text_array;
pub use self::last_write::Method;
use super::{Command, ConflictQuery, Field, Resolution, Shape};
use crate::apply::{Change, Effect, Row, Step, Verb, sort_by_key};
use crate::ddl::Ddl;
use crate::protocol::{Cell, Format};
use crate::relation::{Locator, OnConflict, OnMissing, Strategy, Table};
use crate::statement;
use crate::text::printable;

/// From this many inserts on, COPY is worth its two extra round trips.
const COPY_ROWS: usize = 200;

/// After each write to its socket, libpq moves all unsent bytes in its buffer. So larger statements cost more per byte.
const STATEMENT_BYTES: usize = 256 * 1024;

/// One parameter of a statement. `bytes` is `None` for NULL.
#[derive(Debug, PartialEq, Eq)]
pub struct Value<'a> {
    pub format: Format,
    pub bytes: Option<Cow<'a, [u8]>>,
}

impl Value<'_> {
    pub fn text(value: impl ToString) -> Self {
        Self::optional(Some(value))
    }

    pub fn optional(value: Option<impl ToString>) -> Self {
        Self { format: Format::Text, bytes: value.map(|value| value.to_string().into_bytes().into()) }
    }
}

#[derive(Debug)]
pub enum Statement<'a> {
    /// A run of [`statement::statement`].
    Shaped { table: &'a Arc<Table>, shape: Shape, values: Vec<Value<'a>> },
    /// A run of [`statement::copy_in`], with its whole input.
    Copy { table: &'a Arc<Table>, data: Vec<u8>, rows: usize },
    /// A query on a table's stamps. If there is an `answer`, run the query at once and put the numbers it returns
    /// there.
    ConflictQuery {
        table: &'a Arc<Table>,
        query: ConflictQuery,
        values: Vec<Value<'a>>,
        answer: Option<&'a mut Vec<i32>>,
    },
    /// A run of [`statement::AWAIT_CLOCK`].
    AwaitClock(Value<'a>),
    /// A run of [`statement::value_check`] on an array with a column's new values.
    Check { table: &'a Arc<Table>, column: usize, values: Value<'a> },
    /// A run of [`statement::RECORD_SKIPPED`]. Its values are names and messages, and not yet in the connection's
    /// encoding.
    Skipped([String; 4]),
    /// A TRUNCATE, or one of the locks and guards around it.
    Plain(Command),
    /// A command of the source's, which takes several round trips.
    Ddl(&'a Arc<Ddl>),
}

/// Like [`encode`] outside a replay, but a single row gets the statement for many. Over many tables that halves the
/// statements to plan and to keep.
pub fn encode_as_arrays<'s, E>(
    step: &'s Step,
    method: Method,
    emit: &mut impl FnMut(Statement<'_>, Subject<'s>) -> Result<(), E>,
) -> Result<(), E> {
    match step {
        Step::Set { table, verb: verb @ (Verb::Insert | Verb::Update | Verb::Delete), rows }
            if rows.len() == 1 && matches!(table.locator, Locator::Unique(_)) =>
        {
            let emit = &mut |statement: Statement<'_>| emit(statement, Subject::Set(table));
            check_values(table, &[&rows[0]], emit)?;
            let shape = Shape { many: true, probes: false, ..shape_of(table, *verb, &rows[0], None) };
            same_columns(table, shape, &[&rows[0]], emit)
        }
        _ => encode(step, method, emit),
    }
}

/// Calls `emit` with each statement for a step, in order.
pub fn encode<'s, E>(
    step: &'s Step,
    method: Method,
    emit: &mut impl FnMut(Statement<'_>, Subject<'s>) -> Result<(), E>,
) -> Result<(), E> {
    let method = if matches!(method, Method::Optimistic { .. }) && step.needs_stamps() {
        Method::Usual
    } else {
        method
    };
    match step {
        Step::Set { table, verb, rows } => {
            distinct_rows(table, *verb, rows, &mut |statement| emit(statement, Subject::Set(table)))
        }
        Step::Merge { table, writes, rewrite } => {
            last_write::merge(table, writes, *rewrite, method, &mut |statement| {
                emit(statement, Subject::Set(table))
            })
        }
        Step::InOrder(changes) => changes.iter().try_for_each(|change| {
            one_change(change, method, &mut |statement| emit(statement, Subject::Change(change)))
        }),
    }
}

/// What a statement applies. It is needed for the error message if the statement fails.
#[derive(Debug, Clone, Copy)]
pub enum Subject<'a> {
    /// Several rows of a table.
    Set(&'a Arc<Table>),
    Change(&'a Change),
}

type Emit<'e, E> = dyn FnMut(Statement<'_>) -> Result<(), E> + 'e;

fn one_change<E>(change: &Change, method: Method, emit: &mut Emit<'_, E>) -> Result<(), E> {
    let resolves = method == Method::Replay;
    let (table, row) = match &change.effect {
        Effect::Row(table, _) if table.stamps.is_some() => {
            let mut writes = crate::apply::writes(change);
            return writes.try_for_each(|write| last_write::merge(table, &[write], false, method, emit));
        }
        Effect::Row(table, row) => (table, row),
        Effect::Truncate(truncate) => {
            return statement::truncate(truncate).into_iter().map(Statement::Plain).try_for_each(emit);
        }
        Effect::Ddl(ddl) => return emit(Statement::Ddl(ddl)),
        Effect::Skipped(skipped) => {
            let (commit, table, key) =
                (change.commit.to_string(), skipped.table.to_string(), printable(&skipped.key));
            return emit(Statement::Skipped([commit, table, skipped.operation.into(), key]));
        }
    };
    let is_unique = matches!(table.locator, Locator::Unique(_));
    let mut row = Cow::Borrowed(row);
    let (verb, resolution) = match (&row.old, &row.new) {
        (None, _) => match table.on_conflict {
            OnConflict::SourceWins if is_unique => (Verb::Insert, Some(Resolution::SourceWins)),
            OnConflict::TargetWins if is_unique => (Verb::Insert, Some(Resolution::TargetWins)),
            _ => (Verb::Insert, None),
        },
        (_, None) => (Verb::Delete, Some(Resolution::Skip)),
        (Some(old), Some(new)) => match table.on_missing {
            OnMissing::Insert | OnMissing::InsertOrSkip if !new.is_partial() => {
                (Verb::Update, Some(Resolution::Insert))
            }
            OnMissing::Insert | OnMissing::InsertOrSkip if table.full && resolves => {
                row.to_mut().new = Some(new.filled_from(old, table.format, |_| true));
                (Verb::Update, Some(Resolution::Insert))
            }
            OnMissing::Skip | OnMissing::InsertOrSkip => (Verb::Update, Some(Resolution::Skip)),
            OnMissing::Stop | OnMissing::Insert => (Verb::Update, None),
        },
    };
    check_values(table, &[&row], emit)?;
    let shape = shape_of(table, verb, &row, if resolves { resolution } else { None });
    let mut values = scalars(table, &shape, &row);
    values.extend(shape.resolution.map(|_| Value::text(change.commit)));
    emit(Statement::Shaped { table, shape, values })
}

/// Emits the statements that raise an error if the target would round or cut one of the rows' new values.
fn check_values<E>(table: &Arc<Table>, rows: &[&Row], emit: &mut Emit<'_, E>) -> Result<(), E> {
    if table.checks.is_empty() || rows.iter().any(|row| row.new.is_none()) {
        return Ok(());
    }
    let fields: Vec<Field> = table.checks.iter().map(|(at, _)| Field::New(*at)).collect();
    let mut each = table.checks.iter().zip(arrays(table, &fields, rows.iter().copied()));
    each.try_for_each(|(&(column, _), values)| emit(Statement::Check { table, column, values }))
}

fn shape_of(table: &Table, verb: Verb, row: &Row, resolution: Option<Resolution>) -> Shape {
    let mut shape = Shape { probes: probes(table, row), resolution, ..Shape::new(verb) };
    let Some(new) = &row.new else { return shape };
    // Another node's row may have an equal key in other bytes.
    let may_differ = table.stamps.is_some() && table.strategy != Strategy::SetBased;
    let keeps_key = verb == Verb::Update
        && resolution != Some(Resolution::Insert)
        && !may_differ
        && table.same_key(row.keyed(), new);
    for keeps_key in [keeps_key, false] {
        let is_set = |&(at, cell): &(usize, Cell<'_>)| {
            cell != Cell::Unchanged && !table.columns[at].generated && !(keeps_key && table.is_key(at))
        };
        shape.sets.extend(new.cells().enumerate().filter(is_set).map(|(at, _)| at as u16));
        // An update with nothing else to set still has to happen, so it sets the key to itself.
        if !shape.sets.is_empty() {
            break;
        }
    }
    shape
}

fn probes(table: &Table, row: &Row) -> bool {
    let Locator::FullRow { probe } = &table.locator else { return false };
    probe.iter().all(|(at, _)| row.keyed().cells().nth(*at) != Some(Cell::Null))
}

/// Calls `each` with the index and value of every field, in order.
fn for_fields<'r>(fields: &[Field], row: &'r Row, mut each: impl FnMut(usize, Option<&'r [u8]>)) {
    let mut cursor = (row.keyed().cells(), 0);
    for (index, &field) in fields.iter().enumerate() {
        let (Field::Old(at) | Field::New(at) | Field::Keeps(at)) = field;
        if index == 0 || std::mem::discriminant(&fields[index - 1]) != std::mem::discriminant(&field) {
            let tuple = if matches!(field, Field::Old(_)) { Some(row.keyed()) } else { row.new.as_ref() };
            cursor = (tuple.expect("a row that is given values has a new version").cells(), 0);
        }
        let cell = cursor.0.nth(at - std::mem::replace(&mut cursor.1, at + 1));
        let value: Option<&[u8]> = match (field, cell) {
            (Field::Keeps(_), Some(Cell::Unchanged)) => Some(b"t"),
            (Field::Keeps(_), _) => Some(b"f"),
            (_, Some(Cell::Value(value))) => Some(value),
            _ => None,
        };
        each(index, value);
    }
}

fn scalars<'r>(table: &Table, shape: &Shape, row: &'r Row) -> Vec<Value<'r>> {
    let fields: Vec<Field> = shape.fields(table).collect();
    let mut values = Vec::with_capacity(fields.len() + 1);
    for_fields(&fields, row, |_, bytes| {
        values.push(Value { format: table.format, bytes: bytes.map(Cow::Borrowed) })
    });
    values
}

/// Emits the statements that apply one verb to distinct rows.
fn distinct_rows<E>(table: &Arc<Table>, verb: Verb, rows: &[Row], emit: &mut Emit<'_, E>) -> Result<(), E> {
    let mut rows: Vec<&Row> = rows.iter().collect();
    sort_by_key(table, verb, &mut rows);
    let Some(&first) = rows.first() else { return Ok(()) };
    check_values(table, &rows, emit)?;
    let mut shape = shape_of(table, verb, first, None);
    match verb {
        Verb::Insert
            if rows.len() >= COPY_ROWS
                && !shape.sets.is_empty()
                && table.access.role().is_none()
                && table.later_columns.is_empty() =>
        {
            let data = copy::rows(table, rows.iter().filter_map(|row| row.new.as_ref()));
            return emit(Statement::Copy { table, data, rows: rows.len() });
        }
        Verb::Update => return updates(table, rows, emit),
        Verb::Rewrite if rows.len() > 1 => {
            let mut keeps = vec![false; table.columns.len()];
            for (at, cell) in rows.iter().flat_map(|row| &row.new).flat_map(|new| new.cells().enumerate()) {
                keeps[at] |= cell == Cell::Unchanged;
            }
            shape.sets = table.stored().map(|at| at as u16).collect();
            shape.keeps = table.stored().filter(|&at| keeps[at]).map(|at| at as u16).collect();
        }
        _ => {}
    }
    same_columns(table, shape, &rows, emit)
}

/// Updates that set different columns need different statements.
fn updates<E>(table: &Arc<Table>, rows: Vec<&Row>, emit: &mut Emit<'_, E>) -> Result<(), E> {
    let (mut groups, mut group_of) = (Vec::<(Shape, Vec<&Row>)>::new(), HashMap::new());
    // Most updates send every column and keep the key. Their group is remembered, which saves a shape for each row.
    let mut usual = None;
    for row in rows {
        let is_usual =
            row.new.as_ref().is_some_and(|new| !new.is_partial() && table.same_key(row.keyed(), new));
        let place = if is_usual && let Some(place) = usual {
            place
        } else {
            let shape = Shape { probes: false, ..shape_of(table, Verb::Update, row, None) };
            *group_of.entry(shape.clone()).or_insert_with(|| {
                groups.push((shape, Vec::new()));
                groups.len() - 1
            })
        };
        if is_usual {
            usual = Some(place);
        }
        groups[place].1.push(row);
    }
    groups.into_iter().try_for_each(|(shape, rows)| same_columns(table, shape, &rows, emit))
}

/// Emits the statements for rows that set the same columns.
fn same_columns<E>(
    table: &Arc<Table>,
    mut shape: Shape,
    rows: &[&Row],
    emit: &mut Emit<'_, E>,
) -> Result<(), E> {
    shape.probes = rows.iter().all(|row| probes(table, row));
    let fields: Vec<Field> = shape.fields(table).collect();
    shape.many = (shape.many || rows.len() > 1) && !fields.is_empty();
    if !shape.many {
        let one =
            |row| Statement::Shaped { table, values: scalars(table, &shape, row), shape: shape.clone() };
        return rows.iter().copied().map(one).try_for_each(emit);
    }
    let bytes: usize = rows.iter().flat_map(|row| &row.new).map(|new| new.as_bytes().len()).sum();
    // Rows that may swap unique values, or that have no unique key, must all be found by one statement.
    let are_independent = shape.verb != Verb::Rewrite && matches!(table.locator, Locator::Unique(_));
    let statements = if are_independent { bytes / STATEMENT_BYTES + 1 } else { 1 };
    rows.chunks(rows.len().div_ceil(statements)).try_for_each(|rows| {
        let mut values = arrays(table, &fields, rows.iter().copied());
        values.push(Value::text(if shape.verb == Verb::Absent { 0 } else { rows.len() }));
        emit(Statement::Shaped { table, shape: shape.clone(), values })
    })
}

fn arrays<'r>(
    table: &Table,
    fields: &[Field],
    rows: impl ExactSizeIterator<Item = &'r Row>,
) -> Vec<Value<'static>> {
    let mut arrays: Vec<Array> = fields.iter().map(|&field| Array::new(table, field, rows.len())).collect();
    for row in rows {
        for_fields(fields, row, |index, value| arrays[index].push(value));
    }
    arrays.into_iter().map(Array::finish).collect()
}

/// An array for each column of the rows' keys.
pub fn keys(table: &Table, rows: &[Row]) -> Vec<Value<'static>> {
    arrays(table, &table.key.iter().map(|&at| Field::Old(at)).collect::<Vec<_>>(), rows.iter())
}
