//! Counts what the source's walsenders send, with no help from the subscriber.
//!
//! A TCP relay on loopback reads the server's side of each connection as protocol messages. Only a
//! walsender enters CopyBoth mode, so what other connections copy is not counted. It cannot read TLS.
//!
//! A proxy can also be made to [delay](crate::delay) in place of counting.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use pgbraid_sandbox::Result;

use crate::delay;

/// A message's type byte and its length, which includes the length field.
const HEADER: usize = 5;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Traffic {
    /// XLogData frames, which hold one `pgoutput` message each.
    pub messages: u64,
    /// The size of those frames, without TCP headers.
    pub bytes: u64,
    pub keepalives: u64,
}

/// Follows one connection's messages, however its bytes are cut into reads.
#[derive(Default)]
struct Scanner {
    /// The bytes of the current message's header and first body byte that have arrived.
    start: Vec<u8>,
    /// The bytes of the current message that remain to be skipped.
    rest: usize,
    is_replicating: bool,
}

impl Scanner {
    fn scan(&mut self, mut bytes: &[u8], traffic: &mut Traffic) {
        loop {
            let passed = self.rest.min(bytes.len());
            self.rest -= passed;
            let Some((&byte, later)) = bytes[passed..].split_first() else { return };
            bytes = later;
            self.start.push(byte);
            let [kind, a, b, c, d, ref first @ ..] = self.start[..] else { continue };
            let body = (u32::from_be_bytes([a, b, c, d]) as usize).saturating_sub(4);
            if body > first.len() && first.is_empty() {
                continue;
            }
            match (kind, first) {
                (b'W', _) => self.is_replicating = true,
                (b'Z', _) => self.is_replicating = false,
                (b'd', b"k") if self.is_replicating => traffic.keepalives += 1,
                (b'd', b"w") if self.is_replicating => {
                    traffic.messages += 1;
                    traffic.bytes += (HEADER + body) as u64;
                }
                _ => {}
            }
            self.rest = body - first.len();
            self.start.clear();
        }
    }
}

/// Stops accepting connections when it is dropped.
pub struct Proxy {
    pub port: u16,
    traffic: Arc<Mutex<Traffic>>,
    is_closed: Arc<AtomicBool>,
}

impl Proxy {
    /// Relays to this port on loopback. With a `round_trip`, it adds that much to each one and counts nothing.
    pub fn start(server: u16, round_trip: Option<Duration>) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let port = listener.local_addr()?.port();
        let proxy = Self { port, traffic: Arc::default(), is_closed: Arc::default() };
        let (traffic, is_closed) = (Arc::clone(&proxy.traffic), Arc::clone(&proxy.is_closed));
        thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !is_closed.load(Ordering::SeqCst)).flatten() {
                let traffic = Arc::clone(&traffic);
                // The client sees a failure as a closed connection, and reports that.
                thread::spawn(move || relay(&client, server, &traffic, round_trip));
            }
        });
        Ok(proxy)
    }

    /// The traffic since the last call. A frame is counted before the subscriber can see it.
    pub fn take(&self) -> Traffic {
        std::mem::take(&mut self.traffic.lock())
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        // Only a connection wakes the listener.
        TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).ok();
    }
}

fn relay(client: &TcpStream, port: u16, traffic: &Mutex<Traffic>, delay: Option<Duration>) -> Result {
    let server = &TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    client.set_nodelay(true).and_then(|()| server.set_nodelay(true))?;
    if let Some(round_trip) = delay {
        delay::relay(client, server, round_trip / 2);
        return Ok(());
    }
    let mut scanner = Scanner::default();
    thread::scope(|scope| {
        scope.spawn(|| pump(client, server, |_| {}));
        pump(server, client, |bytes| {
            scanner.scan(bytes, &mut traffic.lock());
        });
    });
    Ok(())
}

/// Copies until either end closes, and then closes `to`, which ends the other direction too.
fn pump(mut from: &TcpStream, mut to: &TcpStream, mut inspect: impl FnMut(&[u8])) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        inspect(&buffer[..length]);
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    to.shutdown(Shutdown::Both).ok();
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNTED: Traffic = Traffic { messages: 2, bytes: 20, keepalives: 1 };

    /// A COPY whose row looks like XLogData, a stream, and another such COPY.
    fn conversation() -> Vec<u8> {
        let messages: [(u8, &[u8]); 12] = [
            (b'H', b"\0\0\0"),
            (b'd', b"walrus\n"),
            (b'c', b""),
            (b'Z', b"I"),
            (b'W', b"\0\0\0"),
            (b'd', b"wBegin"),
            (b'N', b"warning"),
            (b'd', b"k123"),
            (b'd', b"wEnd"),
            (b'c', b""),
            (b'Z', b"I"),
            (b'd', b"walrus\n"),
        ];
        let frame =
            |(kind, body): (u8, &[u8])| [&[kind][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat();
        messages.map(frame).concat()
    }

    #[test]
    fn only_the_stream_is_counted_however_it_is_cut() {
        let bytes = conversation();
        for size in 1..=bytes.len() {
            let (mut scanner, mut traffic) = (Scanner::default(), Traffic::default());
            bytes.chunks(size).for_each(|chunk| scanner.scan(chunk, &mut traffic));
            assert_eq!(traffic, COUNTED, "in pieces of {size}");
        }
    }

    #[test]
    fn bytes_pass_both_ways_unchanged() -> Result {
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Proxy::start(server.local_addr()?.port(), None)?;
        let mut client = TcpStream::connect((Ipv4Addr::LOCALHOST, proxy.port))?;
        client.write_all(b"hello")?;
        let (mut backend, mut greeting, mut answer) = (server.accept()?.0, [0; 5], Vec::new());
        backend.read_exact(&mut greeting)?;
        backend.write_all(&conversation())?;
        drop(backend);
        client.read_to_end(&mut answer)?;
        assert_eq!((&greeting, answer), (b"hello", conversation()));
        assert_eq!([proxy.take(), proxy.take()], [COUNTED, Traffic::default()]);
        Ok(())
    }
}
