//! TODO

pub mod builtin;
pub mod fences;
pub mod publication;
pub mod published;
pub mod target;
