//! Decides which tables need a copy, and how a copy is divided among workers.

mod refresh;
mod split;

pub use refresh::{
    Admission, CopyMode, Differences, Published, RefreshPlan, SubscriptionRel, SyncState, carried_over,
    compare, consistent_at,
};
pub use split::{Extent, Load, split};
