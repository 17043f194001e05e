//! The limits on this role's connections to a server, and how much of each is used.

use serde::Deserialize;

use crate::pg::{Db, Result};

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Server,
    Role,
    Database,
}

#[derive(Deserialize)]
pub struct Limit {
    pub scope: Scope,
    setting: usize,
    /// How much of the limit only other roles may use.
    pub reserved: usize,
    /// How much of the limit is used by sessions other than the subscription's own.
    pub used: usize,
}

impl Limit {
    pub fn allowed(&self) -> usize {
        self.setting.saturating_sub(self.reserved)
    }

    pub fn free(&self) -> usize {
        self.allowed().saturating_sub(self.used)
    }
}

pub fn limits(db: &mut Db, subscription: &str) -> Result<Vec<Limit>> {
    db.rows(include_str!("connections.sql"), &[subscription])
}
