//! The state: the schema `pgbraid` on the target, where every subscription is stored. schema.sql has its tables.

mod blocked;
pub mod carried;
pub mod control;
pub mod ddl;
pub mod downstream;
pub mod identity;
pub mod install;
mod migrate;
pub mod older_values;
pub mod origin;
pub mod out_of_order;
pub mod ownership;
pub mod peers;
pub mod prepared;
mod progress;
pub mod rels;
pub mod retry;
pub mod settings;
pub mod shapes;
pub mod stamped;
mod start_command;
pub mod status;
mod subscription;
pub mod suspicions;

pub use blocked::{blocked, unblock};
pub use progress::*;
pub use start_command::StartHint;
pub use subscription::*;
