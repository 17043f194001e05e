//! Turns `pgoutput` messages into changes that are bound to their target tables.
//!
//! A table is bound at its first change, and not at its Relation message, because many Relation messages need no
//! binding. A partition that is published through its root gets one and has no changes, and a table's changes before
//! its start LSN are already in its copy. A change keeps the binding that it was parsed with.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use hashbrown::{HashMap, HashSet};

use super::causal::{DEPENDENCY_PREFIX, Dependency};
use super::change::{Change, Effect, Row, Skipped, Truncate, describe_key, operation};
use crate::ddl::{self, AlteredType, current_row};
use crate::protocol::{Cell, DecodeError, Format, Message, RawTuple, Relation, Tuple, Xid};
use crate::relation::{
    Coverage, Locator, Policy, SchemaMismatch, SourceDetails, SourceTable, Table, TargetTable, Tolerance,
    bind, types,
};
use crate::text::{Charset, TableName, list, with_tables};
use crate::{Lsn, Problem};

/// The schema of pgbraid's own state. It is never replicated, even if a publication holds it.
pub const STATE_SCHEMA: &str = "pgbraid";
/// The prefix of the logical messages that ask for progress to be written at once.
pub const MARKER_PREFIX: &str = "pgbraid";
/// How many conflicts and skipped changes the target remembers for a subscription.
pub const MAX_RECORDED: usize = 10_000;

/// The most nodes in a group. Each node adds a link to every other, and each link needs about a dozen connections.
pub const MOST_NODES: usize = 16;

/// What the two catalogs say about a table of the stream.
#[derive(Debug, Default)]
pub struct Description {
    pub target: Option<TargetTable>,
    pub details: SourceDetails,
    /// The table's newest name on the source.
    pub name: TableName,
    /// Whether its changes are applied, after DDL may have changed that. `None` means that they are not.
    pub filter: Option<TableFilter>,
}

/// A question to a server, about something that the stream does not say.
#[derive(Debug, Clone)]
pub enum Lookup {
    /// Describe the table as it was at some time after `commit`, or as it is now if there is no commit yet.
    Relation { relation: Arc<Relation>, commit: Option<Lsn> },
    /// Find those of these subtransactions that the source has rolled back.
    RolledBack(Vec<Xid>),
}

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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TableFilter {
    /// Applies the transactions that commit at or after `start`, the LSN of the snapshot that the table was copied
    /// under.
    Applied { start: Lsn, coverage: Coverage },
    /// Skips the table's changes.
    Ignored,
    /// Ends the stream at the table's first change, because the target's table does not match.
    Mismatched,
}

#[derive(Debug, Clone)]
pub struct DecodeOptions {
    pub format: Format,
    pub charset: Charset,
    pub policy: Policy,
    /// The known tables, by their OID on the source.
    pub tables: HashMap<u32, TableFilter>,
    /// The tables that are going to be repaired.
    pub tolerances: HashMap<u32, Tolerance>,
    /// The known partitions of the tables that are published as their root. If this is set, a change that comes from
    /// another partition ends the stream.
    pub partitions: Option<HashSet<u32>>,
    /// The LSN at which `tables` was compared with the publications. A change to an unknown table ends the stream if it
    /// commits at or after this. An earlier change is skipped: its table has left the publications since, or has yet to
    /// be copied.
    pub refreshed_at: Lsn,
    /// The commit LSN of a transaction to record and not apply. Recording its keys needs text format.
    pub skip: Option<Lsn>,
    /// Set if the stream follows the schema.
    pub ddl: Option<ddl::Reader>,
    /// The changes of types that a transaction may have begun before. Bulk input must be off if there are any.
    pub altered_types: Vec<AlteredType>,
}

/// Why the current transaction cannot be assembled.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum DecodeStop {
    /// The transaction changes a table that is not subscribed: a new one, or one that is [`TableFilter::Mismatched`].
    NewTable(Arc<Relation>),
    /// The transaction changes a partition of the table `root` that is not among [`DecodeOptions::partitions`].
    NewPartition {
        root: u32,
        partition: u32,
    },
    /// The transaction changes the schema, and is still running or only prepared.
    UncommittedDdl,
    /// The transaction has written to this table under an earlier definition of a type.
    Outdated(u32),
    NeedsText(TableName),
    SchemaMismatch(Arc<Relation>, SchemaMismatch),
    /// The source left out something that the change cannot be applied without.
    Incomplete(Problem),
    Malformed(DecodeError),
    /// See [`Event::QueryFailed`](super::Event::QueryFailed).
    QueryFailed,
}

