//! Turns `pg_dump`'s output into steps that can run one by one, in parallel and again.
//!
//! `pg_restore` is not used for two reasons. It reports errors only as translated text, so "exists already" cannot be
//! told from a failure. And it cannot delay foreign keys until all tables are at the same LSN.

mod archive;
mod closure;
mod compare;
mod database;
mod definition;
mod logins;
mod retype;
mod roles;
mod search_path;
mod steps;
mod user_code;

pub use archive::{ArchiveError, Entry, entries};
pub use closure::{needed_by, without};
pub use compare::{Difference, Fact, differences};
pub use database::{Database, Locale};
pub use definition::{Definition, Enum, Prerequisite};
pub use logins::{Completion, RoleDetails, name_users};
pub use retype::retype;
pub use roles::{RolePlan, SourceRole, TargetRoles, plan_roles};
pub use search_path::{Function, Named, needing_path};
pub use steps::{SchemaStep, Section, plan_steps, refresh};

/// The prefix of the name of a fence's trigger function, in the schema `pgbraid`.
pub const FENCE_PREFIX: &str = "fence_";
