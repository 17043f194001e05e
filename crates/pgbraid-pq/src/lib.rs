//! A safe wrapper around libpq, and the only unsafe code in pgbraid.
//!
//! Calls block, but use libpq's non-blocking mode. Every wait also watches an [`Interrupt`], so a dead server never
//! keeps a thread from stopping. Queries and values are bytes in the connection's client encoding; this crate converts
//! nothing.
#![allow(unsafe_code)]

mod connect;
mod connection;
mod conninfo;
mod copy;
mod error;
mod interrupt;
mod params;
mod pipeline;
mod rows;
mod spelling;

pub use connection::Connection;
pub use conninfo::{SECRET_OPTIONS, SplitConninfo, database_of};
pub use copy::{CopyData, CopyRead};
pub use error::{Diagnostic, Error};
pub use interrupt::{Interrupt, Interrupted};
pub use params::Params;
pub use pipeline::Reply;
pub use rows::Rows;
pub use spelling::tidy_conninfo;
