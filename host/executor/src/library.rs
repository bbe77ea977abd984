//! A run's compiled plugins.

use std::collections::HashMap;
use std::io;
use std::io::Write;
use std::sync::Arc;

use trainer_base::{Fault, FaultKind, Handle, Limits, SharedFile};
use trainer_core::{Named, Result};
use trainer_loader::Source;
use trainer_sandbox::{Binding, Digests, Index, Metric, Plugin, PluginSpec, Restartable, Sandbox};

use crate::run_spec::{DataSpec, RunSpec};

/// The plugins of a run, by name.
pub struct Library {
    sandbox: Sandbox,
    plugins: HashMap<String, (Plugin, SharedFile)>,
    /// The digests that plugins bound from now on check their reads against.
    pub digests: Option<Arc<Digests>>,
}

impl Library {
    pub fn new(sandbox: Sandbox) -> Self {
        Self { sandbox, plugins: HashMap::new(), digests: None }
    }

    pub fn open(sandbox: Sandbox, code: &Named<Handle>) -> Result<Self, Fault> {
        let mut library = Self::new(sandbox);
        for (name, handle) in code {
            let file = SharedFile::open(*handle).map_err(|error| error.to_string());
            file.and_then(|file| library.load(name, file)).map_err(|error| {
                Fault::new(FaultKind::Startup, format_args!("cannot load plugin {name:?}: {error}"))
            })?;
        }
        Ok(library)
    }

    /// Compiles a plugin, unless it is here already.
    pub fn add(&mut self, name: &str, wasm: &[u8]) -> Result<&Plugin, String> {
        if !self.plugins.contains_key(name) {
            let code = self.sandbox.compile(name, wasm).map_err(|error| error.to_string())?;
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
        let plugin =
            unsafe { self.sandbox.load(name, &code) }.map_err(|error| error.to_string())?;
        self.plugins.insert(name.to_owned(), (plugin, file));
        Ok(())
    }

    pub fn code(&self) -> Named<Handle> {
        self.plugins.iter().map(|(name, (_, file))| (name.clone(), file.handle())).collect()
    }

    /// The plugin must have been added.
    pub fn bind(&self, spec: &PluginSpec) -> Binding {
        let plugin = self.plugins[&spec.name].0.clone();
        let (config, grants) = (spec.config.clone(), spec.grants.clone());
        Binding {
            digests: self.digests.clone(),
            fields: spec.fields.clone(),
            python: spec.python.clone(),
            ..Binding::new(plugin, config, grants)
        }
    }

    /// The run spec's metrics, each opened when it is first called.
    pub fn metrics(&self, run_spec: &RunSpec) -> Vec<Restartable<Metric>> {
        let metric = |spec| {
            let (binding, data) = (self.bind(spec), run_spec.network.data.clone());
            Restartable::new(None, move || Metric::open(&binding, &data))
        };
        run_spec.metrics.iter().map(metric).collect()
    }

    pub fn sources(&self, run_spec: &RunSpec) -> Result<Vec<Source>, Fault> {
        let source =
            |spec: &DataSpec| Ok(self.source(spec, Index::open(spec.index)?, run_spec.limits));
        run_spec.data.iter().map(source).collect()
    }

    pub fn source(&self, spec: &DataSpec, index: Index, limits: Limits) -> Source {
        let transforms = spec.transforms.iter().map(|spec| self.bind(spec)).collect();
        Source {
            dataset: self.bind(&spec.dataset),
            role: spec.role.clone(),
            index,
            subset: spec.subset.clone(),
            transforms,
            limits,
        }
    }
}
