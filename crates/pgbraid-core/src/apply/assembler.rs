//! Turns messages into changes that are bound to their tables.
//!
//! A layout is bound at its first change, not when it is announced: a partition published through
//! its root is announced and never used, and a table's changes before its start LSN are already in
//! its copy. A change keeps the binding that it was parsed with.

use std::sync::Arc;

use bytes::BytesMut;
use hashbrown::HashMap;

use super::change::{Change, Effect, Row, Skipped, Truncate, describe_key, operation};
use crate::protocol::{Cell, DecodeError, Format, Message, RawTuple, Relation, Xid};
use crate::relation::{
    Coverage, Locator, Policy, SchemaMismatch, SourceDetails, SourceTable, Table, TargetTable, bind, types,
};
use crate::text::{Charset, TableName};
use crate::{Lsn, Problem};

/// The schema of pgbraid's own state. It is never replicated, even if a publication holds it.
pub const STATE_SCHEMA: &str = "pgbraid";
/// The prefix of the logical messages that ask for progress to be written at once.
pub const MARKER_PREFIX: &str = "pgbraid";
/// How many conflicts and skipped changes the target remembers for a subscription.
pub const MAX_RECORDED: usize = 10_000;

/// What the two catalogs say about a table of the stream.
#[derive(Debug, Default)]
pub struct Description {
    /// Its table on the target, if there is one.
    pub target: Option<TargetTable>,
    /// What the source's catalog adds to the layout.
    pub details: SourceDetails,
    /// Its newest name on the source.
    pub name: TableName,
}

/// A question to a server, about something that the stream does not say.
#[derive(Debug, Clone)]
pub enum Lookup {
    /// Describe the table as it was at some time after `commit`, or as it is now if there is no commit yet.
    Relation { relation: Arc<Relation>, commit: Option<Lsn> },
    /// Find those of these subtransactions that the source has rolled back.
    RolledBack(Vec<Xid>),
}

/// Why a message was not taken.
#[derive(Debug)]
pub(super) enum NotTaken {
    /// The message has to be given again when the lookup is answered.
    Needs(Lookup),
    Stop(DecodeStop),
}

impl<T: Into<DecodeStop>> From<T> for NotTaken {
    fn from(cause: T) -> Self {
        Self::Stop(cause.into())
    }
}

/// What the stream does with a source table.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableFilter {
    /// Applies the transactions that commit at or after `start`.
    Applied {
        /// The position of the snapshot that the table was copied under.
        start: Lsn,
        /// How many of its changes are published.
        coverage: Coverage,
    },
    /// Passes over its changes.
    Ignored,
    /// Ends the stream at its first change, because the target cannot take the table.
    Unfit,
}

/// What an assembler works with.
#[derive(Debug, Clone)]
pub struct DecodeOptions {
    /// The format that the stream was asked for.
    pub format: Format,
    /// The encoding of names.
    pub charset: Charset,
    /// The user's choices.
    pub policy: Policy,
    /// The known tables, by their OID on the source.
    pub tables: HashMap<u32, TableFilter>,
    /// A change to any other table ends the stream if it commits at or after this. An earlier one
    /// is passed over: its table has left the publications since, or has yet to be copied.
    pub surveyed: Lsn,
    /// The commit LSN of a transaction to record and not apply. It needs text format.
    pub skip: Option<Lsn>,
}

/// Why the current transaction cannot be assembled.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DecodeStop {
    /// It changes a table that is not a member: a new one, or one that is [`TableFilter::Unfit`].
    NewTable(Arc<Relation>),
    /// A table's types need text format.
    NeedsText(TableName),
    /// A table does not fit the target.
    SchemaMismatch(Arc<Relation>, SchemaMismatch),
    /// The source left out something that the change cannot be applied without.
    Incomplete(Problem),

    /// The stream breaks the protocol.
    Malformed(DecodeError),
}

impl From<DecodeError> for DecodeStop {
    fn from(error: DecodeError) -> Self {
        Self::Malformed(error)
    }
}

/// The transaction that a change belongs to.
#[derive(Debug, Default)]
pub struct XactScope {
    /// Where its commit record starts. That is not known for one that is still running.
    pub commit: Option<Lsn>,
    /// When it committed, in microseconds since 2000, if that is known.
    pub time: i64,
    /// If it commits before this, some of its changes are in a table's copy already.
    pub floor: Lsn,
    /// Whether someone is waiting for progress to pass it.
    pub is_marked: bool,
    recorded: usize,
}

