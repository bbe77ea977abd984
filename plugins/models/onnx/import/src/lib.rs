//! A model from an ONNX file, such as `torch.onnx.export` writes.
//!
//! The file is read once, into nodes and the offsets of its weights. Each `build` then walks the
//! nodes with the shapes of one micro-batch, so all arithmetic on shapes is done by then.

mod batch_dim;
mod call;
mod convert;
mod dropout_masks;
mod export_checks;
mod fixed_batch;
mod fold;
mod layers;
mod nodes;
mod operators;
mod ports;
mod proto;
mod pytorch;
mod stored;
mod variables;
mod warnings;

use std::collections::{BTreeMap, HashSet};

use prost::Message;
use prost::bytes::Bytes;
use trainer_sdk::prelude::*;
use wildmatch::WildMatch;

use crate::convert::{Conversion, Norm};
use crate::nodes::Node;
use crate::ports::Ports;
use crate::pytorch::Source;
use crate::stored::Origin;
use crate::variables::{Kind, Variables};

/// The export call that keeps everything training needs.
const EXPORT: &str = "torch.onnx.export(model.train(), (x,), \"net.onnx\", optimize=False, \
                      dynamic_shapes=({0: \"batch\"},))";

#[derive(Deserialize, JsonSchema)]
pub struct Config {
    /// The `.onnx` file.
    #[schemars(example = &"net.onnx")]
    path: String,
    /// Confirms that the exported graph is what should be trained. It is required for a file from
    /// PyTorch, whose export drops `requires_grad = False`, `torch.no_grad()` and custom backwards.
    #[serde(default)]
    as_exported: bool,
    /// The field that an input of the file reads, such as `{ mask = "input.present" }`, which for a
    /// padded field is 1 up to each sample's length. By default, the field of the same name, or
    /// `input` if the file has one input.
    #[serde(default)]
    inputs: BTreeMap<String, String>,
    /// New names for outputs of the file, such as `{ logits = "output" }`. By default, a single
    /// output is named `output`.
    #[serde(default)]
    outputs: BTreeMap<String, String>,
    /// Names of weights to freeze, with `*` as a wildcard. A batch norm whose `running_mean` is
    /// among them stays in eval mode.
    #[serde(default)]
    frozen: Vec<String>,
    /// Other names of tied weights, to save them under, such as
    /// `{ "head.weight" = "words.weight" }`.
    #[serde(default)]
    tied: BTreeMap<String, String>,
    /// Names from an error's `accept = [..]` hint, with `*` as a wildcard. Such a node is trained
    /// as exported, and such a tensor is trained as a parameter.
    #[serde(default)]
    accept: Vec<String>,
}

impl Config {
    fn accepts(&self, name: &str) -> bool {
        self.accept.iter().any(|pattern| pattern == name || WildMatch::new(pattern).matches(name))
    }

    fn freezes(&self, name: &str) -> bool {
        self.frozen.iter().any(|pattern| WildMatch::new(pattern).matches(name))
    }
}

pub struct Onnx {
    path: String,
    opset: i64,
    nodes: Vec<Node>,
    ports: Ports,
    variables: Variables,
    accepts_batch: bool,
}

/// The names of the operators that a file may use.
pub fn operators() -> impl Iterator<Item = &'static str> {
    operators::all().map(|(name, ..)| *name).chain([nodes::IF])
}

impl Model for Onnx {
    type Config = Config;

    // It does whatever the user's model does.
    const DEPENDS_ON: &[Dependence] =
        &[Dependence::Randomness, Dependence::Batch, Dependence::Padding, Dependence::Target];

    fn open(config: Config, _data: &Description) -> Result<Self> {
        Self::read(&config).map_err(|error| Error {
            key: error.key.clone().or(Some("path".into())),
            ..error.at(&config.path)
        })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        self.write(graph).map_err(|error| error.at(&self.path))
    }
}

