//! Statement parameters in one reusable buffer.

use std::ffi::{c_char, c_int};

#[derive(Debug, Default)]
pub struct Params {
    data: Vec<u8>,
    starts: Vec<Option<usize>>,
    pub(crate) lengths: Vec<c_int>,
    pub(crate) formats: Vec<c_int>,
}

impl Params {
    /// Forgets the parameters and keeps up to `keep` bytes of their buffer.
    pub fn clear(&mut self, keep: usize) {
        self.data.clear();
        self.data.shrink_to(keep);
        self.starts.clear();
        self.lengths.clear();
        self.formats.clear();
    }

    /// Adds a value in its type's text form, or NULL. libpq reads it up to the first zero byte.
    pub fn text(&mut self, value: Option<&[u8]>) {
        self.push(value, 0);
    }

    pub fn binary(&mut self, value: Option<&[u8]>) {
        self.push(value, 1);
    }

    fn push(&mut self, value: Option<&[u8]>, format: c_int) {
        self.starts.push(value.map(|_| self.data.len()));
        let value = value.unwrap_or_default();
        self.lengths.push(c_int::try_from(value.len()).expect("a PostgreSQL value is under 1 GB"));
        self.formats.push(format);
        self.data.extend_from_slice(value);
        self.data.push(0);
    }

    pub(crate) fn count(&self) -> c_int {
        c_int::try_from(self.starts.len()).expect("a statement has fewer than 65,536 parameters")
    }

    pub(crate) fn pointers(&self) -> Vec<*const c_char> {
        let pointer =
            |start: &Option<usize>| start.map_or(std::ptr::null(), |at| self.data[at..].as_ptr().cast());
        self.starts.iter().map(pointer).collect()
    }
}
