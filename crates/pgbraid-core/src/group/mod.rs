//! The decisions of an active-active group. How writes are compared is in [`crate::merge`].

pub mod admission;
pub mod horizon;
pub mod series;
pub mod triggers;

/// The longest name of a group or node, so that a link's name fits a slot's.
pub const LONGEST_NAME: usize = 19;

/// The name of the subscription, and its slot, that carries one node's writes to another.
pub fn link_name(group: &str, from: &str, to: &str) -> String {
    format!("{group}_{from}_to_{to}")
}
