//! Everything that is said to the target.

pub mod builtin;
pub mod catalog;
mod closing;
pub mod ddl;
pub mod downstream;
mod failure;
pub mod indexes;
pub mod load;
pub mod lookout;
pub mod members;
pub mod migrate;
pub mod orders;
pub mod origin;
pub mod overtaken;
pub mod ownership;
mod pipeline;
pub mod prepared;
pub mod schema;
pub mod schema_steps;
pub mod session;
pub mod state;
pub mod status;
pub mod writer;
