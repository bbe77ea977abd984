//! Python projects: componentize-py packs the interpreter, the SDK and `plugin.py` into one file.

use std::path::Path;

use trainer_core::{Result, bail};

use crate::Project;
use crate::project::SDK;
use crate::tools::{Tool, run};

/// The SDK is written against the bindings that these releases generate.
const RELEASES: &str = "0.25.";

pub fn build(project: &Project, into: &Path) -> Result<()> {
    let (folder, tool) = (&project.folder, Tool::new(["componentize-py"]));
    let install = format!("Run `python3 -m pip install 'componentize-py=={RELEASES}*'`");
    match tool.ask(folder, &["--version"]) {
        None => bail!("componentize-py was not found on the PATH. {install}"),
        Some(found) if found.contains(&format!(" {RELEASES}")) => {}
        Some(found) => bail!("{found} is not a release that this trainer's SDK fits. {install}"),
    }
    let mut command = tool.command(folder);
    command.args(["--quiet", "--wit-path", &format!("{SDK}/wit")]);
    command.args(project.worlds().iter().flat_map(|world| ["--world", world]));
    command.args(["componentize", "--python-path", ".", &format!("{SDK}.component")]);
    run("componentize-py", command.arg("--output").arg(into))
}
