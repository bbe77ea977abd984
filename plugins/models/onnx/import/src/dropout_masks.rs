//! Dropout that is exported as random numbers, as `Dropout2d` and stochastic depth are. In
//! evaluation PyTorch leaves it out, which the file does not say.

use std::collections::HashMap;

use trainer_sdk::prelude::*;

use crate::Config;
use crate::export_checks::needs_accept;
use crate::nodes::{Attribute, Node};

/// Operators that pass a mask's values on as they are.
const PASS_THROUGH: [&str; 6] = ["Cast", "CastLike", "Expand", "Identity", "Reshape", "Unsqueeze"];

/// Marks each node that draws a mask with its value in evaluation: the keep probability if the
/// result is divided by that, and else 1.
pub fn mark(nodes: &mut [Node], config: &Config) -> Result<()> {
    let use_def = UseDef::new(nodes);
    let mut marks = Vec::new();
    for (at, node) in nodes.iter().enumerate() {
        let Some((draw, keep)) = use_def.drawn_mask(node) else { continue };
        if use_def.users(&nodes[draw]).len() > 1 {
            continue;
        }
        let is_surely_dropout = node.trace.is_bernoulli() || node.operator == "Floor";
        match use_def.is_rescaled(node, keep) {
            Some(true) => marks.push((at, draw, keep)),
            Some(false) if is_surely_dropout => marks.push((at, draw, 1.0)),
            None if node.trace.is_bernoulli() && !config.accepts(&node.name) => {
                return Err(needs_accept(
                    node,
                    "its random mask does more than drop values, as in alpha dropout, and the file \
                     does not record what it does in eval mode",
                ));
            }
            _ => {}
        }
    }
    for (at, draw, value) in marks {
        (nodes[at].in_evaluation, nodes[draw].in_evaluation) = (Some(value), Some(0.0));
    }
    Ok(())
}

struct UseDef<'a> {
    nodes: &'a [Node],
    producers: HashMap<&'a str, usize>,
    readers: HashMap<&'a str, Vec<&'a Node>>,
}

impl<'a> UseDef<'a> {
    fn new(nodes: &'a [Node]) -> Self {
        let (mut producers, mut readers) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (at, node) in nodes.iter().enumerate() {
            // Reading only what is already made keeps a cyclic graph from being followed.
            for input in node.inputs.iter().filter(|it| producers.contains_key(it.as_str())) {
                readers.entry(input.as_str()).or_default().push(node);
            }
            producers.extend(
                node.outputs.iter().take(1).filter(|it| !it.is_empty()).map(|it| (it.as_str(), at)),
            );
        }
        Self { nodes, producers, readers }
    }

    /// The node that computes a value, behind any that only pass it on.
    fn source(&self, name: &str) -> Option<(usize, &'a Node)> {
        let mut at = *self.producers.get(name)?;
        while PASS_THROUGH.contains(&&*self.nodes[at].operator) {
            at = *self.producers.get(self.nodes[at].input(0)).filter(|&&earlier| earlier < at)?;
        }
        Some((at, &self.nodes[at]))
    }

    fn number(&self, name: &str) -> Option<f32> {
        let (_, node) = self.source(name).filter(|(_, node)| node.operator == "Constant")?;
        match node.attribute("value").or(node.attribute("value_float"))? {
            Attribute::Float(number) => Some(*number),
            Attribute::Tensor(one) if one.count() == 1 => Some(one.clone().make_float()[0]),
            _ => None,
        }
    }

    /// For `rand < keep` and `floor(rand + keep)`: the node that draws, and the keep probability.
    fn drawn_mask(&self, node: &Node) -> Option<(usize, f32)> {
        let pair = |draw: &str, keep: &str| {
            let (at, _) =
                self.source(draw).filter(|(_, it)| it.operator.starts_with("RandomUniform"))?;
            Some((at, self.number(keep).filter(|keep| (0.0..=1.0).contains(keep))?))
        };
        match &*node.operator {
            "Less" => pair(node.input(0), node.input(1)),
            "Floor" => {
                let (_, sum) = self.source(node.input(0)).filter(|(_, it)| it.operator == "Add")?;
                pair(sum.input(0), sum.input(1)).or_else(|| pair(sum.input(1), sum.input(0)))
            }
            _ => None,
        }
    }

    /// The nodes that compute with a node's result.
    fn users(&self, node: &'a Node) -> Vec<&'a Node> {
        let (mut passing, mut users) = (vec![node], Vec::new());
        // Each node is visited once, unless a file gives two results one name.
        for _ in 0..self.nodes.len() {
            let Some(output) = passing.pop().and_then(|it| it.outputs.first()) else { break };
            for &reader in self.readers.get(output.as_str()).into_iter().flatten() {
                match PASS_THROUGH.contains(&&*reader.operator) {
                    true if reader.input(0) == output => passing.push(reader),
                    true => {}
                    false => users.push(reader),
                }
            }
        }
        users
    }

    /// `None` unless the mask is only multiplied by.
    fn is_rescaled(&self, mask: &'a Node, keep: f32) -> Option<bool> {
        let rescales = |node: &Node| {
            let is = |nth, wanted: f32| {
                self.number(node.input(nth)).is_some_and(|it| (it - wanted).abs() < 1e-6 * wanted)
            };
            match &*node.operator {
                "Div" => is(1, keep),
                "Mul" => is(0, 1.0 / keep) || is(1, 1.0 / keep),
                _ => false,
            }
        };
        let of_user = |user: &&'a Node| {
            let before = user.inputs.iter().filter_map(|it| Some(self.source(it)?.1));
            let is_beside = before.chain(self.users(user)).any(rescales);
            if rescales(user) { Some(true) } else { (user.operator == "Mul").then_some(is_beside) }
        };
        let rescaled: Vec<_> = self.users(mask).iter().map(of_user).collect::<Option<_>>()?;
        rescaled.first().copied().filter(|first| rescaled.iter().all(|it| it == first))
    }
}
