//! Where each variable lies, and each gradient and total in the flat gradient buffer.

mod depth;
mod objective;
mod shard;
mod slot;
mod spec;
mod state;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use trainer_core::graph::{CheckedGraph, Init, Rule, Variable, VariableKind};
use trainer_core::{Key, Objective, Result, Term, bail, ensure};

pub use self::objective::{check_objective, ratios, total_names};
pub(crate) use self::shard::ALIGNED_FLOATS;
pub use self::slot::{Role, Slot};
pub use self::spec::{GroupSpec, LayoutSpec, StoredTypes, matches_any};
pub use self::state::{StateLayout, StateTensor};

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
    /// The total counts up to this. For a plain sum it is 1, since each micro-batch adds that much.
    pub most: f32,
}

impl GradientSum {
    pub fn divisor(&self, totals: &[f32]) -> f32 {
        totals[self.per].min(self.most)
    }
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

#[derive(Clone, Copy, PartialEq)]
pub enum UpdateStage {
    BeforeStep,
    AfterStep,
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
    variables_len: usize,
    frozen_bytes: usize,
    tail_start: usize,
    grad_len: usize,
}

impl Layout {
    /// With every parameter trained, in one group.
    pub fn new(model: &CheckedGraph, objective: &Objective) -> Result<Self> {
        Self::with(model, objective, &LayoutSpec::default())
    }

    /// The layout of a run, from its first training graph.
    pub fn with(model: &CheckedGraph, objective: &Objective, spec: &LayoutSpec) -> Result<Self> {
        check_objective(objective)?;
        let slots = slot::declare(model, spec);
        let mut layout = Self {
            objective: objective.clone(),
            total_names: objective::total_names(objective),
            slot_by_name: slots.iter().map(|it| it.variable.name.clone()).zip(0..).collect(),
            slots,
            parameters: Vec::new(),
            gradients: Vec::new(),
            updates: Vec::new(),
            variables_len: 0,
            frozen_bytes: 0,
            tail_start: 0,
            grad_len: 0,
        };
        let gradient_len = layout.place_parameters();
        for term in &objective.terms {
            let per = layout.total_index(&term.per)?;
            if layout.gradients.iter().all(|gradient| gradient.per != per) {
                let offset = layout.reserve_grads(gradient_len);
                let most = if term.per == Term::SUM { 1.0 } else { f32::INFINITY };
                layout.gradients.push(GradientSum { per, offset, most });
            }
        }
        layout.tail_start = layout.grad_len;
        layout.place_updates(model)?;
        let flags = layout.reserve_grads(layout.parameters.len());
        layout.parameters.iter_mut().zip(flags..).for_each(|(each, flag)| each.flag = flag);
        layout.reserve_grads(layout.total_names.len());
        spec.average.map(|momentum| layout.add_averages(momentum)).transpose()?;
        layout.place_variables(&spec.stored);
        Ok(layout)
    }

    /// With the frozen tensors in these types. Nothing else moves.
    pub fn place_variables(&mut self, stored: &StoredTypes) {
        let moving = self.updates.iter().map(|update| match update.rule {
            BufferRule::Follow { slot, .. } => slot,
            _ => update.slot,
        });
        (self.variables_len, self.frozen_bytes) =
            slot::place(&mut self.slots, &moving.collect(), stored);
    }

    /// Gives each parameter a moving average, which takes its name. It becomes `NAME.trained`.
    fn add_averages(&mut self, momentum: f32) -> Result<()> {
        for &Parameter { slot, .. } in &self.parameters {
            let (average, trained) = (self.slots.len(), &mut self.slots[slot]);
            let variable = Variable { kind: VariableKind::Buffer, ..trained.variable.clone() };
            let attributes = std::mem::take(&mut trained.attributes);
            trained.average = Some(average);
            trained.variable.name.push_str(".trained");
            trained.variable.init = Init::Copy(variable.name.clone());
            let name = &trained.variable.name;
            ensure!(!self.slot_by_name.contains_key(name), "averaging needs the name `{name}`");
            self.slots.push(Slot::new(variable, attributes));
            let rule = BufferRule::Follow { slot, momentum };
            self.updates.push(BufferUpdate { slot: average, rule });
        }
        Ok(())
    }