impl Onnx {
    fn read(config: &Config) -> Result<Self> {
        let bytes = Bytes::from(files::read(&config.path)?);
        let origin = Origin { path: &config.path, bytes: &bytes };
        let (model, mut file) = parse(bytes.clone())?;
        let standard = model.opset_import.iter().find(|set| proto::is_standard(&set.domain));
        let Some(opset) = standard.map(|set| set.version) else {
            bail!("it has no opset version, so it may be truncated")
        };

        let (ports, source) =
            (Ports::new(&file, config)?, Source::new(&model.producer_name, &file));
        pytorch::rewire_batch_norms(&mut file.node);
        let deduplicated = match source {
            Source::Traced => pytorch::take_deduplicated(&mut file),
            _ => Vec::new(),
        };
        let initializers = std::mem::take(&mut file.initializer);
        let mut nodes = nodes::read(file, origin)?;
        let stored = stored::by_name(initializers, deduplicated, origin)?;
        let is_for_inference = !nodes.iter().any(|node| node.uses_batch_stats);
        let variables = Variables::new(stored, &mut nodes, &source, config)?;
        export_checks::check_nodes(&nodes, &variables, config)?;
        dropout_masks::mark(&mut nodes, config)?;
        let warnings = warnings::list(&source, &variables, &nodes, is_for_inference);
        if !config.as_exported && !matches!(source, Source::Unknown) {
            return Err(needs_as_exported(&source, &variables, &warnings));
        }
        export_checks::check_weights(&source, &nodes, &variables, config)?;
        warnings.iter().for_each(|warning| host::warn(format!("{}: {warning}", config.path)));
        let (path, accepts_batch) = (config.path.clone(), config.accepts(batch_dim::BATCH));
        Ok(Self { path, opset, nodes, ports, variables, accepts_batch })
    }

    fn write(&self, graph: &Graph) -> Result<()> {
        let (outputs, norms) = match self.ports.fixed_batch(graph)? {
            None => self.convert(graph)?,
            Some(size) => fixed_batch::convert(self, graph, size)?,
        };
        self.variables.add_rules(graph, &norms)?;
        self.ports.output_names().zip(outputs).try_for_each(|(name, it)| graph.output(name, it))
    }

    /// The outputs, and the batch norms in training mode.
    fn convert<'g>(&'g self, graph: &'g Graph) -> Result<(Vec<Value<'g>>, Vec<Norm<'g>>)> {
        let mut conversion = Conversion::new(graph, self.opset);
        conversion.items.extend(self.ports.read(graph)?);
        conversion.items.extend(self.variables.declare(graph)?);
        conversion.run(&self.nodes)?;
        let outputs = self.ports.sources().map(|name| conversion.item(name)?.value(graph));
        Ok((outputs.collect::<Result<_>>()?, conversion.norms))
    }
}

fn needs_as_exported(source: &Source, variables: &Variables, warnings: &[String]) -> Error {
    let detach = match source {
        Source::Traced => "`detach()`, `padding_idx`",
        _ => "`detach_()`",
    };
    let besides: String = warnings.iter().map(|warning| format!(". Also, {warning}")).collect();
    let mut parameters = variables.initializers.iter().filter(|it| it.kind == Kind::Parameter);
    let first = parameters.next().map_or("", |it| &it.name);
    let example = first.split_once('.').map_or(first.into(), |(module, _)| format!("{module}.*"));
    Error::new(format!(
        "PyTorch's export does not record `requires_grad = False`, `torch.no_grad()`, a custom \
         backward, {detach}, or what `forward` does differently in eval mode. `trainer.fit` and \
         `trainer.capture` keep them. If the model has none of these, set as_exported = true. To \
         freeze weights, also set a line such as frozen = [{example:?}]{besides}"
    ))
}

fn parse(bytes: Bytes) -> Result<(proto::Model, proto::Graph)> {
    ensure!(
        !bytes.starts_with(b"PK\x03\x04"),
        "it is a zip archive, as `torch.save` writes, not an ONNX file. Export the model \
         with {EXPORT}"
    );
    ensure!(
        !bytes.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer; run `git lfs pull`"
    );
    let Ok(mut model) = proto::Model::decode(bytes) else {
        bail!("it is not an ONNX file, or is damaged or truncated")
    };
    let Some(graph) = model.graph.take() else { bail!("it holds no ONNX graph") };
    Ok((model, graph))
}

/// As [`first_few`], with each name in backticks.
fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    first_few(names.into_iter().map(|it| format!("`{:.80}`", it.as_ref())))
}

/// The first few distinct items, and how many more there are.
fn first_few(items: impl Iterator<Item = String>) -> String {
    let mut seen = HashSet::new();
    let mut items = items.filter(|item| seen.insert(item.clone()));
    let shown: Vec<_> = items.by_ref().take(4).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
