//! Reads PostgreSQL's catalogs, on either server and for many tables at once. Nothing here changes a database.

pub mod builtin;
pub mod candidates;
pub mod connections;
pub mod fences;
pub mod fingerprint;
mod fragments;
pub mod partitions;
pub mod privileges;
pub mod publication;
pub mod published;
pub mod roles;
pub mod target;
pub mod unreplicated;

pub use fragments::expand;
