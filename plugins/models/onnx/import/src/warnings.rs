//! Warns where a file will not train, or load back, like the original model.

use std::collections::HashSet;

use crate::nodes::Node;
use crate::pytorch::{Signature, Source, is_generated_name};
use crate::variables::{Kind, Variables};
use crate::{EXPORT, first_few, listed};

const FOLDED: &str = "it was exported for inference, with batch norm folded into the layers \
                      before it. It will train without batch norm, and `load_state_dict` will not \
                      take the result";

/// `is_for_inference` says that the file marks no batch norm as training.
pub fn list(
    source: &Source,
    variables: &Variables,
    nodes: &[Node],
    is_for_inference: bool,
) -> Vec<String> {
    let mut warnings = match source {
        Source::Exported(signature) => of_exported(signature, variables),
        Source::Traced => of_traced(variables),
        Source::Unknown => Vec::new(),
    };
    if is_for_inference && nodes.iter().any(|node| node.uses_batch_stats) {
        warnings.push(
            "it was exported for inference, so any dropout may be gone. Its batch norms will \
             run as in `model.train()`, unless you set `frozen = [\"*.running_*\"]`"
                .into(),
        );
    }
    let is_random =
        |node: &&Node| node.operator.starts_with("Random") && node.in_evaluation.is_none();
    let random = first_few(nodes.iter().filter(is_random).map(Node::location));
    if !random.is_empty() {
        warnings.push(format!("it draws random numbers in evaluation too, at {random}"));
    }
    warnings
}

pub fn names(variables: &Variables, kind: Kind) -> impl Iterator<Item = &String> {
    variables.initializers.iter().filter(move |it| it.kind == kind).map(|it| &it.name)
}

fn of_exported(signature: &Signature, variables: &Variables) -> Vec<String> {
    let kept = variables.initializers.iter().map(|it| &it.name);
    let kept: HashSet<_> =
        kept.chain(variables.counters.values()).chain(variables.tied.keys()).collect();
    let all = signature.entries.iter().map(|it| &it.name);
    let lost: Vec<_> = all.filter(|name| !kept.contains(name)).collect();

    let mut warnings = Vec::new();
    if lost.iter().any(|name| name.ends_with("running_mean")) {
        warnings.push(format!("{FOLDED}. Export it with {EXPORT}"));
    } else if !lost.is_empty() {
        warnings.push(format!(
            "the exporter left out {}, so the result will lack them. Unless they are unused, or \
             belong under `tied`, they were folded or merged with others: export with {EXPORT}",
            listed(lost)
        ));
    }
    warnings
}

fn of_traced(variables: &Variables) -> Vec<String> {
    let generated: Vec<_> =
        names(variables, Kind::Parameter).filter(|it| is_generated_name(it)).collect();

    let mut warnings = Vec::new();
    if generated.iter().any(|name| name.starts_with("onnx::Conv")) {
        warnings.push(format!("{FOLDED}. Export it with {EXPORT}"));
    } else if !generated.is_empty() {
        warnings.push(format!(
            "the exporter rearranged weights into {}, which `load_state_dict` will not take. \
             Export it with {EXPORT}",
            listed(generated)
        ));
    }
    warnings
}
