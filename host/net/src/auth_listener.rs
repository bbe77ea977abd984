//! A port that accepts only connections that prove the secret.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::{io, thread};

use trainer_base::limits::CALLERS;
use trainer_base::watch::SLICE;

use crate::handshake::answer;
use crate::{Channel, Secret};

/// Listens on `ip`; or, for `[::]` on a machine without IPv6, on every IPv4 address.
pub fn listen(ip: IpAddr, port: u16) -> io::Result<TcpListener> {
    TcpListener::bind((ip, port)).or_else(|error| match ip.is_unspecified() {
        true => TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)),
        false => Err(error),
    })
}

/// It stays open as long as the process lives.
pub struct AuthListener {
    pub port: u16,
}

impl AuthListener {
    /// `arrive` is called for each connection, on that connection's own thread.
    pub fn open(
        listener: TcpListener,
        secret: Secret,
        arrive: impl Fn(SocketAddr, io::Result<Channel>) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (port, shared) = (listener.local_addr()?.port(), Arc::new((secret, arrive)));
        let accept = move || {
            let mut unproven = VecDeque::<Weak<Arc<TcpStream>>>::new();
            loop {
                // Out of descriptors, most likely; callers that time out give some back.
                let Ok((stream, from)) = listener.accept() else {
                    thread::sleep(SLICE);
                    continue;
                };
                // Connections that stall cannot use up the limit, since the oldest is dropped.
                unproven.retain(|caller| caller.strong_count() > 0);
                if unproven.len() == CALLERS {
                    let oldest = unproven.pop_front().and_then(|caller| caller.upgrade());
                    oldest.inspect(|stream| _ = stream.shutdown(Shutdown::Both));
                }
                let (caller, shared) = (Arc::new(Arc::new(stream)), shared.clone());
                unproven.push_back(Arc::downgrade(&caller));
                _ = thread::Builder::new().name("caller".into()).spawn(move || {
                    let ((secret, arrive), ip) = (&*shared, from.ip().to_canonical());
                    let answered = answer(&caller, secret);
                    drop(caller);
                    arrive(SocketAddr::new(ip, from.port()), answered);
                });
            }
        };
        thread::Builder::new().name("listener".into()).spawn(accept).map(|_| Self { port })
    }
}
