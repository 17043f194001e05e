//! Sorts a step's rows, so that the target visits each page of an index once.

use std::borrow::Borrow;

use super::change::{Row, Verb};
use crate::protocol::{Cell, Format, Tuple};
use crate::relation::Table;

/// Inserts keep the source's order, which is usually that of the key and of the source's heap.
pub(crate) fn sort_by_key(table: &Table, verb: Verb, rows: &mut [impl Borrow<Row>]) {
    if verb != Verb::Insert {
        rows.sort_by_cached_key(|row| locality(table, row.borrow().keyed()));
    }
}

/// A sort key that roughly follows the index's order, so that consecutive rows use the same index pages.
pub(crate) fn locality(table: &Table, row: &Tuple) -> (usize, u64) {
    let Some(Cell::Value(value)) = row.pick(&table.key).next() else { return (0, 0) };
    let mut prefix = [0; 8];
    prefix.iter_mut().zip(value).for_each(|(to, from)| *to = *from);
    let is_number = table.format == Format::Text && value.iter().take(20).all(u8::is_ascii_digit);
    (if is_number { value.len() } else { 0 }, u64::from_be_bytes(prefix))
}
