//! What the user has asked of a subscription, on the command line or in a config file.

use std::path::PathBuf;

use pgbraid_core::Lsn;
use pgbraid_core::relation::Policy;

use crate::apply::{ApplyOptions, spool};
use crate::pg::{Server, Servers};
use crate::schema::SchemaCopy;
use crate::source::own_publication::Selection;
use crate::state::Subscription;
use crate::state::settings::Tuning;
use crate::tablesync::CopyOptions;

#[derive(Clone)]
pub struct Options {
    pub name: String,
    pub source: Server,
    pub target: Server,
    pub create: CreateOptions,
    pub tuning: Tuning,
    /// The keys of `tuning` that the command line gives. They replace what `pgbraid set` has stored.
    pub explicit: Vec<&'static str>,
    pub trusts_owners: bool,
    pub copy_schema: bool,
    /// Whether the command is `clone`, which creates the target's database and roles, or else leaves them as they are.
    pub is_clone: bool,
    pub follow_schema: FollowSchema,
    pub keep_indexes: bool,
    pub spool_dir: PathBuf,
    pub two_phase: bool,
    /// Whether `--commit-order` is `relaxed`.
    pub is_relaxed: bool,
    pub decodes_in_bulk: bool,
    pub until_caught_up: bool,
    pub exit_on_error: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FollowSchema {
    /// A new subscription does not follow it.
    AsStored,
    On,
    Off,
}

impl FollowSchema {
    /// The choice of a subscription that exists, unless this overrides it.
    pub fn or_as(self, subscription: &Subscription) -> Self {
        if self == Self::AsStored && subscription.follows_schema { Self::On } else { self }
    }
}

/// The options that define a subscription when it is created.
#[derive(Clone, Default)]
pub struct CreateOptions {
    /// Whether the subscription has to exist already, because `--direction` was given.
    pub must_exist: bool,
    /// Empty if the subscription is to make its own publication.
    pub publications: Vec<String>,
    pub selection: Selection,
    pub slot: Option<String>,
    pub start_lsn: Option<Lsn>,
    pub no_copy: bool,
    pub append: bool,
    /// Whether `--origin` is `none`, if it is given.
    pub is_local_only: Option<bool>,
    /// Whether to create the state although a publication on the target would send it to a subscriber.
    pub publishes_state: bool,
    /// Slots on the target that pgbraid itself reads, and that therefore do not count as such a subscriber.
    pub known_slots: Vec<String>,
}

impl Options {
    /// The options of a `pgbraid run` that names only the subscription and its servers.
    pub fn new(name: &str, source: Server, target: Server) -> Self {
        Self {
            name: name.into(),
            source,
            target,
            create: CreateOptions::default(),
            tuning: Tuning::default(),
            explicit: Vec::new(),
            trusts_owners: false,
            copy_schema: false,
            is_clone: false,
            follow_schema: FollowSchema::AsStored,
            keep_indexes: false,
            spool_dir: spool::default_folder(),
            two_phase: false,
            is_relaxed: false,
            decodes_in_bulk: true,
            until_caught_up: false,
            exit_on_error: false,
        }
    }

    pub fn follows_schema(&self) -> bool {
        self.follow_schema == FollowSchema::On
    }

    /// How tables would be bound under these options alone.
    pub fn policy(&self) -> Policy {
        Policy { append: self.create.append, ..self.tuning.policy(self.trusts_owners) }
    }

    pub fn apply(&self) -> ApplyOptions {
        let Self { tuning, trusts_owners, two_phase, is_relaxed, decodes_in_bulk, .. } = *self;
        let spool_dir = self.spool_dir.clone();
        ApplyOptions { tuning, trusts_owners, spool_dir, two_phase, is_relaxed, decodes_in_bulk }
    }

    pub fn copy(&self) -> CopyOptions {
        // An index of a copied schema must not take the name of one of the target's own that is set aside.
        let keeps_indexes = self.keep_indexes || self.copy_schema;
        CopyOptions { tuning: self.tuning, trusts_owners: self.trusts_owners, keeps_indexes }
    }

    pub fn schema_copy<'a>(&self, servers: &'a Servers, subscription: &'a Subscription) -> SchemaCopy<'a> {
        let workers = self.tuning.with(&subscription.settings).copy_workers;
        SchemaCopy {
            servers,
            subscription,
            workers,
            trusts_owners: self.trusts_owners,
            alters_database: !self.is_clone,
        }
    }
}
