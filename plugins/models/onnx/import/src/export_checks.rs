//! Checks for what PyTorch's export drops or leaves ambiguous. Each is an error until the config
//! settles it with `accept` or `frozen`.

use std::collections::{HashMap, HashSet};

use trainer_sdk::prelude::*;

use crate::Config;
use crate::nodes::Node;
use crate::pytorch::{Source, is_generated_name};
use crate::variables::{Kind, Variables};
use crate::warnings::names;

/// In a config line for the user to paste.
const MAX_NAMES_SHOWN: usize = 40;

const BINARY: [&str; 6] = ["Add", "Sub", "Mul", "Div", "MatMul", "Concat"];

pub fn needs_accept(node: &Node, why: &str) -> Error {
    let line = format!("To train it as exported, set accept = [{:?}]", node.name);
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
        // A clone is usually made for an in-place op. If the original is still used and the file
        // has no such op, it may have been a `detach_()`, which the exporter drops.
        let is_unexplained = node.trace.is_hidden_clone
            && has_gradient
            && readers(node.input(0)).len() > 1
            && node
                .outputs
                .iter()
                .flat_map(|it| readers(it))
                .all(|it| BINARY.contains(&&*it.operator));
        let why = node.trace.what_is_lost().or(is_unexplained.then_some(
            "it clones a tensor for no visible reason, which is how `clone().detach_()` is \
             exported; if so, write `detach()`, which the exporter keeps",
        ));
        if let Some(why) = why.filter(|_| !config.accepts(&node.name)) {
            return Err(needs_accept(node, why));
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
    let ambiguous: Vec<_> = match source {
        Source::Exported(signature) => {
            let frozen: HashSet<_> = names(variables, Kind::Frozen).collect();
            let is_mutated = |name: &&String| {
                frozen.contains(name)
                    && !name.contains("running_")
                    && !name.ends_with("num_batches_tracked")
                    && !config.freezes(name)
            };
            let mutated: Vec<_> = signature.changed.iter().filter(is_mutated).collect();
            let line = toml_list(&mutated);
            ensure!(
                mutated.is_empty(),
                "the model's `forward` changes the buffers {}, and the export drops the update. To \
                 train with them constant, add them to `frozen`: {line}",
                crate::listed(&mutated)
            );
            Vec::new()
        }
        Source::Traced => {
            parameters.filter(|it| !is_generated_name(it) && !is_named_as_weight(it)).collect()
        }
        Source::Unknown => {
            let (weights, read) =
                (layer_weights(nodes), nodes.iter().flat_map(|node| &node.inputs));
            let read: HashSet<_> = read.collect();
            let parameters = parameters.filter(|it| read.contains(it));
            parameters
                .filter(|it| !weights.contains(it.as_str()) && !is_named_as_weight(it))
                .collect()
        }
    };
    let line = toml_list(&ambiguous);
    ensure!(
        ambiguous.is_empty(),
        "it does not say whether these tensors are parameters: {}. For constants and buffers, set \
         frozen = {line}. For parameters, set accept = {}",
        crate::listed(&ambiguous),
        if ambiguous.len() > MAX_NAMES_SHOWN { r#"["*"]"# } else { &line }
    );
    Ok(())
}

fn toml_list(names: &[&String]) -> String {
    format!("{:?}", &names[..names.len().min(MAX_NAMES_SHOWN)])
}

fn is_named_as_weight(name: &str) -> bool {
    let last = name.rsplit('.').next().unwrap_or(name).to_lowercase();
    ["weight", "bias", "kernel", "gamma", "beta"].iter().any(|word| last.contains(word))
}

/// The tensors that layers take as their weights, as they are or rearranged.
fn layer_weights(nodes: &[Node]) -> HashSet<&str> {
    let matmuls = ["Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"];
    let matmuls = nodes.iter().filter(|node| matmuls.contains(&&*node.operator));
    let matmuls: HashSet<_> = matmuls.flat_map(|node| &node.outputs).collect();
    let mut weights = HashSet::new();
    for node in nodes.iter().rev() {
        let slots = match &*node.operator {
            "MatMul" | "Einsum" | "Gemm" => 0..3,
            "Conv" | "ConvTranspose" | "GRU" | "LSTM" | "RNN" | "PRelu" => 1..4,
            name if name.ends_with("Normalization") => 1..3,
            "Gather" => 0..1,
            "Add" if node.inputs.iter().any(|it| matmuls.contains(it)) => 0..2,
            "Cast" | "Identity" | "Reshape" | "Squeeze" | "Transpose" | "Unsqueeze"
                if node.outputs.iter().any(|it| weights.contains(it.as_str())) =>
            {
                0..1
            }
            _ => continue,
        };
        weights.extend(slots.map(|nth| node.input(nth)));
    }
    weights
}
