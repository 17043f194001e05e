//! COPY in either direction, and the two-way COPY of a replication stream.

use std::ffi::{c_char, c_int};
use std::ops::Deref;
use std::ptr;

use crate::{Connection, Error, Rows};

/// The most that goes into one message, so that neither side buffers a whole load.
const WRITE_BYTES: usize = 64 * 1024;

/// One message from the server, in libpq's memory.
#[derive(Debug)]
pub struct CopyData {
    start: *mut c_char,
    length: usize,
}

impl Deref for CopyData {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: libpq returned `length` bytes at `start`, and they are ours.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.length) }
    }
}

impl AsRef<[u8]> for CopyData {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

// SAFETY: the bytes are ours alone, and any thread may free them.
unsafe impl Send for CopyData {}

impl Drop for CopyData {
    fn drop(&mut self) {
        // SAFETY: libpq allocated it, and it is freed once.
        unsafe { pq_sys::PQfreemem(self.start.cast()) }
    }
}

#[derive(Debug)]
pub enum CopyRead {
    Data(CopyData),
    /// No whole message is buffered; see [`Connection::receive`].
    Pending,
    /// The server ended the COPY without an error.
    Ended(Rows),
}

impl Connection {
    /// Takes the next buffered message. It does not touch the socket before the COPY ends.
    pub fn try_read_copy(&mut self) -> Result<CopyRead, Error> {
        let mut start = ptr::null_mut();
        // SAFETY: the connection is live, and `start` is written only with a positive length.
        match unsafe { pq_sys::PQgetCopyData(self.handle.raw(), &mut start, 1) } {
            0 => Ok(CopyRead::Pending),
            -1 => self.last_result().map(CopyRead::Ended),
            ..0 => Err(self.handle.error()),
            length => Ok(CopyRead::Data(CopyData { start, length: length as usize })),
        }
    }

    /// Waits for more input after [`CopyRead::Pending`].
    pub fn await_copy(&mut self) -> Result<(), Error> {
        self.wait(false)
    }

    /// Queues one message, without waiting.
    pub fn queue_copy(&mut self, message: &[u8]) -> Result<(), Error> {
        let length = c_int::try_from(message.len()).expect("a message is under 2 GB");
        // SAFETY: the connection is live, and libpq copies the bytes.
        self.sent(unsafe { pq_sys::PQputCopyData(self.handle.raw(), message.as_ptr().cast(), length) })
    }

    /// Sends data for `COPY FROM STDIN`, waiting while the server is behind.
    pub fn write_copy(&mut self, data: &[u8]) -> Result<(), Error> {
        data.chunks(WRITE_BYTES).try_for_each(|data| self.queue_copy(data).and_then(|()| self.flush()))
    }

    pub fn end_copy(&mut self) -> Result<Rows, Error> {
        // SAFETY: the connection is live.
        match self.sent(unsafe { pq_sys::PQputCopyEnd(self.handle.raw(), ptr::null()) }) {
            Ok(()) => self.last_result(),
            Err(error) => Err(self.last_result().err().unwrap_or(error)),
        }
    }
}
