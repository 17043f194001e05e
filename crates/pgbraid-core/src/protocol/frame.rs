//! The walsender's XLogData and keepalive messages, and the standby status update that answers them.

use super::reader::{DecodeError, Reader};
use crate::Lsn;

#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// XLogData with a `pgoutput` message. `lsn` is where its change was written. That can go backwards, so it is no
    /// measure of progress.
    ///
    /// `sent_at` is the source's clock, in microseconds since 2000.
    Data { lsn: Lsn, sent_at: i64, message: &'a [u8] },
    /// The source has processed its WAL up to `lsn`, and has sent every transaction that commits before that.
    Keepalive { lsn: Lsn, wants_reply: bool },
}

impl<'a> Frame<'a> {
    /// Decodes the payload of one CopyData message.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(bytes);
        match reader.u8("frame type")? {
            b'w' => {
                let (lsn, _) = (reader.lsn("LSN")?, reader.lsn("end of WAL")?);
                Ok(Self::Data { lsn, sent_at: reader.i64("send time")?, message: reader.0 })
            }
            b'k' => {
                let lsn = reader.lsn("LSN")?;
                reader.i64("send time")?;
                Ok(Self::Keepalive { lsn, wants_reply: reader.u8("reply flag")? != 0 })
            }
            other => Err(DecodeError::Unexpected("frame type", other)),
        }
    }
}

/// The status update that lets the source discard WAL before `durable`. `now` is in microseconds since 2000.
///
/// Without an LSN, the update only keeps the connection alive, and releases no synchronous commit.
pub fn status_update(durable: Option<Lsn>, now: i64) -> [u8; 34] {
    let mut message = [0; 34];
    message[0] = b'r';
    for field in message[1..25].chunks_exact_mut(8) {
        field.copy_from_slice(&durable.map_or(0, |durable| durable.0).to_be_bytes());
    }
    message[25..33].copy_from_slice(&now.to_be_bytes());
    message
}
