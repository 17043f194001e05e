//! Opening a connection from a string that means what it means in `psql`.

use std::ffi::{CString, c_char};
use std::ptr::{self, NonNull};

use pq_sys::{ConnStatusType, PGconn};

use crate::Error;
use crate::rows::{c_bytes, one_line};

/// Where distributions put the server's socket. The bundled libpq looks only in `/tmp`.
const PACKAGED_SOCKET_FOLDER: &str = "/var/run/postgresql";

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
        Error::Connection(one_line(unsafe { c_bytes(pq_sys::PQerrorMessage(self.raw())) }))
    }

    fn is_open(&self) -> bool {
        // SAFETY: the connection is live.
        unsafe { pq_sys::PQstatus(self.raw()) == ConnStatusType::CONNECTION_OK }
    }

    /// Whether neither the string, the environment nor a service file gave a host.
    fn lacks_host(&self) -> bool {
        // SAFETY: the array ends with a null keyword, and is freed once.
        unsafe {
            let options = pq_sys::PQconninfo(self.raw());
            let mut option = options;
            let mut given = false;
            while !option.is_null() && !(*option).keyword.is_null() {
                let is_host = matches!(c_bytes((*option).keyword), b"host" | b"hostaddr");
                given |= is_host && !c_bytes((*option).val).is_empty();
                option = option.add(1);
            }
            pq_sys::PQconninfoFree(options);
            !given
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: we own the connection.
        unsafe { pq_sys::PQfinish(self.raw()) }
    }
}

/// Whether libpq can read this connection string, URI or bare database name.
///
/// The reason is withheld, since libpq quotes the text and so may quote a password.
pub fn check_conninfo(conninfo: &str) -> bool {
    let Ok(text) = CString::new(conninfo) else { return false };
    if !conninfo.contains('=')
        && !conninfo.starts_with("postgres://")
        && !conninfo.starts_with("postgresql://")
    {
        return !conninfo.contains("://");
    }
    // SAFETY: the text is a C string, and freeing a null array is allowed.
    unsafe {
        let options = pq_sys::PQconninfoParse(text.as_ptr(), ptr::null_mut());
        let readable = !options.is_null();
        pq_sys::PQconninfoFree(options);
        readable
    }
}

/// The connection string without its password, and the password.
pub fn split_password(conninfo: &str) -> (String, Option<String>) {
    let Ok(text) = CString::new(conninfo) else { return (String::new(), None) };
    let (mut rest, mut password) = (Vec::new(), None);
    // SAFETY: the text is a C string. The array ends with a null keyword, and is freed once.
    unsafe {
        let options = pq_sys::PQconninfoParse(text.as_ptr(), ptr::null_mut());
        if options.is_null() {
            return (conninfo.into(), None);
        }
        let mut option = options;
        while !(*option).keyword.is_null() {
            let [key, value] =
                [(*option).keyword, (*option).val].map(|text| String::from_utf8_lossy(c_bytes(text)));
            match &*key {
                _ if (*option).val.is_null() => {}
                "password" => password = Some(value.into_owned()),
                _ => rest.push(format!("{key}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))),
            }
            option = option.add(1);
        }
        pq_sys::PQconninfoFree(options);
    }
    (rest.join(" "), password)
}

pub(crate) fn c_string(text: impl Into<Vec<u8>>) -> Result<CString, Error> {
    CString::new(text).map_err(|_| Error::Connection("a statement or option holds a zero byte".into()))
}

/// Connects, blocking. Later options win, and the first `dbname` is expanded as a connection string.
pub(crate) fn connect(mut options: Vec<(String, String)>) -> Result<Handle, Error> {
    let first = attempt(&options)?;
    if first.is_open() {
        return Ok(first);
    }
    if !first.lacks_host() {
        return Err(first.error());
    }
    options.push(("host".into(), PACKAGED_SOCKET_FOLDER.into()));
    let second = attempt(&options)?;
    if second.is_open() {
        Ok(second)
    } else {
        Err(Error::Connection(format!("{}; {}", second.error(), first.error())))
    }
}

fn attempt(options: &[(String, String)]) -> Result<Handle, Error> {
    let keys = options.iter().map(|(key, _)| c_string(key.as_str())).collect::<Result<Vec<_>, _>>()?;
    let values = options.iter().map(|(_, value)| c_string(value.as_str())).collect::<Result<Vec<_>, _>>()?;
    let array = |texts: &[CString]| -> Vec<*const c_char> {
        texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect()
    };
    // SAFETY: both arrays end with null and outlive the call.
    let raw = unsafe { pq_sys::PQconnectdbParams(array(&keys).as_ptr(), array(&values).as_ptr(), 1) };
    NonNull::new(raw).map(Handle).ok_or_else(|| Error::Connection("out of memory".into()))
}
