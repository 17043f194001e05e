//! A minimal connection pooler, with the behaviour that clients can notice.
//!
//! Each client logs in to a backend of its own, and is told another process id than the backend's.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Mutex;

use super::listener::{Listener, dial};

/// Which backend runs a client's next transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The client's own backend.
    Session,
    /// The client's own backend, which stays open after the client has gone.
    Keeping,
    /// The one that became free last.
    Newest,
    /// The one that has been free for longest.
    Oldest,
}

pub struct Pooler(Listener);

impl Pooler {
    pub fn before(port: u16, mode: Mode) -> Self {
        let (free, kept) = (Mutex::default(), Mutex::new(Vec::new()));
        Self(Listener::start(move |client| {
            let backend = dial(port)?;
            log_in(&client, &backend)?;
            match mode {
                Mode::Session => join(&client, &backend),
                Mode::Keeping => {
                    kept.lock().unwrap().push(backend.try_clone()?);
                    share(&client, backend, (&Mutex::default(), mode))
                }
                Mode::Newest | Mode::Oldest => share(&client, backend, (&free, mode)),
            }
        }))
    }

    pub fn port(&self) -> u16 {
        self.0.port
    }
}

/// One message. `kind_length` is 0 for a client's first, which has no kind, and 1 for any other.
fn receive(mut from: &TcpStream, kind_length: usize) -> io::Result<Vec<u8>> {
    let mut message = vec![0; kind_length + 4];
    from.read_exact(&mut message)?;
    let length = u32::from_be_bytes(message[kind_length..].try_into().unwrap());
    message.resize(kind_length + length as usize, 0);
    from.read_exact(&mut message[kind_length + 4..]).map(|()| message)
}

/// Forwards messages until one of these kinds comes, and returns that one.
fn relay(from: &TcpStream, mut to: &TcpStream, last: &[u8]) -> io::Result<Vec<u8>> {
    loop {
        let mut message = receive(from, 1)?;
        if last.contains(&message[0]) {
            return Ok(message);
        }
        if let [b'K', _, _, _, _, pid, ..] = &mut message[..] {
            *pid ^= 0x40;
        }
        to.write_all(&message)?;
    }
}

fn log_in(mut client: &TcpStream, mut backend: &TcpStream) -> io::Result<()> {
    let greeting = receive(client, 0)?;
    if String::from_utf8_lossy(&greeting).contains("replication\0false") {
        return client.write_all(b"E\0\0\0\x2bSFATAL\0Munsupported startup parameter\0\0");
    }
    backend.write_all(&greeting)?;
    loop {
        let message = relay(backend, client, b"RZ")?;
        client.write_all(&message)?;
        match message[..] {
            [b'Z', ..] => return Ok(()),
            // The two steps of SCRAM that the client answers.
            [b'R', _, _, _, _, 0, 0, 0, 10 | 11, ..] => backend.write_all(&receive(client, 1)?)?,
            _ => {}
        }
    }
}

fn join(client: &TcpStream, backend: &TcpStream) -> io::Result<()> {
    let pump = |mut from: &TcpStream, mut to: &TcpStream| {
        io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Both)
    };
    std::thread::scope(|scope| {
        scope.spawn(|| pump(client, backend));
        pump(backend, client)
    })
}

fn share(
    mut client: &TcpStream,
    backend: TcpStream,
    (free, mode): (&Mutex<VecDeque<TcpStream>>, Mode),
) -> io::Result<()> {
    free.lock().unwrap().push_back(backend);
    let take = if mode == Mode::Newest { VecDeque::pop_back } else { VecDeque::pop_front };
    let (mut kind, mut held) = ([0], None);
    while client.peek(&mut kind)? == 1 && kind != *b"X" {
        let backend =
            held.get_or_insert_with(|| take(&mut free.lock().unwrap()).expect("each client brought one"));
        let last = relay(client, backend, b"QS")?;
        backend.write_all(&last)?;
        let ready = relay(backend, client, b"Z")?;
        free.lock().unwrap().extend(held.take_if(|_| ready.ends_with(b"I")));
        client.write_all(&ready)?;
    }
    Ok(())
}
