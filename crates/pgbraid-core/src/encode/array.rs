//! One-dimensional arrays in binary form, whose elements need no escaping.

use super::Value;
use crate::pgoutput::Format;
use crate::plan::Field;
use crate::table::Table;
use crate::types;

pub(super) struct Array(Vec<u8>);

impl Array {
    /// An array for `length` values of a field.
    pub(super) fn new(table: &Table, field: Field, length: usize) -> Self {
        let element = match (field, table.format) {
            (Field::Keeps(_), _) => types::BOOL,
            (_, Format::Text) => types::TEXT,
            (Field::Old(at) | Field::New(at), Format::Binary) => table.columns[at].base_oid,
        };
        Self::of(element, length)
    }

    /// An array for `length` values of the type with this OID.
    pub(super) fn of(element: u32, length: usize) -> Self {
        let (dimensions, may_have_nulls, lower_bound) = (1, 1, 1);
        let mut bytes = Vec::with_capacity(20 + 12 * length);
        for word in [dimensions, may_have_nulls, element, length as u32, lower_bound] {
            bytes.extend_from_slice(&word.to_be_bytes());
        }
        Self(bytes)
    }

    pub(super) fn push(&mut self, value: Option<&[u8]>) {
        push_counted(&mut self.0, value);
    }

    pub(super) fn finish(self) -> Value<'static> {
        Value { format: Format::Binary, bytes: Some(self.0.into()) }
    }
}

/// A length and the bytes, or -1 for NULL: the form of a value in binary arrays and in binary COPY.
#[inline]
pub(super) fn push_counted(out: &mut Vec<u8>, value: Option<&[u8]>) {
    out.extend_from_slice(&value.map_or(u32::MAX, |value| value.len() as u32).to_be_bytes());
    out.extend_from_slice(value.unwrap_or_default());
}
