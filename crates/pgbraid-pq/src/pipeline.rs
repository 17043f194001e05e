//! Sends many statements in one round trip.
//!
//! After an error the server skips statements up to the next sync. Every statement still gets one [`Reply`], so a
//! caller pairs the replies with what it sent, in order.

use std::ffi::CStr;
use std::ptr;

use pq_sys::ExecStatusType;

use crate::connect::c_string;
use crate::{Connection, Error, Params, Rows};

#[derive(Debug)]
pub enum Reply {
    Done(Rows),
    Failed(Error),
    /// An earlier statement failed.
    Skipped,
}

impl Connection {
    /// Starts a pipeline, unless one is open.
    pub fn begin_pipeline(&mut self) -> Result<(), Error> {
        // SAFETY: the connection is live.
        self.sent(unsafe { pq_sys::PQenterPipelineMode(self.handle.raw()) })
    }

    /// Queues the preparation of a statement whose text gives its parameters' types.
    pub fn send_prepare(&mut self, name: &CStr, sql: impl Into<Vec<u8>>) -> Result<(), Error> {
        let sql = c_string(sql)?;
        // SAFETY: the connection is live and both texts are C strings.
        self.sent(unsafe {
            pq_sys::PQsendPrepare(self.handle.raw(), name.as_ptr(), sql.as_ptr(), 0, ptr::null())
        })
    }

    pub fn send_prepared(&mut self, name: &CStr, params: &Params<'_>) -> Result<(), Error> {
        let values = params.pointers();
        // SAFETY: the three arrays have `count` elements, and libpq copies what they point to.
        self.sent(unsafe {
            pq_sys::PQsendQueryPrepared(
                self.handle.raw(),
                name.as_ptr(),
                params.count(),
                values.as_ptr(),
                params.lengths.as_ptr(),
                params.formats.as_ptr(),
                0,
            )
        })
    }

    /// Sends the pipeline, calls `each` with one reply for each queued statement, and ends the pipeline.
    pub fn end_pipeline(&mut self, each: impl FnMut(Reply)) -> Result<(), Error> {
        self.send_sync()?;
        self.read_replies(true, each).map(drop)
    }

    /// Sends the pipeline without waiting. Call [`Self::try_end_pipeline`] next.
    pub fn send_sync(&mut self) -> Result<(), Error> {
        // SAFETY: the connection is live.
        self.sent(unsafe { pq_sys::PQpipelineSync(self.handle.raw()) })
    }

    /// Calls `each` with the replies that have arrived, and returns whether the pipeline has ended.
    pub fn try_end_pipeline(&mut self, each: impl FnMut(Reply)) -> Result<bool, Error> {
        self.receive()?;
        self.read_replies(false, each)
    }

    fn read_replies(&mut self, waits: bool, mut each: impl FnMut(Reply)) -> Result<bool, Error> {
        let mut between = false;
        loop {
            // SAFETY: the connection is live.
            if !waits && unsafe { pq_sys::PQisBusy(self.handle.raw()) } == 1 {
                return Ok(false);
            }
            // One null follows each statement's result. Two in a row mean that the connection is gone.
            let Some(rows) = self.next_result()? else {
                if std::mem::replace(&mut between, true) {
                    return Err(self.handle.error());
                }
                continue;
            };
            between = false;
            match rows.status() {
                ExecStatusType::PGRES_PIPELINE_SYNC => break,
                ExecStatusType::PGRES_PIPELINE_ABORTED => each(Reply::Skipped),
                _ => match rows.checked() {
                    Ok(rows) => each(Reply::Done(rows)),
                    Err(error @ Error::Server(_)) => each(Reply::Failed(error)),
                    Err(error) => return Err(error),
                },
            }
        }
        // SAFETY: the connection is live.
        self.sent(unsafe { pq_sys::PQexitPipelineMode(self.handle.raw()) })?;
        self.require_replicated().map(|()| true)
    }
}
