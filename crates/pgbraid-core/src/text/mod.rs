//! Text that pgbraid reads and writes: SQL names, encodings, units, table patterns and error messages.

mod charset;
mod escape;
mod invocation;
mod pattern;
mod problem;
mod sql;
mod units;
mod words;

pub use charset::Charset;
pub use escape::{printable, printable_json, shell_word};
pub use invocation::{Invocation, NAMED, quoted_command, table_command, with_tables};
pub use pattern::{Pattern, Patterns};
pub use problem::{Problem, excerpt, list};
pub use sql::{TableName, array, ident, join, literal};
pub use units::{format_size, parse_duration, parse_size};
pub use words::{choose, parse_boolean, plain_word};
