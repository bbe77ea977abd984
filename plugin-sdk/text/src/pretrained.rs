//! A model as transformers knows it: its config.json, and its layers' names and first values.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};
use trainer_data::text::read_json;
use trainer_sdk::host::attributes::{self, VariableAttributes};
use trainer_sdk::prelude::*;

/// The model's config.json, a folder that holds it, or `hf:OWNER/NAME`. By default, the one beside
/// `weights`. It brings no weights of its own.
#[derive(Deserialize, JsonSchema)]
pub struct ConfigPath(String);

/// A config.json.
pub struct ModelConfig {
    path: String,
    keys: Map<String, Json>,
}

impl ModelConfig {
    pub fn read(path: Option<ConfigPath>) -> Result<Self> {
        let Some(ConfigPath(path)) = path else {
            bail!(
                "missing field `config`: the model's config.json, which `weights` has not brought"
            );
        };
        Ok(Self { keys: read_json(&path).map_err(|it| Error::config("config", it.message))?, path })
    }

    /// The value of the first of these keys that has one. Otherwise it is `default`, if there is
    /// one.
    pub fn get<T: DeserializeOwned>(&self, names: &[&str], default: Option<T>) -> Result<T> {
        let mut found = names.iter().filter_map(|name| Some((name, self.keys.get(*name)?)));
        match found.find(|(_, value)| !value.is_null()) {
            Some((name, value)) => {
                T::deserialize(value).map_err(|it| self.refuse(format!("`{name}`: {it}")))
            }
            None => default.ok_or_else(|| self.refuse(format!("it has no `{}`", names[0]))),
        }
    }

    /// As [`get`](Self::get), for a number from 1.
    pub fn size(&self, names: &[&str], default: Option<usize>) -> Result<usize> {
        let size = self.get(names, default)?;
        let fits = (1..=1 << 24).contains(&size);
        fits.then_some(size).ok_or_else(|| self.refuse(format!("`{}` cannot be {size}", names[0])))
    }

    pub fn refuse(&self, why: impl std::fmt::Display) -> Error {
        Error::config("config", format!("{}: {why}", self.path))
    }

    /// Keeps it with the run, as that of transformers' class `architecture`.
    pub fn keep(mut self, architecture: &str) -> Result<()> {
        self.keys.insert("architectures".into(), vec![architecture].into());
        keep_config(&self.keys.into())
    }
}

/// `trainer export --format hf` needs this of a model.
pub fn keep_config(config: &Json) -> Result<()> {
    host::keep("config.json", &serde_json::to_vec_pretty(config)?)
}

/// An activation, by transformers' name for it.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    Gelu,
    #[serde(alias = "gelu_pytorch_tanh")]
    GeluNew,
    Relu,
    #[serde(alias = "swish")]
    Silu,
}

impl Activation {
    pub fn apply(self, x: Value<'_>) -> Result<Value<'_>> {
        match self {
            Self::Gelu => x.gelu(false),
            Self::GeluNew => x.gelu(true),
            Self::Relu => x.relu(),
            Self::Silu => x * x.sigmoid(),
        }
    }
}

/// Declares layers as transformers initialises them.
#[derive(Clone, Copy)]
pub struct Layers<'g, 'a> {
    pub graph: &'g Graph,
    /// The standard deviation of the first weights.
    pub deviation: f32,
    /// The attributes of a variable of that name.
    pub describe: &'a dyn Fn(&str) -> VariableAttributes,
}

impl<'g> Layers<'g, '_> {
    pub fn parameter(self, name: &str, shape: &[usize], init: Init) -> Result<Value<'g>> {
        attributes::set_variable(name, &(self.describe)(name))?;
        self.graph.parameter(name, shape, init)
    }

    /// `<name>.weight`.
    pub fn matrix(self, name: &str, shape: [usize; 2]) -> Result<Value<'g>> {
        self.parameter(&format!("{name}.weight"), &shape, Init::Normal((0.0, self.deviation)))
    }

    pub fn linear(
        self,
        x: Value<'g>,
        name: &str,
        outputs: usize,
        has_bias: bool,
    ) -> Result<Value<'g>> {
        let weight = self.matrix(name, [outputs, x.size(-1)?])?;
        let bias = has_bias
            .then(|| self.parameter(&format!("{name}.bias"), &[outputs], Init::Constant(0.0)));
        x.linear(weight, bias.transpose()?)
    }
}
