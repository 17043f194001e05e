//! Decodes the backlog through SQL. It reads a temporary copy of the slot, so it can run ahead of the confirmed LSN.
//!
//! The output goes into spool files, so that the source can decode the next pass meanwhile. Correctness does not
//! depend on it: after any failure the stream reads the same transactions, and reports what is wrong.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crossbeam_channel::Sender;
use pgbraid_core::apply::{BULK_FILE_BYTES, BulkItem, BulkSlot, Pass, Passes};
use pgbraid_core::protocol::Format;
use pgbraid_core::restart::PgoutputOptions;
use pgbraid_core::text::{ident, join, literal};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::{CopyRead, Interrupt};

use super::events::EventQueue;
use super::spool;
use crate::pg::{Db, Error, Kind, Result, wait};

/// A pass's statement holds back vacuum on the source, so each pass pauses at most this many times for disk space.
const MAX_PAUSES: u32 = 500;
const PAUSE: Duration = Duration::from_millis(10);
/// The source keeps a pass's output in memory up to this size, and then in a temporary file.
const WORK_MEM_KB: u32 = 64 * 1024;
const BUFFER_BYTES: usize = 128 * 1024;
/// Binary COPY starts with a signature, flags and an extension length. Each row starts with its number of fields.
const COPY_HEADER_BYTES: usize = 19;
const ROW_HEADER_BYTES: usize = 2;

#[derive(Clone, Copy)]
pub struct BulkRequest<'a> {
    pub slot: &'a str,
    pub publications: &'a [String],
    pub pgoutput: PgoutputOptions,
    /// The PID of the stream's walsender, which identifies the server that the stream comes from.
    pub walsender: i32,
    pub folder: &'a Path,
}

impl BulkRequest<'_> {
    /// The options for pgoutput, as the last arguments of a decoding function.
    pub fn options(&self) -> String {
        let names = literal(&join(self.publications.iter().map(|name| ident(name))));
        let origin = if self.pgoutput.is_local_only { ", 'origin', 'none'" } else { "" };
        let is_binary = self.pgoutput.format == Format::Binary;
        format!(
            "'proto_version', '2', 'publication_names', {names}, 'messages', 'true', 'binary', '{is_binary}'{origin}"
        )
    }
}

/// A file of pgoutput messages, each preceded by its length.
pub struct BulkFile {
    /// `None` once every message has been read.
    file: Option<(BufReader<File>, DiskUse)>,
    left: u64,
    /// In a pass's last file, where the pass ends.
    end: Option<BulkItem<'static>>,
    message: Vec<u8>,
}

/// Counts a file's bytes in the total of all files, until it is dropped.
struct DiskUse {
    total: Arc<AtomicU64>,
    bytes: u64,
}

impl Drop for DiskUse {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl BulkFile {
    pub fn next(&mut self) -> io::Result<Option<BulkItem<'_>>> {
        self.file.take_if(|_| self.left == 0);
        let Some((file, _)) = &mut self.file else { return Ok(self.end.take()) };
        let mut length = [0; 4];
        file.read_exact(&mut length)?;
        self.message.resize(u32::from_be_bytes(length) as usize, 0);
        file.read_exact(&mut self.message)?;
        self.left -= 4 + self.message.len() as u64;
        Ok(Some(BulkItem::Message(&self.message)))
    }
}

/// Sends files to the leader, and keeps their total size under a limit.
pub struct FileSender<'a> {
    events: &'a EventQueue,
    files: Sender<BulkFile>,
    held: Arc<AtomicU64>,
    /// The limit on the bytes in files. A single message may exceed it.
    disk_limit: u64,
    interrupt: Interrupt,
}

impl<'a> FileSender<'a> {
    pub fn new(
        files: Sender<BulkFile>,
        events: &'a EventQueue,
        disk_limit: u64,
        interrupt: Interrupt,
    ) -> Self {
        Self { files, events, disk_limit, held: Arc::default(), interrupt }
    }

    fn send(&self, file: BufWriter<File>, left: u64, end: Option<BulkItem<'static>>) -> Result<()> {
        let mut file = file.into_inner().map_err(io::Error::from)?;
        file.rewind()?;
        self.held.fetch_add(left, Ordering::Relaxed);
        let disk_use = DiskUse { total: Arc::clone(&self.held), bytes: left };
        let file = Some((BufReader::with_capacity(BUFFER_BYTES, file), disk_use));
        self.files
            .send(BulkFile { file, left, end, message: Vec::new() })
            .map(|()| self.events.wake())
            .map_err(|_| Error::interrupted())
    }

    /// Waits until another file fits. `pauses` counts down the pauses that the pass has left.
    fn wait_for_space(&self, pauses: &mut u32) -> Result<()> {
        wait::until(&self.interrupt, PAUSE, || {
            if self.held.load(Ordering::Relaxed) + BULK_FILE_BYTES <= self.disk_limit {
                return Ok(Some(()));
            }
            let slow = || {
                Kind::Transient.because(Problem::new(
                    "the target applies changes more slowly than the source decodes them",
                ))
            };
            *pauses = pauses.checked_sub(1).ok_or_else(slow)?;
            Ok(None)
        })
    }
}

