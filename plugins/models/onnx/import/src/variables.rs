//! A file's initializers as parameters, buffers and constants, under their names in PyTorch.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use trainer_sdk::Elements;
use trainer_sdk::host::attributes::{VariableAttributes, set_variable};
use trainer_sdk::prelude::*;
use wildmatch::WildMatch;

use crate::call::Item;
use crate::convert::Norm;
use crate::nodes::{BATCH_NORM, Node};
use crate::pytorch::{Signature, Source, is_generated_name};
use crate::stored::Stored;
use crate::{Config, listed};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Parameter,
    /// Saved, and never changed.
    Frozen,
    /// A batch norm's running mean or variance.
    Statistic,
    /// No part of the state dict.
    Constant,
}

pub struct Initializer {
    pub name: String,
    pub kind: Kind,
    stored: Rc<Stored>,
}

pub struct Variables {
    pub initializers: Vec<Initializer>,
    /// Each `num_batches_tracked`, which no exporter keeps, by its batch norm's running mean.
    pub counters: BTreeMap<String, String>,
    /// Each further name of a weight, with the name that it has in the file.
    pub tied: BTreeMap<String, String>,
}

impl Variables {
    /// Also decides which batch norms are in training mode.
    pub fn new(
        stored: Vec<(String, Rc<Stored>)>,
        nodes: &mut [Node],
        source: &Source,
        config: &Config,
    ) -> Result<Self> {
        let mut kinds = kinds(&stored, nodes, source);
        for pattern in &config.frozen {
            let matcher = WildMatch::new(pattern);
            let named = kinds.iter_mut().filter(|(name, _)| matcher.matches(name));
            let saved = named.filter(|(_, kind)| **kind != Kind::Constant);
            let count = saved.map(|(_, kind)| *kind = Kind::Frozen).count();
            ensure!(count > 0, key = "frozen", "no weight's name matches {pattern:?}");
        }
        let counters = set_batch_norm_modes(nodes, &kinds);

        let mut tied = match source {
            Source::Exported(signature) => ties(signature, nodes, &kinds),
            _ => BTreeMap::new(),
        };
        for (name, original) in &config.tied {
            let is_saved = kinds.get(original).is_some_and(|kind| *kind != Kind::Constant);
            let names = listed(stored.iter().map(|(name, _)| name));
            ensure!(is_saved, key = "tied", "it has no weight `{original}`; it has {names}");
            ensure!(!kinds.contains_key(name), key = "tied", "`{name}` has values of its own");
            tied.insert(name.clone(), original.clone());
        }
        let initializers = stored.into_iter().map(|(name, stored)| Initializer {
            kind: kinds[&name],
            name,
            stored,
        });
        Ok(Self { initializers: initializers.collect(), counters, tied })
    }

    pub fn declare<'g>(&'g self, graph: &'g Graph) -> Result<Vec<(&'g str, Item<'g>)>> {
        let each = self.initializers.iter().map(|it| {
            let item = it.declare(graph).map_err(|error| error.at(format_args!("`{}`", it.name)));
            Ok((&*it.name, item?))
        });
        each.collect()
    }

    /// Declares what only the state dict has, and how each buffer changes.
    pub fn add_rules(&self, graph: &Graph, norms: &[Norm]) -> Result<()> {
        for (name, original) in &self.tied {
            graph.buffer(name, &graph.tied(original)?.shape(), Init::Copy(original.clone()))?;
            graph.update_follow(name, original, 1.0)?;
        }
        for counter in self.counters.values() {
            graph.buffer(counter, &[], Init::Count)?;
        }
        let statistics = self.initializers.iter().filter(|it| it.kind == Kind::Statistic);
        let statistics: HashSet<_> = statistics.map(|it| &it.name).collect();
        let mut calls = Vec::<Vec<&Norm>>::new();
        for norm in
            norms.iter().filter(|it| it.running.buffers.iter().all(|it| statistics.contains(it)))
        {
            match calls.iter_mut().find(|calls| calls[0].running.buffers == norm.running.buffers) {
                Some(calls) => calls.push(norm),
                None => calls.push(vec![norm]),
            }
        }
        for calls in calls {
            let (inputs, running) =
                (Vec::from_iter(calls.iter().map(|it| it.input)), &calls[0].running);
            let buffers = running.buffers.each_ref().map(String::as_str);
            nn::track_statistics_of_calls(&inputs, buffers, running.momentum)?;
            match (self.counters.get(buffers[0]), calls.len()) {
                (None, _) => {}
                (Some(counter), 1) => graph.update_count(counter)?,
                (Some(counter), count) => graph.update_average(
                    counter,
                    (graph.tied(counter)? + count as f64)?,
                    1.0,
                    1.0,
                )?,
            }
        }
        Ok(())
    }
}

impl Initializer {
    fn declare<'g>(&self, graph: &'g Graph) -> Result<Item<'g>> {
        let (name, shape) = (&self.name, &self.stored.shape);
        // Variables start from the training graph, so no other need carry their values.
        let start = || match (graph.is_training(), self.stored.file_place()) {
            (false, _) => Ok(Init::Constant(0.0)),
            (true, None) => self.stored.read().map(values),
            (true, file) => set_variable(name, &VariableAttributes { file, ..Default::default() })
                .map(|()| Init::Constant(0.0)),
        };
        Ok(match self.kind {
            Kind::Constant => Item::from(self.stored.read()?).placed(graph)?,
            Kind::Parameter => Item::Live(graph.parameter(name, shape, start()?)?),
            Kind::Statistic => Item::Live(graph.buffer(name, shape, start()?)?),
            Kind::Frozen if self.stored.file_place().is_some() => {
                Item::Live(graph.frozen(name, shape, start()?)?)
            }
            Kind::Frozen => Item::Live(frozen(graph, name, &self.stored)?),
        })
    }
}

