//! Logs and progress bars.

pub mod log;
pub mod meter;
