//! Keeps a group's link from applying a transaction before the writes that its source had applied by then.
//!
//! Node A deletes a row, and node B applies that and reuses the row's unique value. If B's insert reached node C before
//! A's delete, C would refuse it. So each commit of a link into B also writes a [`Dependency`] to B's WAL, as a logical
//! message: "B now has A's writes up to this LSN". The link from B to C does not pass that message until C has them too.
//!
//! The message commits with the changes, so it precedes every transaction of B that could have seen them.
//!
//! Links cannot wait for each other in a circle. A message is written after all the WAL that it refers to, so each wait
//! is for something older. No clock is involved.
//!
//! The progress row never passes an unmet dependency. So a new stream meets it again, and nothing else has to be stored.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use hashbrown::HashMap;
use serde::Deserialize;

use crate::Lsn;

/// The prefix of the logical messages that hold a [`Dependency`].
pub const DEPENDENCY_PREFIX: &str = "pgbraid applied";
/// Input waits while this many dependencies are queued. It also bounds the peers that are remembered.
const MOST_QUEUED: usize = 4096;
/// A peer's progress is read again after a twentieth of the wait so far, within these bounds.
const SHORTEST_POLL: Duration = Duration::from_micros(500);
const LONGEST_POLL: Duration = Duration::from_millis(50);
/// A shorter wait is normal, and is not reported.
const REPORTED_WAIT: Duration = Duration::from_millis(500);

/// The random number by which a node names one of its peers. Any role can write a logical message, but not with this.
/// A node that leaves and joins again gets another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct PeerKey(pub u128);

impl PeerKey {
    pub fn parse(text: &str) -> Option<Self> {
        u128::from_str_radix(text, 16).ok().map(Self)
    }
}

impl fmt::Display for PeerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// A node has applied all of a peer's writes that commit before `lsn`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Dependency {
    pub peer: PeerKey,
    pub lsn: Lsn,
}

impl Dependency {
    pub(super) fn parse(content: &[u8]) -> Option<Self> {
        let (peer, lsn) = str::from_utf8(content).ok()?.split_once(' ')?;
        Some(Self { peer: PeerKey::parse(peer)?, lsn: lsn.parse().ok()? })
    }
}

/// The content of the message.
impl fmt::Display for Dependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.peer, self.lsn)
    }
}

/// How far the target has applied a peer's writes.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct PeerProgress {
    pub name: String,
    pub applied: Lsn,
}

#[derive(Debug, Default)]
pub(super) struct Dependencies {
    /// Each with the commit LSN of its message, in the stream's order. The first one is unmet.
    queue: VecDeque<(Lsn, Dependency)>,
    /// `None` stands for a key that needs no wait: it names the target itself, or no node of the group.
    peers: HashMap<PeerKey, Option<PeerProgress>>,
    /// When the first dependency was first found to be unmet.
    unmet_since: Option<Duration>,
    /// `None` while an answer is awaited.
    read_at: Option<Duration>,
}

impl Dependencies {
    pub(super) fn new() -> Self {
        Self { read_at: Some(Duration::ZERO), ..Self::default() }
    }

    pub(super) fn push(&mut self, commit: Lsn, dependency: Dependency) {
        self.queue.push_back((commit, dependency));
        self.drop_met();
    }

    fn drop_met(&mut self) {
        let is_met = |(_, it): &(Lsn, Dependency)| {
            self.peers
                .get(&it.peer)
                .is_some_and(|peer| peer.as_ref().is_none_or(|peer| peer.applied >= it.lsn))
        };
        while self.queue.front().is_some_and(is_met) {
            self.queue.pop_front();
            (self.unmet_since, self.read_at) = (None, self.read_at.and(Some(Duration::ZERO)));
        }
    }

    /// Nothing that commits at or after this LSN may be applied yet.
    pub(super) fn hold(&self) -> Option<Lsn> {
        self.queue.front().map(|(commit, _)| *commit)
    }

    pub(super) fn is_full(&self) -> bool {
        self.queue.len() >= MOST_QUEUED
    }

    /// When to read the progress of the peer that is awaited.
    pub(super) fn read_at(&self) -> Option<Duration> {
        self.hold().and(self.read_at)
    }

    /// The peer whose progress is to be read now. Pass the answer to [`Self::observe`].
    pub(super) fn take_read(&mut self, now: Duration) -> Option<PeerKey> {
        let (_, first) = self.queue.front()?;
        self.read_at.take_if(|at| now >= *at).map(|_| first.peer)
    }

    pub(super) fn observe(&mut self, key: PeerKey, progress: Option<PeerProgress>, now: Duration) {
        if self.peers.len() >= MOST_QUEUED {
            self.peers.clear();
        }
        self.peers.insert(key, progress);
        self.read_at = Some(Duration::ZERO);
        self.drop_met();
        if self.queue.front().is_some_and(|(_, first)| first.peer == key) {
            let waited = now - *self.unmet_since.get_or_insert(now);
            self.read_at = Some(now + (waited / 20).clamp(SHORTEST_POLL, LONGEST_POLL));
        }
    }

    /// The name of the node that the link has been waiting for.
    pub(super) fn awaited(&self, now: Duration) -> Option<&str> {
        self.unmet_since.filter(|&since| now.saturating_sub(since) >= REPORTED_WAIT)?;
        Some(&self.peers.get(&self.queue.front()?.1.peer)?.as_ref()?.name)
    }
}