impl From<DecodeError> for DecodeStop {
    fn from(error: DecodeError) -> Self {
        Self::Malformed(error)
    }
}

/// The transaction that a change belongs to.
#[derive(Debug, Default)]
pub struct XactScope {
    /// Where the commit record starts. It is `None` while the transaction is still running.
    pub commit: Option<Lsn>,
    /// The commit time in microseconds since 2000, or 0 if it is not known.
    pub time: i64,
    /// The highest start LSN of the changed tables. If the commit is before it, some changes are already in a copy.
    pub floor: Lsn,
    /// Whether the transaction has a marker, which means that someone waits for the flushed LSN to pass it.
    pub is_marked: bool,
    /// In a group, what the source has applied from other nodes in this transaction.
    pub(super) dependencies: Vec<Dependency>,
    /// The transaction's ID, if it has committed.
    committed_xid: Option<Xid>,
    recorded: usize,
}

impl XactScope {
    /// The scope of a transaction that arrives whole: at its commit, or at its PREPARE.
    pub fn whole(commit: Lsn, time: i64, committed_xid: Option<Xid>) -> Self {
        Self { commit: Some(commit), time, committed_xid, ..Self::default() }
    }
}

#[derive(Debug)]
struct SourceRelation {
    relation: Arc<Relation>,
    filter: Option<TableFilter>,
    bound: Option<Arc<Table>>,
}

#[derive(Debug)]
pub struct Assembler {
    options: DecodeOptions,
    relations: HashMap<u32, SourceRelation>,
    domains: HashMap<u32, u32>,
    /// The source table last bound to each target table.
    bound_to: HashMap<u32, u32>,
    bindings: u32,
    /// The answers to the lookups for the current message, by the source table's OID. A TRUNCATE can need several.
    descriptions: HashMap<u32, Description>,
    /// A target table was bound again. The next change must be a barrier, so that the two bindings are not mixed.
    is_rebound: bool,
    /// The unknown table whose Relation message came last. If a change to another table follows, it is that one's
    /// partition.
    announced: Option<u32>,
    /// DDL has made [`DecodeOptions::tables`] out of date, so a table's filter comes with its description.
    asks_filters: bool,
    /// Where the current message's change was written.
    pub(super) written_at: Lsn,
    block: BytesMut,
    /// The current message, if it is too large to be copied.
    pub(super) huge_message: Bytes,
}

impl Assembler {
    pub fn new(options: DecodeOptions) -> Self {
        let (relations, domains, bound_to, descriptions) = Default::default();
        let block = BytesMut::new();
        Self {
            options,
            relations,
            domains,
            bound_to,
            descriptions,
            bindings: 0,
            is_rebound: false,
            announced: None,
            asks_filters: false,
            written_at: Lsn::default(),
            block,
            huge_message: Bytes::new(),
        }
    }

    pub fn options(&self) -> &DecodeOptions {
        &self.options
    }

    pub fn add_description(&mut self, oid: u32, description: Description) {
        self.descriptions.insert(oid, description);
    }

    pub fn forget_descriptions(&mut self) {
        self.descriptions.clear();
    }

    /// Drops a source table's binding, so that its next change binds it again. Returns the OIDs of the target tables
    /// that it has had.
    pub fn invalidate(&mut self, oid: u32) -> Vec<u32> {
        self.descriptions.remove(&oid);
        self.relations.entry(oid).and_modify(|known| known.bound = None);
        self.bound_to.iter().filter(|(_, source)| **source == oid).map(|(target, _)| *target).collect()
    }

    /// Drops all bindings and filters. Call it only in a transaction that no other overlaps.
    pub(super) fn forget_schema(&mut self) {
        self.options.tables.clear();
        self.bound_to.clear();
        self.asks_filters = true;
        for known in self.relations.values_mut().filter(|known| known.relation.name.schema != STATE_SCHEMA) {
            (known.filter, known.bound) = (None, None);
        }
    }

