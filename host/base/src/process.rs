//! Runs another program to its end, under a deadline.

use std::fs::File;
use std::io::{
    Read, Seek, {self},
};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::thread;

use rustix::process::{Signal, set_parent_process_death_signal};

use crate::SharedFile;
use crate::limits::Time;
use crate::watch::{AwakeClock, SLICE};

/// This very binary, even if its file has been replaced since it started.
pub fn this_program() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(std::env::args_os().next().unwrap_or_default());
    command
}

/// Kills the program when the calling thread ends.
pub fn tie_to_caller(command: &mut Command) -> &mut Command {
    // SAFETY: the call is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) }
}

/// As [`Command::output`]. A program that outlasts `limit` is killed, and gives `TimedOut` with
/// what it has written to standard error.
pub fn output(command: &mut Command, (limit, setting): (Time, &str)) -> io::Result<Output> {
    // Files, since a pipe that nobody reads would stop it.
    let (stdout, stderr) = (SharedFile::new("stdout")?, SharedFile::new("stderr")?);
    command.stdout(stdout.file().try_clone()?).stderr(stderr.file().try_clone()?);
    let mut child = tie_to_caller(command).stdin(Stdio::null()).spawn()?;
    let Some(status) = wait(&mut child, limit)? else {
        // It is not waited for: one that is stuck in a driver may never die.
        _ = child.kill();
        let said = contents(stderr.file())?;
        let why = format!(
            "it did not end within {limit} ({setting})\n{}",
            String::from_utf8_lossy(&said)
        );
        return Err(io::Error::new(io::ErrorKind::TimedOut, why.trim_end()));
    };
    Ok(Output { status, stdout: contents(stdout.file())?, stderr: contents(stderr.file())? })
}

/// `None` if it still runs after `limit`.
pub fn wait(child: &mut Child, limit: Time) -> io::Result<Option<ExitStatus>> {
    let mut clock = AwakeClock::start();
    loop {
        match child.try_wait()? {
            None if clock.read() < limit.0 => thread::sleep(SLICE / 10),
            status => return Ok(status),
        }
    }
}

fn contents(mut file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes).map(|_| bytes)
}
