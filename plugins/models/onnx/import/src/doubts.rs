//! What a file only hints at. It is refused by name, until the config says which way it was.

use std::collections::{HashMap, HashSet};

use trainer_sdk::prelude::*;

use crate::Config;
use crate::nodes::Node;
use crate::pytorch::{Source, is_made_up};
use crate::variables::{Kind, Variables};
use crate::warnings::names;

/// In a line to paste.
const NAMES_SPELT: usize = 40;

const BINARY: [&str; 6] = ["Add", "Sub", "Mul", "Div", "MatMul", "Concat"];

pub fn refusal(node: &Node, why: &str) -> Error {
    let line = format!("To train it as the file has it, set accept = [{:?}]", node.name);
    node.locate(Error::new(format!("{why}. {line}")))
}

pub fn check_nodes(nodes: &[Node], variables: &Variables, config: &Config) -> Result<()> {
    let mut readers = HashMap::<&str, Vec<&Node>>::new();
    for node in nodes.iter().filter(|node| node.operator != "Shape") {
        node.inputs.iter().for_each(|input| readers.entry(input).or_default().push(node));
    }
    let readers = |name: &str| readers.get(name).map_or(&[][..], Vec::as_slice);
    let mut trained: HashSet<_> = names(variables, Kind::Parameter).collect();
    for node in nodes {
        let has_gradient =
            node.operator != "Shape" && node.inputs.iter().any(|it| trained.contains(it));
        trained.extend(node.outputs.iter().filter(|_| has_gradient));
        // A copy is made to be changed in place. If the original lives on and the file shows no
        // such change, it may have been the one that exporting drops.
        let is_unexplained = node.trace.is_hidden_clone
            && has_gradient
            && readers(node.input(0)).len() > 1
            && node
                .outputs
                .iter()
                .flat_map(|it| readers(it))
                .all(|it| BINARY.contains(&&*it.operator));
        let why = node.trace.what_is_lost().or(is_unexplained.then_some(
            "it copies a tensor to no visible end, as `clone().detach_()` is exported; if it was \
             that, write `detach()`, which the exporter keeps",
        ));
        if let Some(why) = why.filter(|_| !config.accepts(&node.name)) {
            return Err(refusal(node, why));
        }
    }
    Ok(())
}

pub fn check_weights(
    source: &Source,
    nodes: &[Node],
    variables: &Variables,
    config: &Config,
) -> Result<()> {
    let parameters = names(variables, Kind::Parameter).filter(|name| !config.accepts(name));
    let doubted: Vec<_> = match source {
        Source::Exported(signature) => {
            let frozen: HashSet<_> = names(variables, Kind::Frozen).collect();
            let is_stuck = |name: &&String| {
                frozen.contains(name)
                    && !name.contains("running_")
                    && !name.ends_with("num_batches_tracked")
                    && !config.freezes(name)
            };
            let stuck: Vec<_> = signature.changed.iter().filter(is_stuck).collect();
            let line = spelt(&stuck);
            ensure!(
                stuck.is_empty(),
                "the model's `forward` changes the buffers {}, and the file does not say how. To \
                 train with them as they are, add them to `frozen`: {line}",
                crate::listed(&stuck)
            );
            Vec::new()
        }
        Source::Traced => {
            parameters.filter(|it| !is_made_up(it) && !is_named_as_weight(it)).collect()
        }
        Source::Unknown => {
            let (weights, read) = (of_layers(nodes), nodes.iter().flat_map(|node| &node.inputs));
            let read: HashSet<_> = read.collect();
            let parameters = parameters.filter(|it| read.contains(it));
            parameters
                .filter(|it| !weights.contains(it.as_str()) && !is_named_as_weight(it))
                .collect()
        }
    };
    let line = spelt(&doubted);
    ensure!(
        doubted.is_empty(),
        "it does not say whether these are weights to train: {}. For constants and buffers, set \
         frozen = {line}. For weights, set accept = {}",
        crate::listed(&doubted),
        if doubted.len() > NAMES_SPELT { r#"["*"]"# } else { &line }
    );
    Ok(())
}

fn spelt(names: &[&String]) -> String {
    format!("{:?}", &names[..names.len().min(NAMES_SPELT)])
}

fn is_named_as_weight(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name).to_lowercase();
    ["weight", "bias", "kernel", "gamma", "beta"].iter().any(|word| last.contains(word))
}

/// The tensors that layers take as their weights, as they are or rearranged.
fn of_layers(nodes: &[Node]) -> HashSet<&str> {
    let products = ["Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"];
    let products = nodes.iter().filter(|node| products.contains(&&*node.operator));
    let products: HashSet<_> = products.flat_map(|node| &node.outputs).collect();
    let mut weights = HashSet::new();
    for node in nodes.iter().rev() {
        let places = match &*node.operator {
            "MatMul" | "Einsum" | "Gemm" => 0..3,
            "Conv" | "ConvTranspose" | "GRU" | "LSTM" | "RNN" | "PRelu" => 1..4,
            name if name.ends_with("Normalization") => 1..3,
            "Gather" => 0..1,
            "Add" if node.inputs.iter().any(|it| products.contains(it)) => 0..2,
            "Cast" | "Identity" | "Reshape" | "Squeeze" | "Transpose" | "Unsqueeze"
                if node.outputs.iter().any(|it| weights.contains(it.as_str())) =>
            {
                0..1
            }
            _ => continue,
        };
        weights.extend(places.map(|nth| node.input(nth)));
    }
    weights
}
