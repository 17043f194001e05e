//! Makes a command for the target from each message that has the right seal.

use std::collections::{BTreeMap, BTreeSet};

use super::lexer::{Kind, Lexer, Token, find};
use super::message::{Contents, IdentityChange, Key, Message, TableFacts};
use super::refill::computes_same_rows;
use super::rewrite::{self, Statements};
use super::script::Script;
use crate::protocol::Xid;
use crate::text::{Charset, TableName};
use crate::{Lsn, Problem};

/// A command of the source's, ready to run on the target. Tables go by their OID on the source.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Ddl {
    /// The LSN of its message, by which the user can skip it.
    pub lsn: Lsn,
    pub xid: u64,
    pub tag: String,
    pub role: String,
    pub is_superuser: bool,
    pub settings: BTreeMap<String, String>,
    /// The statement for messages, without any password.
    pub shown: String,
    /// The identifiers in the statement. Any of them may be a role.
    pub names: Vec<String>,
    /// What to run, or why the command cannot be followed.
    pub statements: Result<Statements, String>,
    /// The tables that it has created or altered.
    pub tables: Vec<TableFacts>,
    /// The tables whose rows it may have checked, as for a unique index.
    pub involved: Vec<u32>,
    pub dropped: Vec<u32>,
    /// Every object that it has dropped, as `pg_identify_object` names it but without quotes.
    dropped_names: BTreeSet<String>,
    /// If it fills a materialized view, the statement that leaves the view unpopulated.
    pub without_data: Option<String>,
    /// Whether it makes a trigger fire for replicated rows.
    pub enables_for_replicas: bool,
    pub contents: BTreeMap<u32, Contents>,
    /// Whether its rewrite gives the same rows on any server.
    pub computes_same_rows: bool,
    pub identities: Vec<(TableName, IdentityChange)>,
    pub type_change: Option<TypeChange>,
    /// The length of its message.
    pub bytes: usize,
}

impl Ddl {
    /// Whether it has dropped this object on the source. Versions differ in which names they quote.
    pub fn has_dropped(&self, identity: &str) -> bool {
        self.dropped_names.contains(&identity.replace('"', ""))
    }

    /// Whether any role with the privileges for it gets the same result: it makes nothing that the role would own, and
    /// runs no code as that role.
    pub fn ignores_role(&self) -> bool {
        matches!(&*self.tag, "GRANT" | "REVOKE" | "COMMENT" | "CREATE INDEX") || self.tag.starts_with("DROP ")
    }
}

/// A change of a type that alters how its values are written, and that does not wait for writers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TypeChange {
    /// A label of the enum with this name, as SQL, was renamed.
    Label(String),
    Attributes,
}

#[derive(Debug, Clone)]
pub struct Reader {
    key: Key,
    /// The commands that commit before this are not followed.
    since: Lsn,
    /// The last query string and the last context, each with its transaction.
    scripts: [Option<(u64, Script)>; 2],
}

impl Reader {
    pub fn new(key: Key, since: Lsn) -> Self {
        Self { key, since, scripts: [None, None] }
    }

    pub fn is_sealed(&self, content: &[u8]) -> bool {
        self.key.open(content).is_some()
    }

    /// Reads the message at `lsn`, from the transaction `xid` that commits at `commit`. Returns `None` for a forged
    /// message, and for a command that has nothing for the target.
    pub fn read(
        &mut self,
        content: &[u8],
        lsn: Lsn,
        xid: Xid,
        commit: Lsn,
        charset: Charset,
    ) -> Result<Option<Ddl>, Problem> {
        let Some(body) = self.key.open(content).filter(|_| commit >= self.since) else { return Ok(None) };
        let message: Message = serde_json::from_str(&charset.decode(body)).map_err(|error| {
            Problem::new(format!("cannot read the message of a schema change: {error}")).hint(
                "Another version of pgbraid may have installed the source's event triggers. Use that version.",
            )
        })?;
        if message.xid as Xid != xid {
            return Ok(None);
        }
        let Message { xid, tag, caller, is_superuser, contents, .. } = message;
        let lexer = Lexer {
            has_escapes: caller.settings.get("standard_conforming_strings").is_some_and(|it| it == "off"),
        };
        let script = &mut self.scripts[usize::from(message.is_nested)];
        match &message.text {
            Some(context) if message.is_nested => {
                *script = Some((xid, Script::of_context(context, &message.bodies, lexer)))
            }
            Some(query) => *script = Some((xid, Script::of_query(query, lexer))),
            None => drop(script.take_if(|(earlier, _)| *earlier != xid)),
        }
        let found = script
            .as_ref()
            .map_or(Err("the source has not sent its text"), |(_, it)| it.command(&tag, message.number));
        let text = found.unwrap_or(&tag);
        let tokens: Vec<Token<'_>> = lexer.tokens(text).collect();
        let has = |phrase| find(&tokens, phrase).is_some();

        let mut facts = message.facts.unwrap_or_default();
        let statements = match (message.failure, found) {
            (Some(failure), _) => Err(format!("the source's trigger has failed: {failure}")),
            _ if matches!(&*tag, "CREATE TABLE AS" | "SELECT INTO") => Ok(rewrite::creation(&facts.tables)),
            (_, Ok(text)) => rewrite::statements(&tag, text, &tokens, &facts, &message.session_role),
            (_, Err(cause)) => Err(cause.into()),
        };
        if statements == Ok(Statements::default()) {
            return Ok(None);
        }
        // These commands leave the other partitions and the enum's tables alone, so their copies can go on.
        if has("ATTACH PARTITION") || has("DETACH PARTITION") {
            facts.involved.clear();
        } else if tag == "ALTER TYPE" && has("ADD VALUE") {
            facts.tables.clear();
        }
        let type_change = match facts.types.pop() {
            Some(name) if has("RENAME VALUE") => Some(TypeChange::Label(name)),
            Some(_) if has("ADD ATTRIBUTE") || has("DROP ATTRIBUTE") => Some(TypeChange::Attributes),
            _ => None,
        };
        let original = statements.as_ref().ok().and_then(|it| it.original.as_deref());
        Ok(Some(Ddl {
            without_data: original.and_then(|sql| rewrite::without_data(&tag, sql, lexer)),
            dropped_names: facts.dropped.all.iter().map(|name| name.replace('"', "")).collect(),
            enables_for_replicas: has("ENABLE ALWAYS TRIGGER"),
            lsn,
            xid,
            role: caller.role,
            is_superuser,
            settings: caller.settings,
            shown: without_passwords(text, &tokens),
            names: tokens.iter().filter_map(Token::name).chain([message.session_role]).collect(),
            statements,
            computes_same_rows: computes_same_rows(&tokens, &facts.tables),
            type_change: type_change.filter(|_| !facts.tables.is_empty()),
            tables: facts.tables,
            involved: facts.involved,
            dropped: facts.dropped.tables,
            contents,
            identities: facts.identities,
            bytes: content.len(),
            tag,
        }))
    }
}

fn without_passwords(text: &str, tokens: &[Token<'_>]) -> String {
    let is_secret = |pair: &&[Token<'_>]| {
        pair[1].kind == Kind::String
            && pair[0].name().is_some_and(|name| name.contains("password") || name.contains("secret"))
    };
    let hidden =
        tokens.windows(2).filter(is_secret).map(|pair| (pair[1].start..pair[1].end(), "'...'".to_owned()));
    rewrite::replace(text, hidden.collect())
}
