//! What the user asked of `run`, and what all the threads of one daemon share.

use std::path::PathBuf;

use pgbraid_core::Lsn;
use pgbraid_core::bind::Policy;

use crate::board::Board;
use crate::db::{Db, Server};
use crate::error::Result;
use crate::source::own_publication::Selection;
use crate::target::ownership;
use crate::target::session::Target;
use crate::target::state::{self, Subscription};

/// What to do about transactions that are still running on the source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Streaming {
    /// Apply them as they run
    Parallel,
    /// Receive them as they run, and apply them at their commit
    On,
    /// Receive them at their commit
    Off,
}

#[derive(Clone)]
pub struct Options {
    pub name: String,
    pub source: Server,
    pub target: Server,
    /// Empty if the subscription is to make its own.
    pub publications: Vec<String>,
    pub selection: Selection,
    pub slot: Option<String>,
    pub start_lsn: Option<Lsn>,
    pub no_copy: bool,
    pub copy_schema: bool,
    pub keep_indexes: bool,
    pub copy_workers: usize,
    pub writers: usize,
    pub max_writers: usize,
    pub memory: usize,
    pub streaming: Streaming,
    pub spool_dir: PathBuf,
    pub spool_limit: u64,
    pub two_phase: bool,
    /// Under `--commit-order relaxed`.
    pub is_relaxed: bool,
    pub decodes_in_bulk: bool,
    /// Whether `--origin` is `none`, if it is given.
    pub is_local_only: Option<bool>,
    pub policy: Policy,
    /// The state's tables may be created although a publication on the target would send them to a subscriber.
    pub publishes_state: bool,
    /// Slots on the target that pgbraid itself reads.
    pub known_slots: Vec<String>,
    pub until_caught_up: bool,
    pub exit_on_error: bool,
    /// The options that were given explicitly, and so replace what `pgbraid set` has stored.
    pub explicit: Vec<&'static str>,
}

/// A subscription that this daemon has taken over.
#[derive(Clone)]
pub struct Context {
    pub options: Options,
    pub target: Target,
    pub subscription: Subscription,
    pub board: Board,
}

impl Context {
    pub fn name(&self) -> &str {
        &self.subscription.name
    }

    pub fn policy(&self) -> Policy {
        let Subscription { append, is_local_only, ref peer, .. } = self.subscription;
        Policy { append, is_local_only, merges: peer.is_some(), ..self.options.policy }
    }

    /// Reads the subscription again, and fails if it is no longer this daemon's.
    pub fn refresh(&mut self, target: &mut Db) -> Result<()> {
        let is_ours = |now: &Subscription| {
            (&now.token, now.epoch) == (&self.subscription.token, self.subscription.epoch)
        };
        self.subscription =
            state::load(target, self.name())?.filter(is_ours).ok_or_else(ownership::superseded)?;
        self.options.tune(&self.subscription.settings);
        Ok(())
    }
}

/// Which tables the subscription's own publication is to hold, if it has one.
pub fn selection_of(subscription: &Subscription) -> Option<Selection> {
    let Subscription { own_publication, tables, excluded_tables, keyless, .. } = subscription;
    own_publication.then(|| Selection::stored(tables, excluded_tables, keyless.as_deref()))
}

/// An ordinary connection to each side.
pub struct Both<'a> {
    pub source: &'a mut Db,
    pub target: &'a mut Db,
}
