//! What a person sees on standard error.

pub mod log;
pub mod meter;
