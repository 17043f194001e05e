//! The apply engine. It turns the source's stream into target transactions that run in parallel and commit in the
//! source's order.
//!
//! The engine does no I/O. The caller gives it input, [`Event`]s and the time, and carries out its [`Action`]s. The
//! daemon and the simulator are two such callers.
//!
//! # The obvious design, and the cases that break it
//!
//! The obvious design gives each source transaction to the next free writer, and commits them in order.
//!
//! 1. **Transactions are small.** A round trip and a commit for each would be slower than one apply worker. So
//!    consecutive transactions form a *batch*, which is one target transaction (`batch`). Within it each row keeps only
//!    its net change (`collapse`), and one statement handles many rows.
//!
//! 2. **T1 inserts a row, and T2 updates it.** If T2 runs first, it finds no row. Waiting for all of T1 would make the
//!    batches serial, since large batches nearly always share a row. So a batch is divided (`schedule`). Its *early
//!    steps* have the rows that no uncommitted batch touches, and run at once. Its *tail* has the other rows, and runs
//!    in its *turn*, when every earlier batch has committed.
//!
//! 3. **T1 changes row 1's email from A to B, and T2 gives A to row 2.** The keys differ, and pgoutput does not send
//!    the old email. If T2 runs first, the unique index refuses it. So a failure before a batch's turn proves nothing.
//!    The batch is rolled back and *replayed* row by row, and only a failure in source order is real (`recovery`).
//!
//! 4. **T2 has taken a lock that T1 needs.** T1 waits for T2 on the server, and T2 waits for T1's commit in the engine.
//!    The server's deadlock detector sees only half of that. So the engine asks who blocks the oldest batch, and rolls
//!    back later work that does (`recovery`).
//!
//! 5. **The daemon dies while a commit is on its way.** Each target transaction moves the progress row with a
//!    compare-and-set, so the row says exactly what is applied, and a second attempt cannot commit (`progress`).
//!
//! 6. **The target crashes.** Commits do not wait for its disk, so it can lose some. The source is told only the LSN
//!    that a later flush has made durable, and sends the rest again (`progress`, `flush`, `feedback`).
//!
//! 7. **A transaction is larger than memory.** The source streams it while it runs. It is kept in the spool, and one
//!    writer applies it before its commit (`streamed`, `speculation`). If the spool cannot hold it, the source sends
//!    it again at its commit, and it goes through one writer in segments, with no disk.
//!
//! 8. **The target waits for its disk.** The number of writers follows the work (`pool_size`), and idle ones read a
//!    large transaction's rows into the cache (`read_ahead`).
//!
//! 9. **A prepared transaction cannot move the progress row.** The next commit does that for it, so prepared
//!    transactions can overlap (`two_phase`).
//!
//! 10. **A transaction adds a column, and then writes to it.** Its rows cannot be bound before the command has run, and
//!     only its own writer sees the result. So a transaction with DDL goes through one writer in segments, and that
//!     writer describes its tables. The lookups of later transactions wait for its commit (`receiver`).
//!
//! 11. **In a group, the source had seen a third node's write.** Its later transactions may need that write, which comes
//!     through another link. So the stream says what the source has applied, and the engine waits for it (`causal`).
//!
//! # Positions
//!
//! As in `pg_stat_replication`, every transaction that commits before the *received* LSN has arrived, before the
//! *applied* LSN is visible on the target, and before the *flushed* LSN survives a crash of the target.
//!
//! # Invariants
//!
//! The engine asserts these in release builds too. A panic costs a restart, and a wrong guess could cost a row.
//!
//! - The open target transactions are queued in the source's commit order, each on a writer of its own.
//! - Only the oldest of them moves the progress row, and it moves it forward from where the last one left it.
//! - The progress row does not pass a dependency on another node that is unmet.
//! - Nothing is queued behind a transaction that is exclusive or replayed.
//! - The source is told no LSN beyond the flushed one, except over WAL that has nothing for the target.
//! - No input is taken while a lookup is unanswered, or after the end of the input.

mod assembler;
mod batch;
mod batch_size;
mod bulk;
mod causal;
mod change;
mod collapse;
mod engine;
mod key_order;
mod lag;
mod last_write;
mod pool_size;
mod progress;
pub mod read_ahead;
mod schedule;
mod streamed;

pub use assembler::{
    DecodeOptions, DecodeStop, Description, Lookup, MARKER_PREFIX, MAX_RECORDED, MOST_NODES, STATE_SCHEMA,
    TableFilter,
};
pub use batch_size::MANY_STEPS;
pub use bulk::{BULK_FILE_BYTES, BulkItem, BulkSlot, Pass, Passes};
pub use causal::{DEPENDENCY_PREFIX, Dependency, PeerKey, PeerProgress};
pub use change::{Change, Effect, PreparedOutcome, Row, Step, Truncate, Verb, Write, XactEnd, describe_key};
pub use engine::{
    Action, Blocker, Counters, Engine, Event, Failure, Finish, Gauges, Job, JobEnd, JobStart, Limits,
    ReadEnd, Start, StopReason, Wait,
};
pub(crate) use key_order::{locality, sort_by_key};
pub use lag::Lag;
pub(crate) use last_write::{KeyState, winners, writes};
pub use pool_size::{Activity, SizeReason};
pub use progress::{ALLOWANCE, Commit, DurableLsn, ProgressUpdate, Resume};
pub use schedule::{BatchId, Scheduler, by_table};
pub use streamed::{Spool, SpoolError};