impl XactScope {
    /// A transaction whose commit record starts here.
    pub fn committed(commit: Lsn) -> Self {
        Self { commit: Some(commit), ..Self::default() }
    }

    /// The same with its commit time.
    pub fn at(self, time: i64) -> Self {
        Self { time, ..self }
    }
}

#[derive(Debug)]
struct Known {
    relation: Arc<Relation>,
    membership: Option<TableFilter>,
    bound: Option<Arc<Table>>,
}

/// The state of one stream.
#[derive(Debug)]
pub struct Assembler {
    options: DecodeOptions,
    relations: HashMap<u32, Known>,
    domains: HashMap<u32, u32>,
    /// The source table last bound to each target table.
    bound_to: HashMap<u32, u32>,
    bindings: u32,
    /// The answers to the lookups for the current message, by the source table's OID. A TRUNCATE can need several.
    descriptions: HashMap<u32, Description>,
    /// A target table was bound again, so changes under the two layouts must not be mixed.
    rebound: bool,
    block: BytesMut,
}

impl Assembler {
    /// An assembler at the start of a stream.
    pub fn new(options: DecodeOptions) -> Self {
        let (relations, domains, bound_to, descriptions) = Default::default();
        Self {
            options,
            relations,
            domains,
            bound_to,
            descriptions,
            bindings: 0,
            rebound: false,
            block: BytesMut::new(),
        }
    }

    /// What it works with.
    pub fn options(&self) -> &DecodeOptions {
        &self.options
    }

    pub fn add_description(&mut self, oid: u32, description: Description) {
        self.descriptions.insert(oid, description);
    }

    pub fn forget_descriptions(&mut self) {
        self.descriptions.clear();
    }

    /// Has the source table's next change bind it again. Returns the OID of the target table that it was bound to.
    pub fn invalidate(&mut self, oid: u32) -> Option<u32> {
        self.descriptions.remove(&oid);
        self.relations.get_mut(&oid)?.bound = None;
        self.bound_to.iter().find(|(_, source)| **source == oid).map(|(target, _)| *target)
    }

    /// Takes a message that is not the start or end of a transaction, and returns its change if it has one.
    ///
    /// Without a scope only layouts are taken in.
    pub(super) fn feed(
        &mut self,
        message: Message<'_>,
        scope: Option<&mut XactScope>,
    ) -> Result<Option<Change>, NotTaken> {
        let time = scope.as_ref().map_or(0, |scope| scope.time);
        let (effect, commit) = match (message, scope) {
            (Message::Row { relation, old, new, insert }, Some(scope)) => {
                (self.row(relation, old, new, insert, scope)?, scope.commit)
            }
            (Message::Truncate { relations, restart_identity }, Some(scope)) => {
                (self.truncate(&relations, restart_identity, scope)?, scope.commit)
            }
            (Message::Logical { prefix }, Some(scope)) => {
                scope.is_marked |= prefix == MARKER_PREFIX.as_bytes();
                return Ok(None);
            }
            (Message::Relation(relation), _) => {
                self.announce(relation);
                return Ok(None);
            }
            (Message::Type { oid, built_in_name }, _) => {
                self.domains.extend(built_in_name.and_then(types::binary_type_named).map(|base| (oid, base)));
                return Ok(None);
            }
            _ => return Ok(None),
        };
        Ok(effect.map(|effect| {
            // A running transaction's changes go to the spool, which finds its own barriers.
            let is_rebound = commit.is_some() && std::mem::take(&mut self.rebound);
            Change {
                commit: commit.unwrap_or_default(),
                time,
                barrier: is_rebound || effect.is_barrier(),
                effect,
            }
        }))
    }

    /// Passes on changes from the spool as the next ones for the backlog.
    ///
    /// If a table has been bound again, their bindings may be older or newer than their neighbours'.
    pub(crate) fn fence_layouts(&mut self, changes: Vec<Change>, mut each: impl FnMut(Change)) {
        let is_current = |table: &Table| {
            let bound = self.bound_to.get(&table.oid).and_then(|oid| self.relations[oid].bound.as_ref());
            bound.is_some_and(|bound| bound.id == table.id)
        };
        let is_stale = changes
            .iter()
            .any(|change| matches!(&change.effect, Effect::Row(table, _) if !is_current(table)));
        for (index, mut change) in changes.into_iter().enumerate() {
            change.barrier |= index == 0 && (std::mem::replace(&mut self.rebound, is_stale) || is_stale);
            each(change);
        }
    }

