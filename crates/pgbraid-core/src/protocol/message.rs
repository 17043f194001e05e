//! The messages of `pgoutput`.

use super::reader::{DecodeError, Reader};
use super::tuple::RawTuple;
use crate::Lsn;
use crate::text::{Charset, TableName};

/// How the source identifies the rows of a table.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
pub enum Identity {
    /// By the columns marked as key. With none marked, only inserts arrive.
    Key,
    /// By the whole old row.
    Full,
}

/// A source column.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
pub struct RelationColumn {
    /// Its name.
    pub name: String,
    /// Whether it is part of the replica identity.
    pub key: bool,
    /// Its type on the source.
    pub type_oid: u32,
    /// Its length or precision, or -1.
    pub typmod: i32,
}

/// The layout of a source table's rows.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize)]
pub struct Relation {
    /// The table's OID on the source.
    pub oid: u32,
    /// Its name on both sides.
    pub name: TableName,
    /// How its rows are identified.
    pub identity: Identity,
    /// The published columns, in the order of a tuple.
    pub columns: Vec<RelationColumn>,
}

/// A transaction's or sub-transaction's number on the source.
pub type Xid = u32;

/// The WAL record that commits, prepares or finishes a transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CommitInfo {
    /// The transaction.
    pub xid: Xid,
    /// Where the record starts.
    pub at: Lsn,
    /// Where it ends.
    pub end: Lsn,
    /// When it was written, in microseconds since 2000.
    pub time: i64,
}

/// One message.
#[derive(Debug, PartialEq, Eq)]
pub enum Message<'a> {
    /// A committed transaction starts.
    Begin {
        /// Where its commit record starts.
        commit: Lsn,
        /// When it committed, in microseconds since 2000.
        committed_at: i64,
    },
    /// The transaction is complete.
    Commit {
        /// Where its commit record ends: the position to restart from.
        end: Lsn,
    },
    /// The layout for this table's changes from now on.
    Relation(Relation),
    /// A type that is not built in. For a domain, the name is that of its base type.
    Type {
        /// The type on the source.
        oid: u32,
        /// The name, if it is in `pg_catalog`.
        built_in_name: Option<&'a [u8]>,
    },
    /// An insert, update or delete.
    Row {
        /// The table's OID on the source.
        relation: u32,
        /// The old key or row. An update sends it only if the key may have changed, or under FULL.
        old: Option<RawTuple<'a>>,
        /// The new row, unless it is a delete.
        new: Option<RawTuple<'a>>,
        /// Whether it is an insert.
        insert: bool,
    },
    /// Tables emptied by one statement.
    Truncate {
        /// Their OIDs on the source.
        relations: Vec<u32>,
        /// Whether their sequences were restarted.
        restart_identity: bool,
    },
    /// The output of `pg_logical_emit_message`.
    Logical {
        /// The prefix given to it.
        prefix: &'a [u8],
    },
    /// The transaction was itself replicated from elsewhere.
    Origin,
    /// A chunk of a transaction that is still running starts. Its messages carry an [`Xid`].
    StreamStart {
        /// The transaction.
        xid: Xid,
        /// Whether it is the first chunk.
        is_first: bool,
    },
    /// The chunk is complete.
    StreamStop,
    /// A streamed transaction committed.
    StreamCommit(CommitInfo),
    /// A streamed transaction was rolled back, or one of its sub-transactions.
    StreamAbort {
        /// The transaction.
        xid: Xid,
        /// The part that was rolled back; `xid` for the whole.
        subxid: Xid,
    },
    /// A prepared transaction starts.
    BeginPrepare(CommitInfo),
    /// A transaction is complete and prepared, streamed or not.
    Prepare {
        /// Its record.
        info: CommitInfo,
        /// Its name on the source.
        gid: &'a [u8],
    },
    /// A prepared transaction committed.
    CommitPrepared(CommitInfo),
    /// A prepared transaction was rolled back. The source omits the record's start, so its last byte stands in.
    RollbackPrepared(CommitInfo),
}

impl<'a> Message<'a> {
    /// Decodes one message. `charset` is that of the connection.
    pub fn decode(bytes: &'a [u8], charset: Charset) -> Result<Self, DecodeError> {
        let mut reader = Reader(bytes);
        Self::body(reader.u8("message type")?, reader, charset)
    }

    /// Decodes a message inside a chunk, and the sub-transaction that it belongs to if it names one.
    pub fn decode_streamed(bytes: &'a [u8], charset: Charset) -> Result<(Self, Option<Xid>), DecodeError> {
        let mut reader = Reader(bytes);
        let kind = reader.u8("message type")?;
        let subxid = b"RYIUDTM".contains(&kind).then(|| reader.u32("transaction")).transpose()?;
        Ok((Self::body(kind, reader, charset)?, subxid))
    }

    fn body(kind: u8, mut reader: Reader<'a>, charset: Charset) -> Result<Self, DecodeError> {
        Ok(match kind {
            b'B' => {
                Self::Begin { commit: reader.lsn("commit LSN")?, committed_at: reader.i64("commit time")? }
            }
            b'C' => {
                reader.take(9, "commit LSN")?;
                Self::Commit { end: reader.lsn("end LSN")? }
            }
            b'R' => Self::Relation(relation(&mut reader, charset)?),
            b'Y' => {
                let (oid, schema) = (reader.u32("type OID")?, reader.string("type's schema")?);
                Self::Type {
                    oid,
                    built_in_name: Some(reader.string("type name")?).filter(|_| schema.is_empty()),
                }
            }
            b'I' | b'U' | b'D' => row(&mut reader, kind)?,
            b'T' => {
                let (count, options) = (reader.u32("table count")?, reader.u8("truncate options")?);
                let relations = (0..count).map(|_| reader.u32("table OID")).collect::<Result<_, _>>()?;
                Self::Truncate { relations, restart_identity: options & 2 != 0 }
            }
            b'M' => {
                reader.take(9, "message LSN")?;
                Self::Logical { prefix: reader.string("message prefix")? }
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
                Self::StreamAbort { xid: reader.u32("transaction")?, subxid: reader.u32("sub-transaction")? }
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

fn info(reader: &mut Reader<'_>, flags: usize) -> Result<CommitInfo, DecodeError> {
    reader.take(flags, "flags")?;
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
    let name = TableName::new(
        charset.decode(reader.string("schema")?),
        charset.decode(reader.string("table name")?),
    );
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
