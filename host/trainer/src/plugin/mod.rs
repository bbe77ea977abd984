//! `trainer plugin`: the commands for people who write plugins.

mod check;
mod inspect;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use trainer_base::Limits;
use trainer_base::text::sha256;
use trainer_base::text::shell_word;
use trainer_sandbox::Sandbox;
use trainer_scaffold::Project;

use crate::catalog::Catalog;
use crate::cli::PluginCommand;
use crate::refusal::Refusal;
use crate::tool::say;

pub fn main(command: PluginCommand) -> Result<u8, Refusal> {
    match command {
        PluginCommand::New { kind, name, lang } => {
            let made = Project::create(&name, kind, lang);
            let project = made.map_err(|error| Refusal::new("plugin new", error))?;
            say(format_args!(
                "Made {0}. Next:\n  cd {0}\n  trainer plugin build\n  \
                 trainer plugin check plugins/{1}.wasm\n  trainer --plugins plugins",
                shell_word(&name.to_string_lossy()),
                project.name
            ));
        }
        PluginCommand::Build { folder } => {
            let built = Project::open(&folder).and_then(|project| project.build());
            let built = built.map_err(|error| Refusal::new("plugin build", error))?;
            let here = std::env::current_dir().unwrap_or_default();
            say(format_args!("Built {}", built.strip_prefix(here).unwrap_or(&built).display()));
        }
        PluginCommand::Check(args) => return check::main(&args),
        PluginCommand::Inspect { file, json } => inspect::inspect(&file, json)?,
        PluginCommand::List { plugins, json } => inspect::list(&plugins, json)?,
    }
    Ok(0)
}

/// A plugin's bytes, from a file or from the binary.
struct PluginFile {
    name: String,
    /// `None` for a standard plugin.
    path: Option<PathBuf>,
    wasm: Vec<u8>,
}

impl PluginFile {
    /// A bare word that is no file names a standard plugin.
    fn find(given: &Path) -> Result<Self, Refusal> {
        let is_word = given.extension().is_none() && given.components().count() == 1;
        let io = Limits::default().io;
        let catalog = match is_word && !given.is_file() {
            true => Catalog::new(&[], io)?,
            false => Catalog::new(&[], io)?.with_file(given),
        };
        Self::read(&catalog, &given.file_stem().unwrap_or_default().to_string_lossy())
    }

    fn read(catalog: &Catalog, name: &str) -> Result<Self, Refusal> {
        let wasm = catalog.read(name).map_err(|why| Refusal::new("plugin", why))?;
        Ok(Self { name: name.into(), path: catalog.path(name).map(Into::into), wasm })
    }

    fn sha256(&self) -> String {
        sha256(&self.wasm)
    }

    fn origin(&self) -> String {
        self.path.as_ref().map_or("built in".into(), |path| path.display().to_string())
    }
}

/// Files that plugins keep in it are dropped.
pub fn sandbox(limits: Limits) -> Result<Sandbox, Refusal> {
    let sandbox = Sandbox::new(limits, Arc::new(|_, _, _| Ok(())));
    sandbox.map_err(|why| Refusal::new("cannot start the sandbox", why))
}
