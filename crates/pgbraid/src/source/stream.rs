//! The replication stream: starts it, reads its frames, and sends status updates.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::time::{SystemTime, UNIX_EPOCH};

use pgbraid_core::apply::DurableLsn;
use pgbraid_core::protocol::{Format, POSTGRES_EPOCH, status_update};
use pgbraid_core::restart::PgoutputOptions;
use pgbraid_core::text::{ident, join};
use pgbraid_core::{Lsn, Problem};
use pgbraid_pq::{CopyData, CopyRead, Interrupt};
use rustix::net::sockopt::set_socket_recv_buffer_size;
use rustix::net::{SocketAddrAny, getpeername, getsockname};

use super::server::TimelineGuard;
use super::slot;
use crate::catalog::publication;
use crate::pg::wait::LogOnce;
use crate::pg::{Db, Error, Kind, Result, sqlstate};

/// The most that `wal_sender_timeout` may be, so that the walsender notices a dead connection.
const SENDER_TIMEOUT_MS: u32 = 20_000;

/// The default `logical_decoding_work_mem` is 64MB, all of which could be unsent at a large transaction's commit.
const DECODING_MEMORY: &str = "4MB";
/// The receive buffer for a local source. The kernel doubles it, to the two full packets that TCP needs to keep going.
const LOCAL_BUFFER: usize = 64 * 1024;

pub struct Stream {
    db: Db,
    /// `None` unless the source is a standby.
    guard: Option<TimelineGuard>,
    /// The source repeats a warning for as long as its cause lasts.
    warnings: LogOnce,
}

impl Stream {
    /// Starts streaming the transactions that commit at or after `lsn`.
    pub fn start(
        mut db: Db,
        guard: Option<TimelineGuard>,
        slot: &str,
        lsn: Lsn,
        publications: &[String],
        PgoutputOptions { format, streaming, two_phase, is_local_only }: PgoutputOptions,
        interrupt: &Interrupt,
    ) -> Result<Self> {
        // The replication grammar has no E'' strings, and takes a backslash as it is.
        let names = join(publications.iter().map(|name| ident(name))).replace('\'', "''");
        let protocol = if two_phase { "proto_version '3', two_phase 'true'" } else { "proto_version '2'" };
        let origin = if is_local_only { ", origin 'none'" } else { "" };
        let command = format!(
            "START_REPLICATION SLOT {} LOGICAL {lsn} ({protocol}, publication_names '{names}', \
             messages 'true', streaming '{streaming}', binary '{}'{origin})",
            ident(slot),
            format == Format::Binary,
        );
        db.execute(&format!(
            "SELECT set_config(name, '{SENDER_TIMEOUT_MS}', false) FROM pg_settings
             WHERE name = 'wal_sender_timeout' AND setting::int NOT BETWEEN 1 AND {SENDER_TIMEOUT_MS}"
        ))?;
        if streaming {
            db.execute(&format!(
                "SELECT set_config(name, '{DECODING_MEMORY}', false) FROM pg_settings
                 WHERE name = 'logical_decoding_work_mem' AND source = 'default'"
            ))?;
        }
        bound_local_window(db.connection.socket().map_err(|error| db.error(error))?).ok();
        slot::retry_while_in_use(interrupt, || db.execute(&command))?;
        Ok(Self { db, guard, warnings: LogOnce::default() })
    }

    /// The walsender's process id.
    pub fn pid(&self) -> i32 {
        self.db.pid
    }

    /// The next frame that has been received whole.
    pub fn next(&mut self) -> Result<Option<CopyData>> {
        let read = self.db.connection.try_read_copy();
        for notice in self.db.connection.take_notices() {
            let notice = self.db.server_error(&notice);
            // PostgreSQL 18 only warns of a missing publication, and goes on without its changes.
            if notice.has_code(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE) && !awaits_standby(&notice) {
                return Err(publication::missing_in_stream(notice));
            }
            if self.warnings.is_due(&notice.problem) {
                tracing::warn!("{}", notice.problem);
            }
        }
        match read.map_err(|error| self.db.error(error)) {
            Ok(CopyRead::Data(frame)) => {
                if let Some(guard) = &mut self.guard {
                    guard.check(lsn_of(&frame))?;
                }
                Ok(Some(frame))
            }
            Ok(CopyRead::Pending) => Ok(None),
            Ok(CopyRead::Ended(_)) => {
                Err(Kind::Transient.because(Problem::new("the source ended the stream")))
            }
            Err(error) if error.has_code(sqlstate::UNDEFINED_OBJECT) => {
                Err(publication::missing_in_stream(error))
            }
            Err(error) if awaits_standby(&error) => Err(Error { kind: Kind::Transient, ..error }),
            Err(error) => Err(error),
        }
    }

    /// Reads what the socket holds, without waiting.
    pub fn fill(&mut self) -> Result<()> {
        self.db.connection.receive().map_err(|error| self.db.error(error))
    }

    /// Waits until the socket holds more, and reads it.
    pub fn await_input(&mut self) -> Result<()> {
        self.db.connection.await_copy().map_err(|error| self.db.error(error))
    }

    pub fn socket(&self) -> Result<BorrowedFd<'_>> {
        self.db.connection.socket().map_err(|error| self.db.error(error))
    }

    /// Sends a status update. It never waits: bytes that do not fit in the socket are sent with the next update.
    pub fn confirm(&mut self, durable: Option<DurableLsn>) -> Result<()> {
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .map_or(0, |time| time.as_micros() as i64 - POSTGRES_EPOCH * 1_000_000);
        let connection = &mut self.db.connection;
        let sent = connection
            .queue_copy(&status_update(durable.map(DurableLsn::get), now))
            .and_then(|()| connection.try_flush());
        sent.map(drop).map_err(|error| self.db.error(error))
    }
}

/// Whether the source holds changes back until a standby has them. The setting's name is the same in every language.
fn awaits_standby(error: &Error) -> bool {
    error.problem.message.contains("synchronized_standby_slots")
}

/// Both kinds of frame start with an LSN. In a frame that ends a transaction, it is the transaction's end.
fn lsn_of(frame: &[u8]) -> Lsn {
    Lsn(frame.get(1..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u64::from_be_bytes(*bytes)))
}

/// Shrinks the TCP window for a source on this machine. There, each of the walsender's messages becomes its own packet,
/// which costs the walsender more than decoding does. Once a small window is full, the kernel merges messages.
fn bound_local_window(socket: BorrowedFd<'_>) -> rustix::io::Result<()> {
    let address = |address: SocketAddrAny| SocketAddr::try_from(address).map(|address| address.ip());
    let peer = getpeername(socket)?.map(address).transpose()?;
    if peer.is_some_and(|peer| peer.is_loopback()) || peer == Some(address(getsockname(socket)?)?) {
        set_socket_recv_buffer_size(socket, LOCAL_BUFFER)?;
    }
    Ok(())
}
