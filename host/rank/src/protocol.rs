//! The socket between a supervisor and a rank. A frame is a 32-bit length, then postcard.
//! The supervisor sends one [`Setup`] and then [`Input`]s; the rank sends [`Message`]s.

use std::io;
use std::net::IpAddr;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use trainer_base::Handle;
use trainer_base::limits::MESSAGE_BYTES;
use trainer_base::logging::Line;
use trainer_base::profile::Profile;
use trainer_collective::Topology;
use trainer_control::{Command, Report, StateId};
use trainer_cuda::ConvMethod;
use trainer_executor::RunSpec;
use trainer_net::Secret;
use trainer_sandbox::{FileDigests, Note};
use trainer_setup::KeptFile;
use trainer_setup::identity::FailedSample;
use trainer_telemetry::SamplePreview;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub rank: usize,
    /// Its place among this machine's ranks, which picks its GPU.
    pub local_rank: usize,
    pub threads: usize,
    pub is_profiled: bool,
    /// In a job on several machines: the address of its peer listener, and the secret for it.
    pub peer_listener: Option<(IpAddr, Secret)>,
    pub run_spec: RunSpec,
    /// The machine's frozen tensors.
    pub frozen: Handle,
    /// Where its threads record what they are doing.
    pub status_table: Handle,
    /// What the machine knows of the files that plugins have read, until the rank is ready.
    pub digests: Handle,
}

#[derive(Serialize, Deserialize)]
pub enum Input {
    Command(Box<Envelope>),
    /// What another rank of the machine has read, so that this one need not hash it too.
    Digests(Vec<FileDigests>),
    /// The training set's files are hashed afresh.
    Rescanned,
}

/// A command, with the shared memory that it refers to.
#[derive(Serialize, Deserialize)]
pub struct Envelope {
    pub command: Command,
    pub state: Option<Handle>,
    /// Each generation all-reduces through its own memory, which no former member can reach.
    pub shm: Option<Handle>,
    pub topology: Option<Topology>,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    Report(Report),
    Note(Note),
    Log(Line),
    Keep(KeptFile),
    /// The port of its peer listener.
    Listening(u16),
    /// Since the previous one.
    Profile(Profile),
    SamplePreview(SamplePreview),
    ConvMethod(ConvMethod),
    /// Blocks that are new to the rank. They come before the work that uses them is done.
    Read {
        step: Option<u64>,
        files: Vec<FileDigests>,
    },
    /// It comes before the fault that names the sample.
    SampleFailed(FailedSample),
    /// It has written these bytes of a copy of the state. The report of that follows.
    Copied {
        id: StateId,
        spans: Vec<Range<usize>>,
    },
}

pub type Header = [u8; 4];

pub fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let header = Header::default();
    let mut frame = postcard::to_extend(value, header.to_vec()).map_err(io::Error::other)?;
    let length = within_limit(frame.len() - header.len())? as u32;
    frame[..header.len()].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

/// A buffer for the body that follows a header.
pub fn body_for(header: Header) -> io::Result<Vec<u8>> {
    Ok(vec![0; within_limit(u32::from_le_bytes(header) as usize)?])
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(io::Error::other)
}

fn within_limit(length: usize) -> io::Result<usize> {
    let too_long = || io::Error::other(format!("a message of {length} bytes is too long"));
    (length <= MESSAGE_BYTES).then_some(length).ok_or_else(too_long)
}