fn values(mut tensor: Tensor) -> Init {
    tensor.make_float();
    let Elements::Float32(values) = tensor.elements else { unreachable!("it was made float") };
    Init::Values(values)
}

/// A variable is float32. Whole numbers that it cannot hold are computed with as they are, and
/// saved so.
fn frozen<'g>(graph: &'g Graph, name: &str, stored: &Stored) -> Result<Value<'g>> {
    let (tensor, shape) = (stored.read()?, &stored.shape);
    let wholes = tensor.values::<i64>().ok();
    let exact =
        wholes.filter(|all| all.iter().any(|&it| it.unsigned_abs() > 1 << 24)).map(Vec::from);
    let is_exact = exact.is_none();
    set_variable(
        name,
        &VariableAttributes {
            dtype: stored.format.saved_type(),
            values: exact,
            ..Default::default()
        },
    )?;
    let variable = graph.frozen(name, shape, values(tensor.clone()))?;
    if is_exact { variable.cast(tensor.dtype()) } else { graph.constant(tensor) }
}

fn kinds(
    stored: &[(String, Rc<Stored>)],
    nodes: &[Node],
    source: &Source,
) -> HashMap<String, Kind> {
    let read_as = |is_it: fn(&str, usize) -> bool| -> HashSet<&String> {
        let inputs = nodes.iter().flat_map(|node| {
            node.inputs.iter().enumerate().filter(move |(nth, _)| is_it(&node.operator, *nth))
        });
        inputs.map(|(_, name)| name).collect()
    };
    let weights = read_as(|operator, nth| match operator {
        "Conv" | "ConvTranspose" | "Gemm" | "MatMul" | "GRU" | "LSTM" | "RNN" | "PRelu" => {
            (1..=3).contains(&nth)
        }
        _ => false,
    });
    let settings = read_as(|operator, nth| {
        nth > 0 && ["Clip", "Dropout", "Pad", "Pow", "Resize"].contains(&operator)
    });
    let (entries, lost_a_parameter) = match source {
        Source::Exported(Signature { entries, .. }) => {
            let names: HashSet<_> = stored.iter().map(|(name, _)| name).collect();
            let lost = entries.iter().any(|it| it.is_parameter && !names.contains(&it.name));
            (entries.iter().map(|it| (&it.name, it.is_parameter)).collect(), lost)
        }
        _ => (HashMap::new(), true),
    };

    let is_unsaved =
        |name: &String| matches!(source, Source::Exported(it) if it.unsaved.contains(name));
    let kind = |name: &String, stored: &Stored| {
        let is_float = stored.format.dtype() == DType::Float32;
        // Whether the state dict has it, and if so whether as a parameter.
        let entry = match source {
            Source::Exported(_) => entries.get(name).copied(),
            Source::Traced => (!is_generated_name(name)).then_some(true),
            Source::Unknown => {
                (is_float && !stored.shape.is_empty() && !settings.contains(name)).then_some(true)
            }
        };
        match entry {
            _ if stored.count() == 0 => Kind::Constant,
            Some(true) if is_float => Kind::Parameter,
            Some(_) => Kind::Frozen,
            // The exporter made it out of weights.
            None if is_float && lost_a_parameter && weights.contains(name) && !is_unsaved(name) => {
                Kind::Parameter
            }
            None => Kind::Constant,
        }
    };
    let mut kinds: HashMap<_, _> =
        stored.iter().map(|(name, stored)| (name.clone(), kind(name, stored))).collect();
    for name in read_as(|operator, nth| operator == BATCH_NORM && nth >= 3) {
        if let Some(kind @ (Kind::Parameter | Kind::Frozen)) = kinds.get_mut(name) {
            *kind = Kind::Statistic;
        }
    }
    kinds
}

/// If the file marks no batch norm as training, it was exported for inference and all are trained.
/// Gives the counters.
fn set_batch_norm_modes(
    nodes: &mut [Node],
    kinds: &HashMap<String, Kind>,
) -> BTreeMap<String, String> {
    let (any_is_marked, mut counters) =
        (nodes.iter().any(|it| it.uses_batch_stats), BTreeMap::new());
    for node in nodes.iter_mut().filter(|node| node.operator == BATCH_NORM) {
        let mean = node.input(3).to_owned();
        match kinds.get(&mean) {
            Some(Kind::Statistic) => node.uses_batch_stats |= !any_is_marked,
            Some(Kind::Frozen) => node.uses_batch_stats = false,
            _ => continue,
        }
        if let Some(module) = mean.strip_suffix("running_mean") {
            let counter = format!("{module}num_batches_tracked");
            counters.extend((!kinds.contains_key(&counter)).then_some((mean, counter)));
        }
    }
    counters
}

/// The exporter keeps one name of a tied weight. Another shows where a module reads a weight that
/// is not its own, and the signature has one of its own that the file lacks.
fn ties(
    signature: &Signature,
    nodes: &[Node],
    kinds: &HashMap<String, Kind>,
) -> BTreeMap<String, String> {
    let entries: HashMap<_, _> = signature.entries.iter().map(|it| (&it.name, it)).collect();
    let tie = |node: &Node, input: &String| {
        let kept = entries.get(input).filter(|_| kinds.contains_key(input))?;
        let own = format!("{}.{}", node.trace.module, input.rsplit('.').next()?);
        let is_tied = entries.contains_key(&own) && !kinds.contains_key(&own);
        // Weights that were merged for starting alike were still apart in the call.
        (is_tied && node.trace.takes(&kept.argument)).then(|| (own, input.clone()))
    };
    nodes.iter().flat_map(|node| node.inputs.iter().filter_map(|input| tie(node, input))).collect()
}
