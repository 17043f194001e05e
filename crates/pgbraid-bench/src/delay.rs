//! Simulates network latency without limiting the bandwidth.
//!
//! In each direction, one thread reads without pause and another writes the bytes whose delay has passed.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

/// More reads than can happen during one delay, so the sender blocks only if the receiver stops reading.
const READS_UNDER_WAY: usize = 4096;
const CHUNK: usize = 64 << 10;

/// Carries both directions until either end closes.
pub fn relay(client: &TcpStream, server: &TcpStream, each_way: Duration) {
    thread::scope(|scope| {
        for (mut from, to) in [(client, server), (server, client)] {
            let (sender, receiver) = mpsc::sync_channel(READS_UNDER_WAY);
            scope.spawn(move || deliver(receiver, to));
            scope.spawn(move || {
                let mut buffer = vec![0; CHUNK];
                while let Ok(length @ 1..) = from.read(&mut buffer) {
                    if sender.send((Instant::now() + each_way, buffer[..length].to_vec())).is_err() {
                        break;
                    }
                }
            });
        }
    });
}

/// Closes `to` at the end, which ends the other direction too.
fn deliver(reads: Receiver<(Instant, Vec<u8>)>, mut to: &TcpStream) {
    let mut next = None;
    while let Some((due, mut bytes)) = next.take().or_else(|| reads.recv().ok()) {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let now = Instant::now();
        while next.is_none() && bytes.len() < CHUNK {
            match reads.try_recv() {
                Ok((due, more)) if due <= now => bytes.extend(more),
                Ok(early) => next = Some(early),
                Err(_) => break,
            }
        }
        if to.write_all(&bytes).is_err() {
            break;
        }
    }
    to.shutdown(Shutdown::Both).ok();
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use pgbraid_sandbox::Result;

    use super::*;
    use crate::proxy::Proxy;

    #[test]
    fn every_byte_arrives_in_order_and_none_early() -> Result {
        let round_trip = Duration::from_millis(40);
        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let proxy = Proxy::start(server.local_addr()?.port(), Some(round_trip))?;
        let mut client = TcpStream::connect((Ipv4Addr::LOCALHOST, proxy.port))?;
        let (mut backend, mut answer) = (server.accept()?.0, vec![0]);
        let sent: Vec<u8> = (0..100_000_u32).flat_map(u32::to_be_bytes).collect();

        let started = Instant::now();
        client.write_all(b"?")?;
        backend.read_exact(&mut [0])?;
        let bytes = sent.clone();
        thread::spawn(move || bytes.chunks(1000).try_for_each(|chunk| backend.write_all(chunk)));
        client.read_exact(&mut answer)?;
        assert!(started.elapsed() >= round_trip);
        client.read_to_end(&mut answer)?;
        assert!(answer == sent);
        Ok(())
    }
}
