//! Opens a connection. The connection string has the same meaning as in `psql`.

use std::ffi::{CString, c_char};
use std::ptr::{self, NonNull};

use pq_sys::{ConnStatusType, PGconn};

use crate::rows::{c_bytes, c_text, one_line};
use crate::{Connection, Error};

/// Where distributions put the server's socket. The bundled libpq looks only in `/tmp`.
const PACKAGED_SOCKET_FOLDER: &str = "/var/run/postgresql";

/// The options that may each list several servers.
const HOST_LISTS: [&str; 3] = ["host", "hostaddr", "port"];

const OPENSSL_INIT_NO_ATEXIT: u64 = 0x8_0000;

/// An owned `PGconn`.
#[derive(Debug)]
pub(crate) struct Handle(NonNull<PGconn>);

// SAFETY: libpq lets a connection move between threads, and `Handle` is not `Sync`.
unsafe impl Send for Handle {}

impl Handle {
    pub(crate) fn raw(&self) -> *mut PGconn {
        self.0.as_ptr()
    }

    pub(crate) fn error(&self) -> Error {
        // SAFETY: the connection is live, and the message is copied at once.
        let message = one_line(unsafe { c_bytes(pq_sys::PQerrorMessage(self.raw())) });
        // libpq leaves some failures of the system without a message, such as one to open a file.
        Error::Connection(if message.is_empty() {
            std::io::Error::last_os_error().to_string()
        } else {
            message
        })
    }

    fn is_open(&self) -> bool {
        // SAFETY: the connection is live.
        unsafe { pq_sys::PQstatus(self.raw()) == ConnStatusType::CONNECTION_OK }
    }

    pub(crate) fn option(&self, keyword: &str) -> String {
        // SAFETY: the connection is live, and the array becomes ours.
        let options = unsafe { take_options(pq_sys::PQconninfo(self.raw())) };
        let found = options.into_iter().flatten().find(|(key, _)| key == keyword);
        found.map(|(_, value)| value).unwrap_or_default()
    }
}

impl Connection {
    /// The options that list several servers, rotated so that the connected server is first. Empty with one server.
    pub fn hosts_from_here(&self) -> Vec<(&'static str, String)> {
        let raw = self.handle.raw();
        // SAFETY: the connection is live, and the values are copied at once.
        let here = unsafe {
            [pq_sys::PQhost(raw), pq_sys::PQhostaddr(raw), pq_sys::PQport(raw)].map(|text| c_text(text))
        };
        let texts = HOST_LISTS.map(|keyword| self.option(keyword));
        let lists = texts.each_ref().map(|text| text.split(',').collect::<Vec<_>>());
        let count = lists.iter().map(Vec::len).max().unwrap_or_default();
        let is_here = |&index: &usize| {
            let mut parts = lists.iter().zip(&here);
            parts.all(|(list, here)| list.get(index).is_none_or(|&part| part.is_empty() || part == here))
        };
        let index = (0..count).find(is_here).unwrap_or_default();
        let several = HOST_LISTS.into_iter().zip(lists).filter(|(_, list)| list.len() > 1);
        several
            .map(|(keyword, list)| (keyword, [&list[index..], &list[..index]].concat().join(",")))
            .collect()
    }
}

/// Reads the options that have a value, and frees the array.
///
/// # Safety
///
/// The pointer is null, or an array from libpq that nobody else frees.
unsafe fn take_options(options: *mut pq_sys::PQconninfoOption) -> Option<Vec<(String, String)>> {
    let (mut option, mut given) = (NonNull::new(options)?.as_ptr(), Vec::new());
    // SAFETY: the array ends with a null keyword, and is freed once.
    unsafe {
        while !(*option).keyword.is_null() {
            let [key, value] = [(*option).keyword, (*option).val].map(|text| c_text(text));
            given.extend((!(*option).val.is_null()).then_some((key, value)));
            option = option.add(1);
        }
        pq_sys::PQconninfoFree(options);
    }
    Some(given)
}

pub(crate) fn parse(conninfo: &str) -> Option<Vec<(String, String)>> {
    let text = CString::new(conninfo).ok()?;
    // SAFETY: the text is a C string, and the array becomes ours.
    unsafe { take_options(pq_sys::PQconninfoParse(text.as_ptr(), ptr::null_mut())) }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: we own the connection.
        unsafe { pq_sys::PQfinish(self.raw()) }
    }
}

pub(crate) fn owned(options: &[(&str, &str)]) -> Vec<(String, String)> {
    options.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
}

pub(crate) fn c_string(text: impl Into<Vec<u8>>) -> Result<CString, Error> {
    CString::new(text).map_err(|_| Error::Connection("a statement or option holds a zero byte".into()))
}

/// Connects, blocking. Later options win, and the first `dbname` is expanded as a connection string.
pub(crate) fn connect(
    mut options: Vec<(String, String)>,
    defaults: Vec<(String, String)>,
) -> Result<Handle, Error> {
    // The process may exit while this thread is inside OpenSSL, which must not tear itself down then.
    // SAFETY: it may be called from any thread and any number of times, and takes no settings.
    unsafe { openssl_sys::OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, ptr::null()) };
    // PgBouncer may reject `replication` even when it is off. So it is passed only if the user's options set it.
    let off: Vec<_> =
        options.extract_if(.., |(key, value)| key == "replication" && value == "false").collect();
    // libpq reads a service file only when it connects. The invalid `sslmode` makes this attempt fail before it reaches
    // a server, and leaves the options to be read.
    let given = attempt(&[options.clone(), owned(&[("password", "unused"), ("sslmode", "none")])].concat())?;
    options.extend(defaults.into_iter().filter(|(keyword, _)| given.option(keyword).is_empty()));
    options.extend(off.into_iter().filter(|(keyword, _)| !given.option(keyword).is_empty()));
    let first = attempt(&options)?;
    if first.is_open() {
        return Ok(first);
    }
    // The packaged folder is tried only if neither the string, the environment nor a service file gave a host.
    if !first.option("host").is_empty() || !first.option("hostaddr").is_empty() {
        return Err(first.error());
    }
    options.push(("host".into(), PACKAGED_SOCKET_FOLDER.into()));
    let second = attempt(&options)?;
    if second.is_open() {
        Ok(second)
    } else if second.error().to_string() == first.error().to_string() {
        Err(first.error())
    } else {
        Err(Error::Connection(format!("{}; {}", second.error(), first.error())))
    }
}

fn attempt(options: &[(String, String)]) -> Result<Handle, Error> {
    let pair = |(key, value): &(String, String)| Ok((c_string(key.as_str())?, c_string(value.as_str())?));
    let (keys, values): (Vec<_>, Vec<_>) = options.iter().map(pair).collect::<Result<_, Error>>()?;
    let array = |texts: &[CString]| -> Vec<*const c_char> {
        texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect()
    };
    // SAFETY: both arrays end with null and outlive the call.
    let raw = unsafe { pq_sys::PQconnectdbParams(array(&keys).as_ptr(), array(&values).as_ptr(), 1) };
    NonNull::new(raw).map(Handle).ok_or_else(|| Error::Connection("out of memory".into()))
}