    /// Takes a message that is not the start or end of a transaction, and returns its change if it has one.
    ///
    /// Without a scope, changes are skipped, and only Relation and Type messages are processed.
    pub(super) fn feed(
        &mut self,
        message: Message<'_>,
        scope: Option<&mut XactScope>,
    ) -> Result<Option<Change>, NotTaken> {
        let (time, announced) = (scope.as_ref().map_or(0, |scope| scope.time), self.announced.take());
        let (effect, commit) = match (message, scope) {
            (Message::Row { relation, old, new, insert }, Some(scope)) => {
                if let Some(partition) = announced.filter(|&oid| oid != relation)
                    && self.wanted(relation, scope)?.is_some()
                {
                    return Err(DecodeStop::NewPartition { root: relation, partition }.into());
                }
                (self.row(relation, old, new, insert, scope)?, scope.commit)
            }
            (Message::Truncate { relations, restart_identity }, Some(scope)) => {
                (self.truncate(&relations, restart_identity, scope)?, scope.commit)
            }
            (Message::Logical { lsn, prefix, content }, Some(scope))
                if prefix == ddl::MESSAGE_PREFIX.as_bytes() =>
            {
                (self.ddl(lsn, content, scope)?, scope.commit)
            }
            (Message::Logical { prefix, content, .. }, Some(scope))
                if prefix == DEPENDENCY_PREFIX.as_bytes() && self.options.policy.merges =>
            {
                let has_room = scope.dependencies.len() < MOST_NODES;
                scope.dependencies.extend(Dependency::parse(content).filter(|_| has_room));
                return Ok(None);
            }
            (Message::Logical { prefix, .. }, Some(scope)) => {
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
            let is_rebound = commit.is_some() && std::mem::take(&mut self.is_rebound);
            let barrier = is_rebound || effect.is_barrier();
            Change { commit: commit.unwrap_or_default(), time, barrier, effect }
        }))
    }

    /// Calls `each` with changes that were read from the spool, and that go into the received queue next.
    ///
    /// If a table has been bound again, these changes may use an older or newer binding than their neighbours in the
    /// received queue. They are then separated from those by barriers.
    pub(crate) fn emit_from_spool(&mut self, changes: Vec<Change>, mut each: impl FnMut(Change)) {
        let is_current = |table: &Table| {
            let bound = self.bound_to.get(&table.oid).and_then(|oid| self.relations[oid].bound.as_ref());
            bound.is_some_and(|bound| bound.id == table.id)
        };
        let has_old_binding =
            |change: &Change| matches!(&change.effect, Effect::Row(table, _) if !is_current(table));
        let is_stale = changes.iter().any(has_old_binding);
        for (index, mut change) in changes.into_iter().enumerate() {
            change.barrier |= index == 0 && (std::mem::replace(&mut self.is_rebound, is_stale) || is_stale);
            each(change);
        }
    }

    /// The source repeats a Relation message after every VACUUM or ANALYZE. An equal one keeps the binding.
    fn announce(&mut self, relation: Relation) {
        let DecodeOptions { tables, partitions, .. } = &self.options;
        let is_unknown =
            |known: &HashSet<u32>| !known.contains(&relation.oid) && !tables.contains_key(&relation.oid);
        self.announced = partitions.as_ref().is_some_and(is_unknown).then_some(relation.oid);
        if self.relations.get(&relation.oid).is_none_or(|known| *known.relation != relation) {
            let filter = match relation.name.schema.as_str() {
                STATE_SCHEMA => Some(TableFilter::Ignored),
                _ => self.options.tables.get(&relation.oid).copied(),
            };
            self.relations
                .insert(relation.oid, SourceRelation { relation: Arc::new(relation), filter, bound: None });
        }
    }

    fn ddl(&mut self, lsn: Lsn, content: &[u8], scope: &mut XactScope) -> Result<Option<Effect>, DecodeStop> {
        let Some(reader) = &mut self.options.ddl else { return Ok(None) };
        let Some((xid, commit)) = scope.committed_xid.zip(scope.commit) else {
            return if reader.is_sealed(content) { Err(DecodeStop::UncommittedDdl) } else { Ok(None) };
        };
        let ddl = match reader.read(content, lsn, xid, commit, self.options.charset) {
            Ok(Some(ddl)) => ddl,
            Err(problem) if !self.skips(scope) => return Err(DecodeStop::Incomplete(problem)),
            _ => return Ok(None),
        };
        if self.skips(scope) {
            let table =
                ddl.tables.first().map_or_else(|| TableName::new(STATE_SCHEMA, "ddl"), |it| it.name.clone());
            return Ok(skipped(scope, table, "ddl", ddl.shown));
        }
        self.forget_schema();
        Ok(Some(Effect::Ddl(Arc::new(ddl))))
    }

    /// Makes sure that the table has a filter, if DDL may have created or dropped it.
    fn learn_filter(&mut self, oid: u32, scope: &XactScope) -> Result<(), NotTaken> {
        if self.asks_filters
            && let Some(known) = self.relations.get_mut(&oid).filter(|known| known.filter.is_none())
        {
            let lookup = || Lookup::Relation { relation: Arc::clone(&known.relation), commit: scope.commit };
            let description = self.descriptions.get(&oid).ok_or_else(|| NotTaken::Needs(lookup()))?;
            let filter = description.filter.unwrap_or(TableFilter::Ignored);
            self.options.tables.insert(oid, *known.filter.insert(filter));
        }
        Ok(())
    }

    /// Gives a row the labels that its enums have at its commit.
    fn bring_up_to_date(
        &self,
        oid: u32,
        table: &Table,
        tuples: [&mut Option<Tuple>; 2],
        scope: &XactScope,
    ) -> Result<(), DecodeStop> {
        let is_later = |it: &&AlteredType| {
            self.written_at < it.commit
                && scope.commit.is_none_or(|commit| commit > it.commit)
                && it.tables.contains(&oid)
        };
        let later: Vec<&AlteredType> = self.options.altered_types.iter().filter(is_later).collect();
        for tuple in tuples.into_iter().flatten().filter(|_| !later.is_empty()) {
            *tuple = current_row(tuple, table, &later, |text| self.options.charset.encode(text))
                .or(Err(DecodeStop::Outdated(oid)))?;
        }
        Ok(())
    }

    /// The table, if the transaction's changes to it are wanted.
    fn wanted(&self, oid: u32, scope: &mut XactScope) -> Result<Option<&SourceRelation>, DecodeStop> {
        let known = self
            .relations
            .get(&oid)
            .ok_or(DecodeError::Inconsistent("a change precedes its Relation message"))?;
        match known.filter {
            Some(TableFilter::Applied { start, .. }) => {
                scope.floor = scope.floor.max(start);
                Ok(scope.commit.is_none_or(|commit| commit >= start).then_some(known))
            }
            Some(TableFilter::Ignored) => Ok(None),
            None if scope.commit.is_some_and(|commit| commit < self.options.refreshed_at) => Ok(None),
            None | Some(TableFilter::Mismatched) if self.skips(scope) => Ok(Some(known)),
            None | Some(TableFilter::Mismatched) => Err(DecodeStop::NewTable(Arc::clone(&known.relation))),
        }
    }

    fn skips(&self, scope: &XactScope) -> bool {
        self.options.skip.is_some() && self.options.skip == scope.commit
    }

    fn bind(&mut self, oid: u32, scope: &XactScope) -> Result<Arc<Table>, NotTaken> {
        let SourceRelation { relation, filter, bound } = &self.relations[&oid];
        if let Some(table) = bound {
            return Ok(Arc::clone(table));
        }
        let Some(Description { target, details, name, .. }) = self.descriptions.get(&oid) else {
            let lookup = Lookup::Relation { relation: Arc::clone(relation), commit: scope.commit };
            return Err(NotTaken::Needs(lookup));
        };
        let coverage = match filter {
            Some(TableFilter::Applied { coverage, .. }) => *coverage,
            _ => Coverage::Whole,
        };
        let base_type = &|oid| self.domains.get(&oid).copied().unwrap_or(oid);
        let source = SourceTable { relation, base_type, details, name, coverage };
        self.bindings += 1;
        let mut table = bind(self.bindings, &source, target.as_ref(), self.options.policy)
            .map_err(|mismatch| DecodeStop::SchemaMismatch(Arc::clone(relation), mismatch))?;
        if (table.format, self.options.format) == (Format::Text, Format::Binary) {
            return Err(DecodeStop::NeedsText(table.name).into());
        }
        table.format = self.options.format;
        self.options.tolerances.get(&oid).into_iter().for_each(|tolerance| tolerance.apply(&mut table));
        let table = Arc::new(table);
        if let Some(previous) = self.bound_to.insert(table.oid, oid) {
            self.is_rebound = true;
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
        self.learn_filter(oid, scope)?;
        let Some(SourceRelation { relation, bound, .. }) = self.wanted(oid, scope)? else { return Ok(None) };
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
        let [mut old, mut new] =
            [old, new].map(|tuple| Some(tuple?.keep(&mut self.block, &self.huge_message)));
        if !self.options.altered_types.is_empty() {
            self.bring_up_to_date(oid, &table, [&mut old, &mut new], scope)?;
        }
        if partial && let Some(new) = &mut new {
            if insert || (table.stamps.is_some() && !table.full) {
                return Err(DecodeStop::Incomplete(lacks_value(&table)).into());
            }
            // In a group the target's row may be another node's, so a write has to have every value.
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
            self.learn_filter(oid, scope)?;
            let Some(known) = self.wanted(oid, scope)? else { continue };
            names.push(known.relation.name.clone());
            if !self.skips(scope) {
                tables.push(self.bind(oid, scope)?);
            }
        }
        let Some(first) = names.first() else { return Ok(None) };
        if self.skips(scope) {
            return Ok(skipped(scope, first.clone(), "truncate", list(&names)));
        }
        match self.options.policy {
            Policy { merges: true, .. } => Err(DecodeStop::Incomplete(cannot_merge(&names)).into()),
            Policy { append: true, .. } => Err(DecodeStop::Incomplete(shares_tables(&names)).into()),
            _ => Ok(Some(Effect::Truncate(Arc::new(Truncate { tables, restart_identity })))),
        }
    }
}

