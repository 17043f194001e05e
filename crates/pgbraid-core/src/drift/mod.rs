//! Notices *drift*: a difference between the two sides that comes from a change which the stream does not carry.
//!
//! The state keeps each table's *shape* on both sides, which is what the catalog says about its files, columns and
//! partitions (`shape`). A *look* compares the stored shapes with the catalogs, so it also finds what happened while
//! pgbraid was stopped (`changes`). Most changes only show that rows *may* differ, so they become a *suspicion*, and the
//! table's rows are compared (`suspicion`). Only a difference is repaired or reported.
//!
//! Some drift shows in the two catalogs alone, such as a table that has been renamed on one side (`structure`).

mod changes;
mod shape;
mod structure;
mod suspicion;

pub use changes::{SchemaChange, source_changes, target_changes};
pub use shape::Shape;
pub use structure::{Fed, Misplaced, Place, misplaced, renames};
pub use suspicion::{Finding, Suspicion};
