//! Where each variable lies, and each gradient and total in the flat gradient buffer.

mod depth;
mod masters;
mod moving_average;
mod objective;
mod shard;
mod slot;
mod spec;
mod state;
mod update;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use trainer_core::attributes::SavedType;
use trainer_core::graph::{CheckedGraph, Init, Rule, Variable, VariableKind};
use trainer_core::{Key, Objective, Result, Term, bail, ensure};

pub use self::masters::Masters;
use self::moving_average::Follower;
pub use self::objective::{check_objective, ratios, total_names};
pub(crate) use self::shard::ALIGNED_FLOATS;
pub use self::slot::{Role, Slot};
pub use self::spec::{GroupSpec, LayoutSpec, MovingAverageSpec, StoredTypes, below, matches_any};
pub use self::state::{StateLayout, StateTensor};
pub use self::update::{BufferRule, BufferUpdate, Momentum, UpdateStage};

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
    /// Where the moving averages' are among a step's rates, after the groups' learning rates.
    average_rates: Range<usize>,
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

    /// The layout of a run, from its first training graph. An error with a key is about that key of
    /// the model's table.
    pub fn with(model: &CheckedGraph, objective: &Objective, spec: &LayoutSpec) -> Result<Self> {
        check_objective(objective)?;
        let (mut slots, groups) = (slot::declare(model, spec), 1 + spec.groups.len());
        let followers = moving_average::pair(model, &mut slots, &spec.moving_averages)?;
        let mut layout = Self {
            objective: objective.clone(),
            total_names: objective::total_names(objective),
            slot_by_name: slots.iter().map(|it| it.variable.name.clone()).zip(0..).collect(),
            slots,
            parameters: Vec::new(),
            gradients: Vec::new(),
            updates: Vec::new(),
            average_rates: groups..groups + spec.moving_averages.len(),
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
        layout.add_followers(&followers);
        let flags = layout.reserve_grads(layout.parameters.len());
        layout.parameters.iter_mut().zip(flags..).for_each(|(each, flag)| each.flag = flag);
        layout.reserve_grads(layout.total_names.len());
        spec.average.map(|momentum| layout.add_averages(momentum)).transpose()?;
        if spec.has_master_weights {
            layout.add_bf16_copies(model);
        }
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
        self.place_masters();
        slot::place_aliases(&mut self.slots);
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
            let rule = BufferRule::Follow { slot, momentum: Momentum::Constant(momentum) };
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
                    momentum: Momentum::Constant(follow.momentum),
                },
                Rule::Count => BufferRule::Count,
            };
            self.slots[slot].counter |= rule == BufferRule::Count;
            self.updates.push(BufferUpdate { slot, rule });
        }
        Ok(())
    }

    /// They come last, so that each sees its source as the step leaves it.
    fn add_followers(&mut self, followers: &[Follower]) {
        let following = HashSet::<_>::from_iter(followers.iter().map(|it| it.slot));
        self.updates.retain(|update| !following.contains(&update.slot));
        for &Follower { slot, source, average } in followers {
            self.slots[slot].counter |= self.slots[source].counter;
            let Slot { counter, attributes, .. } = &self.slots[slot];
            // Whole numbers are copied, since an average would not be one.
            let momentum = match *counter || attributes.dtype != SavedType::Float32 {
                true => Momentum::Constant(1.0),
                false => Momentum::Rate(self.average_rates.start + average),
            };
            let rule = BufferRule::Follow { slot: source, momentum };
            self.updates.push(BufferUpdate { slot, rule });
        }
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

    /// The floats that the variables take at the start of the state, as passes read them.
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
            // Nothing is its own origin, so the walk ends.
            let mut source = slot;
            while let Some(name) = source.origin(loaded)
                && is_open(&source)
            {
                source = by_name[name];
            }
            if std::ptr::eq(source, slot) { drawn.push(slot) } else { copies.push([slot, source]) }
        }
        (drawn, copies)
    }

    /// For a model with no master weights, no frozen tensors apart, and no values in a file.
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

    /// Those of all the model's tensors, without any bf16 copies.
    pub fn model_bytes(&self) -> usize {
        self.slots.iter().filter(|it| it.tied_to.is_none()).map(|it| it.buffer.bytes()).sum()
    }

    /// Refuses variables that take more than `most` bytes, before any room is made for them.
    pub fn check_size(&self, most: usize) -> Result<()> {
        let bytes = self.model_bytes();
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

    /// How many rates a step has.
    pub fn rate_count(&self) -> usize {
        self.average_rates.end
    }

    /// Checks that every parameter's group has a finite learning rate, and every moving average a rate.
    pub fn check_rates(&self, rates: &[f64]) -> Result<()> {
        for parameter in self.parameters() {
            let group = self.slots()[parameter.slot].group;
            let usable = rates.get(group).is_some_and(|rate| rate.is_finite());
            ensure!(usable, "parameter group {group} has no finite learning rate in {rates:?}");
        }
        for at in self.average_rates.clone() {
            let usable = rates.get(at).is_some_and(|rate| rate.is_finite());
            ensure!(usable, "a moving average has no finite rate in {rates:?}");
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
