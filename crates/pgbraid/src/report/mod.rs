//! What the daemon shows of itself: logs, progress bars and metrics.

pub mod log;
pub mod meter;
