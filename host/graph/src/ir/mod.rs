//! The typed, shaped graph of a model with its loss, which passes rewrite before autodiff.

mod build;
mod matching;

use std::collections::HashMap;

use trainer_core::op::Op as CoreOp;
use trainer_core::{DType, Tensor};

use crate::tape::Source;
use crate::{Dropout, ElementType, Float};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Id(pub usize);

/// The contract's operations, and those that only passes make.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Op {
    Source(Source),
    Core(CoreOp),
    /// Changes the width of floats, to the node's.
    Convert,
    /// A mean, from the pass that takes the variance. The dimensions stay.
    MeanWithVariance {
        axes: Vec<usize>,
    },
    /// To a mean of 0 and a variance of 1 along these dimensions.
    Standardize {
        axes: Vec<usize>,
        epsilon: f32,
    },
    /// Along the last dimension. A weight may follow the input, and then a bias.
    LayerNorm {
        epsilon: f32,
        centred: bool,
    },
    /// Of queries, keys, values and any mask. Keys and values may have fewer heads.
    Attention(AttentionOp),
    /// Of `[rows, depth]`, a weight `[classes, depth]`, a class for each row, and any bias. For each
    /// row, it gives the class's log-probability and the sum of all of them.
    LinearCrossEntropy,
    /// Of the same inputs: each row's likeliest class.
    LinearArgmax,
}

/// See [`Attention`](crate::Attention) and [`Mask`](crate::Mask).
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionOp {
    pub scale: f32,
    pub causal: bool,
    pub dropout: Option<Dropout>,
    pub mask_replaces: bool,
    pub allows_empty_rows: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub op: Op,
    pub inputs: Vec<Id>,
    pub shape: Vec<usize>,
    pub element: ElementType,
    pub origin: Origin,
    /// Whether a gradient flows from it to a parameter that is being trained.
    pub is_differentiable: bool,
}

/// What a node that a pass makes takes over from the one that it rewrites.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Origin {
    pub is_in_loss: bool,
    /// For dropout and random numbers.
    pub stream: u64,
    /// For a variable that the optimizer or a rule changes.
    pub is_learned: bool,
}

/// No two nodes are alike, so patterns compare ids.
#[derive(Default)]
pub(crate) struct Ir {
    nodes: Vec<Node>,
    /// By all of a node, as text, since operations hold floats.
    known: HashMap<String, Id>,
    /// How often each node is an input or a root.
    uses: Vec<usize>,
    replacements: HashMap<Id, Id>,
    pub constants: Vec<Tensor>,
    scalars: HashMap<Float, Id>,
    /// The nodes that are wanted.
    pub roots: Vec<Id>,
    /// For the nodes that are added.
    pub origin: Origin,
}

impl std::ops::Index<Id> for Ir {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.0]
    }
}

impl Ir {
    /// Between passes, each node comes after its inputs.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = Id> + use<> {
        (0..self.nodes.len()).map(Id)
    }

    pub fn uses(&self, id: Id) -> usize {
        self.uses[id.0]
    }

    /// Adds a node, unless an equal one is there already.
    pub fn push(&mut self, op: Op, inputs: &[Id], element: ElementType, shape: &[usize]) -> Id {
        let is_differentiable = element.dtype() == DType::Float32
            && op != Op::Core(CoreOp::StopGradient)
            && inputs.iter().any(|&input| self[input].is_differentiable);
        let draws = matches!(op, Op::Core(CoreOp::Dropout { .. } | CoreOp::Random { .. }));
        let origin = Origin {
            is_in_loss: self.origin.is_in_loss && !matches!(op, Op::Source(_)),
            stream: if draws { self.origin.stream } else { 0 },
            is_learned: false,
        };
        let (inputs, shape) = (inputs.to_vec(), shape.to_vec());
        self.insert(Node { op, inputs, shape, element, origin, is_differentiable })
    }

    pub fn insert(&mut self, node: Node) -> Id {
        *self.known.entry(format!("{node:?}")).or_insert_with(|| {
            self.nodes.push(node);
            self.uses.push(0);
            Id(self.nodes.len() - 1)
        })
    }

    /// Makes the readers of `old` read `new`, from the next node that is rewritten on.
    pub fn replace(&mut self, old: Id, new: Id) {
        if self.latest(new) != old {
            self.uses[new.0] += self.uses[old.0];
            self.replacements.insert(old, new);
        }
    }

    fn latest(&self, mut id: Id) -> Id {
        while let Some(&new) = self.replacements.get(&id) {
            id = new;
        }
        id
    }

    /// Offers each node in turn to `rule`, which may give one to take its place. That one must not
    /// read it. Says if any did.
    pub fn rewrite(&mut self, mut rule: impl FnMut(&mut Self, Id) -> Option<Id>) -> bool {
        for id in self.ids() {
            let inputs = self[id].inputs.iter().map(|&input| self.latest(input)).collect();
            (self.nodes[id.0].inputs, self.origin) = (inputs, self[id].origin);
            if !self.replacements.contains_key(&id)
                && let Some(new) = rule(self, id)
            {
                self.replace(id, new);
            }
        }
        let has_changed = !self.replacements.is_empty();
        if has_changed {
            self.sweep();
        }
        has_changed
    }

    /// Keeps what the roots need, as near to the old order as its inputs allow.
    pub fn sweep(&mut self) {
        let inputs = |id: Id| self[id].inputs.iter().map(|&input| self.latest(input));
        let roots = Vec::from_iter(self.roots.iter().map(|&root| self.latest(root)));
        let (mut is_needed, mut pending) = (vec![false; self.nodes.len()], roots.clone());
        while let Some(id) = pending.pop() {
            if !std::mem::replace(&mut is_needed[id.0], true) {
                pending.extend(inputs(id));
            }
        }
        let (mut swept, mut moved) = (Self::default(), vec![None; self.nodes.len()]);
        for first in self.ids().map(|id| self.latest(id)).filter(|id| is_needed[id.0]) {
            pending.push(first);
            while let Some(&id) = pending.last() {
                let waiting = pending.len();
                pending.extend(inputs(id).rev().filter(|input| moved[input.0].is_none()));
                if pending.len() == waiting {
                    let inputs = inputs(id).filter_map(|input| moved[input.0]).collect();
                    moved[id.0]
                        .get_or_insert_with(|| swept.insert(Node { inputs, ..self[id].clone() }));
                    pending.pop();
                }
            }
        }
        swept.roots = roots.iter().filter_map(|root| moved[root.0]).collect();
        let read = swept.nodes.iter().flat_map(|node| &node.inputs).chain(&swept.roots);
        read.for_each(|id| swept.uses[id.0] += 1);
        let scalars = self.scalars.iter().filter_map(|(&number, id)| Some((number, moved[id.0]?)));
        *self = Self {
            scalars: scalars.collect(),
            constants: std::mem::take(&mut self.constants),
            ..swept
        };
    }
}
