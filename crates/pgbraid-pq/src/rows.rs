//! The result of one statement.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::NonNull;

use pq_sys::{ExecStatusType, PGresult};

use crate::{Diagnostic, Error};

/// The rows and command tag of a statement that succeeded.
#[derive(Debug)]
pub struct Rows(pub(crate) NonNull<PGresult>);

// SAFETY: a PGresult is read-only and independent of its connection.
unsafe impl Send for Rows {}

impl Rows {
    pub fn len(&self) -> usize {
        // SAFETY: the result is live.
        unsafe { pq_sys::PQntuples(self.0.as_ptr()) as usize }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn width(&self) -> usize {
        // SAFETY: the result is live.
        unsafe { pq_sys::PQnfields(self.0.as_ptr()) as usize }
    }

    /// A value in text form; `None` for NULL and for a row or column outside the result.
    pub fn get(&self, row: usize, column: usize) -> Option<&[u8]> {
        if row >= self.len() || column >= self.width() {
            return None;
        }
        let (result, row, column) = (self.0.as_ptr(), row as c_int, column as c_int);
        // SAFETY: the place is in range, and the value lives as long as the result.
        unsafe {
            (pq_sys::PQgetisnull(result, row, column) == 0).then(|| {
                let length = pq_sys::PQgetlength(result, row, column) as usize;
                std::slice::from_raw_parts(pq_sys::PQgetvalue(result, row, column).cast(), length)
            })
        }
    }

    /// The command tag, such as `COMMIT` or `UPDATE 3`.
    pub fn tag(&self) -> &[u8] {
        // SAFETY: the tag lives as long as the result.
        unsafe { c_bytes(pq_sys::PQcmdStatus(self.0.as_ptr())) }
    }

    /// The row count in the command tag, if it has one.
    pub fn affected(&self) -> Option<u64> {
        std::str::from_utf8(self.tag()).ok()?.rsplit(' ').next()?.parse().ok()
    }

    pub(crate) fn status(&self) -> ExecStatusType {
        // SAFETY: the result is live.
        unsafe { pq_sys::PQresultStatus(self.0.as_ptr()) }
    }

    pub(crate) fn checked(self) -> Result<Self, Error> {
        if !matches!(self.status(), ExecStatusType::PGRES_FATAL_ERROR | ExecStatusType::PGRES_BAD_RESPONSE) {
            return Ok(self);
        }
        // SAFETY: the result is live.
        let (diagnostic, whole) =
            unsafe { (diagnose(self.0.as_ptr()), c_bytes(pq_sys::PQresultErrorMessage(self.0.as_ptr()))) };
        Err(match diagnostic.severity.as_str() {
            "ERROR" if !diagnostic.code.is_empty() => Error::Server(Box::new(diagnostic)),
            _ => Error::Connection(one_line(whole)),
        })
    }
}

impl Drop for Rows {
    fn drop(&mut self) {
        // SAFETY: we own the result.
        unsafe { pq_sys::PQclear(self.0.as_ptr()) }
    }
}

/// # Safety
/// `result` must be live.
pub(crate) unsafe fn diagnose(result: *const PGresult) -> Diagnostic {
    // SAFETY: fields live as long as the result, and are copied at once.
    let field = |code: u8| unsafe { c_bytes(pq_sys::PQresultErrorField(result, code.into())).to_vec() };
    let word = |code: u8| String::from_utf8_lossy(&field(code)).into_owned();
    Diagnostic {
        severity: word(b'V'),
        code: word(b'C'),
        message: field(b'M'),
        detail: field(b'D'),
        hint: field(b'H'),
        constraint: field(b'n'),
        is_inside_function: !field(b'q').is_empty(),
        function: word(b'R'),
    }
}

/// # Safety
/// `text` must be null or a C string that lives for `'a`.
pub(crate) unsafe fn c_bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: promised by the caller.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// # Safety
/// `text` must be null or a C string.
pub(crate) unsafe fn c_text(text: *const c_char) -> String {
    // SAFETY: promised by the caller.
    String::from_utf8_lossy(unsafe { c_bytes(text) }).into_owned()
}

pub(crate) fn one_line(message: &[u8]) -> String {
    String::from_utf8_lossy(message).split_whitespace().collect::<Vec<_>>().join(" ")
}
