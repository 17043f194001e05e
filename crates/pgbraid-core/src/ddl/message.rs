//! The message that the source's trigger sends for a command: a seal, and then JSON.

use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::text::TableName;

/// The prefix of these logical messages.
pub const MESSAGE_PREFIX: &str = "pgbraid ddl";
const SEAL_BYTES: usize = 32;

/// The secret with which the source seals its messages.
#[derive(Clone, PartialEq, Eq, Deserialize)]
pub struct Key {
    pub inner: Vec<u8>,
    pub outer: Vec<u8>,
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key")
    }
}

impl Key {
    pub fn seal(&self, body: &[u8]) -> [u8; SEAL_BYTES] {
        let inner = Sha256::new_with_prefix(&self.inner).chain_update(body).finalize();
        Sha256::new_with_prefix(&self.outer).chain_update(inner).finalize().into()
    }

    /// The body of a message, if it has the right seal.
    pub(super) fn open<'a>(&self, content: &'a [u8]) -> Option<&'a [u8]> {
        let (seal, body) = content.split_first_chunk()?;
        (self.seal(body) == *seal && body.starts_with(b"{")).then_some(body)
    }

    /// A number that tells this key from others, and does not give it away.
    pub fn fingerprint(&self) -> i64 {
        self.seal(b"fingerprint").first_chunk().copied().map_or(0, i64::from_be_bytes)
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct Message {
    /// The top-level transaction, with its epoch. A message that was copied into another transaction does not count.
    pub xid: u64,
    pub tag: String,
    /// The command's number among those of its text that start with the same word.
    pub number: usize,
    pub caller: Caller,
    pub session_role: String,
    pub is_superuser: bool,
    /// Whether a function has run the command. `text` is then its context, and otherwise the client's string.
    pub is_nested: bool,
    /// It is left out if it is the same as in the transaction's last message of this kind.
    pub text: Option<String>,
    pub bodies: Vec<String>,
    pub facts: Option<Facts>,
    /// The error that has kept the trigger from reading the facts.
    pub failure: Option<String>,
    pub contents: BTreeMap<u32, Contents>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Caller {
    pub role: String,
    pub settings: BTreeMap<String, String>,
}

#[derive(Debug, Default, Deserialize)]
pub(super) struct Facts {
    pub tables: Vec<TableFacts>,
    pub involved: Vec<u32>,
    pub types: Vec<String>,
    pub dropped: Dropped,
    pub identities: Vec<(TableName, IdentityChange)>,
    /// The name of the index that `CREATE INDEX` has made.
    pub index: Option<String>,
    /// The temporary relations that hide any others of their names.
    pub temporary: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Dropped {
    /// The lasting objects that the command names, as SQL.
    pub named: Vec<String>,
    /// Those, and all that went with them.
    pub all: Vec<String>,
    pub tables: Vec<u32>,
}

/// A table as the command has left it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct TableFacts {
    pub oid: u32,
    pub name: TableName,
    pub is_partitioned: bool,
    pub is_logged: bool,
    pub is_created: bool,
    /// The bits of `pg_event_trigger_table_rewrite_reason()`, if the command has rewritten the table.
    pub rewrite_reason: Option<u32>,
    /// `relfilenode`, and the OID of the TOAST table.
    pub file: (u32, u32),
    pub bound: Option<String>,
    pub options: Vec<String>,
    pub access_method: Option<String>,
    pub columns: Vec<ColumnFacts>,
}

impl TableFacts {
    /// Whether the source sends the table's changes.
    pub fn is_published(&self) -> bool {
        self.is_logged && !self.is_partitioned
    }

    pub fn column(&self, name: &str) -> Option<&ColumnFacts> {
        self.columns.iter().find(|column| column.name == name)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct ColumnFacts {
    pub number: i16,
    pub name: String,
    /// The `xmin` of its catalog row.
    pub version: u32,
    /// Whether the command's transaction may have added or altered it. Only then is its default given.
    pub is_recent: bool,
    pub type_oid: u32,
    /// This, the collation and the default are SQL.
    pub type_name: String,
    pub collation: Option<String>,
    pub default: Option<String>,
    pub is_generated: bool,
    /// `attmissingval`: the value in the rows that are older than the column.
    pub missing: Option<String>,
}

/// The rows of a table that the command has rewritten or filled.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Contents {
    pub count: u64,
    /// The stored columns of each row. It is `None` for a table that is too large.
    pub rows: Option<Vec<CopyLine>>,
}

/// A row in the text format of COPY, with its line break.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(from = "Vec<Option<String>>")]
pub struct CopyLine(pub Box<str>);

impl From<Vec<Option<String>>> for CopyLine {
    fn from(values: Vec<Option<String>>) -> Self {
        let escape = |value: String| {
            value.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r").replace('\t', "\\t")
        };
        let fields: Vec<String> =
            values.into_iter().map(|value| value.map_or_else(|| "\\N".into(), escape)).collect();
        Self((fields.join("\t") + "\n").into())
    }
}

/// What the event trigger has done to a table, so that it can be updated without a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum IdentityChange {
    Full,
    Default,
    /// The user has chosen an identity, which is not to be put back.
    Chosen,
}
