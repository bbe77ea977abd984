//! Commits a step: one pass that measures the gradient, and one that applies it.

pub(crate) mod buffers;
mod rule;

use std::ops::Range;

use trainer_core::{Key, Result, Tensor};
use trainer_graph::{Layout, OptimizerSpec, StateLayout, StepResult, UpdatePlan, UpdateStage};

use self::rule::Rule;
use crate::aligned::{Aligned, LINE};
use crate::dispatcher::{Disjoint, Dispatcher, TASK, vectorised};
use crate::kernels::{self, Workspace};
use crate::memory::{Access, Memory};

/// Several gradient sums are added up in blocks of this many floats, which never leave the cache.
const BLOCK: usize = 1024;

/// As [`StateLayout`] has it.
pub(crate) struct State {
    pub floats: Aligned,
    pub steps: Vec<u64>,
}

impl State {
    pub fn zeros(layout: &StateLayout) -> Result<Self> {
        Ok(Self { floats: Aligned::zeros(layout.floats)?, steps: vec![0; layout.moments.len()] })
    }
}

/// A task's part of one parameter.
struct Piece {
    parameter: usize,
    gradient: Range<usize>,
    /// In the state: its values, and each of an elementwise method's moments.
    parts: [Range<usize>; 3],
}

pub(crate) struct Optimizer {
    pub spec: OptimizerSpec,
    plan: UpdatePlan,
    pieces: Vec<Piece>,
    /// For each piece, the sum of its gradient's squares, and the same for each parameter.
    squares: Vec<f64>,
    parameter_squares: Vec<f64>,
    /// The offset of each gradient sum that counts in this step, and one over its total.
    shares: Vec<(usize, f32)>,
}

impl Optimizer {
    pub fn new(layout: &Layout, state: &StateLayout, spec: OptimizerSpec) -> Result<Self> {
        spec.check()?;
        let mut pieces = Vec::new();
        for (parameter, (each, moments)) in
            layout.parameters().iter().zip(&state.moments).enumerate()
        {
            let own = layout.slots()[each.slot].buffer;
            pieces.extend((0..own.count).step_by(TASK).map(|start| {
                let part = |first: usize| first + start..first + own.count.min(start + TASK);
                let parts = [Some(&own), moments.first(), moments.get(1)]
                    .map(|it| it.map_or(0..0, |it| part(it.place.start() / size_of::<f32>())));
                Piece { parameter, gradient: part(each.gradient), parts }
            }));
        }
        Ok(Self {
            plan: UpdatePlan::new(layout, &spec)?,
            squares: vec![0.0; pieces.len()],
            parameter_squares: vec![0.0; layout.parameters().len()],
            shares: Vec::with_capacity(layout.gradients().len()),
            pieces,
            spec,
        })
    }

    /// Steps the parameters, by a gradient that has just been measured. `squares` is of the whole
    /// model's.
    pub fn step(
        &mut self,
        (dispatcher, workspace, arena): (&Dispatcher, &mut Workspace, &mut Aligned),
        layout: &Layout,
        state: &mut State,
        (grads, squares): (&[f32], f64),
        rates: &[f64],
    ) -> Result<StepResult> {
        let arena = arena.at_least(self.plan.arena_bytes / size_of::<f32>())?;
        layout.check_rates(rates)?;
        let (totals, gradient_norm) = (&grads[layout.totals()], squares.sqrt());
        let applied = gradient_norm.is_finite()
            && totals.iter().all(|total| total.is_finite())
            && buffers::statistics_are_finite(layout, grads);
        if applied {
            let limit = self.spec.clip_norm.unwrap_or(f64::INFINITY);
            let scale = (limit / (gradient_norm + 1e-6)).min(1.0) as f32;
            buffers::update(
                dispatcher,
                (layout, UpdateStage::BeforeStep),
                &mut state.floats,
                (grads, rates),
            );
            self.apply(dispatcher, layout, state, grads, rates, scale);
            if !self.plan.instructions.is_empty() {
                self.plan.constants[0] = coefficients(layout, state, grads, rates, scale);
                let (grads, state) = (Access::Read(grads), Access::Write(&mut state.floats));
                let UpdatePlan { instructions, constants, .. } = &self.plan;
                let mut memory = Memory { arena, grads, state, frozen: &[], constants };
                kernels::run_all(dispatcher, workspace, &mut memory, instructions, Key(0))?;
            }
        }
        Ok(StepResult { gradient_norm, applied })
    }

