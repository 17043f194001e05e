//! Reads PostgreSQL's catalogs, on either server and for many tables at once. Nothing here changes a database.

pub mod builtin;
pub mod candidates;
pub mod connections;
pub mod database;
pub mod definition;
pub mod fences;
pub mod fingerprint;
mod fragments;
pub mod lock_wait;
pub mod partitions;
pub mod places;
pub mod privileges;
pub mod publication;
pub mod published;
pub mod roles;
pub mod shapes;
pub mod target;
pub mod unreplicated;
pub mod unvalidated;

pub use fragments::expand;
