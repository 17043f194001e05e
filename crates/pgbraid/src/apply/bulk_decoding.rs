//! Decodes the backlog through SQL, on a temporary copy of the slot, so that it can run ahead of what is confirmed.
//!
//! The output goes into files without a name, which frees the source to decode the next chunk. Nothing
//! depends on it: after any failure the stream reads the same transactions, and reports what is wrong.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_channel::Sender;
use pgbraid_core::apply::{BULK_FILE_BYTES, BulkItem, BulkSlot, Chunk, Chunks};
use pgbraid_core::protocol::Format;
use pgbraid_core::text::{ident, join, literal};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::{CopyRead, Interrupt};

use super::spool;
use crate::pg::{Db, Error, Kind, Result};

/// A chunk's statement holds back vacuum on the source, so it waits for room this often, for this long each time.
const PAUSES: (u32, Duration) = (500, Duration::from_millis(10));
const BUFFER: usize = 128 * 1024;
/// The signature, flags and extension length of binary COPY, and then a row's count of fields.
const HEADERS: (usize, usize) = (19, 2);

/// What to decode.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub slot: &'a str,
    pub publications: &'a [String],
    pub format: Format,
    pub is_local_only: bool,
    /// The stream has every transaction that commits before this.
    pub received: Lsn,
    /// The stream's backend, by which its server is known.
    pub walsender: i32,
    pub folder: &'a Path,
    /// The bound on the bytes in files, which one message may exceed.
    pub room: u64,
}

/// Messages, each after its length.
pub struct Segment {
    /// Until it is read.
    file: Option<(BufReader<File>, Share)>,
    left: u64,
    /// It is the last of the chunk that ends here.
    end: Option<Lsn>,
    message: Vec<u8>,
}

/// A file's part of the bytes that all files hold.
struct Share(Arc<AtomicU64>, u64);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

impl Segment {
    pub fn next(&mut self) -> io::Result<Option<BulkItem<'_>>> {
        self.file.take_if(|_| self.left == 0);
        let Some((file, _)) = &mut self.file else { return Ok(self.end.take().map(BulkItem::End)) };
        let mut length = [0; 4];
        file.read_exact(&mut length)?;
        self.message.resize(u32::from_be_bytes(length) as usize, 0);
        file.read_exact(&mut self.message)?;
        self.left -= 4 + self.message.len() as u64;
        Ok(Some(BulkItem::Message(&self.message)))
    }
}

/// Where segments go.
pub struct Outlet {
    segments: Sender<Segment>,
    held: Arc<AtomicU64>,
    interrupt: Interrupt,
}

impl Outlet {
    pub fn new(segments: Sender<Segment>, interrupt: Interrupt) -> Self {
        Self { segments, held: Arc::default(), interrupt }
    }

    fn send(&self, file: BufWriter<File>, left: u64, end: Option<Lsn>) -> Result<()> {
        let mut file = file.into_inner().map_err(io::Error::from)?;
        file.rewind()?;
        self.held.fetch_add(left, Ordering::Relaxed);
        let file = Some((BufReader::with_capacity(BUFFER, file), Share(Arc::clone(&self.held), left)));
        self.segments.send(Segment { file, left, end, message: Vec::new() }).map_err(|_| Error::interrupted())
    }

    /// Waits until another segment fits, and takes each pause from `pauses`.
    fn await_room(&self, room: u64, pauses: &mut u32) -> Result<()> {
        while self.held.load(Ordering::Relaxed) + BULK_FILE_BYTES > room {
            let slow = || Kind::Transient.because(Problem::new("the target takes longer than the source"));
            *pauses = pauses.checked_sub(1).ok_or_else(slow)?;
            self.interrupt.sleep(PAUSES.1)?;
        }
        Ok(())
    }
}

