//! The rank processes and their sockets.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};
use trainer_base::limits::SHUTDOWN;

use crate::protocol::{self, Header, Message};

/// Messages read and not yet handled. Past this, ranks wait.
const INBOX: usize = 256;

/// A rank's message, or `None` once its socket has closed.
type Delivery = (usize, Option<Message>);

pub struct Ranks {
    children: Vec<Child>,
    /// Bounded by the orders that the control machine lets be outstanding.
    outboxes: Vec<mpsc::UnboundedSender<Vec<u8>>>,
    inbox: (mpsc::Sender<Delivery>, mpsc::Receiver<Delivery>),
}

impl Ranks {
    pub fn new() -> Self {
        Self { children: Vec::new(), outboxes: Vec::new(), inbox: mpsc::channel(INBOX) }
    }

    /// Starts the next rank, and gives its process id.
    pub fn start(&mut self) -> io::Result<Option<u32>> {
        let rank = self.children.len();
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["rank", &rank.to_string()]).stdin(OwnedFd::from(theirs)).kill_on_drop(true);
        // Terminals and schedulers signal the whole job. Stopping is the supervisor's to decide.
        // SAFETY: between fork and exec this calls only `signal`, which is async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGINT, libc::SIG_IGN);
                libc::signal(libc::SIGTERM, libc::SIG_IGN);
                Ok(())
            });
        }
        self.children.push(command.spawn()?);

        ours.set_nonblocking(true)?;
        let (reader, writer) = UnixStream::from_std(ours)?.into_split();
        let (outbox, frames) = mpsc::unbounded_channel();
        tokio::spawn(write_frames(writer, frames));
        tokio::spawn(read_messages(rank, reader, self.inbox.0.clone()));
        self.outboxes.push(outbox);
        Ok(self.children[rank].id())
    }

    /// Never waits. A rank that has gone shows in [`receive`](Self::receive).
    pub fn send(&self, rank: usize, value: &impl Serialize) -> io::Result<()> {
        _ = self.outboxes[rank].send(protocol::encode(value)?);
        Ok(())
    }

    pub async fn receive(&mut self) -> Option<Delivery> {
        self.inbox.1.recv().await
    }

    /// What became of a rank whose socket has closed. It completes "the process …".
    pub async fn fate(&mut self, rank: usize) -> String {
        match timeout(SHUTDOWN, self.children[rank].wait()).await {
            Ok(Ok(status)) => describe(status),
            _ => "stopped speaking to its supervisor".into(),
        }
    }

    /// Ranks hold nothing that needs saving, so they are simply killed.
    pub async fn end(mut self) {
        self.children.iter_mut().for_each(|child| _ = child.start_kill());
        let deadline = Instant::now() + SHUTDOWN;
        for (rank, child) in self.children.iter_mut().enumerate() {
            if timeout_at(deadline, child.wait()).await.is_err() {
                tracing::warn!("rank {rank} is stuck in the kernel, and is left to die");
            }
        }
    }
}

fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with status {code}"),
        (_, Some(libc::SIGKILL)) => {
            format!("was killed, by someone or for lack of memory ({status})")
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

async fn read_messages(rank: usize, socket: OwnedReadHalf, inbox: mpsc::Sender<Delivery>) {
    let mut socket = BufReader::new(socket);
    loop {
        let message = read_message(&mut socket).await.ok();
        let is_last = message.is_none();
        if inbox.send((rank, message)).await.is_err() || is_last {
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
