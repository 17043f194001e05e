//! Turns `pg_dump`'s output into steps that can run one by one, in parallel and again.
//!
//! `pg_restore` cannot serve: it reports errors only as translated text, so "exists already" cannot
//! be told from a failure, and it cannot hold foreign keys back until the tables agree.

mod archive;
mod roles;
mod steps;
mod user_code;

pub use archive::{ArchiveError, Entry, entries};
pub use roles::{RolePlan, SourceRole, TargetRoles, plan_roles};
pub use steps::{SchemaStep, Section, steps};

/// How the name of a fence's function starts, in the schema `pgbraid`.
pub const FENCE_PREFIX: &str = "fence_";
