//! A connection, its waits, and statements that run one at a time.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use pq_sys::{ExecStatusType, PGcancelConn, PGresult};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::connect::{Handle, c_string, connect, owned};
use crate::conninfo::check_conninfo;
use crate::interrupt::POLL_INTERVAL;
use crate::rows::{c_text, diagnose};
use crate::{Diagnostic, Error, Interrupt, Params, Rows};

/// The most notices that are kept until someone takes them. Later ones are dropped.
const MAX_NOTICES: usize = 64;

#[derive(Debug, Default)]
struct Notices {
    any: AtomicBool,
    /// The server reports a cancelled wait for its standbys only as a warning, and the commit succeeds.
    is_unreplicated: AtomicBool,
    list: Mutex<Vec<Diagnostic>>,
}

#[derive(Debug)]
pub struct Connection {
    // Declared first, so that the connection closes before `notices`, which it points to, is freed.
    pub(crate) handle: Handle,
    notices: Arc<Notices>,
    interrupt: Interrupt,
    cancel: Interrupt,
    timeout: Duration,
}

impl Connection {
    /// Connects. The string, a service file and the environment override `defaults`, and `overrides` override all.
    pub fn open(
        conninfo: &str,
        defaults: &[(&str, &str)],
        overrides: &[(&str, &str)],
        interrupt: &Interrupt,
    ) -> Result<Self, Error> {
        if !check_conninfo(conninfo) {
            return Err(Error::Connection("the connection string is malformed".into()));
        }
        let (options, defaults) = (owned(&[&[("dbname", conninfo)], overrides].concat()), owned(defaults));
        let handle = interrupt.detach(move || connect(options, defaults))??;
        let notices = Arc::<Notices>::default();
        // SAFETY: the connection is live, and `notices` outlives it.
        let blocking = unsafe {
            pq_sys::PQsetNoticeReceiver(
                handle.raw(),
                Some(keep_notice),
                Arc::as_ptr(&notices).cast_mut().cast(),
            );
            pq_sys::PQsetnonblocking(handle.raw(), 1) != 0
        };
        if blocking {
            return Err(handle.error());
        }
        let (interrupt, cancel) = (interrupt.clone(), Interrupt::default());
        Ok(Self { handle, notices, interrupt, cancel, timeout: Duration::MAX })
    }

    /// While `cancel` is raised, a long wait asks the server to cancel the running statement.
    pub fn cancel_on(&mut self, cancel: Interrupt) {
        self.cancel = cancel;
    }

    /// Replaces the interrupt that was given to [`open`](Self::open).
    pub fn interrupt_on(&mut self, interrupt: Interrupt) {
        self.interrupt = interrupt;
    }

    /// A wait fails if the server stays silent for this long. The connection is then unusable.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// The value that a connection option has, from any origin. It is empty if the option is not set.
    pub fn option(&self, keyword: &str) -> String {
        self.handle.option(keyword)
    }

    /// The server's version, such as 180006.
    pub fn server_version(&self) -> u32 {
        // SAFETY: the connection is live.
        unsafe { pq_sys::PQserverVersion(self.handle.raw()) as u32 }
    }

    pub fn is_in_transaction(&self) -> bool {
        // SAFETY: the connection is live.
        unsafe {
            pq_sys::PQtransactionStatus(self.handle.raw()) != pq_sys::PGTransactionStatusType::PQTRANS_IDLE
        }
    }

    pub fn backend_pid(&self) -> i32 {
        // SAFETY: the connection is live.
        unsafe { pq_sys::PQbackendPID(self.handle.raw()) }
    }

    /// A setting that the server reports by itself, such as `server_encoding`; empty if unknown.
    pub fn reported(&self, setting: &CStr) -> String {
        // SAFETY: the connection is live, and the value is copied at once.
        unsafe { c_text(pq_sys::PQparameterStatus(self.handle.raw(), setting.as_ptr())) }
    }

