//! Logs, progress bars, and the commands in hints.

pub mod hints;
pub mod log;
pub mod meter;
