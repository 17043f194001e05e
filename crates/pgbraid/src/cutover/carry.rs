//! Copies what the stream has not brought: the bulk while the source takes writes, and the difference inside the fence.

use hashbrown::HashSet;
use pgbraid_core::relation::Policy;
use pgbraid_pq::Interrupt;

use super::locks::{self, LockHolders};
use super::{Request, Waiver};
use crate::pg::{Connections, Db, Error, Kind, Result};
use crate::state::carried::{self, Carried};
use crate::unsent::large_objects::LargeObjects;
use crate::unsent::tables::Pair;
use crate::unsent::views;

pub struct Carry<'a> {
    request: &'a Request,
    policy: Policy,
    /// What the target's copies are known to be, so that they may be replaced.
    carried: Carried,
    /// The files of the source's materialized views that have been compared.
    views: HashSet<u32>,
    large_objects: Option<LargeObjects>,
    /// How many large objects the source had at the last pass.
    pub large_object_count: usize,
}

pub fn waiver_for(pair: &Pair) -> Waiver {
    if pair.source.script.is_some() { Waiver::ExtensionTables } else { Waiver::UnloggedTables }
}

/// Offers the waiver if a person has to fix the cause.
fn offering(waiver: Waiver) -> impl Fn(Error) -> Error {
    move |error| if error.kind == Kind::Blocked { error.map(|problem| waiver.offer(problem)) } else { error }
}

impl<'a> Carry<'a> {
    pub fn new(request: &'a Request, target: &mut Db) -> Result<Self> {
        let (name, policy) = (&request.forward.name, request.forward.tuning.policy(request.trusts_owners));
        let carried = carried::load(target, name)?;
        let large_objects =
            (!request.waives(Waiver::LargeObjects)).then(|| LargeObjects::new(name, &carried));
        Ok(Self { request, policy, carried, views: HashSet::new(), large_objects, large_object_count: 0 })
    }

    /// An error for each copy that would overwrite what only the target has.
    pub fn obstacles(&mut self, both: &mut Connections<'_>, tables: &[Pair]) -> Vec<Error> {
        let large_objects = self
            .large_objects
            .as_mut()
            .map(|it| it.require_replaceable(both, &self.carried).map_err(offering(Waiver::LargeObjects)));
        let table = |pair: &Pair| {
            pair.require_replaceable(both, &self.carried, self.policy).map_err(offering(waiver_for(pair)))
        };
        tables.iter().map(table).chain(large_objects).filter_map(Result::err).collect()
    }

    /// Makes the target's large objects, these tables and then the materialized views equal to the source's.
    pub fn copy(&mut self, both: &mut Connections<'_>, tables: &[Pair]) -> Result<()> {
        for pair in tables {
            let checked = pair.require_replaceable(both, &self.carried, self.policy);
            checked
                .and_then(|()| pair.copy(both, &self.request.forward.name, self.policy))
                .map_err(offering(waiver_for(pair)))?;
            self.carried.insert(pair.name().to_string(), None);
        }
        if let Some(objects) = &mut self.large_objects {
            self.large_object_count = objects.copy(both).map_err(offering(Waiver::LargeObjects))?;
        }
        if self.request.waives(Waiver::MaterializedViews) {
            return Ok(());
        }
        views::refresh_differing(both, &mut self.views, self.request.trusts_owners)
            .map_err(offering(Waiver::MaterializedViews))
    }

    /// No trigger can fence large objects, so the transactions that are writing them are only waited for.
    pub fn wait_for_writers(&self, source: &mut Db, interrupt: &Interrupt) -> Result<()> {
        match self.large_objects {
            Some(_) => locks::wait(source, LockHolders::LargeObjects, interrupt),
            None => Ok(()),
        }
    }
}
