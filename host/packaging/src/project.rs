//! A plugin's folder: its `plugin.toml`, its copy of the SDK, and the file that is built from it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, path};

use clap::ValueEnum;
use serde::Deserialize;
use trainer_base::Limits;
use trainer_base::limits::{PLUGIN_STACK, Size};
use trainer_core::{Error, Result, bail, ensure};
use trainer_sandbox::LoadError;

use crate::carried::{SDK, Tree, WORLD, at};
use crate::{c, carried, python, rust, version};

const MANIFEST: &str = "plugin.toml";
/// Lists the files of that copy, so that one which a later release lacks can be taken away.
const INVENTORY: &str = "files.txt";
const USUAL_STACK: Size = Size(1 << 20);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Language {
    Rust,
    Python,
    C,
}

/// What a new project starts as.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Template {
    /// Samples by index
    Dataset,
    /// Changes samples or micro-batches
    Transform,
    /// The order of an epoch's samples
    Sampler,
    /// A graph from fields to outputs
    Model,
    /// A loss that computes its own value and gradient
    Loss,
    /// A loss as a graph, which the host differentiates and runs on the device
    GraphLoss,
    /// Metrics over a whole evaluation
    Metric,
    /// The learning rate of each step
    Scheduler,
}

fn word(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Project {
    pub name: String,
    language: Language,
    /// Rust needs none: its macros say what is exported.
    #[serde(default)]
    kinds: Vec<Template>,
    /// By default a Rust plugin has its package's.
    version: Option<String>,
    /// For the local variables of Rust or C.
    stack: Option<Size>,
    /// Gives Rust `std::fs` and a C library.
    #[serde(default)]
    wasi: bool,
    #[serde(skip)]
    pub folder: PathBuf,
}

impl Project {
    /// Writes a project into `folder`, which is new or empty, and whose name it takes.
    pub fn create(folder: &Path, template: Template, language: Language) -> Result<Self> {
        let whole = fs::canonicalize(folder).unwrap_or(folder.into());
        let name = whole.file_name().unwrap_or_default().to_string_lossy().into_owned();
        check_name(&name)?;
        let (kind, language_name) = (word(template), word(language));
        let own = format!("{language_name}/{kind}");
        let files = |part: &str| carried::tree(&format!("plugin-sdk/templates/{part}"), "");
        ensure!(
            !files(&own).is_empty(),
            "there is no {kind} in {language_name}; start from `loss`"
        );
        let config = carried::file(&format!("plugin-sdk/templates/configs/{kind}/trainer.toml"));
        let is_needed = config.contains(&format!("plugin = {name:?}"))
            || ["shuffle", "constant"].contains(&&*name);
        ensure!(
            !is_needed,
            "the project's config needs the standard plugin `{name}`; choose another name"
        );
        let is_in_use = fs::read_dir(folder).map_or(folder.exists(), |mut it| it.next().is_some());
        ensure!(!is_in_use, "{} exists, and is not an empty folder", folder.display());

        let parts =
            ["common".into(), format!("configs/{kind}"), format!("{language_name}/common"), own];
        for (path, text) in parts.iter().flat_map(|part| files(part)) {
            let text = String::from_utf8(text)?
                .replace("{{name}}", &name)
                .replace("{{kind}}", &kind)
                .replace("{{language}}", &language_name)
                .replace(
                    "{{version}}",
                    if language == Language::Rust { "" } else { "version = \"0.1.0\"\n" },
                );
            carried::write(&folder.join(real_name(&path)), text.as_bytes())?;
        }
        if language == Language::Rust {
            // The versions that the SDK is tested with. Cargo drops those that are not needed.
            carried::write(&folder.join("Cargo.lock"), carried::file("Cargo.lock").as_bytes())?;
        }
        let project = Self::open(folder)?;
        project.renew_sdk().map(|()| project)
    }

    /// The project that `folder` is, or is inside.
    pub fn open(folder: &Path) -> Result<Self> {
        let start = path::absolute(folder).and_then(fs::canonicalize).map_err(at(folder))?;
        let Some(folder) = start.ancestors().find(|folder| folder.join(MANIFEST).exists()) else {
            bail!(
                "there is no {MANIFEST} in {} or above it; `trainer plugin new` makes a project",
                start.display()
            );
        };
        let path = folder.join(MANIFEST);
        let text = trainer_base::text::decode(&fs::read(&path).map_err(at(&path))?);
        let text = text.map_err(|why| Error::new(why).at(path.display()))?;
        let project: Self = toml::from_str(&text).map_err(|error: toml::de::Error| {
            let before = &text[..text.floor_char_boundary(error.span().map_or(0, |it| it.start))];
            let why = trainer_base::text::with_suggestion(error.message(), &[]);
            Error::new(format!("{}:{}: {why}", path.display(), before.matches('\n').count() + 1))
        })?;
        check_name(&project.name).map_err(|error| error.at(path.display()))?;
        let has_kinds = project.language == Language::Rust || !project.kinds.is_empty();
        ensure!(has_kinds, "{}: list what the plugin is under `kinds`", path.display());
        let is_usable = |Size(bytes)| bytes % 1024 == 0 && bytes <= PLUGIN_STACK.0;
        ensure!(
            project.stack.is_none_or(|it| is_usable(it) && project.language != Language::Python),
            "{}: `stack` is for Rust and C, in whole KiB up to {PLUGIN_STACK}",
            path.display()
        );
        Ok(Self { folder: folder.into(), ..project })
    }

    /// Builds `plugins/NAME.wasm`, and gives its path. A failure leaves the last one as it was.
    pub fn build(&self) -> Result<PathBuf> {
        self.renew_sdk()?;
        let folder = self.folder.join("plugins");
        let scratch = fs::create_dir_all(&folder)
            .and_then(|()| tempfile::Builder::new().prefix(".build").tempdir_in(&folder))
            .map_err(at(&folder))?;
        let file = format!("{}.wasm", self.name);
        let (fresh, built) = (scratch.path().join(&file), folder.join(file));
        let (folder, stack) = (&self.folder, self.stack.unwrap_or(USUAL_STACK));
        let version = match self.language {
            Language::Rust => rust::build(folder, stack, self.wasi, &fresh),
            Language::Python => python::build(folder, &fresh).map(|()| None),
            Language::C => c::build(folder, stack, &fresh).map(|()| None),
        }?;

        let mut wasm = fs::read(&fresh).map_err(at(&fresh))?;
        if self.language != Language::Python {
            let is_own = |file: &str| !file.starts_with('/') || file.starts_with("/cargo/");
            let trimmed = trainer_debug_info::trim(&wasm, is_own);
            wasm = trimmed.map_err(|why| Error::new(format!("its debug information: {why}")))?;
        }
        self.version.iter().chain(&version).take(1).for_each(|it| version::append(&mut wasm, it));
        self.admit(&wasm)?;
        fs::write(&fresh, wasm).and_then(|()| fs::rename(fresh, &built)).map_err(at(&built))?;
        Ok(built)
    }

    /// As a run will, which then finds the file compiled.
    fn admit(&self, wasm: &[u8]) -> Result<()> {
        let sandbox = trainer_setup::sandbox(Limits::default(), &Default::default())?;
        let Err(why) = sandbox.admit(&self.name, wasm) else { return Ok(()) };
        let advice = match (&why, self.language) {
            (LoadError::Import(_), Language::Rust) if !self.wasi => {
                ". For functions of the C library, set `wasi = true` in plugin.toml; for JavaScript's, \
                 turn off that crate's `js` or `wasm-bindgen` feature"
            }
            (LoadError::NoKind, Language::Rust) => ". Call a macro such as `dataset!` on its type",
            _ => "",
        };
        bail!("a run would refuse the plugin: {why}{advice}")
    }

    /// The contract's files, and one more with [`WORLD`], which has the project's kinds.
    fn contract(&self) -> Tree {
        let kinds = self.kinds.iter().map(|&kind| word(kind).replace("graph-", ""));
        let includes: BTreeSet<_> = kinds.map(|kind| format!("include {kind}-plugin; ")).collect();
        let package = carried::file("wit/worlds.wit").lines().next().unwrap_or_default();
        let world = format!("{package}\n\nworld {WORLD} {{ {}}}\n", String::from_iter(includes));
        let own =
            (self.language != Language::Rust).then(|| (format!("wit/{WORLD}.wit"), world.into()));
        carried::tree("wit", "wit/").into_iter().chain(own).collect()
    }

    fn renew_sdk(&self) -> Result<()> {
        let mut files: Tree = match self.language {
            Language::Rust => rust::sdk()?,
            Language::Python => carried::tree("plugin-sdk/python/trainer_sdk", ""),
            Language::C => c::sdk(&self.contract())?,
        };
        files.extend(self.contract());
        files.push(("LICENSE".into(), carried::file("LICENSE").into()));

        let sdk = self.folder.join(SDK);
        let inventory: String = files.iter().map(|(path, _)| format!("{path}\n")).collect();
        let is_outdated = fs::read(sdk.join(INVENTORY)).is_ok_and(|it| it != inventory.as_bytes());
        if is_outdated {
            fs::remove_dir_all(&sdk).map_err(at(&sdk))?;
        }
        files.push((INVENTORY.into(), inventory.into()));
        files.iter().try_for_each(|(path, contents)| carried::write(&sdk.join(path), contents))
    }
}

/// Under their own names, these would take effect in the repository.
fn real_name(template: &str) -> &str {
    match template {
        "gitignore" => ".gitignore",
        "ci.yml" => ".github/workflows/ci.yml",
        "gitattributes" => ".gitattributes",
        "Cargo.toml.in" => "Cargo.toml",
        other => other,
    }
}

/// A name must be valid for a file, a crate and a string in TOML.
fn check_name(name: &str) -> Result<()> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    ensure!(
        is_plain && name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.len() <= 64,
        "{name:?} cannot name a plugin: use up to 64 of a-z, A-Z, 0-9, `-` and `_`, a letter first"
    );
    Ok(())
}
