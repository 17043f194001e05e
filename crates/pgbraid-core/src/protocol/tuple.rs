//! Rows as `pgoutput` sends them.

use bytes::{Bytes, BytesMut};

use super::Format;
use super::reader::{DecodeError, Reader};

/// The size of the blocks that tuples are kept in. A block is freed with its last tuple.
const BLOCK: usize = 32 * 1024;

/// One column of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Cell<'a> {
    Null,
    /// A TOASTed value that an update did not change. The source does not send it.
    Unchanged,
    Value(&'a [u8]),
}

/// A tuple whose lengths are checked, and which is still inside its message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RawTuple<'a> {
    cells: &'a [u8],
    pub width: usize,
    /// Whether any column is [`Cell::Unchanged`].
    pub partial: bool,
}

impl<'a> RawTuple<'a> {
    pub(super) fn decode(reader: &mut Reader<'a>) -> Result<Self, DecodeError> {
        let width = reader.u16("column count")?.into();
        let (start, mut partial) = (reader.0, false);
        for _ in 0..width {
            match reader.u8("column kind")? {
                b'n' => {}
                b'u' => partial = true,
                b't' | b'b' => drop(reader.counted("column value")?),
                other => return Err(DecodeError::Unexpected("column kind", other)),
            }
        }
        Ok(Self { cells: &start[..start.len() - reader.0.len()], width, partial })
    }

    pub fn cells(&self) -> Cells<'a> {
        Cells(self.cells)
    }

    /// Copies the tuple into `block`, which many tuples share, so that a row costs no allocation of its own.
    ///
    /// If it lies inside `message`, it shares that instead.
    pub fn keep(&self, block: &mut BytesMut, message: &Bytes) -> Tuple {
        if message.as_ptr_range().contains(&self.cells.as_ptr()) {
            return Tuple(message.slice_ref(self.cells));
        }
        if self.cells.len() > BLOCK / 8 {
            return Tuple(Bytes::copy_from_slice(self.cells));
        }
        if block.capacity() < self.cells.len() {
            *block = BytesMut::with_capacity(BLOCK);
        }
        block.extend_from_slice(self.cells);
        Tuple(block.split().freeze())
    }
}

/// A row that outlives its message. Clones share the bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tuple(Bytes);

impl Tuple {
    pub fn new<'a>(cells: impl IntoIterator<Item = Cell<'a>>, format: Format) -> Self {
        let mut bytes = Vec::new();
        for cell in cells {
            match cell {
                Cell::Null => bytes.push(b'n'),
                Cell::Unchanged => bytes.push(b'u'),
                Cell::Value(value) => {
                    bytes.push(if format == Format::Binary { b'b' } else { b't' });
                    bytes.extend_from_slice(&(value.len() as u32).to_be_bytes());
                    bytes.extend_from_slice(value);
                }
            }
        }
        Self(bytes.into_boxed_slice().into())
    }

    /// The reverse of [`Self::as_bytes`].
    pub(crate) fn from_bytes(bytes: Bytes) -> Self {
        Self(bytes)
    }

    pub fn cells(&self) -> Cells<'_> {
        Cells(&self.0)
    }

    /// The columns at these positions, which must ascend.
    pub fn pick<'a>(&'a self, positions: &[usize]) -> impl Iterator<Item = Cell<'a>> {
        let (mut cells, mut next) = (self.cells(), 0);
        positions
            .iter()
            .map_while(move |&position| cells.nth(position - std::mem::replace(&mut next, position + 1)))
    }

    /// Whether any column is [`Cell::Unchanged`].
    pub fn is_partial(&self) -> bool {
        self.cells().any(|cell| cell == Cell::Unchanged)
    }

    /// The row with its unchanged columns taken from `older`, at the positions that `wanted` accepts.
    pub fn filled_from(&self, older: &Self, format: Format, wanted: impl Fn(usize) -> bool) -> Self {
        let fill = |(at, (new, old))| if new == Cell::Unchanged && wanted(at) { old } else { new };
        Self::new(self.cells().zip(older.cells()).enumerate().map(fill), format)
    }

    /// The columns as they are on the wire.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Whether both tuples share the same memory, which is cheaper to test than equality.
    pub fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self.as_bytes(), other.as_bytes())
    }
}

#[derive(Debug, Clone)]
pub struct Cells<'a>(&'a [u8]);

impl<'a> Iterator for Cells<'a> {
    type Item = Cell<'a>;

    #[inline]
    fn next(&mut self) -> Option<Cell<'a>> {
        let (&kind, rest) = self.0.split_first()?;
        self.0 = rest;
        Some(match kind {
            b'n' => Cell::Null,
            b'u' => Cell::Unchanged,
            _ => {
                let (length, rest) = rest.split_first_chunk()?;
                let (value, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
                self.0 = rest;
                Cell::Value(value)
            }
        })
    }
}
