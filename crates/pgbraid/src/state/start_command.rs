//! The hint that tells how to start a subscription's daemon again.

use pgbraid_core::Problem;
use pgbraid_core::text::quoted_command;

use super::{Subscription, status};
use crate::pg::{Db, Result};

/// The lines of a hint.
pub struct StartHint(pub Vec<String>);

impl StartHint {
    /// `flag` is added to the daemon's own.
    pub fn read(db: &mut Db, name: &str, flag: Option<&str>) -> Result<Self> {
        let last = status::last_report(db, name)?.command;
        Ok(Self::new(last, super::load(db, name)?.as_ref(), flag))
    }

    /// Like [`Self::read`], given the command in the last report.
    pub fn new(last: Vec<String>, subscription: Option<&Subscription>, flag: Option<&str>) -> Self {
        let problem = match (subscription.filter(|_| !last.is_empty()), flag) {
            (Some(subscription), _) => {
                let words = [updated(last, subscription), Vec::from_iter(flag.map(String::from))].concat();
                Problem::default()
                    .hint("Start its daemon. This is the command that last started it, with the subscription's current choices:")
                    .command(quoted_command(&words))
            }
            (None, Some(flag)) => Problem::default().hint(format!("Start its daemon with {flag}.")),
            (None, None) => Problem::default().hint("Start its daemon."),
        };
        Self(problem.hint)
    }

    pub fn add_to(&self, problem: Problem) -> Problem {
        self.0.iter().fold(problem, Problem::hint)
    }
}

/// Changes the command so that it does not undo what `pgbraid set` and `pgbraid tables` have stored since.
fn updated(mut words: Vec<String>, subscription: &Subscription) -> Vec<String> {
    let Subscription { publications, own_publication, tables, excluded_tables, keyless, .. } = subscription;
    let lists_tables = *own_publication && !subscription.follows_schema;
    let choices = [
        ("publication", !own_publication, &publications[..]),
        ("table", lists_tables, tables),
        ("exclude-table", lists_tables, excluded_tables),
        ("keyless", *own_publication, keyless.as_slice()),
    ];
    for key in subscription.settings.keys().map(String::as_str).chain(choices.map(|(key, ..)| key)) {
        words.retain(|word| !word.starts_with(&format!("--{key}=")));
    }
    for (key, _, values) in choices.into_iter().filter(|(_, applies, _)| *applies) {
        words.extend(values.iter().map(|value| format!("--{key}={value}")));
    }
    words
}
