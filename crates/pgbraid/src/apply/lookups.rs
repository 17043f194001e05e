//! Runs a stream's queries on the two control connections, so that the leader never waits for one.
//!
//! A query for one table takes as long as a query for dozens. So in a backlog the other tables are described before the
//! engine asks for them: at once if they are few, and otherwise when the stream keeps naming new tables.
//!
//! Such a description is used only for transactions that had committed when it was read. Users add a column on the
//! target before the source writes to it, so the description is new enough for those.

use std::time::Duration;

use crossbeam_channel::Receiver;
use hashbrown::{HashMap, HashSet};
use pgbraid_core::Lsn;
use pgbraid_core::apply::{Description, Event, Lookup, PeerKey, PeerProgress};
use pgbraid_core::protocol::Relation;
use pgbraid_core::relation::{SourceDetails, TargetTable, needs_details};
use pgbraid_core::tablesync::{SubscriptionRel, SyncState};

use super::events::EventQueue;
use super::relation_cache::RelationCache;
use crate::catalog::published;
use crate::catalog::target::{self, Wanted};
use crate::pg::{Connections, READ_TIMEOUT, Result};
use crate::source::server;
use crate::state::{Subscription, older_values, peers, rels};

/// This many more tables in one query cost about as much as another query.
const TABLES_PER_QUERY: usize = 40;
/// With many tables, the others are described ahead only after this many single lookups, and only once those have cost
/// as much as one query for all the tables would.
const FEWEST_QUERIES: usize = 4;
/// Up to this many tables are described ahead at the first lookup.
const FEW_TABLES: usize = 1000;
/// In a shorter backlog than this, few of the other tables would come up.
const SHORTEST_BACKLOG_BYTES: u64 = 256 << 10;

pub enum Request {
    LookUp(Lookup),
    ReadPeer(PeerKey),
    Pad(Lsn),
    ForgetSchema,
    CloseSource,
}

/// Answers the engine's lookups. The key of each map and set is the OID of the source table.
pub struct Lookups<'a> {
    both: Connections<'a>,
    cache: &'a RelationCache<'a>,
    subscription: &'a Subscription,
    rels: HashMap<u32, SubscriptionRel>,
    /// DDL has committed since `rels` was read.
    is_outdated: bool,
    /// Whether the next lookup is the stream's first, which describes a few other tables too.
    is_eager: bool,
    /// The tables that the engine has not asked for.
    unasked: HashSet<u32>,
    /// The queries for one table since reading ahead was last considered.
    queries: usize,
    /// The source's LSN just before the unasked tables were last described.
    described_all_at: Lsn,
    /// In a group, the nodes that the source has named.
    peer_names: HashMap<PeerKey, String>,
}

impl<'a> Lookups<'a> {
    pub fn new(
        both: Connections<'a>,
        cache: &'a RelationCache<'a>,
        rels: &[SubscriptionRel],
        subscription: &'a Subscription,
    ) -> Self {
        let (unasked, described_all_at) = Default::default();
        let mut lookups = Self {
            both,
            cache,
            subscription,
            rels: HashMap::new(),
            is_outdated: false,
            is_eager: true,
            unasked,
            queries: 0,
            described_all_at,
            peer_names: HashMap::new(),
        };
        lookups.start_with(rels.to_vec());
        lookups
    }

    fn start_with(&mut self, rels: Vec<SubscriptionRel>) {
        self.rels = rels.into_iter().map(|rel| (rel.table.oid, rel)).collect();
        (self.unasked, self.described_all_at) = (self.rels.keys().copied().collect(), Lsn::default());
    }

    pub fn serve(mut self, requests: Receiver<Request>, events: &EventQueue) -> Result<()> {
        for request in requests {
            match request {
                Request::LookUp(Lookup::Relation { relation, commit }) => self.describe(&relation, commit)?,
                Request::LookUp(Lookup::RolledBack(subxids)) => {
                    events.post_event(Event::RolledBack(server::rolled_back(self.both.source, &subxids)?))
                }
                Request::ReadPeer(key) => events.post_event(Event::PeerRead(key, self.read_peer(key)?)),
                Request::Pad(lsn) => server::pad(self.both.source, lsn)?,
                Request::ForgetSchema => {
                    self.cache.clear();
                    self.is_outdated = true;
                }
                Request::CloseSource => self.both.source.disconnect(),
            }
        }
        Ok(())
    }

