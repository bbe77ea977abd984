//! Where each variable lies in the flat state, and each gradient and total in the flat gradient
//! buffer.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use trainer_core::attributes::VariableAttributes;
use trainer_core::graph::{CheckedGraph, Graph, Init, Node, Rule, Variable, VariableKind};
use trainer_core::{Key, Objective, Result, Term, bail, ensure};

use crate::GroupSpec;

/// Each term can cost a backward pass and a copy of the gradient.
const MAX_TERMS: usize = 256;

/// A variable's place in the state.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub variable: Variable,
    pub offset: usize,
    /// It counts steps, and is exported as int64.
    pub counter: bool,
    pub attributes: VariableAttributes,
    /// Which learning rate a parameter takes.
    pub group: usize,
    /// Its group's own, in place of the optimizer's.
    pub weight_decay: Option<f64>,
    /// The slot of its moving average, which stands in for it outside training and under its name.
    pub average: Option<usize>,
    /// The variable that this one is an alias of.
    pub tied_to: Option<String>,
}

impl Slot {
    fn new(variable: Variable, offset: usize) -> Self {
        let counter = variable.init == Init::Count;
        Self {
            variable,
            offset,
            counter,
            attributes: VariableAttributes::default(),
            group: 0,
            weight_decay: None,
            average: None,
            tied_to: None,
        }
    }

    pub fn range(&self) -> Range<usize> {
        self.offset..self.offset + self.variable.shape.iter().product::<usize>()
    }
}

/// A trainable variable's places in the gradient buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    pub slot: usize,
    /// Its offset within each of the [`Layout::gradients`].
    pub gradient: usize,
    /// The sum that is above 0 if any micro-batch gave it a gradient.
    pub flag: usize,
}

/// The gradient of all the terms that are divided by one total.
#[derive(Clone, Debug, PartialEq)]
pub struct GradientSum {
    /// That total's place among [`Layout::total_names`].
    pub per: usize,
    pub offset: usize,
}

/// How a buffer changes at each step.
#[derive(Clone, Debug, PartialEq)]
pub struct BufferUpdate {
    pub slot: usize,
    pub rule: BufferRule,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BufferRule {
    /// The gradient buffer holds the weighted values from `offset` on, and then the weight.
    Average {
        offset: usize,
        momentum: f32,
    },
    Follow {
        slot: usize,
        momentum: f32,
    },
    Count,
}

/// What stays fixed through a run, whatever the shape of a batch.
///
/// The gradient buffer holds a gradient for each distinct `per` among the terms, the statistics of
/// the averaged buffers, a flag for each parameter, and the totals, in that order. Division waits
/// until all is added, so a step does not depend on how its batch was split.
#[derive(Clone, Debug)]
pub struct Layout {
    objective: Objective,
    total_names: Vec<String>,
    slots: Vec<Slot>,
    slot_by_name: HashMap<String, usize>,
    parameters: Vec<Parameter>,
    gradients: Vec<GradientSum>,
    updates: Vec<BufferUpdate>,
    grad_len: usize,
}

impl Layout {
    /// The layout of a run, from its first training graph.
    pub fn new(model: &CheckedGraph, objective: &Objective) -> Result<Self> {
        check_objective(objective)?;
        let mut layout = Self {
            objective: objective.clone(),
            total_names: total_names(objective),
            slots: Vec::new(),
            slot_by_name: HashMap::new(),
            parameters: Vec::new(),
            gradients: Vec::new(),
            updates: Vec::new(),
            grad_len: 0,
        };
        let gradient_len = layout.place_variables(model);
        for term in &objective.terms {
            let per = layout.total_index(&term.per)?;
            if layout.gradients.iter().all(|gradient| gradient.per != per) {
                let offset = layout.reserve_grads(gradient_len);
                layout.gradients.push(GradientSum { per, offset });
            }
        }
        layout.place_updates(model)?;
        let flags = layout.reserve_grads(layout.parameters.len());
        layout.parameters.iter_mut().zip(flags..).for_each(|(each, flag)| each.flag = flag);
        layout.reserve_grads(layout.total_names.len());
        Ok(layout)
    }

    /// Puts each parameter in the first group that takes it, counted from 1. Group 0 has the rest.
    pub fn assign_groups(&mut self, groups: &[GroupSpec]) {
        for parameter in &self.parameters {
            let slot = &mut self.slots[parameter.slot];
            if let Some(at) = groups.iter().position(|group| group.takes(&slot.variable.name)) {
                (slot.group, slot.weight_decay) = (at + 1, groups[at].weight_decay);
            }
        }
    }

