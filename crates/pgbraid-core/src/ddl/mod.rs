//! Turns the messages of the source's event triggers into commands for the target, under `--follow-schema`.
//!
//! A message has a command's text and facts about its result. Text alone would give wrong rows, after a volatile default
//! for example, and facts alone would need a second `pg_dump`. So the target runs the text and checks the facts.
//!
//! | Step | Where |
//! |---|---|
//! | Any role can write a message, so only one with the right seal counts | `message` |
//! | The source knows only the client's whole string, so the one statement is found in it | `script`, `lexer` |
//! | The statement is changed where it could not run on the target, or would give another result | `rewrite` |
//! | The rows that a command has changed are not in the stream, so they come another way | `refill` |
//! | Renaming a label does not wait for writers, whose rows then arrive with the old one | `late_rows` |

mod late_rows;
pub(crate) mod lexer;
mod message;
mod reader;
mod refill;
mod rewrite;
mod script;

pub use late_rows::{AlteredType, LabelRename, Outdated, current_row};
pub use lexer::{Lexer, without_constants, without_strings};
pub use message::{ColumnFacts, Contents, IdentityChange, Key, MESSAGE_PREFIX, TableFacts};
pub use reader::{Ddl, Reader, TypeChange};
pub use refill::{Refill, TargetRows};
pub use rewrite::Statements;
