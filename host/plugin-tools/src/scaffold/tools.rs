//! Finding and running other people's compilers.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use trainer_core::{Result, ensure};

/// A program, and the words that come before its own arguments.
pub struct Tool(Vec<std::ffi::OsString>);

impl Tool {
    pub fn new<T: AsRef<OsStr>>(words: impl IntoIterator<Item = T>) -> Self {
        Self(words.into_iter().map(|word| word.as_ref().to_owned()).collect())
    }

    pub fn command(&self, folder: &Path) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).current_dir(folder).stdin(Stdio::null());
        command
    }

    /// What it prints for these arguments, if it is there and succeeds.
    pub fn ask(&self, folder: &Path, arguments: &[&str]) -> Option<String> {
        let output = self.command(folder).args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
    }
}

pub fn succeeded(title: &str, status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "the plugin did not build: {title} ended with {status}");
    Ok(())
}
