//! A model's variables: what each is for, and where it lies.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use trainer_core::Key;
use trainer_core::attributes::VariableAttributes;
use trainer_core::graph::{CheckedGraph, Graph, Init, Node, Rule, Variable, VariableKind};

use super::depth::layers_below_top;
use super::spec::{LayoutSpec, StoredTypes, matches_any};
use crate::{Buffer, ElementType, Method, OptimizerSpec, Place};

/// A model's own frozen variables, such as masks, stay in the state if they have fewer elements in
/// all. Each of its checkpoints is then whole by itself.
const FEW_FROZEN: usize = 1 << 18;
const FROZEN_ALIGNMENT: usize = 256;
/// Each master weight and its bf16 copy are padded to a multiple of this. Copies are then aligned as the
/// arena's buffers are, and lie just as the masters do, so that one launch casts them all.
const PADDED: usize = 32;

/// What changes a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Trained,
    Frozen,
    /// A rule of its own.
    Buffer,
    /// It is the optimizer's.
    Moment,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub variable: Variable,
    pub role: Role,
    /// In the state as float32, or among the frozen tensors in any type of float.
    pub buffer: Buffer,
    /// What passes read in its place, which makes `buffer` a master weight.
    pub bf16_copy: Option<Buffer>,
    /// It counts steps, and is exported as int64.
    pub counter: bool,
    pub attributes: VariableAttributes,
    /// Which learning rate a parameter takes.
    pub group: usize,
    /// What that rate is multiplied by.
    pub rate_scale: f64,
    /// These two are its group's own, in place of the optimizer's.
    pub weight_decay: Option<f64>,
    pub method: Option<Method>,
    /// The slot of its moving average, which stands in for it outside training and under its name.
    pub average: Option<usize>,
    /// The variable that this one is an alias of. The two lie in one place.
    pub tied_to: Option<String>,
    /// The variable that this one is paired with, in a copy that the model holds.
    pub copy_of: Option<String>,
    /// It is in a copy that the model does not hold, and is only saved.
    pub is_added: bool,
}

impl Slot {
    /// It has no place yet.
    pub(super) fn new(variable: Variable, attributes: VariableAttributes) -> Self {
        let count = variable.shape.iter().product();
        Self {
            role: match variable.kind {
                VariableKind::Parameter => Role::Trained,
                VariableKind::Frozen => Role::Frozen,
                VariableKind::Buffer => Role::Buffer,
            },
            buffer: Buffer { place: Place::State(0), element: ElementType::Float32, count },
            bf16_copy: None,
            counter: variable.init == Init::Count,
            variable,
            attributes,
            group: 0,
            rate_scale: 1.0,
            weight_decay: None,
            method: None,
            average: None,
            tied_to: None,
            copy_of: None,
            is_added: false,
        }
    }

    /// The variable whose initial values it takes. A copy keeps values that the model has for it,
    /// unless those of its source are `loaded` from elsewhere.
    pub(super) fn origin(&self, loaded: &HashSet<String>) -> Option<&String> {
        let init = &self.variable.init;
        let has_values = self.attributes.file.is_some() || matches!(init, Init::Values(_));
        let source = self.copy_of.as_ref().filter(|&it| !has_values || loaded.contains(it));
        source.or(if let Init::Copy(name) = init { Some(name) } else { None })
    }

    /// Where passes read it.
    pub fn operand(&self) -> Buffer {
        self.bf16_copy.unwrap_or(self.buffer)
    }

    /// The floats that it takes among the master weights.
    pub(super) fn master_len(&self) -> usize {
        self.bf16_copy.map_or(0, |copy| copy.count.next_multiple_of(PADDED))
    }

    /// Whether it lies among the frozen tensors, outside the state.
    pub fn is_apart(&self) -> bool {
        matches!(self.buffer.place, Place::Frozen(_))
    }

    /// Its initial values. Each variable draws from a key of its name, so adding one leaves the
    /// others as they were.
    pub fn draw(&self, key: Key) -> Vec<f32> {
        let mut values = vec![0.0; self.buffer.count];
        self.variable.init.fill(key.named(&self.variable.name), &mut values);
        values
    }

    /// A parameter's learning rate, given those of the groups.
    pub fn rate(&self, rates: &[f64]) -> f64 {
        rates[self.group] * self.rate_scale
    }

    /// A parameter's method and weight decay.
    pub fn stepped_by<'a>(&'a self, spec: &'a OptimizerSpec) -> (&'a Method, f64) {
        (
            self.method.as_ref().unwrap_or(&spec.method),
            self.weight_decay.unwrap_or(spec.weight_decay),
        )
    }

    /// Its floats in the state, where it must lie.
    pub fn range(&self) -> Range<usize> {
        let Place::State(first) = self.buffer.place else { panic!("it is outside the state") };
        first..first + self.buffer.count
    }
}

