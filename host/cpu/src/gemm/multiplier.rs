//! Runs a matmul on all threads.

use std::sync::Mutex;

use trainer_base::lock;
use trainer_core::Result;

use super::blocking::Blocking;
use super::pack::Panels;
use super::task::{Job, Right, Scratch, tile_rows};
use super::tile::{ROW_GROUP, panel_width};
use super::{Bias, COLUMNS, DEPTH, Epilogue, Gemm, Grid, MOST_LEAVES, Output, SingleThread, Walk};
use crate::aligned::Aligned;
use crate::dispatcher::{Dispatcher, vectorised};

/// A deep matmul's parts are at least this deep, no more than this many, and their results together
/// no larger than this.
const PART_DEPTH: usize = 3 * DEPTH;
const MOST_PARTS: usize = 64;
const PARTS_FLOATS: usize = 1 << 20;

/// The memory that matmuls need.
pub(crate) struct Multiplier {
    /// Whether each element of the factors is a pair of bfloat16.
    pub is_paired: bool,
    packed: Aligned,
    /// The results of a deep matmul's parts.
    partial: Aligned,
    /// One for each thread.
    scratch: Vec<Mutex<Scratch>>,
}

impl Multiplier {
    pub fn new(dispatcher: &Dispatcher) -> Result<Self> {
        let scratch = (0..dispatcher.pool.threads()).map(|_| Scratch::new().map(Mutex::new));
        let (packed, partial) = Default::default();
        Ok(Self { is_paired: false, packed, partial, scratch: scratch.collect::<Result<_>>()? })
    }

    pub fn single_thread(&self, dispatcher: &Dispatcher, thread: usize) -> SingleThread<'_> {
        SingleThread { arch: dispatcher.arch, scratch: lock(&self.scratch[thread]) }
    }

    pub fn run(&mut self, dispatcher: &Dispatcher, gemm: &Gemm, output: &mut [f32]) -> Result<()> {
        self.run_in_tree(dispatcher, gemm, 1, &output.into(), None)
    }

    /// The sum, in a binary tree, of the matmuls of `leaves` equal parts of the depth. If there are
    /// several, all of the depth is one block.
    pub fn run_in_tree(
        &mut self,
        dispatcher: &Dispatcher,
        gemm: &Gemm,
        leaves: usize,
        output: &Output,
        epilogue: Option<Epilogue>,
    ) -> Result<()> {
        let depth = gemm.size()[1];
        assert!(leaves.is_power_of_two() && leaves <= MOST_LEAVES && depth.is_multiple_of(leaves));
        assert!(leaves == 1 || depth <= DEPTH);
        self.run_job(dispatcher, gemm, [leaves, 1], output, epilogue)
    }

    /// For a weight's gradient, which is small beside its factors. Threads take parts of the depth,
    /// so that each factor is read once. The parts follow from one matrix's shape alone.
    pub fn run_deep(
        &mut self,
        dispatcher: &Dispatcher,
        gemm: &Gemm,
        output: &mut [f32],
    ) -> Result<()> {
        let ([rows, depth, columns], batch) = (gemm.size(), gemm.batch);
        let parts = parts(gemm.size());
        if parts == 1 || gemm.bias.is_some() {
            return self.run(dispatcher, gemm, output);
        }
        assert!(gemm.is_sound(output.len()), "a matmul does not fit its buffers");
        let (mut memory, len) = (std::mem::take(&mut self.partial), batch * rows * columns);
        let partial = memory.at_least(parts * len)?;
        let dense = Grid {
            offset: 0,
            batch_stride: rows * columns,
            rows: Walk::new([(rows, columns as isize)]),
            columns: Walk::new([(columns, 1)]),
        };
        let each = Gemm { output: dense, ..*gemm };
        self.run_job(dispatcher, &each, [1, parts], &partial.into(), None)?;

        let (arch, block, output) = (dispatcher.arch, [ROW_GROUP, COLUMNS], &output.into());
        let (panels, right) = (Panels::new(arch, depth, columns), Right::Unpacked);
        let job =
            Job { gemm, leaves: 1, parts: 1, pairs: None, arch, panels, right, block, output };
        dispatcher.pool.run(job.tasks(), &|task, thread| {
            let (block, scratch) = (job.block_of(task), &mut *lock(&self.scratch[thread]));
            job.staged(&block, (0, true), scratch);
            vectorised(
                arch,
                #[inline(always)]
                || {
                    let staged = scratch.staged.chunks_exact_mut(block.columns.len());
                    for (sums, row) in staged.zip(block.rows.clone()) {
                        let start = (block.nth * rows + row) * columns + block.columns.start;
                        sums.fill(0.0);
                        for part in partial[start..].chunks(len) {
                            sums.iter_mut().zip(part).for_each(|(sum, term)| *sum += term);
                        }
                    }
                },
            );
            // SAFETY: the matmul is sound, and the pool runs each task once.
            unsafe { job.unstage(&block, 0, scratch) };
        });
        self.partial = memory;
        Ok(())
    }

    fn run_job(
        &mut self,
        dispatcher: &Dispatcher,
        gemm: &Gemm,
        [leaves, parts]: [usize; 2],
        output: &Output,
        epilogue: Option<Epilogue>,
    ) -> Result<()> {
        assert!(gemm.is_sound(output.len() / parts), "a matmul does not fit its buffers");
        let ([rows, depth, columns], threads) = (gemm.size(), dispatcher.pool.threads());
        let (arch, pairs) = (dispatcher.arch, dispatcher.bf16.filter(|_| self.is_paired));
        let is_narrow = matches!(output, Output::Narrow(_));
        assert!(!(is_narrow && matches!(gemm.bias, Some(Bias::Output))));
        let blocking = Blocking {
            gemm,
            matrices: parts * gemm.batch,
            threads,
            tile_rows: tile_rows(pairs),
            is_narrow,
        };
        let panels = Panels::new(arch, depth, columns);
        let packed_len = gemm.batch * depth * panels.padded_columns();
        let (right, block) = if let Some(stride) = panels.stride_in_place(&gemm.right.grid, rows) {
            (Right::InPlace { stride }, blocking.block())
        } else if parts == 1 && blocking.shares_right(packed_len) {
            let packed = self.packed.at_least(packed_len)?;
            panels.pack_whole(dispatcher, &gemm.right, packed);
            (Right::Packed(packed), blocking.block())
        } else {
            (Right::Unpacked, blocking.packing_block(panel_width(arch)))
        };
        let job = Job { gemm, leaves, parts, pairs, arch, panels, right, block, output };
        dispatcher.pool.run(job.tasks(), &|task, thread| {
            let then = epilogue.map(|epilogue| move |block| epilogue(thread, block));
            let then = then.as_ref().map(|then| then as &dyn Fn(_));
            // SAFETY: the matmul is sound, and the pool runs each task once.
            unsafe { job.run(task, &mut lock(&self.scratch[thread]), then) };
        });
        Ok(())
    }
}

/// How many parts [`Multiplier::run_deep`] cuts the depth in.
pub(crate) fn parts([rows, depth, columns]: [usize; 3]) -> usize {
    let most = (depth / PART_DEPTH).min(PARTS_FLOATS / (rows * columns));
    1 << most.clamp(1, MOST_PARTS).ilog2()
}