fn skipped(scope: &mut XactScope, table: TableName, operation: &'static str, key: String) -> Option<Effect> {
    scope.recorded += 1;
    (scope.recorded <= MAX_RECORDED).then(|| Effect::Skipped(Arc::new(Skipped { table, operation, key })))
}

fn lacks_old_row(table: &Table) -> Problem {
    let name = &table.name;
    Problem::new(format!("cannot apply changes to {name}: the source did not say which row it changed"))
    .detail(
        "This happens when a partition's replica identity differs from that of the table it is published as.",
    )
    .hint("Give the table and all its partitions the same replica identity on the source.")
        .hint("Changes that were made before this fix still do not identify their rows, so afterwards empty the table and copy it again:")
        .command(with_tables("resync", [name]))
}

fn shares_tables(names: &[TableName]) -> Problem {
    Problem::new(format!("cannot truncate {}: the subscription was made with --append", list(names)))
        .detail(
            "The target's rows may come from other sources too, and TRUNCATE does not say which rows it removed.",
        )
        .hint("Delete this source's rows on the target, and skip the transaction.")
        .hint("If the transaction also wrote rows, copy each table that it wrote to again, with this source's rows deleted. For the truncated tables:")
        .command(with_tables("resync --append", names))
}

fn cannot_merge(names: &[TableName]) -> Problem {
    Problem::new(format!("cannot truncate {}: the nodes of a group would not converge", list(names)))
        .detail(
            "TRUNCATE does not say which rows it removed. The trigger that refuses TRUNCATE was disabled.",
        )
        .hint("Delete the table's rows on this node, and skip the transaction.")
}

fn lacks_value(table: &Table) -> Problem {
    let name = &table.name;
    Problem::new(format!("cannot apply changes to {name}: the source left a large value out of a new row"))
        .detail(
            "This happens when an update leaves a TOASTed column unchanged, and either the table is in a \
         group or the update moves the row into a row filter.",
        )
        .hint("To have such values sent from now on, run this on the source:")
        .run(format!("ALTER TABLE {name} REPLICA IDENTITY FULL;"))
}
