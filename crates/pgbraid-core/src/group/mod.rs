//! The decisions of an active-active group. How writes are compared is in `apply/last_write.rs`, and their
//! order between links in `apply/causal.rs`.

mod admission;
mod alteration;
mod horizon;
mod rows;
mod series;
pub mod triggers;

pub use admission::{Contents, NodeRecord, NodeState, NodeSummary, Objection, initial_state, objection};
pub use alteration::{Alteration, AlterationId};
pub use horizon::{PeerSample, PruneHorizon};
pub use rows::{ClashingIndex, Keyed, NO_NODE, Stamp, time_literal};
pub use series::{Series, interleaved};

/// The longest name of a group or node with which a link's name is still a valid slot name.
pub const LONGEST_NAME: usize = 19;

/// The name of the subscription, and of its slot, that replicates one node's writes to another.
pub fn link_name(group: &str, from: &str, to: &str) -> String {
    format!("{group}_{from}_to_{to}")
}
