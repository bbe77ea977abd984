//! Maps a plugin's name to its file.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use flate2::bufread::DeflateDecoder;
use trainer_base::ConfigError;
use trainer_base::files::read_file;
use trainer_base::limits::{PLUGIN_FILE_BYTES, Time};
use trainer_base::text::nearest;
use trainer_base::watch::blocking;

/// Each one's name, and its Wasm, deflated.
pub type StandardPlugins = &'static [(&'static str, &'static [u8])];

static STANDARD: OnceLock<StandardPlugins> = OnceLock::new();

pub fn carry(plugins: StandardPlugins) {
    STANDARD.get_or_init(|| plugins);
}

fn standard() -> StandardPlugins {
    STANDARD.get().copied().unwrap_or_default()
}

pub struct Catalog {
    /// The user's plugins by name.
    files: BTreeMap<String, PathBuf>,
    limit: Time,
}

impl Catalog {
    pub fn new(folders: &[PathBuf], limit: Time) -> Result<Self, ConfigError> {
        let mut files = BTreeMap::new();
        for folder in folders {
            let place = format!("--plugins {}", folder.display());
            let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect();
            let paths: std::io::Result<Vec<_>> = blocking(format!("reading {place}"), limit, list);
            for path in paths.map_err(|error| ConfigError::new(&place, error))? {
                let Some(name) = plugin_name(&path) else { continue };
                if let Some(other) = files.insert(name, path.clone()).filter(|other| *other != path)
                {
                    let message =
                        format!("{} and {} have the same name", other.display(), path.display());
                    return Err(ConfigError::new(&place, message));
                }
            }
        }
        Ok(Self { files, limit })
    }

    /// Adds one file, in place of any other of its name.
    pub fn add(&mut self, path: &Path) {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        self.files.insert(name.into_owned(), path.into());
    }

    /// The user's plugins, then the standard ones that they do not replace.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        let standard = standard().iter().map(|(name, _)| *name);
        let standard = standard.filter(|name| !self.files.contains_key(*name));
        self.files.keys().map(String::as_str).chain(standard)
    }

    /// The user's file of that name, if there is one.
    pub fn path(&self, name: &str) -> Option<&Path> {
        self.files.get(name).map(PathBuf::as_path)
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>, String> {
        let standard = standard().iter().find(|(other, _)| *other == name);
        match (self.path(name), standard) {
            (Some(path), _) => {
                if standard.is_some() {
                    tracing::info!("{} replaces the standard plugin {name:?}", path.display());
                }
                let bytes = read_file(path, PLUGIN_FILE_BYTES, self.limit);
                bytes.map_err(|error| format!("{}: {error}", path.display()))
            }
            (None, Some((_, deflated))) => {
                let mut wasm = Vec::new();
                let inflated = DeflateDecoder::new(*deflated).read_to_end(&mut wasm);
                inflated.map(|_| wasm).map_err(|error| format!("this binary is damaged: {error}"))
            }
            (None, None) => Err(self.unknown(name)),
        }
    }

    fn unknown(&self, name: &str) -> String {
        let known = self.names();
        let advice = match nearest(name, known.clone()) {
            _ if name.ends_with(".wasm") => {
                "give its name with no folder or `.wasm`, and pass the folder as --plugins".into()
            }
            Some(near) => format!("did you mean `{near}`?"),
            None => format!(
                "pass the folder that holds {name}.wasm as --plugins, or use one of {}",
                known.collect::<Vec<_>>().join(", ")
            ),
        };
        format!("there is no plugin `{name}`; {advice}")
    }
}

/// Hidden files are left out: macOS writes a `._name.wasm` beside each file it copies.
fn plugin_name(path: &Path) -> Option<String> {
    let stem = path.file_stem()?.to_str()?;
    (path.extension()?.eq_ignore_ascii_case("wasm") && !stem.starts_with('.'))
        .then(|| stem.to_owned())
}
