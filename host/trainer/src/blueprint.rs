//! A checked run, in the form in which ranks receive it.

use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::RawFd;

use serde::{Deserialize, Serialize};
use trainer_base::{Fault, FaultKind, Limits, SharedFile};
use trainer_core::{Description, Key, Named, Role, TensorType};
use trainer_graph::OptimizerSpec;
use trainer_loader::Source;
use trainer_sandbox::{Binding, Grants, Index, Plugin, Sandbox};

#[derive(Clone, Serialize, Deserialize)]
pub struct Blueprint {
    pub key: Key,
    pub limits: Limits,
    /// Each plugin's native code, compiled once and shared.
    pub code: Named<RawFd>,
    /// The training set, then the evaluation set if there is one.
    pub data: Vec<DataSpec>,
    pub network: NetworkSpec,
    pub metrics: Vec<PluginSpec>,
    pub optimizer: OptimizerSpec,
    pub leaves: usize,
    pub loader_threads: usize,
}

pub const TRAINING_SET: usize = 0;
pub const EVALUATION_SET: usize = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct PluginSpec {
    pub name: String,
    pub config: String,
    pub grants: Grants,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DataSpec {
    pub dataset: PluginSpec,
    pub transforms: Vec<PluginSpec>,
    pub role: Role,
    pub index: RawFd,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub model: PluginSpec,
    pub loss: PluginSpec,
    /// The training samples, as they leave the last transform.
    pub data: Description,
    /// The micro-batch whose graph says which variables there are.
    pub first_inputs: Named<TensorType>,
}

/// The plugins of a run, by name.
pub struct Library {
    sandbox: Sandbox,
    plugins: HashMap<String, (Plugin, SharedFile)>,
}

impl Library {
    pub fn new(sandbox: Sandbox) -> Self {
        Self { sandbox, plugins: HashMap::new() }
    }

    pub fn inherit(sandbox: Sandbox, code: &Named<RawFd>) -> Result<Self, Fault> {
        let mut library = Self::new(sandbox);
        for (name, handle) in code {
            let file = SharedFile::inherit(*handle).map_err(|error| error.to_string());
            file.and_then(|file| library.load(name, file)).map_err(|error| {
                Fault::new(FaultKind::Startup, format_args!("cannot load plugin {name:?}: {error}"))
            })?;
        }
        Ok(library)
    }

    /// Compiles a plugin, unless it is here already.
    pub fn add(&mut self, name: &str, wasm: &[u8]) -> Result<&Plugin, String> {
        if !self.plugins.contains_key(name) {
            let code = self.sandbox.compile(wasm)?;
            let share = || -> io::Result<_> {
                let shared = SharedFile::new("plugin")?;
                shared.file().write_all(&code).map(|()| shared)
            };
            self.load(name, share().map_err(|error| error.to_string())?)?;
        }
        Ok(&self.plugins[name].0)
    }

    fn load(&mut self, name: &str, file: SharedFile) -> Result<(), String> {
        let code = file.freeze().map_err(|error| error.to_string())?;
        // SAFETY: the file holds what `compile` made, in this process or in the supervisor that
        // started it, and is sealed against writing.
        let plugin = unsafe { self.sandbox.load(name, &code) }?;
        self.plugins.insert(name.to_owned(), (plugin, file));
        Ok(())
    }

    pub fn code(&self) -> Named<RawFd> {
        self.plugins.iter().map(|(name, (_, file))| (name.clone(), file.handle())).collect()
    }

    /// The plugin must have been added.
    pub fn bind(&self, spec: &PluginSpec) -> Binding {
        let plugin = self.plugins[&spec.name].0.clone();
        Binding { plugin, config: spec.config.clone(), grants: spec.grants.clone() }
    }

    pub fn source(&self, spec: &DataSpec, index: Index, limits: Limits) -> Source {
        let transforms = spec.transforms.iter().map(|spec| self.bind(spec)).collect();
        Source {
            dataset: self.bind(&spec.dataset),
            role: spec.role.clone(),
            index,
            transforms,
            limits,
        }
    }
}
