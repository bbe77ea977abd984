//! Commits a step: one pass that measures the gradient, and one that applies it.

mod buffers;
mod rule;

use std::ops::Range;

use trainer_core::{Result, ensure};
use trainer_graph::{Layout, OptimizerSpec, StepResult};

use self::rule::{Rule, moments_of};
use crate::aligned::{Aligned, LINE};
use crate::processor::{Disjoint, Processor, TASK};

/// The gradient is put together in blocks of this many floats, which never leave the cache.
const BLOCK: usize = 256;

/// A task's part of one parameter.
struct Piece {
    parameter: usize,
    range: Range<usize>,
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
        for limit in [spec.clip_norm, spec.clip_value].into_iter().flatten() {
            ensure!(limit >= 0.0, "a gradient cannot be clipped to {limit}");
        }
        let mut pieces = Vec::new();
        for (parameter, each) in layout.parameters().iter().enumerate() {
            let len = layout.slots()[each.slot].range().len();
            let ranges = (0..len).step_by(TASK).map(|start| start..len.min(start + TASK));
            pieces.extend(ranges.map(|range| Piece { parameter, range }));
        }
        let len = pieces.iter().map(|piece| piece.range.len()).sum();
        let moment = |nth| Aligned::zeros(if nth < moments_of(&spec.method) { len } else { 0 });
        Ok(Self {
            moments: [moment(0)?, moment(1)?],
            steps: vec![0; layout.parameters().len()],
            squares: vec![0.0; pieces.len()],
            shares: Vec::with_capacity(layout.gradients().len()),
            pieces,
            spec,
        })
    }

    pub fn step(
        &mut self,
        processor: &Processor,
        layout: &Layout,
        state: &mut [f32],
        sums: &[f32],
        rates: &[f64],
    ) -> Result<StepResult> {
        for parameter in layout.parameters() {
            let group = layout.slots()[parameter.slot].group;
            let usable = rates.get(group).is_some_and(|rate| rate.is_finite());
            ensure!(usable, "parameter group {group} has no finite rate in {rates:?}");
        }
        let totals = &sums[layout.totals()];
        let counted = layout.gradients().iter().filter(|sum| totals[sum.per] != 0.0);
        self.shares.clear();
        self.shares.extend(counted.map(|sum| (sum.offset, totals[sum.per].recip())));

        let gradient_norm = self.measure(processor, layout, sums);
        let applied = gradient_norm.is_finite()
            && totals.iter().all(|total| total.is_finite())
            && buffers::statistics_are_finite(layout, sums);
        if applied {
            let limit = self.spec.clip_norm.unwrap_or(f64::INFINITY);
            let scale = (limit / (gradient_norm + 1e-6)).min(1.0) as f32;
            self.apply(processor, layout, state, sums, rates, scale);
            buffers::update(processor, layout, state, sums);
        }
        Ok(StepResult { gradient_norm, applied })
    }

    /// The gradient's norm. In double precision it is finite exactly if every element is.
    fn measure(&mut self, processor: &Processor, layout: &Layout, sums: &[f32]) -> f64 {
        let gradient = Gradient { sums, shares: &self.shares };
        processor.vector_chunks(
            &mut self.squares,
            1,
            #[inline(always)]
            |at, square| {
                let Piece { parameter, range } = &self.pieces[at];
                let offset = layout.parameters()[*parameter].gradient;
                let mut lanes = [0.0f64; LINE];
                for start in range.clone().step_by(BLOCK) {
                    let block = gradient.block(offset + start, BLOCK.min(range.end - start));
                    for line in block.as_chunks::<LINE>().0 {
                        for lane in 0..LINE {
                            lanes[lane] += f64::from(line[lane]) * f64::from(line[lane]);
                        }
                    }
                }
                square[0] = lanes.iter().sum();
            },
        );
        self.squares.iter().fold(0.0, |sum, square| sum + square).sqrt()
    }

    fn apply(
        &mut self,
        processor: &Processor,
        layout: &Layout,
        state: &mut [f32],
        sums: &[f32],
        rates: &[f64],
        scale: f32,
    ) {
        for (steps, parameter) in self.steps.iter_mut().zip(layout.parameters()) {
            *steps += u64::from(sums[parameter.flag] > 0.0);
        }
        let gradient = Gradient { sums, shares: &self.shares };
        let (state, used) = (Disjoint::new(state), moments_of(&self.spec.method));
        let moments = self.moments.each_mut().map(|moment| Disjoint::new(moment));
        processor.pool.run(self.pieces.len(), &|task, _| {
            let Piece { parameter: index, range } = &self.pieces[task];
            let parameter = &layout.parameters()[*index];
            if sums[parameter.flag] <= 0.0 {
                return;
            }
            let slot = &layout.slots()[parameter.slot];
            let rule = Rule::new(&self.spec, rates[slot.group], self.steps[*index], scale);
            processor.arch.dispatch(
                #[inline(always)]
                || {
                    for start in range.clone().step_by(BLOCK) {
                        let (at, len) = (parameter.gradient + start, BLOCK.min(range.end - start));
                        let moment = |nth: usize| if nth < used { at..at + len } else { 0..0 };
                        let own = slot.offset + start..slot.offset + start + len;
                        // SAFETY: these ranges belong to this piece, and no two pieces overlap.
                        let (values, first, second) = unsafe {
                            (
                                state.part(own),
                                moments[0].part(moment(0)),
                                moments[1].part(moment(1)),
                            )
                        };
                        rule.apply(values, &gradient.block(at, len), first, second);
                    }
                },
            );
        });
    }
}

/// The step's gradient: each gradient sum over its total, added up.
struct Gradient<'a> {
    sums: &'a [f32],
    shares: &'a [(usize, f32)],
}

impl Gradient<'_> {
    /// `len` elements from `start`, and then zeros.
    #[inline(always)]
    fn block(&self, start: usize, len: usize) -> [f32; BLOCK] {
        let mut block = [0.0; BLOCK];
        for &(offset, share) in self.shares {
            for (element, sum) in block.iter_mut().zip(&self.sums[offset + start..][..len]) {
                *element += sum * share;
            }
        }
        block
    }
}
