//! The coordinator's port: each connection that authenticates gets a link, and others a line in the
//! log.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Barrier, Mutex, Once};
use std::time::{Duration, Instant};
use std::{io, thread};

use tokio::sync::mpsc;
use trainer_base::limits::Time;
use trainer_base::lock;
use trainer_base::watch::{SLICE, stop_signal};
use trainer_net::{AuthListener, Channel, listen};

use crate::cluster::Launch;
use crate::cluster::link::{Frame, Link};
use crate::cluster::messages::ToCoordinator;

/// Frames read and not yet handled. Past this, machines wait.
const INBOX: usize = 256;
const STRANGERS_LOGGED: usize = 5;

pub enum Event {
    Called(Link, SocketAddr),
    Incoming(Frame<ToCoordinator>),
    /// It completes "it …".
    Ended(String),
}

pub struct Acceptor {
    /// Each with the number of its connection.
    inbox: mpsc::Receiver<(u64, Event)>,
    last_stranger: Arc<Mutex<Option<String>>>,
}

impl Acceptor {
    pub fn open(launch: &Launch, silence: Time) -> io::Result<Self> {
        let ((sender, inbox), last_stranger) = (mpsc::channel(INBOX), Arc::<Mutex<_>>::default());
        let (link_ids, strangers, noted) =
            (AtomicU64::new(0), AtomicUsize::new(0), last_stranger.clone());
        let listener = listen(launch.listening_ip(), launch.port)?;
        AuthListener::open(listener, launch.secret.clone(), move |from, caller| {
            let link_id = link_ids.fetch_add(1, Relaxed);
            let Err(why) = caller.and_then(|it| receive(link_id, from, it, silence, &sender))
            else {
                return;
            };
            *lock(&noted) =
                Some(format!("The last connection to be dropped was from {from}: {why}."));
            match strangers.fetch_add(1, Relaxed) {
                ..STRANGERS_LOGGED => tracing::warn!("a connection from {from} is dropped: {why}"),
                STRANGERS_LOGGED => tracing::warn!("more connections are dropped, and not logged"),
                _ => {}
            }
        })?;
        Ok(Self { inbox, last_stranger })
    }

    pub async fn next(&mut self) -> (u64, Event) {
        self.inbox.recv().await.expect("the listener keeps a sender")
    }

    pub fn last_stranger(&self) -> Option<String> {
        lock(&self.last_stranger).clone()
    }

    /// The waiting connections, once there are `expected` of them or `patience` is up.
    pub fn close(mut self, expected: usize, patience: Duration) -> Vec<Link> {
        let (mut links, began) = (Vec::new(), Instant::now());
        let is_worth_waiting =
            |count| count < expected && began.elapsed() < patience && stop_signal().is_none();
        // No more than is there now, since the machines go on talking.
        let mut left = self.inbox.len();
        while left > 0 || is_worth_waiting(links.len()) {
            left = left.saturating_sub(1);
            match self.inbox.try_recv() {
                Ok((_, Event::Called(link, _))) => links.push(link),
                Ok(_) => {}
                Err(_) => thread::sleep(SLICE),
            }
        }
        links
    }
}

fn receive(
    link_id: u64,
    from: SocketAddr,
    channel: Channel,
    silence: Time,
    inbox: &mpsc::Sender<(u64, Event)>,
) -> io::Result<()> {
    // The link must be in the inbox before anything that is received on it.
    let (sender, is_known, once) = (inbox.clone(), Arc::new(Barrier::new(2)), Once::new());
    let known = is_known.clone();
    let link = Link::start(channel, silence, move |incoming| {
        once.call_once(|| _ = known.wait());
        _ = sender.blocking_send((link_id, incoming.map_or_else(Event::Ended, Event::Incoming)));
    })?;
    _ = inbox.blocking_send((link_id, Event::Called(link, from)));
    is_known.wait();
    Ok(())
}
