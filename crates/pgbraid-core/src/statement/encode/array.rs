//! Builds one-dimensional arrays as parameters.

use super::Value;
use crate::protocol::Format;
use crate::relation::{Table, types};
use crate::statement::Field;

pub(super) enum Array {
    /// The binary format, whose elements need no escaping.
    Binary(Vec<u8>),
    /// The text format. A statement that runs as a table's owner needs it, because it gets its arguments as constants.
    Literal(Vec<u8>),
}

impl Array {
    pub(super) fn new(table: &Table, field: Field, length: usize) -> Self {
        let element = match (field, table.format) {
            _ if table.access.role().is_some() => return Self::Literal(vec![b'{']),
            (Field::Keeps(_), _) | (_, Format::Text) => types::TEXT,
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
        Self::Binary(bytes)
    }

    pub(super) fn push(&mut self, value: Option<&[u8]>) {
        match self {
            Self::Binary(bytes) => push_counted(bytes, value),
            Self::Literal(text) => push_quoted(text, value),
        }
    }

    pub(super) fn finish(self) -> Value<'static> {
        match self {
            Self::Binary(bytes) => Value { format: Format::Binary, bytes: Some(bytes.into()) },
            Self::Literal(mut text) => {
                text.push(b'}');
                Value { format: Format::Text, bytes: Some(text.into()) }
            }
        }
    }
}

/// One `text[]` that holds these values, which must be in text format.
pub fn text_array(values: &[Value<'_>]) -> Value<'static> {
    let mut array = Array::of(types::TEXT, values.len());
    values.iter().for_each(|value| array.push(value.bytes.as_deref()));
    array.finish()
}

/// A length and the bytes, or -1 for NULL: the form of a value in binary arrays and in binary COPY.
#[inline]
pub(super) fn push_counted(out: &mut Vec<u8>, value: Option<&[u8]>) {
    out.extend_from_slice(&value.map_or(u32::MAX, |value| value.len() as u32).to_be_bytes());
    out.extend_from_slice(value.unwrap_or_default());
}

/// No server encoding uses an ASCII byte inside a longer character, so bytes can be escaped one by one.
fn push_quoted(out: &mut Vec<u8>, value: Option<&[u8]>) {
    out.extend((out.len() > 1).then_some(b','));
    let Some(value) = value else { return out.extend_from_slice(b"NULL") };
    out.push(b'"');
    for &byte in value {
        out.extend(matches!(byte, b'"' | b'\\').then_some(b'\\'));
        out.push(byte);
    }
    out.push(b'"');
}