/// Sends segments until the backlog is small. It sends none if the source is no place for this.
pub fn decode(db: &mut Db, request: &Request<'_>, outlet: &Outlet) -> Result<()> {
    // A copy of the slot would not wait for standbys, and one on a standby could cross onto a new timeline.
    // Two slots stay free for a table that joins. After a failover the address may lead to another server.
    let is_suitable = "SELECT NOT pg_is_in_recovery() AND coalesce(current_setting('synchronized_standby_slots', true), '') = ''
                              AND current_setting('max_replication_slots')::int - count(*) > 2
                              AND count(*) FILTER (WHERE (slot_name, active_pid) = ($1, $2::int)) = 1
                       FROM pg_replication_slots";
    let mut chunks = Chunks::after(request.received);
    let is_suitable = db.value(is_suitable, &[request.slot, &request.walsender.to_string()])?;
    let first = if is_suitable { chunks.next(reading(db, request.slot)?) } else { None };
    let Some(mut next) = first else { return Ok(()) };
    let copy = format!("pgbraid_bulk_{:016x}", fastrand::u64(..));
    // Lets the backend notice within a chunk that pgbraid is gone. Not every platform has it.
    db.set(&[("client_connection_check_interval", "200ms")]).ok();
    db.query("SELECT pg_copy_logical_replication_slot($1, $2, true)", &[request.slot, &copy])?;
    loop {
        let now = chunk(db, request, (&copy, next), outlet)?;
        let Some(later) = chunks.next(now) else { return Ok(()) };
        next = later;
    }
}

fn reading(db: &mut Db, slot: &str) -> Result<BulkSlot> {
    let sql =
        "SELECT restart_lsn AS restart, confirmed_flush_lsn AS confirmed, pg_current_wal_flush_lsn() AS end
               FROM pg_replication_slots WHERE slot_name = $1";
    db.row(sql, &[slot])?.ok_or_else(|| db.unexpected("no slot"))
}

/// Returns where the slot is afterwards.
fn chunk(
    db: &mut Db,
    request: &Request<'_>,
    (slot, Chunk { upto, messages }): (&str, Chunk),
    outlet: &Outlet,
) -> Result<BulkSlot> {
    let origin = if request.is_local_only && db.version() >= 160_000 { ", 'origin', 'none'" } else { "" };
    db.execute(&format!(
        "COPY (SELECT (pg_logical_slot_get_binary_changes('{slot}', '{upto}', {messages}, 'proto_version', '2',
                   'publication_names', {}, 'messages', 'true', 'binary', '{}'{origin})).data) TO STDOUT (FORMAT binary)",
        literal(&join(request.publications.iter().map(|name| ident(name)))),
        request.format == Format::Binary,
    ))?;
    let create = || spool::create(request.folder).map(|file| BufWriter::with_capacity(BUFFER, file));
    let (mut file, mut length, mut header) = (create()?, 0, HEADERS.0 + HEADERS.1);
    let mut pauses = PAUSES.0;
    loop {
        let after = match db.connection.try_read_copy().map_err(|error| db.error(error))? {
            CopyRead::Data(row) => {
                // The trailer is only a count of fields.
                let counted = row.get(std::mem::replace(&mut header, HEADERS.1)..).unwrap_or_default();
                file.write_all(counted)?;
                length += counted.len() as u64;
                None
            }
            CopyRead::Pending => {
                db.connection.await_copy().map(|()| None).map_err(|error| db.error(error))?
            }
            CopyRead::Ended(_) => Some(reading(db, slot)?),
        };
        if length < BULK_FILE_BYTES && after.is_none() {
            continue;
        }
        // PostgreSQL 18 only warns of a missing publication, and goes on without its changes.
        if let Some(warning) = db.connection.take_notices().first() {
            return Err(db.refusal(warning));
        }
        let full = std::mem::replace(&mut file, create()?);
        outlet.send(full, std::mem::take(&mut length), after.map(|slot| slot.confirmed))?;
        outlet.await_room(request.room, &mut pauses)?;
        if let Some(after) = after {
            return Ok(after);
        }
    }
}