/// Sends files from a temporary slot named `copy` until it is interrupted. Sends none if the backlog is short, or
/// the source is not suitable for bulk decoding.
pub fn decode(
    db: &mut Db,
    request: &BulkRequest<'_>,
    copy: &str,
    received: Lsn,
    sender: &FileSender<'_>,
) -> Result<()> {
    // A copy of the slot would not wait for standbys, and a copy on a standby could cross onto a new timeline. Two
    // slots must stay free for tablesync. After a failover, this connection may be to another server than the stream's.
    let is_suitable = "SELECT NOT pg_is_in_recovery() AND coalesce(current_setting('synchronized_standby_slots', true), '') = ''
                              AND current_setting('max_replication_slots')::int - count(*) > 2
                              AND count(*) FILTER (WHERE (slot_name, active_pid) = ($1, $2::int)) = 1
                       FROM pg_replication_slots";
    let mut passes = Passes::after(received);
    if !db.value::<bool>(is_suitable, &[request.slot, &request.walsender.to_string()])?
        || !passes.is_worthwhile(slot_lsns(db, request.slot)?)
    {
        return Ok(());
    }
    // Lets the backend notice within a pass that pgbraid is gone. Not every platform has it.
    db.set(&[("client_connection_check_interval", "200ms")]).ok();
    db.execute(&format!("SELECT set_config(name, greatest(setting::int, {WORK_MEM_KB})::text, false) FROM pg_settings WHERE name = 'work_mem'"))?;
    db.query("SELECT pg_copy_logical_replication_slot($1, $2, true)", &[request.slot, copy])?;
    loop {
        let pass = wait::until(&sender.interrupt, PAUSE, || Ok(passes.next(slot_lsns(db, copy)?)))?;
        if decode_pass(db, request, copy, pass, &passes, sender)? {
            // A pass moves `restart_lsn` only part of the way. Advance it as far as it can go, so that the next pass
            // reads less WAL again and returns new commits quickly.
            db.query("SELECT pg_replication_slot_advance(slot_name, confirmed_flush_lsn) FROM pg_replication_slots WHERE slot_name = $1", &[copy])?;
            sender.interrupt.sleep(PAUSE)?;
            // Short passes would otherwise pile up files for as long as the target is stalled.
            wait::until(&sender.interrupt, PAUSE, || Ok(sender.files.is_empty().then_some(())))?;
        }
    }
}

fn slot_lsns(db: &mut Db, slot: &str) -> Result<BulkSlot> {
    let sql =
        "SELECT restart_lsn AS restart, confirmed_flush_lsn AS confirmed, pg_current_wal_flush_lsn() AS end
               FROM pg_replication_slots WHERE slot_name = $1";
    db.row(sql, &[slot])?.ok_or_else(|| db.unexpected("no slot"))
}

/// Returns whether bulk decoding has caught up.
fn decode_pass(
    db: &mut Db,
    request: &BulkRequest<'_>,
    slot: &str,
    Pass { upto, messages }: Pass,
    passes: &Passes,
    sender: &FileSender<'_>,
) -> Result<bool> {
    let changes =
        format!("pg_logical_slot_get_binary_changes('{slot}', '{upto}', {messages}, {})", request.options());
    db.execute(&format!("COPY (SELECT ({changes}).data) TO STDOUT (FORMAT binary)"))?;
    let create = || spool::create(request.folder).map(|file| BufWriter::with_capacity(BUFFER_BYTES, file));
    let (mut file, mut length, mut header) = (create()?, 0, COPY_HEADER_BYTES + ROW_HEADER_BYTES);
    let mut pauses = MAX_PAUSES;
    loop {
        let after = match db.connection.try_read_copy().map_err(|error| db.error(error))? {
            CopyRead::Data(row) => {
                // COPY's trailer is only a row header, so it adds nothing.
                let message = row.get(std::mem::replace(&mut header, ROW_HEADER_BYTES)..).unwrap_or_default();
                file.write_all(message)?;
                length += message.len() as u64;
                None
            }
            CopyRead::Pending => {
                db.connection.await_copy().map(|()| None).map_err(|error| db.error(error))?
            }
            CopyRead::Ended(_) => Some(slot_lsns(db, slot)?),
        };
        if length < BULK_FILE_BYTES && after.is_none() {
            continue;
        }
        // PostgreSQL 18 only warns of a missing publication, and goes on without its changes.
        if let Some(warning) = db.connection.take_notices().first() {
            return Err(db.server_error(warning));
        }
        let full = std::mem::replace(&mut file, create()?);
        let end = after
            .map(|slot| BulkItem::End { lsn: slot.confirmed, is_caught_up: !passes.is_worthwhile(slot) });
        sender.send(full, std::mem::take(&mut length), end)?;
        sender.wait_for_space(&mut pauses)?;
        if let Some(BulkItem::End { is_caught_up, .. }) = end {
            return Ok(is_caught_up);
        }
    }
}
