//! Finding and running other people's compilers.

use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use trainer_base::text::shell_word;
use trainer_core::{Error, Result, bail, ensure};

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

    /// As a shell reads it.
    pub fn line(&self) -> String {
        // Only the program may be the user's path. The rest are our own plain words.
        let [program, rest @ ..] =
            &Vec::from_iter(self.0.iter().map(|it| it.to_string_lossy()))[..]
        else {
            return String::new();
        };
        format!("{} {}", shell_word(program), rest.join(" "))
    }

    /// What it prints for these arguments, if it is there and succeeds.
    pub fn ask(&self, folder: &Path, arguments: &[&str]) -> Option<String> {
        let output = self.command(folder).args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
    }
}

/// Any clang that has a WASI library.
pub fn c_compiler(folder: &Path) -> Result<Tool> {
    let works = |tool: &Tool| tool.ask(folder, &["--version"]).is_some();
    if let Some(sdk) = env::var_os("WASI_SDK_PATH").filter(|path| !path.is_empty()) {
        let clang = std::path::absolute(Path::new(&sdk).join("bin/clang"))?;
        // With the stack first, as zig has it, an overflow traps.
        let flags = ["--target=wasm32-wasip1", "-Wl,--stack-first"].map(OsStr::new);
        let tool = Tool::new([clang.as_os_str()].iter().chain(&flags));
        if !works(&tool) {
            bail!("WASI_SDK_PATH is set, but {} does not run", clang.display());
        }
        return Ok(tool);
    }
    let zigs: [&[&str]; 2] = [&["zig"], &["python3", "-m", "ziglang"]];
    let mut zigs =
        zigs.iter().map(|zig| Tool::new(zig.iter().chain(&["cc", "-target", "wasm32-wasi"])));
    zigs.find(works).ok_or_else(|| {
        Error::new(
            "no C compiler for WebAssembly was found. Run `python3 -m pip install ziglang`, or \
             set WASI_SDK_PATH to a wasi-sdk",
        )
    })
}

pub fn succeeded(title: &str, status: ExitStatus) -> Result<()> {
    ensure!(status.success(), "the plugin did not build: {title} ended with {status}");
    Ok(())
}
