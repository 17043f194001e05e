//! Finds drift: differences that come from changes which the stream does not carry. The core's `drift` has the rules.
//!
//! Rows are compared and repaired by `verify`, which the daemon's drift monitor calls.

mod look;
mod report;
mod survey;

pub use look::{Baseline, Look};
pub use report::{all_renames, of_structure, unpublished, with_rows};
pub use survey::Survey;