    fn read_peer(&mut self, key: PeerKey) -> Result<Option<PeerProgress>> {
        if !self.peer_names.contains_key(&key) {
            self.peer_names.extend(peers::name(self.both.source, key)?.map(|name| (key, name)));
        }
        self.peer_names.get(&key).map_or(Ok(None), |name| peers::progress(self.both.target, name))
    }

    fn describe(&mut self, relation: &Relation, commit: Option<Lsn>) -> Result<()> {
        let Subscription { name, publications, follows_schema, peer, .. } = self.subscription;
        if std::mem::take(&mut self.is_outdated) {
            let rels = rels::load(self.both.target, name)?;
            self.start_with(rels);
            // Most tables will not come up before the next command.
            self.is_eager = false;
        }
        let (oid, rel) = (relation.oid, self.rels.get(&relation.oid));
        let name = rel.map_or(&relation.name, |rel| &rel.table.name).clone();
        let (filter, target) = (rel.map(|rel| rel.filter(SyncState::Ready)), rel.and_then(|rel| rel.target));
        let target = self.find_target(oid, Wanted { oid: target, name: &name }, commit)?;
        let detailed = target.as_ref().filter(|target| needs_details(relation, target));
        let mut details = match detailed {
            Some(target) if *follows_schema => SourceDetails::mirroring(relation, target),
            Some(_) => {
                published::details(self.both.source, &[oid], publications)?.remove(&oid).unwrap_or_default()
            }
            None => SourceDetails::default(),
        };
        let watched = (detailed.is_some() && !follows_schema).then(|| details.clone());
        if let Some(target) = detailed.filter(|_| peer.is_some()) {
            older_values::fill(self.both.source, relation, target, &mut details)?;
        }
        self.cache.answer(oid, Description { target, details, name, filter }, watched);
        Ok(())
    }

    fn find_target(
        &mut self,
        oid: u32,
        wanted: Wanted<'_>,
        commit: Option<Lsn>,
    ) -> Result<Option<TargetTable>> {
        let is_ahead = |this: &Self| {
            commit.is_some_and(|commit| commit < this.described_all_at) && this.unasked.contains(&oid)
        };
        if let Some(commit) = commit.filter(|_| !is_ahead(self)) {
            let is_first =
                self.is_eager && self.unasked.len() == self.rels.len() && self.rels.len() <= FEW_TABLES;
            self.queries += 1;
            if self.unasked.len() > 1
                && (is_first || self.queries >= FEWEST_QUERIES + self.unasked.len() / TABLES_PER_QUERY)
            {
                self.queries = 0;
                self.describe_all(commit)?;
            }
        }
        let described = self.cache.target(oid).filter(|_| is_ahead(self));
        self.unasked.remove(&oid);
        described.map_or_else(|| Ok(self.read(&[wanted])?.pop().flatten()), |table| Ok(Some(table)))
    }

    fn describe_all(&mut self, commit: Lsn) -> Result<()> {
        let source_lsn = server::current_lsn(self.both.source)?;
        if source_lsn.0 >= commit.0 + SHORTEST_BACKLOG_BYTES {
            let wanted = |rel: &'_ SubscriptionRel| (rel.table.oid, (rel.target, rel.table.name.clone()));
            let (oids, tables): (Vec<u32>, Vec<_>) =
                self.unasked.iter().map(|oid| wanted(&self.rels[oid])).unzip();
            let wanted: Vec<_> = tables.iter().map(|(oid, name)| Wanted { oid: *oid, name }).collect();
            for (oid, table) in oids.into_iter().zip(self.read(&wanted)?) {
                self.cache.set_unasked(oid, table);
            }
            self.described_all_at = source_lsn;
        }
        Ok(())
    }

    /// The query has a timeout, because the next stream cannot start until it has returned.
    fn read(&mut self, wanted: &[Wanted<'_>]) -> Result<Vec<Option<TargetTable>>> {
        self.both.target.connection.set_timeout(READ_TIMEOUT);
        let tables = target::describe(self.both.target, wanted);
        self.both.target.connection.set_timeout(Duration::MAX);
        tables
    }
}