/// In the order of their declaration.
pub(super) fn declare(model: &CheckedGraph, spec: &LayoutSpec) -> Vec<Slot> {
    let (aliases, depths) =
        (aliases(model), spec.layer_decay.map(|decay| (decay, layers_below_top(model))));
    let slots = model.variables().map(|variable| {
        let name = &variable.name;
        let mut slot = Slot::new(variable.clone(), model.attributes(name));
        slot.tied_to = aliases.get(name).map(|&original| original.clone());
        if slot.role == Role::Trained {
            let at = spec.groups.iter().position(|group| matches_any(&group.patterns, name));
            let group = at.map(|at| &spec.groups[at]);
            slot.group = at.map_or(0, |at| at + 1);
            let is_spared =
                spec.decays_only_matrices && (variable.shape.len() <= 1 || name.ends_with(".bias"));
            slot.weight_decay = group.and_then(|it| it.weight_decay).or(is_spared.then_some(0.0));
            slot.rate_scale = depths
                .as_ref()
                .map_or(1.0, |(decay, below)| (0..below[&**name]).map(|_| decay).product());
            slot.method = group.and_then(|it| it.method.clone());
            let is_named = spec.trainable.as_ref().is_none_or(|it| matches_any(it, name))
                || spec.trains_new && slot.attributes.is_new;
            if !is_named || group.is_some_and(|it| it.is_frozen) {
                slot.role = Role::Frozen;
            }
        }
        slot
    });
    slots.collect()
}

/// A tied weight's other names: buffers that start as a copy, follow at once, and that nothing
/// reads.
fn aliases(model: &CheckedGraph) -> HashMap<&String, &String> {
    let Graph { nodes, outputs, updates } = model.graph();
    let inputs = nodes.iter().flat_map(|node| match node {
        Node::Operation(operation) => &operation.inputs[..],
        _ => &[],
    });
    let read =
        inputs.chain(outputs.iter().map(|(_, node)| node)).filter_map(|&at| match &nodes[at] {
            Node::Variable(variable) => Some(&variable.name),
            _ => None,
        });
    let follows = updates.iter().filter_map(|(buffer, rule)| match rule {
        Rule::Follow(follow) => Some((buffer, follow)),
        _ => None,
    });
    let read: HashSet<_> = read.chain(follows.clone().map(|(_, it)| &it.variable)).collect();
    let starts: HashMap<_, _> = model.variables().map(|it| (&it.name, &it.init)).collect();
    let aliases = follows.filter(|&(buffer, follow)| {
        let is_copy = matches!(starts[buffer], Init::Copy(source) if *source == follow.variable);
        is_copy && follow.momentum == 1.0 && !read.contains(buffer)
    });
    aliases.map(|(buffer, follow)| (buffer, &follow.variable)).collect()
}

/// Places what passes read, and returns the state's floats and the frozen tensors' bytes. The slots
/// that an update rule reads or writes are `in_updates`, and stay in the state.
pub(super) fn place(
    slots: &mut [Slot],
    in_updates: &HashSet<usize>,
    stored: &StoredTypes,
) -> (usize, usize) {
    let frozen = || slots.iter().filter(|slot| slot.role == Role::Frozen);
    let are_apart = frozen().any(|slot| slot.variable.kind == VariableKind::Parameter)
        || frozen().map(|slot| slot.buffer.count).sum::<usize>() >= FEW_FROZEN;
    let mut order = Vec::from_iter((0..slots.len()).filter(|&at| slots[at].tied_to.is_none()));
    // A counter between two weights would leave the second unaligned.
    order.sort_by_key(|&at| (slots[at].role != Role::Trained, slots[at].bf16_copy.is_some()));

    let (mut floats, mut bytes) = (0usize, 0);
    for at in order {
        let Slot { variable, role, buffer, bf16_copy, .. } = &mut slots[at];
        if let Some(copy) = bf16_copy {
            floats = floats.next_multiple_of(PADDED / 2);
            copy.place = Place::State(floats);
            floats += copy.count.next_multiple_of(PADDED) / 2;
        } else if are_apart && *role == Role::Frozen && !in_updates.contains(&at) {
            buffer.element = stored.get(&variable.name).copied().unwrap_or(ElementType::Float32);
            buffer.place = Place::Frozen(bytes);
            bytes += buffer.bytes().next_multiple_of(FROZEN_ALIGNMENT);
        } else {
            buffer.place = Place::State(floats);
            floats += buffer.count;
        }
    }
    (floats, bytes)
}

/// Each lies where its original does.
pub(super) fn place_aliases(slots: &mut [Slot]) {
    let originals = slots.iter().filter(|it| it.tied_to.is_none());
    let placed: HashMap<_, _> = originals
        .map(|it| (it.variable.name.clone(), (it.role, it.buffer, it.bf16_copy)))
        .collect();
    for slot in slots {
        if let Some(original) = &slot.tied_to {
            (slot.role, slot.buffer, slot.bf16_copy) = placed[original];
        }
    }
}
