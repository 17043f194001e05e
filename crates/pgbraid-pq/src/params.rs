//! A statement's parameters.

use std::borrow::Cow;
use std::ffi::{c_char, c_int};

#[derive(Debug, Default)]
pub struct Params<'a> {
    values: Vec<Option<Cow<'a, [u8]>>>,
    pub(crate) lengths: Vec<c_int>,
    pub(crate) formats: Vec<c_int>,
}

impl<'a> Params<'a> {
    /// Adds a value in its type's text form, or NULL. libpq reads it up to the first zero byte.
    pub fn text(&mut self, value: Option<&[u8]>) {
        self.push(value.map(|value| [value, &[0]].concat().into()), 0);
    }

    pub fn binary(&mut self, value: Option<&'a [u8]>) {
        self.push(value.map(Cow::Borrowed), 1);
    }

    fn push(&mut self, value: Option<Cow<'a, [u8]>>, format: c_int) {
        let length = value.as_ref().map_or(0, |value| value.len());
        self.lengths.push(c_int::try_from(length).expect("a PostgreSQL value is under 1 GB"));
        self.formats.push(format);
        self.values.push(value);
    }

    pub(crate) fn count(&self) -> c_int {
        c_int::try_from(self.values.len()).expect("a statement has fewer than 65,536 parameters")
    }

    pub(crate) fn pointers(&self) -> Vec<*const c_char> {
        self.values
            .iter()
            .map(|value| value.as_ref().map_or(std::ptr::null(), |value| value.as_ptr().cast()))
            .collect()
    }
}