    /// The sum of each parameter's gradient's squares. In double precision that is finite exactly
    /// if every element is.
    pub fn measure(&mut self, dispatcher: &Dispatcher, layout: &Layout, grads: &[f32]) -> &[f64] {
        let totals = &grads[layout.totals()];
        let counted = layout.gradients().iter().filter(|sum| totals[sum.per] != 0.0);
        self.shares.clear();
        self.shares.extend(counted.map(|sum| (sum.offset, sum.divisor(totals).recip())));
        let gradient = Gradient { grads, shares: &self.shares };
        dispatcher.vector_chunks(
            &mut self.squares,
            1,
            #[inline(always)]
            |at, square| {
                let mut lanes = [0.0; LINE];
                gradient.for_each_part(
                    self.pieces[at].gradient.clone(),
                    #[inline(always)]
                    |_, part, share| add_squares(&mut lanes, part, share),
                );
                square[0] = lanes.iter().sum();
            },
        );
        self.parameter_squares.fill(0.0);
        for (piece, square) in self.pieces.iter().zip(&self.squares) {
            self.parameter_squares[piece.parameter] += square;
        }
        &self.parameter_squares
    }

    fn apply(
        &self,
        dispatcher: &Dispatcher,
        layout: &Layout,
        State { floats, steps }: &mut State,
        grads: &[f32],
        rates: &[f64],
        scale: f32,
    ) {
        for (steps, parameter) in steps.iter_mut().zip(layout.parameters()) {
            *steps += u64::from(grads[parameter.flag] > 0.0);
        }
        let gradient = Gradient { grads, shares: &self.shares };
        let floats = Disjoint::new(floats);
        dispatcher.pool.run(self.pieces.len(), &|task, _| {
            let piece = &self.pieces[task];
            let parameter = &layout.parameters()[piece.parameter];
            let slot = &layout.slots()[parameter.slot];
            let rule = Rule::new(&self.spec, slot, rates, steps[piece.parameter], scale);
            let Some(rule) = rule.filter(|_| grads[parameter.flag] > 0.0) else { return };
            // SAFETY: each piece is run once, and no two of their parts overlap.
            let [values, first, second] = piece.parts.clone().map(|it| unsafe { floats.part(it) });
            vectorised(
                dispatcher.arch,
                #[inline(always)]
                || {
                    gradient.for_each_part(
                        piece.gradient.clone(),
                        #[inline(always)]
                        |at, part, share| {
                            let [first, second] = [&mut *first, &mut *second]
                                .map(|all| all.get_mut(at..).unwrap_or_default());
                            rule.apply(&mut values[at..], part, share, first, second);
                        },
                    )
                },
            );
        });
    }
}

/// As an [`UpdatePlan`] takes them.
fn coefficients(
    layout: &Layout,
    state: &State,
    grads: &[f32],
    rates: &[f64],
    scale: f32,
) -> Tensor {
    let rows = layout.parameters().iter().zip(&state.steps).flat_map(|(parameter, &steps)| {
        let rate = layout.slots()[parameter.slot].rate(rates);
        [f32::from(grads[parameter.flag] > 0.0), scale, rate as f32, steps as f32]
    });
    Tensor::vector(rows.collect())
}

/// The step's gradient: each gradient sum over its total, added up.
struct Gradient<'a> {
    grads: &'a [f32],
    shares: &'a [(usize, f32)],
}

impl Gradient<'_> {
    /// Calls `visit` for consecutive parts of `range`: each with its start, its elements, and the
    /// factor that they still lack.
    #[inline(always)]
    fn for_each_part(&self, range: Range<usize>, mut visit: impl FnMut(usize, &[f32], f32)) {
        let (mut block, mut start) = ([0.0; BLOCK], range.start);
        while start < range.end {
            let (part, share) = if let [(offset, share)] = *self.shares {
                (&self.grads[offset..][range.clone()], share)
            } else {
                let block = &mut block[..BLOCK.min(range.end - start)];
                block.fill(0.0);
                for &(offset, share) in self.shares {
                    for (element, sum) in block.iter_mut().zip(&self.grads[offset + start..]) {
                        *element += sum * share;
                    }
                }
                (&*block, 1.0)
            };
            visit(start - range.start, part, share);
            start += part.len();
        }
    }
}

/// Adds each element's square to the lane of its place.
#[inline(always)]
fn add_squares(lanes: &mut [f64; LINE], part: &[f32], share: f32) {
    let square = |sum: f32| f64::from(sum * share) * f64::from(sum * share);
    let (lines, tail) = part.as_chunks::<LINE>();
    let mut grads = *lanes;
    for line in lines {
        for lane in 0..LINE {
            grads[lane] += square(line[lane]);
        }
    }
    *lanes = grads;
    lanes.iter_mut().zip(tail).for_each(|(lane, &sum)| *lane += square(sum));
}
