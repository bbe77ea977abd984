//! Python projects: componentize-py packs the interpreter, the SDK and `plugin.py` into one file.

use std::io;
use std::io::Write;
use std::path::Path;

use trainer_core::{Error, Result, bail};

use crate::carried::{SDK, WORLD};
use crate::tools::{Tool, succeeded};

/// The SDK is written against the bindings that these releases generate.
const RELEASES: &str = "0.25.";

pub fn build(folder: &Path, into: &Path) -> Result<()> {
    let tool = Tool::new(["componentize-py"]);
    let install = format!("Run `python3 -m pip install 'componentize-py=={RELEASES}*'`");
    match tool.ask(folder, &["--version"]) {
        None => bail!("componentize-py was not found on the PATH. {install}"),
        Some(found) if found.contains(&format!(" {RELEASES}")) => {}
        Some(found) => {
            bail!("{found} is not a release that this trainer's SDK supports. {install}")
        }
    }
    let mut command = tool.command(folder);
    command.args(["--quiet", "--wit-path", &format!("{SDK}/wit"), "--world", WORLD]);
    command.args(["componentize", "--python-path", ".", &format!("{SDK}.component")]);
    let output = command.arg("--output").arg(into).env("RUST_BACKTRACE", "0").output();
    let output = output.map_err(|error| Error::from(error).at("componentize-py"))?;
    _ = io::stderr().write_all(gist(&String::from_utf8_lossy(&output.stderr)).as_bytes());
    succeeded("componentize-py", output.status)
}

/// The SDK's report of a mistake in the plugin, without the tool's own traceback around it.
fn gist(stderr_text: &str) -> String {
    let inner = stderr_text.split_once("AssertionError: ").map(|(_, rest)| rest);
    let report = inner.and_then(|rest| rest.split_once("\n\nCaused by:"));
    report.map_or(stderr_text.into(), |(report, _)| format!("{}\n", report.trim()))
}
