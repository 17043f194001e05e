//! Binds a source table to its table on the target.
//!
//! [`bind`] takes a Relation message and what the catalogs say about the table. It returns a [`Table`], the *binding*,
//! which has all that is needed to apply changes, or else a [`SchemaMismatch`].

mod access;
mod bind;
mod catalog;
mod conversion;
mod mismatch;
mod table;
pub mod types;

pub use access::{Access, Denial, Exposure, Restriction, Role, Use};
pub use bind::{Policy, SourceTable, bind, bind_alike, needs_details};
pub use catalog::{Coverage, Index, IndexKey, SourceDetails, TargetColumn, TargetTable, Trigger};
pub use conversion::{Leaf, ValueCheck};
pub use mismatch::{Misfit, SchemaMismatch};
pub use table::{Locator, OnConflict, OnMissing, Strategy, Table, Tolerance};