    /// Gives each parameter a moving average, which takes its name. It becomes `NAME.trained`.
    pub fn add_averages(&mut self, momentum: f32) -> Result<()> {
        for &Parameter { slot, .. } in &self.parameters {
            let (average, offset) = (self.slots.len(), self.variables_len());
            let trained = &mut self.slots[slot];
            let variable = Variable { kind: VariableKind::Buffer, ..trained.variable.clone() };
            let attributes = std::mem::take(&mut trained.attributes);
            trained.average = Some(average);
            trained.variable.name.push_str(".trained");
            trained.variable.init = Init::Copy(variable.name.clone());
            let name = &trained.variable.name;
            ensure!(!self.slot_by_name.contains_key(name), "averaging needs the name `{name}`");
            self.slots.push(Slot { attributes, ..Slot::new(variable, offset) });
            let rule = BufferRule::Follow { slot, momentum };
            self.updates.push(BufferUpdate { slot: average, rule });
        }
        // An alias starts as the average does, and now moves as it does.
        for update in self.updates.iter_mut().filter(|it| self.slots[it.slot].tied_to.is_some()) {
            if let BufferRule::Follow { slot, momentum: own } = &mut update.rule
                && self.slots[*slot].average.is_some()
            {
                *own = momentum;
            }
        }
        Ok(())
    }

    /// Returns the length of one gradient.
    fn place_variables(&mut self, model: &CheckedGraph) -> usize {
        let mut gradient = 0;
        for (at, variable) in model.variables().enumerate() {
            let offset = self.variables_len();
            let attributes = model.attributes(&variable.name);
            let slot = Slot { attributes, ..Slot::new(variable.clone(), offset) };
            if variable.kind == VariableKind::Parameter {
                self.parameters.push(Parameter { slot: at, gradient, flag: 0 });
                gradient += slot.range().len();
            }
            self.slot_by_name.insert(variable.name.clone(), at);
            self.slots.push(slot);
        }
        gradient
    }

    fn place_updates(&mut self, model: &CheckedGraph) -> Result<()> {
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
        let read: HashSet<_> = read.collect();
        for (buffer, rule) in updates {
            let slot = self.slot_index(buffer)?;
            let rule = match rule {
                Rule::Average(average) => BufferRule::Average {
                    offset: self.reserve_grads(self.slots[slot].range().len() + 1),
                    momentum: average.momentum,
                },
                Rule::Follow(follow) => BufferRule::Follow {
                    slot: self.slot_index(&follow.variable)?,
                    momentum: follow.momentum,
                },
                Rule::Count => BufferRule::Count,
            };
            if let BufferRule::Follow { slot: followed, momentum: 1.0 } = rule {
                let original = self.slots[followed].variable.name.clone();
                let is_copy = self.slots[slot].variable.init == Init::Copy(original.clone());
                self.slots[slot].tied_to = (is_copy && !read.contains(buffer)).then_some(original);
            }
            self.slots[slot].counter |= rule == BufferRule::Count;
            self.updates.push(BufferUpdate { slot, rule });
        }
        Ok(())
    }

    fn reserve_grads(&mut self, floats: usize) -> usize {
        self.grad_len += floats;
        self.grad_len - floats
    }

    pub(crate) fn slot_index(&self, name: &str) -> Result<usize> {
        let Some(&slot) = self.slot_by_name.get(name) else {
            bail!("variable `{name}` is not in the model's first training graph");
        };
        Ok(slot)
    }

    /// The slot of a variable that a later graph declares, if the two agree.
    pub(crate) fn slot_of(&self, variable: &Variable, is_training: bool) -> Result<&Slot> {
        let Variable { name, kind, shape, .. } = variable;
        let slot = &self.slots[self.slot_index(name)?];
        let first = &slot.variable;
        ensure!(
            (first.kind, &first.shape) == (*kind, shape),
            "variable `{name}` is {kind:?} {shape:?} here, but {:?} {:?} in the model's first \
             training graph",
            first.kind,
            first.shape
        );
        Ok(slot.average.filter(|_| !is_training).map_or(slot, |average| &self.slots[average]))
    }

