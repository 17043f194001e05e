//! Decodes the messages of `pgoutput`. Every OID and transaction ID in them is the source's.

use super::reader::{DecodeError, Reader};
use super::tuple::RawTuple;
use crate::Lsn;
use crate::text::{Charset, TableName};

/// How the source identifies the rows of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
pub enum Identity {
    /// By the columns marked as key. With none marked, only inserts arrive.
    Key,
    Full,
}

#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
pub struct RelationColumn {
    pub name: String,
    pub key: bool,
    pub type_oid: u32,
    pub typmod: i32,
}

/// A Relation message: the description of a source table that its changes refer to.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
pub struct Relation {
    pub oid: u32,
    pub name: TableName,
    pub identity: Identity,
    /// The published columns, in the order of a tuple.
    pub columns: Vec<RelationColumn>,
}

pub type Xid = u32;

/// The WAL record that commits, prepares or finishes a transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CommitInfo {
    pub xid: Xid,
    /// Where the record starts and ends.
    pub at: Lsn,
    pub end: Lsn,
    /// When the record was written, in microseconds since 2000.
    pub time: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// A committed transaction starts. Its commit record starts at `commit`. The time is in microseconds since 2000.
    Begin { commit: Lsn, committed_at: i64, xid: Xid },
    /// The commit record ends at `end`. A stream that starts there does not get the transaction again.
    Commit { end: Lsn },
    /// Describes the table for all its later changes.
    Relation(Relation),
    /// A type that is not built in. For a domain over a type in `pg_catalog`, the name is that of the base type.
    Type { oid: u32, built_in_name: Option<&'a [u8]> },
    /// An insert, update or delete. An update has `old` only if the key may have changed, or with FULL identity.
    Row { relation: u32, old: Option<RawTuple<'a>>, new: Option<RawTuple<'a>>, insert: bool },
    /// All the tables that one statement has emptied.
    Truncate { relations: Vec<u32>, restart_identity: bool },
    /// The output of `pg_logical_emit_message`.
    Logical { lsn: Lsn, prefix: &'a [u8], content: &'a [u8] },
    /// The transaction was itself replicated from elsewhere.
    Origin,
    /// Starts a chunk of a transaction that is still running. The messages in a chunk carry an [`Xid`].
    StreamStart { xid: Xid, is_first: bool },
    /// Ends the chunk. Other transactions may come before the next one.
    StreamStop,
    /// Commits a streamed transaction, after its last chunk.
    StreamCommit(CommitInfo),
    /// A subtransaction of a streamed transaction was rolled back, or the whole transaction if `subxid` is `xid`.
    StreamAbort { xid: Xid, subxid: Xid },
    /// Replaces `Begin` for a prepared transaction. The record is that of its PREPARE.
    BeginPrepare(CommitInfo),
    /// A transaction, streamed or not, is complete and prepared. `gid` is its name on the source.
    Prepare { info: CommitInfo, gid: &'a [u8] },
    /// Commits a transaction that was sent as prepared.
    CommitPrepared(CommitInfo),
    /// Rolls back a prepared transaction. The source omits the record's start, so the LSN of its last byte is used.
    RollbackPrepared(CommitInfo),
}

impl<'a> Message<'a> {
    /// Decodes one message. `charset` is that of the connection.
    pub fn decode(bytes: &'a [u8], charset: Charset) -> Result<Self, DecodeError> {
        let mut reader = Reader(bytes);
        Self::body(reader.u8("message type")?, reader, charset)
    }

    /// Decodes a message inside a chunk, and returns also its subtransaction, if the message names one.
    pub fn decode_streamed(bytes: &'a [u8], charset: Charset) -> Result<(Self, Option<Xid>), DecodeError> {
        let mut reader = Reader(bytes);
        let kind = reader.u8("message type")?;
        let subxid = b"RYIUDTM".contains(&kind).then(|| reader.u32("transaction")).transpose()?;
        Ok((Self::body(kind, reader, charset)?, subxid))
    }

    fn body(kind: u8, mut reader: Reader<'a>, charset: Charset) -> Result<Self, DecodeError> {
        Ok(match kind {
            b'B' => Self::Begin {
                commit: reader.lsn("commit LSN")?,
                committed_at: reader.i64("commit time")?,
                xid: reader.u32("transaction")?,
            },
            b'C' => {
                reader.take(9, "commit LSN")?;
                Self::Commit { end: reader.lsn("end LSN")? }
            }
            b'R' => Self::Relation(relation(&mut reader, charset)?),
            b'Y' => {
                let (oid, schema) = (reader.u32("type OID")?, reader.string("type's schema")?);
                // The source sends `pg_catalog` as an empty string.
                Self::Type { oid, built_in_name: schema.is_empty().then_some(reader.string("type name")?) }
            }
            b'I' | b'U' | b'D' => row(&mut reader, kind)?,
            b'T' => {
                let (count, options) = (reader.u32("table count")?, reader.u8("truncate options")?);
                let relations = (0..count).map(|_| reader.u32("table OID")).collect::<Result<_, _>>()?;
                Self::Truncate { relations, restart_identity: options & 2 != 0 }
            }
            b'M' => {
                reader.u8("flags")?;
                let (lsn, prefix) = (reader.lsn("message LSN")?, reader.string("message prefix")?);
                Self::Logical { lsn, prefix, content: reader.counted("message content")? }
            }
            b'O' => Self::Origin,
            b'S' => {
                Self::StreamStart { xid: reader.u32("transaction")?, is_first: reader.u8("first flag")? != 0 }
            }
            b'E' => Self::StreamStop,
            b'c' => {
                let xid = reader.u32("transaction")?;
                reader.u8("flags")?;
                let (at, end) = (reader.lsn("commit LSN")?, reader.lsn("end LSN")?);
                Self::StreamCommit(CommitInfo { xid, at, end, time: reader.i64("commit time")? })
            }
            b'A' => {
                Self::StreamAbort { xid: reader.u32("transaction")?, subxid: reader.u32("subtransaction")? }
            }
            b'b' => Self::BeginPrepare(info(&mut reader, 0)?),
            b'P' | b'p' => {
                Self::Prepare { info: info(&mut reader, 1)?, gid: reader.string("transaction name")? }
            }
            b'K' => Self::CommitPrepared(info(&mut reader, 1)?),
            b'r' => {
                reader.take(9, "prepare LSN")?;
                let end = reader.lsn("end LSN")?;
                reader.i64("prepare time")?;
                let (time, xid) = (reader.i64("rollback time")?, reader.u32("transaction")?);
                Self::RollbackPrepared(CommitInfo { xid, at: Lsn(end.0.saturating_sub(1)), end, time })
            }
            other => return Err(DecodeError::Unexpected("message type", other)),
        })
    }
}

/// Reads the fields that the two-phase messages have in common.
fn info(reader: &mut Reader<'_>, flag_bytes: usize) -> Result<CommitInfo, DecodeError> {
    reader.take(flag_bytes, "flags")?;
    let (at, end) = (reader.lsn("record's LSN")?, reader.lsn("end LSN")?);
    Ok(CommitInfo { at, end, time: reader.i64("time")?, xid: reader.u32("transaction")? })
}

fn row<'a>(reader: &mut Reader<'a>, kind: u8) -> Result<Message<'a>, DecodeError> {
    let relation = reader.u32("table OID")?;
    let (old, new) = match (kind, reader.u8("tuple tag")?) {
        (b'I' | b'U', b'N') => (None, Some(RawTuple::decode(reader)?)),
        (b'D', b'K' | b'O') => (Some(RawTuple::decode(reader)?), None),
        (b'U', b'K' | b'O') => match (RawTuple::decode(reader)?, reader.u8("tuple tag")?) {
            (old, b'N') => (Some(old), Some(RawTuple::decode(reader)?)),
            (_, tag) => return Err(DecodeError::Unexpected("tuple tag", tag)),
        },
        (_, tag) => return Err(DecodeError::Unexpected("tuple tag", tag)),
    };
    Ok(Message::Row { relation, old, new, insert: kind == b'I' })
}

fn relation(reader: &mut Reader<'_>, charset: Charset) -> Result<Relation, DecodeError> {
    let oid = reader.u32("table OID")?;
    let (schema, table) = (reader.string("schema")?, reader.string("table name")?);
    let name = TableName::new(charset.decode(schema), charset.decode(table));
    let identity = if reader.u8("replica identity")? == b'f' { Identity::Full } else { Identity::Key };
    let count = reader.u16("column count")?;
    let column = |_| {
        Ok(RelationColumn {
            key: reader.u8("column flags")? & 1 != 0,
            name: charset.decode(reader.string("column name")?),
            type_oid: reader.u32("column type")?,
            typmod: reader.u32("column type modifier")? as i32,
        })
    };
    Ok(Relation { oid, name, identity, columns: (0..count).map(column).collect::<Result<_, _>>()? })
}