    /// The socket, for waiting on it together with something else.
    pub fn socket(&self) -> Result<BorrowedFd<'_>, Error> {
        // SAFETY: only calls that take `&mut self` can close the socket.
        unsafe {
            match pq_sys::PQsocket(self.handle.raw()) {
                ..0 => Err(self.handle.error()),
                socket => Ok(BorrowedFd::borrow_raw(socket)),
            }
        }
    }

    /// Takes the notices and warnings received so far. The call is cheap when there are none.
    pub fn take_notices(&mut self) -> Vec<Diagnostic> {
        if !self.notices.any.load(Ordering::Relaxed) {
            return Vec::new();
        }
        self.notices.any.store(false, Ordering::Relaxed);
        std::mem::take(&mut self.notices.list.lock())
    }

    /// Runs statements without parameters and returns the last result. It also starts a COPY.
    pub fn execute(&mut self, sql: impl Into<Vec<u8>>) -> Result<Rows, Error> {
        let sql = c_string(sql)?;
        // SAFETY: the connection is live and the text is a C string.
        self.sent(unsafe { pq_sys::PQsendQuery(self.handle.raw(), sql.as_ptr()) })?;
        self.last_result()
    }

    pub fn query(&mut self, sql: impl Into<Vec<u8>>, params: &Params<'_>) -> Result<Rows, Error> {
        self.send_query(sql, params)?;
        self.last_result()
    }

    /// Queues one statement with parameters, for a pipeline.
    pub fn send_query(&mut self, sql: impl Into<Vec<u8>>, params: &Params<'_>) -> Result<(), Error> {
        let (sql, values) = (c_string(sql)?, params.pointers());
        // SAFETY: the three arrays have `count` elements, and libpq copies what they point to.
        self.sent(unsafe {
            pq_sys::PQsendQueryParams(
                self.handle.raw(),
                sql.as_ptr(),
                params.count(),
                ptr::null(),
                values.as_ptr(),
                params.lengths.as_ptr(),
                params.formats.as_ptr(),
                0,
            )
        })
    }

    pub(crate) fn sent(&self, status: c_int) -> Result<(), Error> {
        if status == 1 { Ok(()) } else { Err(self.handle.error()) }
    }

    /// Reads results until the command ends or a COPY starts. The first error wins.
    pub(crate) fn last_result(&mut self) -> Result<Rows, Error> {
        use ExecStatusType::{PGRES_COPY_BOTH, PGRES_COPY_IN, PGRES_COPY_OUT};
        let mut last = None;
        loop {
            let rows = match (self.next_result(), &last) {
                (Ok(Some(rows)), _) => rows,
                (Ok(None), _) | (Err(Error::Connection(_)), Some(Err(_))) => break,
                (Err(error), _) => return Err(error),
            };
            if matches!(rows.status(), PGRES_COPY_IN | PGRES_COPY_OUT | PGRES_COPY_BOTH) {
                return Ok(rows);
            }
            if !matches!(last, Some(Err(_))) {
                last = Some(rows.checked());
            }
        }
        self.require_replicated()?;
        last.unwrap_or_else(|| Err(self.handle.error()))
    }

    /// Fails if a commit since the last call did not wait for the synchronous standbys as it should have.
    pub(crate) fn require_replicated(&self) -> Result<(), Error> {
        let is_unreplicated = self.notices.is_unreplicated.swap(false, Ordering::Relaxed);
        if is_unreplicated { Err(Error::Unreplicated) } else { Ok(()) }
    }

    pub(crate) fn next_result(&mut self) -> Result<Option<Rows>, Error> {
        // SAFETY: the connection is live.
        while unsafe { pq_sys::PQisBusy(self.handle.raw()) } == 1 {
            let unsent = self.try_flush()?;
            // Flushing may have read the answer.
            // SAFETY: the connection is live.
            if unsafe { pq_sys::PQisBusy(self.handle.raw()) } == 1 {
                self.wait(unsent)?;
            }
        }
        // SAFETY: the connection is live, and the result becomes ours.
        Ok(NonNull::new(unsafe { pq_sys::PQgetResult(self.handle.raw()) }).map(Rows))
    }

    /// Sends what the socket takes now, and says whether more is left.
    pub fn try_flush(&mut self) -> Result<bool, Error> {
        // SAFETY: the connection is live.
        match unsafe { pq_sys::PQflush(self.handle.raw()) } {
            ..0 => Err(self.handle.error()),
            left => Ok(left == 1),
        }
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        while self.try_flush()? {
            self.wait(true)?;
        }
        Ok(())
    }

    /// Reads what the socket holds now, without waiting.
    pub fn receive(&mut self) -> Result<(), Error> {
        // SAFETY: the connection is live.
        self.sent(unsafe { pq_sys::PQconsumeInput(self.handle.raw()) })
    }

    /// Waits until there is input, and reads it; or, with `to_write`, until there is room for output.
    pub(crate) fn wait(&mut self, to_write: bool) -> Result<(), Error> {
        let flags = if to_write { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let interval = Timespec { tv_sec: 0, tv_nsec: POLL_INTERVAL.subsec_nanos().into() };
        // The timeout counts polls and not the clock, so that it ignores time in which this process was stopped.
        for _ in 0..self.timeout.as_millis() / POLL_INTERVAL.as_millis() {
            if self.interrupt.is_raised() {
                return Err(Error::Interrupted);
            }
            match poll(&mut [PollFd::from_borrowed_fd(self.socket()?, flags)], Some(&interval)) {
                Ok(0) if self.cancel.is_raised() => self.request_cancel()?,
                Ok(0) | Err(rustix::io::Errno::INTR) => {}
                Ok(_) => return self.receive(),
                Err(error) => return Err(Error::Connection(format!("cannot wait for the server: {error}"))),
            }
        }
        Err(Error::Connection(format!("no answer for {} s", self.timeout.as_secs())))
    }

    /// Returns once the server has taken the cancel request, so that the request cannot cancel a later statement.
    fn request_cancel(&mut self) -> Result<(), Error> {
        struct Request(*mut PGcancelConn);
        // SAFETY: a cancel connection shares nothing with the connection that it was made from.
        unsafe impl Send for Request {}
        impl Request {
            fn send(self) {
                // SAFETY: we own it, and libpq accepts null in both calls.
                unsafe {
                    pq_sys::PQcancelBlocking(self.0);
                    pq_sys::PQcancelFinish(self.0);
                }
            }
        }
        // SAFETY: the connection is live.
        let request = Request(unsafe { pq_sys::PQcancelCreate(self.handle.raw()) });
        self.interrupt.detach(move || request.send())
    }
}

unsafe extern "C" fn keep_notice(notices: *mut c_void, result: *const PGresult) {
    // SAFETY: libpq passes the pointer registered in `open`, and a live result.
    let (notices, notice) = unsafe { (&*notices.cast::<Notices>(), diagnose(result)) };
    notices.is_unreplicated.fetch_or(notice.function == "SyncRepWaitForLSN", Ordering::Relaxed);
    let mut list = notices.list.lock();
    if list.len() < MAX_NOTICES {
        list.push(notice);
    }
    notices.any.store(true, Ordering::Relaxed);
}