    fn total_index(&self, name: &str) -> Result<usize> {
        let Some(at) = self.total_names.iter().position(|other| other == name) else {
            bail!("the objective has no total `{name}`");
        };
        Ok(at)
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// The number of floats in the state.
    pub fn variables_len(&self) -> usize {
        self.slots.last().map_or(0, |slot| slot.range().end)
    }

    /// Each variable draws from a key of its name, so adding one leaves the others as they were.
    /// Values that lie in a file are left to the caller.
    pub fn initial_variables(&self, key: Key) -> Vec<f32> {
        let mut state = vec![0.0; self.variables_len()];
        for slot in &self.slots {
            slot.variable.init.fill(key.named(&slot.variable.name), &mut state[slot.range()]);
        }
        self.settle_copies(&mut state, &HashSet::new());
        state
    }

    /// Gives each variable that starts as a copy the values of its source, unless it is `loaded`.
    pub fn settle_copies(&self, state: &mut [f32], loaded: &HashSet<&str>) {
        let by_name: HashMap<_, _> = self.slots.iter().map(|it| (&it.variable.name, it)).collect();
        for slot in &self.slots {
            // A source is declared before its copy, so the walk ends.
            let mut source = slot;
            while let Init::Copy(name) = &source.variable.init
                && !loaded.contains(source.variable.name.as_str())
            {
                source = by_name[name];
            }
            state.copy_within(source.range(), slot.offset);
        }
    }

    /// The number of floats that are added up over micro-batches.
    pub fn grad_len(&self) -> usize {
        self.grad_len
    }

    /// Every term, metric and `per` of the objective, once each.
    pub fn total_names(&self) -> &[String] {
        &self.total_names
    }

    /// Where the totals lie in the gradient buffer.
    pub fn totals(&self) -> Range<usize> {
        self.grad_len - self.total_names.len()..self.grad_len
    }

    /// Refuses variables that take more than `most` bytes, before any room is made for them.
    pub fn check_size(&self, most: usize) -> Result<()> {
        let bytes = self.variables_len() * size_of::<f32>();
        ensure!(
            bytes <= most,
            "its variables take {bytes} bytes, more than {most} (limits.plan_memory)"
        );
        Ok(())
    }

    /// Checks that every parameter's group has a finite learning rate.
    pub fn check_rates(&self, rates: &[f64]) -> Result<()> {
        for parameter in self.parameters() {
            let group = self.slots()[parameter.slot].group;
            let usable = rates.get(group).is_some_and(|rate| rate.is_finite());
            ensure!(usable, "parameter group {group} has no finite learning rate in {rates:?}");
        }
        Ok(())
    }

    pub fn objective(&self) -> &Objective {
        &self.objective
    }

    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    pub fn gradients(&self) -> &[GradientSum] {
        &self.gradients
    }

    /// The terms whose gradients make up this sum.
    pub(crate) fn terms_of(&self, sum: &GradientSum) -> impl Iterator<Item = &Term> {
        let per = &self.total_names[sum.per];
        self.objective.terms.iter().filter(move |term| term.per == *per)
    }

    /// In the order in which they are applied.
    pub fn updates(&self) -> &[BufferUpdate] {
        &self.updates
    }
}

/// Each term and metric: its name and its `per`.
fn ratios(objective: &Objective) -> impl Iterator<Item = [&String; 2]> {
    let terms = objective.terms.iter().map(|term| [&term.name, &term.per]);
    terms.chain(objective.metrics.iter().map(|metric| [&metric.name, &metric.per]))
}

fn total_names(objective: &Objective) -> Vec<String> {
    let mut seen = HashSet::new();
    ratios(objective).flatten().filter(|&name| seen.insert(name)).cloned().collect()
}

pub fn check_objective(objective: &Objective) -> Result<()> {
    ensure!(!objective.terms.is_empty(), "the objective has no term");
    ensure!(objective.terms.len() <= MAX_TERMS, "the objective has more than {MAX_TERMS} terms");
    for term in &objective.terms {
        ensure!(term.weight.is_finite(), "term `{}` has weight {}", term.name, term.weight);
    }
    let loss_is_the_term = matches!(&objective.terms[..], [term] if term.name == "loss");
    let mut seen = HashSet::new();
    for [name, _] in ratios(objective) {
        ensure!(seen.insert(name), "the objective names `{name}` twice");
        ensure!(
            name != "loss" || loss_is_the_term,
            "`loss` names the sum of the terms; only an objective's sole term may share that name"
        );
    }
    Ok(())
}
