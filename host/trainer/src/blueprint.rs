//! A checked run, in the form in which ranks receive it.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::{Fault, FaultKind, Handle, Limits, SharedFile};
use trainer_control::RankFacts;
use trainer_core::{Description, Key, Named, Role, TensorType};
use trainer_graph::{GroupSpec, Layout, OptimizerSpec};
use trainer_loader::Source;
use trainer_sandbox::{
    Binding, Digests, FieldsAttributes, Grants, Index, Metric, Plugin, Renewable, Sandbox,
};

use crate::backend::Hardware;

#[derive(Clone, Serialize, Deserialize)]
pub struct Blueprint {
    pub key: Key,
    pub limits: Limits,
    /// Each plugin's native code, compiled once and shared.
    pub code: Named<Handle>,
    /// The training set, then the evaluation set if there is one.
    pub data: Vec<DataSpec>,
    pub network: NetworkSpec,
    pub metrics: Vec<PluginSpec>,
    pub optimizer: OptimizerSpec,
    pub leaves: usize,
    pub loader_threads: usize,
    pub hardware: Hardware,
}

/// The config key of each dataset, by its number.
pub const DATA_KEYS: [&str; 2] = ["data.train", "data.eval"];

/// What a process works out for itself, from files that may have changed since the run began. The
/// binary, config, plugins and indexes need no comparing: a rank is given the supervisor's own.
pub fn rank_facts(data: &[Description], layout: &Layout) -> RankFacts {
    let hash = |text: String| Key(0).named(&text).0 as u32;
    let data = DATA_KEYS.iter().zip(data).map(|(key, Description { length, fields })| {
        (key.to_string(), format!("{length} samples (fields {:08x})", hash(format!("{fields:?}"))))
    });
    let variables: Vec<_> =
        layout.slots().iter().map(|it| (&it.variable.name, &it.variable.shape)).collect();
    let names = hash(format!("{variables:?}{:?}", layout.objective()));
    data.chain([("model".into(), format!("{} values (layout {names:08x})", layout.state_len()))])
        .collect()
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PluginSpec {
    pub name: String,
    pub config: String,
    pub grants: Grants,
    pub fields: FieldsAttributes,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DataSpec {
    pub dataset: PluginSpec,
    pub transforms: Vec<PluginSpec>,
    pub role: Role,
    pub index: Handle,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NetworkSpec {
    pub model: PluginSpec,
    pub loss: PluginSpec,
    /// The training samples, as they leave the last transform.
    pub data: Description,
    /// The micro-batch whose graph says which variables there are.
    pub first_inputs: Named<TensorType>,
    pub groups: Vec<GroupSpec>,
    /// The momentum of the parameters' moving average, if there is one.
    pub average: Option<f32>,
}

impl NetworkSpec {
    /// The loss's `ignore_index`, if its table has one.
    pub fn ignored_class(&self) -> Option<i64> {
        serde_json::from_str::<serde_json::Value>(&self.loss.config).ok()?["ignore_index"].as_i64()
    }
}

/// The plugins of a run, by name.
pub struct Library {
    sandbox: Sandbox,
    plugins: HashMap<String, (Plugin, SharedFile)>,
    /// What the plugins that are bound from now on hold their reads to.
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
            let code = self.sandbox.compile(name, wasm).map_err(|unfit| unfit.to_string())?;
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
            unsafe { self.sandbox.load(name, &code) }.map_err(|unfit| unfit.to_string())?;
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
            plugin,
            config,
            grants,
            digests: self.digests.clone(),
            fields: spec.fields.clone(),
        }
    }

    /// The blueprint's metrics, each opened when it is first called.
    pub fn metrics(&self, blueprint: &Blueprint) -> Vec<Renewable<Metric>> {
        let metric = |spec| {
            let (binding, data) = (self.bind(spec), blueprint.network.data.clone());
            Renewable::new(None, move || Metric::open(&binding, &data))
        };
        blueprint.metrics.iter().map(metric).collect()
    }

    pub fn sources(&self, blueprint: &Blueprint) -> Result<Vec<Source>, Fault> {
        let source =
            |spec: &DataSpec| Ok(self.source(spec, Index::open(spec.index)?, blueprint.limits));
        blueprint.data.iter().map(source).collect()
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
