//! Sets the target's `NOT VALID` checks aside for a copy, because the source's older rows may violate them.
//!
//! A check is dropped in the transaction that stores the step which adds it again, so no failure can lose it.

use pgbraid_core::schema::{SchemaStep, Section};

use crate::catalog::unvalidated::{self, UnvalidatedCheck};
use crate::pg::{Connections, Result};
use crate::schema::steps;
use crate::state::{Subscription, ownership};

/// `tables` are OIDs on the target. Only a check that is `NOT VALID` on both sides is set aside.
pub fn set_aside(both: &mut Connections<'_>, subscription: &Subscription, tables: &[u32]) -> Result<()> {
    let names = unvalidated::names(both.source)?;
    if names.is_empty() {
        return Ok(());
    }
    both.target.transaction(|db| {
        ownership::assert_owner(db, subscription)?;
        db.execute("SET LOCAL lock_timeout = '1s'")?;
        let checks = unvalidated::on_tables(db, tables, &names)?;
        checks.iter().try_for_each(|check| db.execute(&check.removal).map(drop))?;
        let step = |(UnvalidatedCheck { name, owner, schema_name, creation, .. }, id)| SchemaStep {
            id,
            section: Section::SetAside,
            object: format!("check constraint {name}"),
            sql: creation,
            owner,
            schema_name,
            runs_as_owner: true,
            is_trusted: true,
            ..SchemaStep::default()
        };
        steps::store(db, &subscription.name, &checks.into_iter().zip(1..).map(step).collect::<Vec<_>>())
            .map(drop)
    })
}
