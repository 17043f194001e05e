//! The slots in which a node keeps its writes for the others.

use pgbraid_core::group::{NodeRecord, link_name};
use pgbraid_core::restart::check_slot;
use pgbraid_core::text::array;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::{Group, Node, record};
use crate::pg::{Db, Kind, Result};
use crate::source::slot;
use crate::source::snapshot::Snapshot;

/// Creates a slot for each of these readers, replacing any earlier one. Returns the snapshot at which the slots start.
pub fn start(
    group: &Group,
    node: &Node,
    own: &NodeRecord,
    readers: &[&Node],
    db: &mut Db,
    interrupt: &Interrupt,
) -> Result<Snapshot> {
    for reader in readers {
        let name = group.link(node, reader);
        if !own.readers.contains(&reader.name) && slot::find(db, &name)?.is_some() {
            let message = format!("it has a replication slot \"{name}\" that the group did not make");
            let hint = "Choose another --name, or drop the slot if nothing needs it.";
            return Err(Kind::Refused.because(Problem::new(message).hint(hint)));
        }
        record::add_reader(db, &reader.name)?;
        slot::remove(db, &name, interrupt)?;
    }
    let snapshot = Snapshot::take(&node.server(), interrupt)?;
    readers.iter().try_for_each(|reader| slot::copy(db, &snapshot.slot, &group.link(node, reader)))?;
    Ok(snapshot)
}

/// Whether the slot has every write from `start` on. `None` if there is no such slot.
pub fn reaches_back(db: &mut Db, name: &str, start: Lsn) -> Result<Option<bool>> {
    Ok(slot::find(db, name)?.map(|slot| check_slot(Some(&slot), start).is_ok()))
}

/// The LSN up to which every reader has this node's WAL on its disk.
pub fn confirmed(db: &mut Db, own: &NodeRecord) -> Result<Lsn> {
    let names = own.readers.iter().map(|reader| link_name(&own.group, &own.name, reader));
    let sql = "SELECT coalesce(min(confirmed_flush_lsn), '0/0') FROM pg_replication_slots WHERE slot_name = ANY ($1::name[])";
    db.value(sql, &[&array(names)])
}