    /// The source repeats a layout after every VACUUM or ANALYZE; only a different one matters.
    fn announce(&mut self, relation: Relation) {
        if self.relations.get(&relation.oid).is_none_or(|known| *known.relation != relation) {
            let membership = match relation.name.schema.as_str() {
                STATE_SCHEMA => Some(TableFilter::Ignored),
                _ => self.options.tables.get(&relation.oid).copied(),
            };
            self.relations
                .insert(relation.oid, Known { relation: Arc::new(relation), membership, bound: None });
        }
    }

    /// The table, if the transaction's changes to it are wanted.
    fn wanted(&self, oid: u32, scope: &mut XactScope) -> Result<Option<&Known>, DecodeStop> {
        let known =
            self.relations.get(&oid).ok_or(DecodeError::Inconsistent("a change precedes its layout"))?;
        match known.membership {
            Some(TableFilter::Applied { start, .. }) => {
                scope.floor = scope.floor.max(start);
                Ok(scope.commit.is_none_or(|commit| commit >= start).then_some(known))
            }
            Some(TableFilter::Ignored) => Ok(None),
            None if scope.commit.is_some_and(|commit| commit < self.options.surveyed) => Ok(None),
            None | Some(TableFilter::Unfit) if self.skips(scope) => Ok(Some(known)),
            None | Some(TableFilter::Unfit) => Err(DecodeStop::NewTable(Arc::clone(&known.relation))),
        }
    }

    fn skips(&self, scope: &XactScope) -> bool {
        self.options.skip.is_some() && self.options.skip == scope.commit
    }

    fn bind(&mut self, oid: u32, scope: &XactScope) -> Result<Arc<Table>, NotTaken> {
        let Known { relation, membership, bound } = &self.relations[&oid];
        if let Some(table) = bound {
            return Ok(Arc::clone(table));
        }
        let Some(Description { target, details, name }) = self.descriptions.get(&oid) else {
            return Err(NotTaken::Needs(Lookup::Relation {
                relation: Arc::clone(relation),
                commit: scope.commit,
            }));
        };
        let origin = SourceTable {
            relation,
            base_type: &|oid| self.domains.get(&oid).copied().unwrap_or(oid),
            details,
            name,
            coverage: if let Some(TableFilter::Applied { coverage, .. }) = membership {
                *coverage
            } else {
                Coverage::Whole
            },
        };
        self.bindings += 1;
        let mut table = bind(self.bindings, &origin, target.as_ref(), self.options.policy)
            .map_err(|mismatch| DecodeStop::SchemaMismatch(Arc::clone(relation), mismatch))?;
        if (table.format, self.options.format) == (Format::Text, Format::Binary) {
            return Err(DecodeStop::NeedsText(table.name).into());
        }
        table.format = self.options.format;
        let table = Arc::new(table);
        if let Some(previous) = self.bound_to.insert(table.oid, oid) {
            self.rebound = true;
            self.relations.entry(previous).and_modify(|known| known.bound = None);
        }
        self.relations.entry(oid).and_modify(|known| known.bound = Some(Arc::clone(&table)));
        Ok(table)
    }

