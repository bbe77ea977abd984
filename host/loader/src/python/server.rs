//! The Python process that imports the user's code once, and starts workers from that. It is their
//! parent, so it reaps them, and kills each whose socket the host has closed.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use trainer_base::limits::{SHUTDOWN, Time};
use trainer_base::watch::{Cancel, SLICE, Wait};
use trainer_base::{lock, process};

/// A supervisor needs workers only before training, so a server that has none for this long ends.
const IDLE: Duration = Duration::from_secs(10);

/// This process's. Each worker holds its own too.
static SERVERS: Mutex<Vec<Arc<Server>>> = Mutex::new(Vec::new());

pub struct Server {
    command: Vec<String>,
    socket: UnixStream,
}

impl Server {
    /// The one that runs this command, which may still be importing.
    pub fn get(command: &[String], startup: Time) -> io::Result<Arc<Self>> {
        let mut servers = lock(&SERVERS);
        if let Some(server) = servers.iter().find(|it| it.command == command) {
            return Ok(server.clone());
        }
        let (socket, theirs) = UnixStream::pair()?;
        let server = Arc::new(Self { command: command.into(), socket });
        let ((report, started), own) = (mpsc::channel(), server.clone());
        // A child is tied to the thread that starts it, so that is not one which may end first.
        thread::Builder::new().name("python".into()).spawn(move || match own.spawn(theirs) {
            Ok(child) => {
                _ = report.send(Ok(()));
                own.keep(child);
            }
            Err(error) => _ = report.send(Err(error)),
        })?;
        let limit = Some((startup, "limits.startup"));
        let wait = Wait { name: "Python to start", limit, cancel: &Cancel::default() };
        wait.receive(&started).map_err(io::Error::other)??;
        servers.push(server.clone());
        Ok(server)
    }

    fn spawn(&self, socket: UnixStream) -> io::Result<Child> {
        let (program, arguments) = self.command.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut command = Command::new(program);
        // What it prints must not get among a command's results, nor Ctrl-C reach it.
        command.args(arguments).stdin(OwnedFd::from(socket)).stdout(io::stderr()).process_group(0);
        // The order of a set of strings follows from their hashes.
        if std::env::var_os("PYTHONHASHSEED").is_none() {
            command.env("PYTHONHASHSEED", "0");
        }
        let spawned = process::tie_to_caller(&mut command).spawn();
        spawned.map_err(|error| io::Error::other(format!("{program}: {error}")))
    }

    fn keep(self: Arc<Self>, mut child: Child) {
        let mut last_used = Instant::now();
        while matches!(child.try_wait(), Ok(None)) {
            thread::sleep(5 * SLICE);
            let mut servers = lock(&SERVERS);
            let Some(place) = servers.iter().position(|it| Arc::ptr_eq(it, &self)) else { break };
            // Beside the list's and this thread's.
            if Arc::strong_count(&self) > 2 {
                last_used = Instant::now();
            } else if last_used.elapsed() > IDLE {
                servers.swap_remove(place);
                break;
            }
        }
        self.retire();
        if !matches!(process::wait(&mut child, Time(SHUTDOWN)), Ok(Some(_))) {
            _ = child.kill();
            _ = process::wait(&mut child, Time(SHUTDOWN));
        }
    }

    /// Ends it, and its workers. The next worker gets another.
    pub fn retire(&self) {
        lock(&SERVERS).retain(|it| !std::ptr::eq(&**it, self));
        _ = self.socket.shutdown(std::net::Shutdown::Both);
    }

    /// Asks for a worker, with its socket and its status file. It never waits.
    pub fn request_worker(&self, files: [BorrowedFd; 2]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&files));
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        sendmsg(&self.socket, &[IoSlice::new(&[0])], &mut rights, flags)?;
        Ok(())
    }
}
