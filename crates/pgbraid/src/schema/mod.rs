//! Creates objects on the target, before and after the rows are copied: the source's schema under `--copy-schema`, or
//! else the target's own indexes that were set aside for the copy.

mod build;
mod ddl;
pub mod dump;
pub mod hints;
pub mod roles;
pub mod steps;
pub mod trial;
mod whole;

pub use build::{SchemaCopy, SchemaPlan, add_roles, add_tables, build};
