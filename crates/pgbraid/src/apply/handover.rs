//! Starts the walsender that takes over from bulk decoding, while bulk decoding goes on.

use pgbraid_core::protocol::Frame;
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::Interrupt;

use super::bulk_decoding::BulkRequest;
use super::events::Message;
use crate::pg::{Kind, Result, Server};
use crate::source::slot;
use crate::source::stream::Stream;

/// Returns once the walsender has come to `from`. `bulk_slot` is the temporary slot that bulk decoding reads.
pub fn start_walsender(
    source: &Server,
    name: &str,
    request: &BulkRequest<'_>,
    bulk_slot: &str,
    from: Lsn,
    interrupt: &Interrupt,
) -> Result<Message> {
    let mut db = source.connect(&format!("bulk {name}"), interrupt)?;
    // Decoding through SQL up to the confirmed LSN returns nothing, but moves `restart_lsn`. The new walsender would
    // take four times as long to read that WAL.
    let skip = format!(
        "SELECT FROM pg_replication_slots, pg_logical_slot_peek_binary_changes(slot_name, confirmed_flush_lsn, 1, {}) WHERE slot_name = $1",
        request.options()
    );
    slot::retry_while_in_use(interrupt, || db.query(&skip, &[request.slot]))?;
    let replication = source.connect_for_replication(name, interrupt)?;
    let mut stream = Stream::start(
        replication,
        None,
        request.slot,
        from,
        request.publications,
        request.pgoutput,
        interrupt,
    )?;
    // A temporary slot exists only on the server that made it, so all three connections are to the same one.
    let is_continuous = "SELECT count(*) = 2 FROM pg_replication_slots
                         WHERE slot_name = $1 OR (slot_name, active_pid) = ($2, $3::int) AND confirmed_flush_lsn <= $4::pg_lsn";
    if !db.value::<bool>(
        is_continuous,
        &[bulk_slot, request.slot, &stream.pid().to_string(), &from.to_string()],
    )? {
        return Err(
            Kind::Transient.because(Problem::new("the source or its slot has changed during bulk decoding"))
        );
    }
    loop {
        let Some(frame) = stream.next()? else {
            stream.await_input()?;
            continue;
        };
        match Frame::decode(&frame) {
            Ok(Frame::Keepalive { lsn, .. }) if lsn < from => stream.confirm(None)?,
            _ => return Ok(Message::Walsender(Box::new(stream), frame.to_vec())),
        }
    }
}
