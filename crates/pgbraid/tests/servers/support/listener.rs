//! A port on loopback whose clients each get a thread.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Dropping it closes the port.
pub struct Listener {
    pub port: u16,
    is_over: Arc<AtomicBool>,
}

impl Listener {
    /// An error of `serve` only ends that client's connection.
    pub fn start(serve: impl Fn(TcpStream) -> std::io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let this = Self { port: listener.local_addr().unwrap().port(), is_over: Arc::default() };
        let (is_over, serve) = (Arc::clone(&this.is_over), Arc::new(serve));
        std::thread::spawn(move || {
            for client in listener.incoming().take_while(|_| !is_over.load(Ordering::SeqCst)).flatten() {
                let serve = Arc::clone(&serve);
                std::thread::spawn(move || client.set_nodelay(true).and_then(|()| serve(client)));
            }
        });
        this
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::SeqCst);
        dial(self.port).ok();
    }
}

pub fn dial(port: u16) -> std::io::Result<TcpStream> {
    let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    server.set_nodelay(true).map(|()| server)
}
