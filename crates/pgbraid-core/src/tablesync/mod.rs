//! TODO

mod refresh;
mod split;

pub use refresh::{
    Admission, CopyMode, Differences, Published, RefreshPlan, SubscriptionRel, SyncState, compare,
    consistent_at,
};
pub use split::{Extent, Load, split};
