//! A rank's end of the socket. The rank lives no longer than the socket does.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{io, thread};

use serde::de::DeserializeOwned;
use trainer_base::command::FAULT;
use trainer_base::limits::Time;
use trainer_base::memory::Usage;
use trainer_base::profile::TimeCategory;
use trainer_base::watch::{PROGRESS, WAITING};
use trainer_base::{Fault, FaultKind, lock, profile, thread_status};
use trainer_control::{Phase, Report};
use trainer_sandbox::Digests;

use crate::protocol;
use crate::protocol::{Header, Input, Message, Setup};

const LONGEST_BEAT: Duration = Duration::from_millis(100);

type Callback = Box<dyn Fn() + Send>;

pub struct Link {
    socket: UnixStream,
    /// Held while a frame is written.
    writing: Mutex<()>,
    phase: Mutex<Phase>,
    on_progress: Mutex<Option<Callback>>,
}

impl Link {
    pub fn connect() -> io::Result<(&'static Self, Setup)> {
        // Started through /proc/self/exe, it would be listed as "exe".
        rustix::thread::set_name(c"trainer")?;
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let (writing, on_progress) = Default::default();
        let link = Self { socket, writing, phase: Mutex::new(Phase::Starting), on_progress };
        let setup = link.receive()?;
        Ok((Box::leak(Box::new(link)), setup))
    }

    fn receive<T: DeserializeOwned>(&self) -> io::Result<T> {
        let mut header = Header::default();
        (&self.socket).read_exact(&mut header)?;
        let mut body = protocol::body_for(header)?;
        (&self.socket).read_exact(&mut body)?;
        protocol::decode(&body)
    }

    pub fn next_input(&self) -> Input {
        self.receive().unwrap_or_else(|_| leave())
    }

    pub fn send(&self, message: &Message) {
        match protocol::encode(message) {
            Ok(frame) => {
                let _turn = lock(&self.writing);
                (&self.socket).write_all(&frame).unwrap_or_else(|_| leave());
            }
            Err(error) => self.fail(Fault::new(FaultKind::Contract, error)),
        }
    }

    pub fn report(&self, report: Report) {
        self.send(&Message::Report(report));
    }

    pub fn fail(&self, fault: Fault) -> ! {
        self.report(Report::Broken(fault));
        leave()
    }

    pub fn enter(&self, phase: Phase) {
        *lock(&self.phase) = phase;
        thread_status::begin(phase.name());
        profile::switch_to(match phase {
            Phase::Starting => None,
            Phase::Loading => Some(TimeCategory::Loading),
            Phase::Computing | Phase::Updating | Phase::Copying => Some(TimeCategory::Compute),
            Phase::Idle | Phase::Reducing => Some(TimeCategory::Waiting),
        });
    }

    /// Sends what this process has newly read.
    pub fn send_digests(&self, digests: &Digests, step: Option<u64>) {
        let files = digests.take_unsent();
        if !files.is_empty() {
            self.send(&Message::Read { step, files });
        }
    }

    pub fn send_profile(&self) {
        self.send(&Message::Profile(profile::take()));
    }

    /// Sets a callback for each heartbeat that follows some progress.
    pub fn on_progress(&self, call: Option<Callback>) {
        *lock(&self.on_progress) = call;
    }

    pub fn start_heartbeat(&'static self, silence: Time) -> io::Result<()> {
        let beat = move || {
            let mut before = 0;
            loop {
                let (phase, progress) = (*lock(&self.phase), PROGRESS.load(Relaxed));
                let (waiting, memory) = (WAITING.load(Relaxed), Usage::measure());
                self.report(Report::Heartbeat { phase, progress, waiting, memory });
                self.send_profile();
                if std::mem::replace(&mut before, progress) != progress {
                    lock(&self.on_progress).as_ref().inspect(|call| call());
                }
                thread::sleep((silence.0 / 5).min(LONGEST_BEAT));
            }
        };
        thread::Builder::new().name("heartbeat".into()).spawn(beat).map(drop)
    }
}

/// Ends the process without waiting for its other threads, which may be stuck, and without the exit
/// handlers of NVIDIA's libraries, which wait for the GPU.
fn leave() -> ! {
    // SAFETY: a rank has nothing to flush.
    unsafe { libc::_exit(FAULT.into()) }
}
