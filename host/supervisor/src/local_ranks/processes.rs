//! The rank processes and their sockets.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;
use trainer_base::limits::SHUTDOWN;
use trainer_base::process;
use trainer_rank::protocol;
use trainer_rank::protocol::{Header, Message};

use crate::signals;

/// Messages read and not yet handled. Past this, ranks wait.
const INBOX: usize = 256;

#[derive(Serialize, serde::Deserialize)]
pub enum Delivery {
    Message(Message),
    /// It completes "the process …".
    Exit(String),
}

/// Dropping it kills the process.
struct Process {
    /// Its number among all the processes started.
    serial: u64,
    /// Bounded by the orders that the coordinator lets be outstanding.
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    _keep_alive: oneshot::Sender<()>,
}

#[derive(Clone, Copy)]
struct Address {
    rank: usize,
    serial: u64,
}

type Inbox = mpsc::Sender<(Address, Delivery)>;

pub struct RankProcesses {
    processes: HashMap<usize, Process>,
    started: u64,
    monitors: JoinSet<()>,
    inbox: (Inbox, mpsc::Receiver<(Address, Delivery)>),
}

impl RankProcesses {
    pub fn new() -> Self {
        let (processes, monitors) = Default::default();
        Self { processes, started: 0, monitors, inbox: mpsc::channel(INBOX) }
    }

    /// Gives the process's id.
    pub fn start(&mut self, rank: usize) -> io::Result<Option<u32>> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let (reader, writer) = UnixStream::from_std(ours)?.into_split();
        let mut program = process::this_program();
        // The socket's closing ends a rank that runs; this also ends one that is stopped.
        process::tie_to_caller(&mut program);
        let mut command = Command::from(program);
        command.args(["rank", &rank.to_string()]).stdin(OwnedFd::from(theirs)).kill_on_drop(true);
        // The user's environment could otherwise make NCCL's calls block, out of any deadline's reach.
        command.env("NCCL_COMM_BLOCKING", "0");
        // SAFETY: the call is safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                signals::ignore_in_rank();
                Ok(())
            });
        }
        let child = command.spawn()?;

        self.started += 1;
        let (id, address) = (child.id(), Address { rank, serial: self.started });
        let ((outbox, frames), (keep_alive, death)) =
            (mpsc::unbounded_channel(), oneshot::channel());
        tokio::spawn(write_frames(writer, frames));
        while self.monitors.try_join_next().is_some() {}
        self.monitors.spawn(monitor(address, child, reader, self.inbox.0.clone(), death));
        self.processes
            .insert(rank, Process { serial: address.serial, outbox, _keep_alive: keep_alive });
        Ok(id)
    }

    pub fn kill(&mut self, rank: usize) {
        self.processes.remove(&rank);
    }

    /// Never waits. A rank that has gone shows in [`receive`](Self::receive).
    pub fn send(&self, rank: usize, value: &impl Serialize) -> io::Result<()> {
        if let Some(process) = self.processes.get(&rank) {
            _ = process.outbox.send(protocol::encode(value)?);
        }
        Ok(())
    }

    /// Nothing comes from a process that has been killed, however late it wakes.
    pub async fn receive(&mut self) -> Option<(usize, Delivery)> {
        loop {
            let (Address { rank, serial }, delivery) = self.inbox.1.recv().await?;
            if self.processes.get(&rank).is_some_and(|process| process.serial == serial) {
                return Some((rank, delivery));
            }
        }
    }

    /// Ranks hold nothing that needs saving by now, so they are simply killed.
    pub async fn end(&mut self) {
        self.processes.clear();
        while self.monitors.join_next().await.is_some() {}
    }
}

/// Passes on what a process says and how it ends, until it is to be killed.
async fn monitor(
    address: Address,
    mut child: Child,
    socket: OwnedReadHalf,
    inbox: Inbox,
    death: oneshot::Receiver<()>,
) {
    let listen = async {
        let mut socket = BufReader::new(socket);
        while let Ok(message) = read_message(&mut socket).await {
            _ = inbox.send((address, Delivery::Message(message))).await;
        }
        let how = match timeout(SHUTDOWN, child.wait()).await {
            Ok(Ok(status)) => describe(status),
            _ => "closed its connection to the supervisor".into(),
        };
        _ = inbox.send((address, Delivery::Exit(how))).await;
    };
    tokio::select! {
        biased;
        _ = death => {}
        () = listen => {}
    }
    _ = child.start_kill();
    if timeout(SHUTDOWN, child.wait()).await.is_err() {
        tracing::warn!("rank {} is stuck in the kernel, and is not waited for", address.rank);
    }
}

fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with status {code}"),
        (_, Some(libc::SIGKILL)) => {
            format!("was killed, by a user or for lack of memory ({status})")
        }
        _ => format!("died ({status})"),
    }
}

async fn write_frames(mut socket: OwnedWriteHalf, mut frames: mpsc::UnboundedReceiver<Vec<u8>>) {
    while let Some(frame) = frames.recv().await {
        if socket.write_all(&frame).await.is_err() {
            return;
        }
    }
}

async fn read_message(socket: &mut BufReader<OwnedReadHalf>) -> io::Result<Message> {
    let mut header = Header::default();
    socket.read_exact(&mut header).await?;
    let mut body = protocol::body_for(header)?;
    socket.read_exact(&mut body).await?;
    protocol::decode(&body)
}
