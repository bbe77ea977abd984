//! The plugin that a command is about.

use std::path::{Path, PathBuf};

use trainer_base::text::sha256;
use trainer_base::{ConfigError, Limits};
use trainer_setup::catalog::Catalog;

/// A plugin's bytes, from a file or from the binary.
pub struct PluginFile {
    pub name: String,
    /// `None` for a standard plugin.
    pub path: Option<PathBuf>,
    pub wasm: Vec<u8>,
}

impl PluginFile {
    /// A bare word that is no file names a standard plugin.
    pub fn find(given: &Path) -> Result<Self, ConfigError> {
        let is_word = given.extension().is_none() && given.components().count() == 1;
        let mut catalog = Catalog::new(&[], Limits::default().io)?;
        if !is_word || given.is_file() {
            catalog.add(given);
        }
        Self::read(&catalog, &given.file_stem().unwrap_or_default().to_string_lossy())
    }

    pub fn read(catalog: &Catalog, name: &str) -> Result<Self, ConfigError> {
        let wasm = catalog.read(name).map_err(|why| ConfigError::new("plugin", why))?;
        Ok(Self { name: name.into(), path: catalog.path(name).map(Into::into), wasm })
    }

    pub fn sha256(&self) -> String {
        sha256(&self.wasm)
    }

    /// A standard plugin's is the trainer's.
    pub fn version(&self) -> Option<String> {
        crate::version::read(&self.wasm)
            .or_else(|| self.path.is_none().then(|| env!("CARGO_PKG_VERSION").into()))
    }

    pub fn origin(&self) -> String {
        self.path.as_ref().map_or("built in".into(), |path| path.display().to_string())
    }
}