    fn row(
        &mut self,
        oid: u32,
        old: Option<RawTuple<'_>>,
        new: Option<RawTuple<'_>>,
        insert: bool,
        scope: &mut XactScope,
    ) -> Result<Option<Effect>, NotTaken> {
        let Some(Known { relation, bound, .. }) = self.wanted(oid, scope)? else { return Ok(None) };
        if old.iter().chain(&new).any(|tuple| tuple.width != relation.columns.len()) {
            return Err(DecodeError::Inconsistent("a row does not have its table's number of columns").into());
        }
        if self.skips(scope) {
            let keyless = !relation.columns.iter().any(|column| column.key);
            let cells =
                relation.columns.iter().zip(old.or(new).iter().flat_map(RawTuple::cells).collect::<Vec<_>>());
            let key =
                cells.filter(|(column, _)| keyless || column.key).map(|(column, cell)| (&*column.name, cell));
            let (name, key) = (relation.name.clone(), describe_key(key, self.options.charset));
            return Ok(skipped(scope, name, operation(insert, new.is_some()), key));
        }
        let table = match bound {
            Some(table) => Arc::clone(table),
            None => self.bind(oid, scope)?,
        };
        if !insert && (table.locator == Locator::Nothing || (table.full && old.is_none())) {
            return Err(DecodeStop::Incomplete(lacks_old_row(&table)).into());
        }
        let partial = new.is_some_and(|new| new.partial);
        let (old, mut new) =
            (old.map(|old| old.keep(&mut self.block)), new.map(|new| new.keep(&mut self.block)));
        if let (true, Some(new)) = (partial, &mut new) {
            if insert || (table.stamps.is_some() && !table.full) {
                return Err(DecodeStop::Incomplete(lacks_value(&table)).into());
            }
            // In a group the target's row may be another node's, so the winner brings every value.
            let is_needed = |at| table.stamps.is_some() || table.is_key(at);
            if new.cells().enumerate().any(|(at, cell)| cell == Cell::Unchanged && is_needed(at)) {
                let old = old.as_ref().ok_or_else(|| DecodeStop::Incomplete(lacks_old_row(&table)))?;
                *new = new.filled_from(old, table.format, is_needed);
            }
        }
        let old = if insert { None } else { old.or_else(|| new.clone()) };
        Ok(Some(Effect::Row(table, Row { old, new })))
    }

    fn truncate(
        &mut self,
        oids: &[u32],
        restart_identity: bool,
        scope: &mut XactScope,
    ) -> Result<Option<Effect>, NotTaken> {
        let (mut tables, mut names) = (Vec::new(), Vec::new());
        for &oid in oids {
            let Some(known) = self.wanted(oid, scope)? else { continue };
            names.push(known.relation.name.clone());
            if !self.skips(scope) {
                tables.push(self.bind(oid, scope)?);
            }
        }
        Ok(match names.first() {
            None => None,
            Some(first) if self.skips(scope) => {
                skipped(scope, first.clone(), "truncate", crate::text::list(&names))
            }
            Some(_) if self.options.policy.merges => {
                return Err(DecodeStop::Incomplete(cannot_merge(&names)).into());
            }
            Some(_) if self.options.policy.append => {
                return Err(DecodeStop::Incomplete(shares_tables(&names)).into());
            }
            Some(_) => Some(Effect::Truncate(Arc::new(Truncate { tables, restart_identity }))),
        })
    }
}

fn skipped(scope: &mut XactScope, table: TableName, operation: &'static str, key: String) -> Option<Effect> {
    scope.recorded += 1;
    (scope.recorded <= MAX_RECORDED).then(|| Effect::Skipped(Arc::new(Skipped { table, operation, key })))
}

fn lacks_old_row(table: &Table) -> Problem {
    Problem::new(format!(
        "cannot apply changes to {}: the source did not say which row it changed",
        table.name
    ))
    .detail(
        "This happens when a partition's replica identity differs from that of the table it is published as.",
    )
    .hint("Give the table and all its partitions the same replica identity on the source.")
}

fn shares_tables(names: &[TableName]) -> Problem {
    Problem::new(format!(
        "cannot truncate {}: the subscription was made with --append",
        crate::text::list(names)
    ))
    .detail("The target's rows may come from other sources too, and TRUNCATE does not say which it removed.")
    .hint("Delete this source's rows on the target, and skip the transaction.")
    .hint("If it also wrote rows, then run pgbraid resync --append for its tables.")
}

fn cannot_merge(names: &[TableName]) -> Problem {
    Problem::new(format!(
        "cannot truncate {}: the nodes of a group would not converge",
        crate::text::list(names)
    ))
    .detail("TRUNCATE does not say which rows it removed. The trigger that refuses it was switched off.")
    .hint("Delete the table's rows on this node, and skip the transaction.")
}

fn lacks_value(table: &Table) -> Problem {
    Problem::new(format!(
        "cannot apply changes to {}: the source left a large value out of a new row",
        table.name
    ))
    .detail("This happens when an update leaves a TOASTed column unchanged, in a group or as it enters a row filter.")
    .hint("To have such values sent from now on, run this on the source:")
    .run(format!("ALTER TABLE {} REPLICA IDENTITY FULL;", table.name))
}