    /// Returns the length of one gradient.
    fn place_parameters(&mut self) -> usize {
        let mut gradient = 0;
        for (at, slot) in self.slots.iter().enumerate().filter(|(_, it)| it.role == Role::Trained) {
            self.parameters.push(Parameter { slot: at, gradient, flag: 0 });
            gradient += slot.buffer.count;
        }
        gradient
    }

    fn place_updates(&mut self, model: &CheckedGraph) -> Result<()> {
        for (buffer, rule) in &model.graph().updates {
            let slot = self.slot_index(buffer)?;
            let rule = match rule {
                _ if self.slots[slot].tied_to.is_some() => continue,
                Rule::Average(average) => BufferRule::Average {
                    offset: self.reserve_grads(self.slots[slot].buffer.count + 1),
                    momentum: average.momentum,
                },
                Rule::Follow(follow) => BufferRule::Follow {
                    slot: self.slot_index(&follow.variable)?,
                    momentum: follow.momentum,
                },
                Rule::Count => BufferRule::Count,
            };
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

    /// The floats that the variables take at the start of the state.
    pub fn variables_len(&self) -> usize {
        self.variables_len
    }

    /// The bytes of the frozen tensors that lie apart from the state.
    pub fn frozen_bytes(&self) -> usize {
        self.frozen_bytes
    }

    /// The slots that need values of their own, unless they are `loaded`, and then those that start
    /// as copies, each with its source.
    pub fn starts(&self, loaded: &HashSet<String>) -> (Vec<&Slot>, Vec<[&Slot; 2]>) {
        let by_name: HashMap<_, _> = self.slots.iter().map(|it| (&it.variable.name, it)).collect();
        let is_open = |slot: &&Slot| !loaded.contains(&slot.variable.name);
        let (mut drawn, mut copies) = (Vec::new(), Vec::new());
        for slot in self.slots.iter().filter(is_open).filter(|it| it.tied_to.is_none()) {
            // A source is declared before its copy, so the walk ends.
            let mut source = slot;
            while let Init::Copy(name) = &source.variable.init
                && is_open(&source)
            {
                source = by_name[name];
            }
            if std::ptr::eq(source, slot) { drawn.push(slot) } else { copies.push([slot, source]) }
        }
        (drawn, copies)
    }

    /// For a model with no frozen tensors apart, and no values in a file.
    pub fn initial_variables(&self, key: Key) -> Vec<f32> {
        let (mut state, (drawn, copies)) =
            (vec![0.0; self.variables_len], self.starts(&HashSet::new()));
        drawn.iter().for_each(|slot| state[slot.range()].copy_from_slice(&slot.draw(key)));
        copies
            .iter()
            .for_each(|[slot, source]| state.copy_within(source.range(), slot.range().start));
        state
    }

    /// The number of floats that are added up over micro-batches.
    pub fn grad_len(&self) -> usize {
        self.grad_len
    }

    /// What follows the gradients in their buffer: statistics, flags and totals.
    pub fn tail(&self) -> Range<usize> {
        self.tail_start..self.grad_len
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
        let bytes = self.variables_len * size_of::<f32>() + self.frozen_bytes;
        ensure!(
            bytes <= most,
            "its variables take {bytes} bytes, more than {most} (limits.plan_memory)"
        );
        Ok(())
    }

    pub fn check_frozen(&self, frozen: &[u8]) -> Result<()> {
        let (found, wanted) = (frozen.len(), self.frozen_bytes);
        ensure!(found == wanted, "expected {wanted} bytes of frozen tensors, found {found}");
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

    pub fn updates(&self) -> &[BufferUpdate] {
        &self.updates
    }

    /// In the order in which they are applied: those of parameters before the optimizer steps, and
    /// the others after it.
    pub fn updates_at(&self, stage: UpdateStage) -> impl Iterator<Item = &BufferUpdate> {
        let is_before = move |it: &BufferUpdate| self.slots[it.slot].role == Role::Trained;
        self.updates.iter().filter(move |it| is_before(it) == (stage == UpdateStage::BeforeStep))
    }
}
