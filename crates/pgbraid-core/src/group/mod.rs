//! The decisions of an active-active group. How writes are compared is in [`crate::apply::merge`].

mod admission;
mod horizon;
mod series;
pub mod triggers;

pub use admission::{Contents, Objection, Record, Sight, Standing, first_standing, objection};
pub use horizon::{Look, PruneHorizon};
pub use series::{Series, interleaved};

/// The longest name of a group or node, so that a link's name fits a slot's.
pub const LONGEST_NAME: usize = 19;

/// The name of the subscription, and its slot, that carries one node's writes to another.
pub fn link_name(group: &str, from: &str, to: &str) -> String {
    format!("{group}_{from}_to_{to}")
}
