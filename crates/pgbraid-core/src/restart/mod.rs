//! Decides how the next stream starts: with which options, and whether it can start at all.

mod continuity;
mod plan;

pub use continuity::{
    Gap, RecentHistory, Resent, Slot, SourceIdentity, SourceNow, check_history, check_slot, parse_history,
};
pub use plan::{BlockCause, Next, ORIGIN_FILTER, PgoutputOptions, RestartState, StreamPlan, StreamRequest};
