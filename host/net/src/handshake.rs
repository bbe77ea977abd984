//! The proof of the secret. Every message of it has a fixed size, and all share one deadline.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use snow::{Builder, HandshakeState};
use trainer_base::limits::{HANDSHAKE, SECRET_BYTES};

use crate::Channel;

const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const GREETING: [u8; 8] = *b"trainer1";
/// An ephemeral key and a tag.
const MESSAGE: usize = 48;
const WELCOME: u8 = 1;
const REFUSAL: u8 = 2;

/// The kind of error for a trainer that has a different secret.
pub const WRONG_SECRET: ErrorKind = ErrorKind::PermissionDenied;

/// It has no `Debug`, so that it reaches no log.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret([u8; 32]);

impl Secret {
    /// Spaces around it do not count, since files end in a line break.
    pub fn new(text: &[u8]) -> Result<Self, String> {
        // Whoever sees one handshake can try guesses offline.
        match text.trim_ascii() {
            text if text.len() < SECRET_BYTES => {
                Err(format!("it has fewer than {SECRET_BYTES} bytes"))
            }
            text => Ok(Self(Sha256::digest(text).into())),
        }
    }

    /// A secret that is independent of this one, and of those for other purposes.
    #[must_use]
    pub fn derived(&self, purpose: &str) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update(purpose).finalize().into())
    }

    pub(crate) fn noise(&self) -> io::Result<Builder<'_>> {
        let builder = Builder::new(NOISE.parse().map_err(broken)?).psk(0, &self.0);
        builder.and_then(|it| it.prologue(&GREETING)).map_err(broken)
    }
}

fn broken(error: snow::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error.to_string())
}

pub fn dial(address: SocketAddr, secret: &Secret) -> io::Result<Channel> {
    // As another kind of error, since a firewall too denies permission.
    let stream =
        Arc::new(TcpStream::connect_timeout(&address, HANDSHAKE).map_err(io::Error::other)?);
    // With nobody listening on a port of this machine, a connection can be given that port, and
    // connect to itself.
    if stream.local_addr()? == address {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    let (talk, mut noise) =
        (Handshake::new(&stream)?, secret.noise()?.build_initiator().map_err(broken)?);
    talk.send(&GREETING, &mut noise)?;
    match talk.hear()? {
        [WELCOME] => _ = noise.read_message(&talk.hear::<MESSAGE>()?, &mut []).map_err(broken)?,
        [REFUSAL] => return Err(wrong_secret()),
        _ => return Err(no_trainer()),
    }
    let mut channel = talk.into_channel(noise)?;
    // The first message could be a recording. This one cannot.
    channel.writer.write_all(&[WELCOME]).and_then(|()| channel.writer.flush())?;
    Ok(channel)
}

pub(crate) fn answer(stream: &Arc<TcpStream>, secret: &Secret) -> io::Result<Channel> {
    let (talk, mut noise) =
        (Handshake::new(stream)?, secret.noise()?.build_responder().map_err(broken)?);
    if talk.hear()? != GREETING {
        return Err(no_trainer());
    }
    if noise.read_message(&talk.hear::<MESSAGE>()?, &mut []).is_err() {
        _ = (&**stream).write_all(&[REFUSAL]);
        return Err(wrong_secret());
    }
    talk.send(&[WELCOME], &mut noise)?;
    let mut proof = talk.hear::<{ crate::channel::sealed_size(1) }>()?;
    let mut channel = talk.into_channel(noise)?;
    channel.reader.open_first(&mut proof).map(|()| channel)
}

fn wrong_secret() -> io::Error {
    io::Error::new(WRONG_SECRET, "it has a different secret")
}

fn no_trainer() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "it is not a trainer")
}

struct Handshake<'a> {
    stream: &'a Arc<TcpStream>,
    deadline: Instant,
}

impl<'a> Handshake<'a> {
    fn new(stream: &'a Arc<TcpStream>) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, deadline: Instant::now() + HANDSHAKE })
    }

    /// It fits in any socket's buffer, so it does not wait.
    fn send(&self, prefix: &[u8], noise: &mut HandshakeState) -> io::Result<()> {
        let mut message = [0; 2 * MESSAGE];
        let length = noise.write_message(&[], &mut message).map_err(broken)?;
        (&**self.stream).write_all(&[prefix, &message[..length]].concat())
    }

    fn hear<const N: usize>(&self) -> io::Result<[u8; N]> {
        let (mut bytes, mut filled) = ([0; N], 0);
        while filled < N {
            let left = self.deadline.saturating_duration_since(Instant::now());
            self.stream.set_read_timeout(Some(left.max(Duration::from_micros(1))))?;
            match (&**self.stream).read(&mut bytes[filled..]) {
                Ok(0) => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "it closed the connection",
                    ));
                }
                Ok(count) => filled += count,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let why = format!("it did not answer within {HANDSHAKE:?}");
                    return Err(io::Error::new(ErrorKind::TimedOut, why));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(bytes)
    }

    fn into_channel(self, mut noise: HandshakeState) -> io::Result<Channel> {
        self.stream.set_read_timeout(None)?;
        let (callers, answerers) = noise.dangerously_get_raw_split();
        match noise.is_initiator() {
            true => Channel::new(self.stream, &callers, &answerers),
            false => Channel::new(self.stream, &answerers, &callers),
        }
    }
}
