//! Whether a config may run native Python, and how its workers start.

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use trainer_base::files::read_file;
use trainer_base::limits::{CONFIG_BYTES, Time};
use trainer_config::PluginTable;
use trainer_core::{Error, Result, ensure};
use trainer_sandbox::PluginSpec;

static IS_ALLOWED: AtomicBool = AtomicBool::new(false);

/// For `--allow-python`, which every command takes.
pub fn allow() {
    IS_ALLOWED.store(true, Relaxed);
}

pub fn is_allowed() -> bool {
    IS_ALLOWED.load(Relaxed)
}

/// A table with no `path` is one that is never opened, or that its plugin will refuse.
pub(crate) fn worker_command(
    table: &PluginTable,
    spec: &PluginSpec,
    io: Time,
) -> Result<Option<Vec<String>>> {
    let why = "its workers collate the samples; transform them in the Dataset";
    ensure!(table.transforms.is_empty(), key = "transforms", "{why}");
    ensure!(!table.rescan, key = "rescan", "a Python dataset has one length");
    let folder = spec.grants.roots.first().filter(|_| table.options.contains_key("path"));
    folder.map(|it| command_in(it, io)).transpose()
}

/// For a folder of Python objects, as `trainer.fit` writes it.
pub fn command_in(folder: &Path, io: Time) -> Result<Vec<String>> {
    ensure!(
        is_allowed(),
        key = "plugin",
        "it runs native Python, which no sandbox limits; if you trust {}, pass --allow-python",
        folder.display()
    );
    let path = folder.join("command.json");
    let refuse = |why: String| Error::config("path", format!("{}: {why}", path.display()));
    let bytes = read_file(&path, CONFIG_BYTES, io).map_err(refuse)?;
    let mut command: Vec<String> =
        serde_json::from_slice(&bytes).map_err(|it| refuse(it.to_string()))?;
    command.push(folder.to_string_lossy().into());
    Ok(command)
}
