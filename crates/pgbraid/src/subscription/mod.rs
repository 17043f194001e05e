//! TODO

mod adopt;
pub mod create;
pub mod teardown;
