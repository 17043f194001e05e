//! The walsender's envelope around `pgoutput`, and the reply to it.

use super::reader::{DecodeError, Reader};
use crate::Lsn;

/// One message of the replication stream.
#[derive(Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    /// A `pgoutput` message. Its header's LSN is not monotonic, so it is not offered.
    Data {
        /// The source's clock when it sent this, in microseconds since 2000.
        sent_at: i64,
        /// The message.
        message: &'a [u8],
    },
    /// Everything that commits before `position` has been sent.
    Keepalive {
        /// The end of the last WAL record that the source processed.
        position: Lsn,
        /// The source wants an answer now.
        wants_reply: bool,
    },
}

impl<'a> Frame<'a> {
    /// Decodes the payload of one CopyData message.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(bytes);
        match reader.u8("frame type")? {
            b'w' => {
                reader.take(16, "WAL positions")?;
                Ok(Self::Data { sent_at: reader.i64("send time")?, message: reader.0 })
            }
            b'k' => {
                let position = reader.lsn("WAL position")?;
                reader.i64("send time")?;
                Ok(Self::Keepalive { position, wants_reply: reader.u8("reply flag")? != 0 })
            }
            other => Err(DecodeError::Unexpected("frame type", other)),
        }
    }
}

/// The status update that lets the source discard WAL before `durable`. `now` is in microseconds since 2000.
///
/// Without a position it only keeps the connection alive, and releases no synchronous commit.
pub fn status_update(durable: Option<Lsn>, now: i64) -> [u8; 34] {
    let mut message = [0; 34];
    message[0] = b'r';
    for field in message[1..25].chunks_exact_mut(8) {
        field.copy_from_slice(&durable.map_or(0, |durable| durable.0).to_be_bytes());
    }
    message[25..33].copy_from_slice(&now.to_be_bytes());
    message
}
