//! The layer that each parameter belongs to, as timm groups them for layer-wise learning-rate
//! decay.

use std::collections::HashMap;

use trainer_core::graph::{CheckedGraph, VariableKind};

/// `layer1.0` of `layer1.0.conv1.weight`: a name, as far as its first number.
fn block_of(name: &str) -> Option<&str> {
    let ends = name.match_indices('.').map(|(end, _)| &name[..end]);
    ends.into_iter()
        .find(|start| start.rsplit('.').next().is_some_and(|last| last.parse::<u32>().is_ok()))
}

/// For each parameter, how many layers follow its own. Each block is a layer, as is all before the
/// first. What follows a block is part of it, but for the head: all from the first matrix after the
/// last block.
pub(super) fn layers_below_top(model: &CheckedGraph) -> HashMap<&str, usize> {
    let parameters =
        Vec::from_iter(model.variables().filter(|it| it.kind == VariableKind::Parameter));
    let after_blocks =
        parameters.iter().rposition(|it| block_of(&it.name).is_some()).map_or(0, |last| last + 1);
    let head = (after_blocks..parameters.len()).find(|&at| parameters[at].shape.len() > 1);
    let (mut blocks, mut layers) = (HashMap::new(), Vec::new());
    for (at, parameter) in parameters.iter().enumerate() {
        let next = blocks.len() + 1;
        layers.push(match block_of(&parameter.name) {
            Some(block) => *blocks.entry(block).or_insert(next),
            None if head.is_some_and(|head| at >= head) => next,
            None => next - 1,
        });
    }
    let top = layers.iter().copied().max().unwrap_or(0);
    parameters
        .iter()
        .zip(layers)
        .map(|(parameter, layer)| (&*parameter.name, top - layer))
        .collect()
}
