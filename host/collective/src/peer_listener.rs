//! How the first ranks of the machines find one another, in each generation.

use std::collections::HashMap;
use std::io::{
    Read, Write, {self},
};
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use trainer_base::limits::{HANDSHAKE, TRIES};
use trainer_base::lock;
use trainer_base::watch::Cancel;
use trainer_net::{AuthListener, Channel, Secret, dial, listen};

const REDIAL: Duration = Duration::from_millis(200);

/// How one generation's ranks are spread across machines.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Topology {
    pub generation: u64,
    /// Machine `m` has the group ranks `rank_offsets[m]..rank_offsets[m + 1]`.
    pub rank_offsets: Vec<usize>,
    /// The peer listener of each machine's first rank.
    pub addresses: Vec<SocketAddr>,
    /// This machine.
    pub machine: usize,
}

impl Topology {
    pub fn local_ranks(&self) -> Range<usize> {
        self.rank_offsets[self.machine]..self.rank_offsets[self.machine + 1]
    }
}

/// By generation and machine. An error is why connecting to that machine failed.
type Connections = Mutex<HashMap<(u64, u64), io::Result<Channel>>>;

/// A rank's port, and the connections that wait there for their generation.
pub struct PeerListener {
    pub port: u16,
    secret: Secret,
    connections: Arc<Connections>,
}

impl PeerListener {
    pub fn open(ip: IpAddr, secret: Secret) -> io::Result<Self> {
        let connections = Arc::<Connections>::default();
        let held = connections.clone();
        let auth_listener =
            AuthListener::open(listen(ip, 0)?, secret.clone(), move |_, caller| {
                if let Ok((place, channel)) = caller.and_then(introduced) {
                    lock(&held).insert(place, Ok(channel));
                }
            })?;
        Ok(Self { port: auth_listener.port, secret, connections })
    }

    /// Starts connecting to the machines before this one. Those after it connect here.
    pub(crate) fn call_round(&self, topology: &Topology, cancel: &Cancel) -> io::Result<()> {
        let Topology { generation, machine, .. } = *topology;
        lock(&self.connections).retain(|&(other, _), _| other >= generation);
        for (peer, &address) in (0..).zip(&topology.addresses[..machine]) {
            let (secret, connections, cancel) =
                (self.secret.clone(), self.connections.clone(), cancel.clone());
            let call = move || {
                let mut channel = dial(address, &secret)?;
                channel
                    .writer
                    .write_all([generation, machine as u64].map(u64::to_le_bytes).as_flattened())?;
                channel.writer.flush()?;
                // Until it is answered, the other end may yet drop it.
                channel.socket().set_read_timeout(Some(HANDSHAKE))?;
                channel.reader.read_exact(&mut [0]).map(|()| channel)
            };
            thread::Builder::new().name("dialling".into()).spawn(move || {
                let mut channel = call();
                for _ in 1..TRIES {
                    if channel.is_err() && !cancel.is_cancelled() {
                        thread::sleep(REDIAL);
                        channel = call();
                    }
                }
                lock(&connections).insert((generation, peer), channel);
            })?;
        }
        Ok(())
    }

    /// A function that takes a machine's connection, once that is made.
    pub(crate) fn channels_of(
        &self,
        generation: u64,
    ) -> impl Fn(usize) -> Option<io::Result<Channel>> + Send + use<> {
        let connections = self.connections.clone();
        move |machine| lock(&connections).remove(&(generation, machine as u64))
    }
}

fn introduced(mut channel: Channel) -> io::Result<((u64, u64), Channel)> {
    let mut words = [[0; 8]; 2];
    channel.socket().set_read_timeout(Some(HANDSHAKE))?;
    channel.reader.read_exact(words.as_flattened_mut())?;
    channel.writer.write_all(&[0]).and_then(|()| channel.writer.flush())?;
    Ok((words.map(u64::from_le_bytes).into(), channel))
}
