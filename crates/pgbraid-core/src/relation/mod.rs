//! TODO

mod access;
mod bind;
mod catalog;
mod conversion;
mod mismatch;
mod table;
pub mod types;

pub use access::{Access, Denial, Exposure, Restriction, Role, Use};
pub use bind::{Policy, SourceTable, bind, needs_details};
pub use catalog::{Coverage, Index, IndexKey, SourceDetails, TargetColumn, TargetTable, Trigger};
pub use conversion::{Leaf, ValueCheck, scale};
pub use mismatch::SchemaMismatch;
pub use table::{Locator, OnConflict, OnMissing, Strategy, Table};
