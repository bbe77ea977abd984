//! LoRA: a rewrite of a model's graph that gives linear layers a low-rank update, with PEFT's
//! names.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use trainer_core::attributes::VariableAttributes;
use trainer_core::graph::{
    CheckedGraph, Graph, Init, Node, Operation, Rule, Variable, VariableKind,
};
use trainer_core::op::{Binary, Op};
use trainer_core::{Result, Tensor, bail, ensure};

use crate::layout::matches_any;

/// `model.lora`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    pub dropout: f32,
    /// Patterns of a layer's whole name, or of its end.
    pub targets: Option<Vec<String>>,
}

impl Default for Lora {
    fn default() -> Self {
        Self { rank: 8, alpha: 8.0, dropout: 0.0, targets: None }
    }
}

impl Lora {
    pub fn check(&self) -> Result<()> {
        ensure!((1..=4096).contains(&self.rank), key = "model.lora.rank", "must be 1 to 4096");
        ensure!(
            self.alpha > 0.0 && self.alpha <= 1e6,
            key = "model.lora.alpha",
            "must be above 0, and at most 1e6"
        );
        ensure!(
            (0.0..1.0).contains(&self.dropout),
            key = "model.lora.dropout",
            "must be at least 0 and below 1"
        );
        ensure!(
            self.targets.as_ref().is_none_or(|it| !it.is_empty()),
            key = "model.lora.targets",
            "the list is empty"
        );
        Ok(())
    }

