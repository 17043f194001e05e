//! The input of `COPY FROM`, in binary or text format.

use super::array::push_counted;
use crate::protocol::{Cell, Format, Tuple};
use crate::relation::Table;

/// The signature, no flags and no header extension.
const BINARY_HEADER: &[u8] = b"PGCOPY\n\xFF\r\n\0\0\0\0\0\0\0\0\0";

/// The rows, without the columns that the target computes.
pub(super) fn rows<'a>(table: &Table, rows: impl Iterator<Item = &'a Tuple> + Clone) -> Vec<u8> {
    let values = |row: &'a Tuple| {
        let stored = row.cells().zip(&table.columns).filter(|(_, column)| !column.generated);
        stored.map(|(cell, _)| if let Cell::Value(value) = cell { Some(value) } else { None })
    };
    let mut out = Vec::with_capacity(rows.clone().map(|row| row.as_bytes().len() + 2).sum::<usize>() + 64);
    if table.format == Format::Binary {
        let width = table.stored().count() as u16;
        out.extend_from_slice(BINARY_HEADER);
        for row in rows {
            out.extend_from_slice(&width.to_be_bytes());
            values(row).for_each(|value| push_counted(&mut out, value));
        }
        out.extend_from_slice(&u16::MAX.to_be_bytes());
        return out;
    }
    for row in rows {
        for value in values(row) {
            push_text(&mut out, value);
            out.push(b'\t');
        }
        out.pop();
        out.push(b'\n');
    }
    out
}

/// No server encoding uses an ASCII byte inside a longer character, so bytes can be escaped one by one.
fn push_text(out: &mut Vec<u8>, value: Option<&[u8]>) {
    let Some(mut rest) = value else { return out.extend_from_slice(b"\\N") };
    while let Some(at) = rest.iter().position(|byte| matches!(byte, b'\\' | b'\n' | b'\r' | b'\t')) {
        out.extend_from_slice(&rest[..at]);
        out.extend_from_slice(match rest[at] {
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            b'\t' => b"\\t",
            _ => b"\\\\",
        });
        rest = &rest[at + 1..];
    }
    out.extend_from_slice(rest);
}
