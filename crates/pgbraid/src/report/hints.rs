//! Keeps how this process was called, so that every printed hint can repeat it.

use std::sync::OnceLock;

use pgbraid_core::text::Invocation;

static INVOCATION: OnceLock<Invocation> = OnceLock::new();

pub fn use_invocation(invocation: Invocation) {
    INVOCATION.get_or_init(|| invocation);
}

/// Adds the user's options to the commands in a text that is about to be printed.
pub fn complete(text: &str) -> String {
    INVOCATION.get().map_or_else(|| text.to_owned(), |invocation| invocation.complete(text))
}

/// Whether `--direction` has swapped `--source` and `--target`.
pub fn is_reversed() -> bool {
    INVOCATION.get().is_some_and(|invocation| invocation.is_reversed)
}

/// The arguments of a command for the subscription that has the same name and goes the other way.
pub fn in_other_direction(verb: &str) -> String {
    INVOCATION.get_or_init(Invocation::default).in_other_direction(verb)
}

/// The words that would start this process again, if it is a daemon that runs until it is stopped.
pub fn daemon_command() -> Vec<String> {
    INVOCATION.get().map(|invocation| invocation.daemon.clone()).unwrap_or_default()
}