    pub fn scale(&self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AdaptedLayer {
    pub weight: String,
    /// The weight is `[in, out]`, as in GPT-2.
    pub is_transposed: bool,
}

impl AdaptedLayer {
    pub fn name(&self) -> &str {
        self.weight.strip_suffix(".weight").unwrap_or(&self.weight)
    }

    /// The names of `A`, which is `[rank, in]`, and of `B`, which is `[out, rank]`.
    pub fn factors(&self) -> [String; 2] {
        ["A", "B"].map(|factor| format!("{}.lora_{factor}.weight", self.name()))
    }

    fn matches(&self, pattern: &str) -> bool {
        matches_any(&[pattern.into(), format!("*.{pattern}")], self.name())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Adapters {
    pub settings: Lora,
    pub layers: Vec<AdaptedLayer>,
}

impl Adapters {
    /// In a model's first training graph. An error's key is relative to the model's table.
    pub fn find(model: &CheckedGraph, settings: &Lora) -> Result<Self> {
        let mut layers = linear_layers(model);
        for pattern in settings.targets.iter().flatten() {
            if !layers.iter().any(|layer| layer.matches(pattern)) {
                let known =
                    Vec::from_iter(layers.iter().take(8).map(AdaptedLayer::name)).join(", ");
                bail!(
                    key = "lora.targets",
                    "no linear layer with a weight of its own matches `{pattern}`; the first are {known}"
                );
            }
        }
        layers.retain(|layer| match &settings.targets {
            Some(patterns) => patterns.iter().any(|pattern| layer.matches(pattern)),
            None => !layer.matches("lm_head"),
        });
        ensure!(
            !layers.is_empty(),
            key = "lora",
            "the model has no linear layer with a weight of its own"
        );
        Ok(Self { settings: settings.clone(), layers })
    }

    pub fn apply(&self, model: &CheckedGraph, is_training: bool) -> Result<CheckedGraph> {
        let (Graph { nodes, outputs, updates }, mut adapted) =
            (model.graph(), CheckedGraph::new(model.inputs().clone()));
        let layers: HashMap<_, _> =
            self.layers.iter().map(|layer| (&layer.weight, layer)).collect();
        let mut places = Vec::with_capacity(nodes.len());
        for old in nodes {
            let mut node = old.clone();
            if let Node::Operation(Operation { inputs, .. }) = &mut node {
                inputs.iter_mut().for_each(|input| *input = places[*input]);
            }
            let mut place = adapted.push(node)?;
            if let Some((x, weight, _)) = as_linear(nodes, old)
                && let Some(layer) = layers.get(&weight.name)
            {
                place = self.add_update(&mut adapted, layer, [places[x], place], is_training)?;
            }
            places.push(place);
        }
        for variable in model.variables() {
            adapted.set_attributes(&variable.name, model.attributes(&variable.name))?;
        }
        outputs.iter().try_for_each(|(name, node)| adapted.set_output(name, places[*node]))?;
        for (buffer, mut rule) in updates.iter().cloned() {
            if let Rule::Average(average) = &mut rule {
                average.value = places[average.value];
            }
            adapted.set_update(&buffer, rule)?;
        }
        Ok(adapted)
    }

    /// `y + B(A(dropout(x))) * scale`.
    fn add_update(
        &self,
        graph: &mut CheckedGraph,
        layer: &AdaptedLayer,
        [mut x, y]: [usize; 2],
        is_training: bool,
    ) -> Result<usize> {
        let (Lora { rank, dropout, .. }, [down, up]) = (self.settings.clone(), layer.factors());
        let [inputs, outputs] =
            [x, y].map(|node| graph.types()[node].shape.last().copied().unwrap_or(1));
        let [down, up] = [
            (down, [rank, inputs], Init::fan_in(inputs)),
            (up, [outputs, rank], Init::Constant(0.0)),
        ]
        .map(|(name, shape, init)| {
            let variable = Variable {
                name: name.clone(),
                kind: VariableKind::Parameter,
                shape: shape.into(),
                init,
            };
            let node = graph.push(Node::Variable(variable))?;
            graph
                .set_attributes(&name, VariableAttributes { is_new: true, ..Default::default() })
                .map(|()| node)
        });
        let scale = graph.push(Node::Constant(Tensor::scalar(self.settings.scale())))?;
        let mut apply = |op, inputs: &[usize]| {
            graph.push(Node::Operation(Operation { op, inputs: inputs.into() }))
        };
        if is_training && dropout > 0.0 {
            x = apply(Op::Dropout { probability: dropout }, &[x])?;
        }
        // Scaled where it is narrowest.
        let narrow = apply(Op::Linear, &[x, down?])?;
        let narrow = apply(Op::Binary { function: Binary::Mul }, &[narrow, scale])?;
        let update = apply(Op::Linear, &[narrow, up?])?;
        apply(Op::Binary { function: Binary::Add }, &[y, update])
    }
}

/// The matrix that a node is, and whether it has been transposed.
fn as_matrix(nodes: &[Node], at: usize) -> Option<(&Variable, bool)> {
    match &nodes[at] {
        Node::Variable(variable)
            if variable.shape.len() == 2 && variable.kind != VariableKind::Buffer =>
        {
            Some((variable, false))
        }
        Node::Operation(Operation { op: Op::Permute { axes }, inputs })
            if *axes == [1, 0] && matches!(nodes[inputs[0]], Node::Variable(_)) =>
        {
            as_matrix(nodes, inputs[0]).map(|(variable, _)| (variable, true))
        }
        _ => None,
    }
}

/// A linear layer's input, its weight, and whether that is `[in, out]`.
fn as_linear<'a>(nodes: &'a [Node], node: &Node) -> Option<(usize, &'a Variable, bool)> {
    let Node::Operation(Operation { op: op @ (Op::Linear | Op::Matmul), inputs }) = node else {
        return None;
    };
    let (weight, is_turned) = as_matrix(nodes, inputs[1])?;
    Some((inputs[0], weight, is_turned != (*op == Op::Matmul)))
}

/// Those whose update can be merged: nothing else reads their weight, as a tied embedding does.
fn linear_layers(model: &CheckedGraph) -> Vec<AdaptedLayer> {
    let (Graph { nodes, updates, .. }, mut layouts) = (model.graph(), HashMap::new());
    let followed = updates.iter().filter_map(|(_, rule)| {
        if let Rule::Follow(it) = rule { Some(&it.variable) } else { None }
    });
    let mut shared: HashSet<_> = followed.collect();
    for (at, node) in nodes.iter().enumerate() {
        let (Node::Operation(Operation { inputs, .. }), None) = (node, as_matrix(nodes, at)) else {
            continue;
        };
        let linear = as_linear(nodes, node);
        let others = inputs.iter().enumerate().filter(|&(nth, _)| nth != 1 || linear.is_none());
        shared.extend(others.filter_map(|(_, &input)| Some(&as_matrix(nodes, input)?.0.name)));
        if let Some((_, weight, is_transposed)) = linear
            && layouts.insert(&weight.name, is_transposed) == Some(!is_transposed)
        {
            shared.insert(&weight.name);
        }
    }
    let own = model
        .variables()
        .filter(|it| !shared.contains(&it.name) && !model.attributes(&it.name).is_new);
    own.filter_map(|it| {
        Some(AdaptedLayer { weight: it.name.clone(), is_transposed: *layouts.get(&it.name)? })
    })
    .collect()
}
