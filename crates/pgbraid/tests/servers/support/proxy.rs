//! A link that can be reset, die without a reset, freeze, slow down, or lead to another server.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::sync::{Arc, Mutex, RwLock, RwLockWriteGuard, Weak};
use std::time::Duration;

use super::listener::{Listener, dial};

/// A trickle is this many bytes in this time.
const DROP: (usize, Duration) = (200, Duration::from_millis(10));

/// Forwards connections to a server on loopback.
pub struct Proxy {
    listener: Listener,
    links: Arc<Mutex<Vec<Weak<Link>>>>,
    /// The connections that are cut. They are kept here so that their sockets stay open.
    dead: Vec<Arc<Link>>,
    server: Arc<AtomicU16>,
    /// Nothing passes while this is locked for writing.
    passage: Arc<RwLock<()>>,
}

struct Link {
    /// The client's first packet, which names its `application_name`.
    greeting: String,
    ends: [TcpStream; 2],
    is_dead: AtomicBool,
    /// After this many bytes from the server, the rest only trickles.
    rush: usize,
}

impl Link {
    fn pump(&self, from: usize, passage: &RwLock<()>) {
        let (mut input, mut output, mut buffer) = (&self.ends[from], &self.ends[1 - from], [0; 16 * 1024]);
        let mut rush = if from == 1 { self.rush } else { usize::MAX };
        while let Ok(length @ 1..) = input.read(&mut buffer[..rush.clamp(DROP.0, 16 * 1024)]) {
            drop(passage.read());
            rush = rush.saturating_sub(length);
            if rush == 0 {
                std::thread::sleep(DROP.1);
            }
            if self.is_dead.load(Ordering::SeqCst) || output.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        if !self.is_dead.load(Ordering::SeqCst) {
            output.shutdown(Shutdown::Both).ok();
        }
    }
}

impl Proxy {
    pub fn to(port: u16) -> Self {
        Self::slowing(port, "", usize::MAX)
    }

    /// Connections whose `application_name` starts like this get only a trickle after their first bytes.
    pub fn slowing(port: u16, application: &str, first_bytes: usize) -> Self {
        Self::start(port, application, move || first_bytes)
    }

    /// Calls `meet` for each connection whose `application_name` starts like this, before it passes.
    /// `meet` returns how many bytes pass at full speed.
    pub fn start(port: u16, application: &str, meet: impl Fn() -> usize + Send + Sync + 'static) -> Self {
        let watched = format!("application_name\0{application}");
        let links = Arc::<Mutex<Vec<Weak<Link>>>>::default();
        let (server, passage) = (Arc::new(AtomicU16::new(port)), Arc::<RwLock<()>>::default());
        let (known, port, shared) = (Arc::clone(&links), Arc::clone(&server), Arc::clone(&passage));
        let listener = Listener::start(move |client| {
            let mut packet = [0; 1024];
            let length = client.peek(&mut packet)?;
            let greeting = String::from_utf8_lossy(&packet[..length]).into_owned();
            let rush = if greeting.contains(&watched) { meet() } else { usize::MAX };
            let link = Arc::new(Link {
                greeting,
                rush,
                ends: [client, dial(port.load(Ordering::SeqCst))?],
                is_dead: false.into(),
            });
            known.lock().unwrap().push(Arc::downgrade(&link));
            std::thread::scope(|scope| {
                scope.spawn(|| link.pump(0, &shared));
                link.pump(1, &shared);
            });
            Ok(())
        });
        Self { listener, links, dead: Vec::new(), server, passage }
    }

    /// Sends new connections to another server.
    pub fn redirect(&self, port: u16) {
        self.server.store(port, Ordering::SeqCst);
    }

    /// Holds all data back until the result is dropped.
    pub fn freeze(&self) -> RwLockWriteGuard<'_, ()> {
        self.passage.write().unwrap()
    }

    /// Closes the open connections that `is_chosen` picks.
    pub fn reset(&self, mut is_chosen: impl FnMut() -> bool) {
        for link in self.links.lock().unwrap().iter().filter_map(Weak::upgrade).filter(|_| is_chosen()) {
            link.ends.iter().for_each(|end| drop(end.shutdown(Shutdown::Both)));
        }
    }

    pub fn port(&self) -> u16 {
        self.listener.port
    }

    /// From now on nothing passes, not even a close, on the open connections whose `application_name`
    /// starts like this. New connections work.
    #[track_caller]
    pub fn cut(&mut self, application: &str) {
        let (wanted, before) = (format!("application_name\0{application}"), self.dead.len());
        let links = self.links.lock().unwrap();
        self.dead
            .extend(links.iter().filter_map(Weak::upgrade).filter(|link| link.greeting.contains(&wanted)));
        assert!(self.dead.len() > before, "no connection is named {application:?}");
        self.dead.iter().for_each(|link| link.is_dead.store(true, Ordering::SeqCst));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        for end in self.dead.iter().flat_map(|link| &link.ends) {
            end.shutdown(Shutdown::Both).ok();
        }
    }
}
