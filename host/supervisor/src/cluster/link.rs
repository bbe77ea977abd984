//! The connection between the coordinator and an agent. Its two threads keep it alive and watch it
//! whatever their supervisor is busy with.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};
use std::{io, thread};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use trainer_base::SharedFile;
use trainer_base::limits::{SHUTDOWN, Time};
use trainer_base::watch::{Cancel, Poll, SLICE, Wait};
use trainer_control::{INITIAL_WEIGHTS, StateId};
use trainer_net::{Channel, Reader, Writer};
use trainer_rank::protocol;
use trainer_rank::protocol::Header;

use super::piece::Piece;

const LONGEST_BEAT: Duration = Duration::from_millis(200);
const PIECE_BYTES: usize = 1 << 20;

/// Names the frozen tensors, which travel as a copy of the state does.
pub const FROZEN: StateId = INITIAL_WEIGHTS - 1;

#[derive(Serialize, Deserialize)]
pub enum Frame<T> {
    Message(T),
    /// A heartbeat, sent when there is nothing else to send.
    Beat,
    /// All the pieces of a copy come before the message that refers to it.
    Piece(Piece),
}

enum Outgoing {
    Frame(Vec<u8>),
    Copy(StateId, Arc<SharedFile>, Range<usize>),
}

/// Dropping it closes the connection, once the queue is sent.
pub struct Link {
    /// Bounded by the orders that may be outstanding, and by the time that a peer may be silent.
    outbox: Sender<Outgoing>,
    listener: JoinHandle<()>,
}

impl Link {
    /// `on_delivery` gets each frame, and last of all why the connection ended, as "it …".
    pub fn start<T: DeserializeOwned>(
        channel: Channel,
        silence: Time,
        on_delivery: impl Fn(Result<Frame<T>, String>) + Send + 'static,
    ) -> io::Result<Self> {
        let (socket, (outbox, queued)) = (channel.socket().clone(), mpsc::channel());
        socket.set_read_timeout(Some(SLICE))?;
        let (Channel { mut reader, mut writer }, closing) = (channel, socket.clone());
        thread::Builder::new().name("link out".into()).spawn(move || {
            _ = write_all(&mut writer, &queued, (silence.0 / 5).min(LONGEST_BEAT));
            _ = closing.shutdown(Shutdown::Write);
        })?;
        let listener = thread::Builder::new().name("link in".into()).spawn(move || {
            let why = loop {
                match read_frame(&mut reader, silence) {
                    Ok(frame) => on_delivery(Ok(frame)),
                    Err(why) => break why,
                }
            };
            abandon(&socket);
            on_delivery(Err(why));
        })?;
        Ok(Self { outbox, listener })
    }

    /// Never waits. A peer that has gone is reported to `on_delivery`.
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        _ = self.outbox.send(Outgoing::Frame(protocol::encode(&Frame::Message(message))?));
        Ok(())
    }

    pub fn send_copy(&self, id: StateId, copy: Arc<SharedFile>) -> io::Result<()> {
        let bytes = copy.file().metadata()?.len() as usize;
        self.send_span(id, copy, 0..bytes);
        Ok(())
    }

    pub fn send_span(&self, id: StateId, copy: Arc<SharedFile>, bytes: Range<usize>) {
        _ = self.outbox.send(Outgoing::Copy(id, copy, bytes));
    }

    /// Closes the connections, and waits briefly for the peers to. A process that exited with
    /// unread data would reset them, and its own last messages would be lost.
    pub fn close_all(links: impl IntoIterator<Item = Self>) {
        let (listeners, began): (Vec<_>, _) =
            (links.into_iter().map(|it| it.listener).collect(), Instant::now());
        while began.elapsed() < SHUTDOWN && !listeners.iter().all(JoinHandle::is_finished) {
            thread::sleep(SLICE / 10);
        }
    }
}

/// This also frees a writer that waits for a peer which will never read.
fn abandon(socket: &TcpStream) {
    _ = socket.shutdown(Shutdown::Both);
}

fn write_all(writer: &mut Writer, queued: &Receiver<Outgoing>, beat: Duration) -> io::Result<()> {
    loop {
        match queued.recv_timeout(beat) {
            Ok(Outgoing::Frame(frame)) => writer.write_all(&frame)?,
            Ok(Outgoing::Copy(id, copy, span)) => {
                for start in span.clone().step_by(PIECE_BYTES) {
                    let (offset, mut bytes) =
                        (start as u64, vec![0; PIECE_BYTES.min(span.end - start)]);
                    copy.file().read_exact_at(&mut bytes, offset)?;
                    let frame = Frame::<()>::Piece(Piece { id, offset, bytes });
                    writer.write_all(&protocol::encode(&frame)?)?;
                }
            }
            Err(RecvTimeoutError::Timeout) => {
                writer.write_all(&protocol::encode(&Frame::<()>::Beat)?)?
            }
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
        writer.flush()?;
    }
}

fn read_frame<T: DeserializeOwned>(reader: &mut Reader, silence: Time) -> Result<Frame<T>, String> {
    let garbled =
        |error: io::Error| format!("it sent a message that this trainer cannot read ({error})");
    let mut header = Header::default();
    fill(reader, &mut header, silence)?;
    let mut body = protocol::body_for(header).map_err(garbled)?;
    fill(reader, &mut body, silence)?;
    protocol::decode(&body).map_err(garbled)
}

fn fill(reader: &mut Reader, bytes: &mut [u8], silence: Time) -> Result<(), String> {
    let (limit, cancel, mut filled) = (Some((silence, "limits.silence")), Cancel::default(), 0);
    let read = Wait { name: "a machine", limit, cancel: &cancel }.until(|_| {
        match reader.read(&mut bytes[filled..]) {
            Ok(count) if filled + count == bytes.len() => Poll::Ready(Ok(())),
            Ok(0) => Poll::Ready(Err("it closed its connection".into())),
            Ok(count) => {
                filled += count;
                Poll::Progress
            }
            Err(why) if matches!(why.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                Poll::Pending
            }
            Err(why) => Poll::Ready(Err(format!("its connection broke ({why})"))),
        }
    });
    read.unwrap_or_else(|_| Err(format!("it has sent nothing for {silence} (limits.silence)")))
}
