//! Commits a step: one pass that measures the gradient, and one that applies it.

mod buffers;
mod rule;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use trainer_core::Result;
use trainer_graph::{Layout, OptimizerSpec, StepResult};

use self::rule::Rule;
use crate::aligned::{Aligned, LINE};
use crate::dispatcher::{Disjoint, Dispatcher, TASK, vectorised};

/// Several gradient sums are added up in blocks of this many floats, which never leave the cache.
const BLOCK: usize = 1024;

/// A task's part of one parameter.
struct Piece {
    parameter: usize,
    /// Its place in a gradient, and its start in the state.
    gradient: Range<usize>,
    state: usize,
}

pub(crate) struct Optimizer {
    spec: OptimizerSpec,
    /// Laid out like a gradient. Those that the method does not use are empty.
    moments: [Aligned; 2],
    /// For each parameter, the steps that gave it a gradient.
    steps: Vec<u64>,
    pieces: Vec<Piece>,
    /// For each piece, the sum of its gradient's squares.
    squares: Vec<f64>,
    /// The offset of each gradient sum that counts in this step, and one over its total.
    shares: Vec<(usize, f32)>,
}

impl Optimizer {
    pub fn new(layout: &Layout, spec: OptimizerSpec) -> Result<Self> {
        spec.check()?;
        let mut pieces = Vec::new();
        for (parameter, each) in layout.parameters().iter().enumerate() {
            let own = layout.slots()[each.slot].range();
            pieces.extend((0..own.len()).step_by(TASK).map(|start| Piece {
                parameter,
                gradient: each.gradient + start..each.gradient + own.len().min(start + TASK),
                state: own.start + start,
            }));
        }
        let len = pieces.iter().map(|piece| piece.gradient.len()).sum();
        let moment = |nth| Aligned::zeros(if nth < spec.method.moments().len() { len } else { 0 });
        Ok(Self {
            moments: [moment(0)?, moment(1)?],
            steps: vec![0; layout.parameters().len()],
            squares: vec![0.0; pieces.len()],
            shares: Vec::with_capacity(layout.gradients().len()),
            pieces,
            spec,
        })
    }

    /// Its parts of the state, in order.
    pub fn memory(&mut self) -> [&mut [u8]; 3] {
        let [first, second] = self.moments.each_mut().map(|moment| cast_slice_mut(moment));
        [first, second, cast_slice_mut(&mut self.steps)]
    }

    pub fn step(
        &mut self,
        dispatcher: &Dispatcher,
        layout: &Layout,
        state: &mut [f32],
        grads: &[f32],
        rates: &[f64],
    ) -> Result<StepResult> {
        layout.check_rates(rates)?;
        let totals = &grads[layout.totals()];
        let counted = layout.gradients().iter().filter(|sum| totals[sum.per] != 0.0);
        self.shares.clear();
        self.shares.extend(counted.map(|sum| (sum.offset, totals[sum.per].recip())));

        let gradient_norm = self.measure(dispatcher, grads);
        let applied = gradient_norm.is_finite()
            && totals.iter().all(|total| total.is_finite())
            && buffers::statistics_are_finite(layout, grads);
        if applied {
            let limit = self.spec.clip_norm.unwrap_or(f64::INFINITY);
            let scale = (limit / (gradient_norm + 1e-6)).min(1.0) as f32;
            self.apply(dispatcher, layout, state, grads, rates, scale);
            buffers::update(dispatcher, layout, state, grads);
        }
        Ok(StepResult { gradient_norm, applied })
    }

    /// The gradient's norm. In double precision it is finite exactly if every element is.
    fn measure(&mut self, dispatcher: &Dispatcher, grads: &[f32]) -> f64 {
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
        self.squares.iter().fold(0.0, |sum, square| sum + square).sqrt()
    }

    fn apply(
        &mut self,
        dispatcher: &Dispatcher,
        layout: &Layout,
        state: &mut [f32],
        grads: &[f32],
        rates: &[f64],
        scale: f32,
    ) {
        for (steps, parameter) in self.steps.iter_mut().zip(layout.parameters()) {
            *steps += u64::from(grads[parameter.flag] > 0.0);
        }
        let gradient = Gradient { grads, shares: &self.shares };
        let (state, used) = (Disjoint::new(state), self.spec.method.moments().len());
        let moments = self.moments.each_mut().map(|moment| Disjoint::new(moment));
        dispatcher.pool.run(self.pieces.len(), &|task, _| {
            let piece = &self.pieces[task];
            let parameter = &layout.parameters()[piece.parameter];
            if grads[parameter.flag] <= 0.0 {
                return;
            }
            let slot = &layout.slots()[parameter.slot];
            let rule = Rule::new(&self.spec, slot, rates, self.steps[piece.parameter], scale);
            let moment = |nth: usize| if nth < used { piece.gradient.clone() } else { 0..0 };
            // SAFETY: each piece is run once, and no two overlap in the state or the moments.
            let (values, first, second) = unsafe {
                let values = state.part(piece.state..piece.state + piece.gradient.len());
                (values, moments[0].part(moment(0)), moments[1].part(moment(1)))
            };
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
