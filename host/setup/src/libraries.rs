//! Surveys NVIDIA's libraries, each in a process of its own: a damaged one may crash or hang its
//! first caller, and none can be unloaded to try another.

use std::io::{Write, stdout};

use trainer_base::{Limits, process};
use trainer_core::{Error, Result, bail};
use trainer_cuda::{Library, Probe, Survey};

pub fn survey(limits: &Limits) -> Survey {
    Survey::take(limits, |probe| {
        let mut command = process::this_program();
        command.args(["probe", &serde_json::to_string(probe)?]);
        let output = process::output(&mut command, (limits.startup, "limits.startup"))?;
        // The library may print lines of its own.
        let mut lines = output.stdout.split(|&byte| byte == b'\n');
        match lines.find_map(|line| serde_json::from_slice::<Result<Library, String>>(line).ok()) {
            Some(answer) => answer.map_err(Error::new),
            None => {
                let said = String::from_utf8_lossy(&output.stderr);
                let last = said.lines().last().map(|line| format!(": {line}"));
                bail!("loading it crashes ({}){}", output.status, last.unwrap_or_default())
            }
        }
    })
}

/// The other end of [`survey`].
pub fn answer_probe(probe: &str) -> ! {
    let library = serde_json::from_str::<Probe>(probe).map_err(Error::from).and_then(|it| it.run());
    let answer = serde_json::to_string(&library.map_err(|error| error.message));
    _ = writeln!(stdout(), "\n{}", answer.unwrap_or_default());
    // SAFETY: the line is flushed. The library's exit handlers are of no use, and may hang.
    unsafe { libc::_exit(0) }
}
