//! The one matrix product behind dense layers and convolutions.
//!
//! The left factor is read where it lies, through tables of offsets. The right one is read in
//! narrow panels of contiguous rows, and is packed into those unless it lies that way already.
//! Each element of the result adds up blocks of products, in order, whose length follows from
//! the shapes; how the work is cut into tasks and tiles leaves no trace in it.

mod grid;
mod pack;
mod task;
mod tile;

use std::sync::{Mutex, PoisonError};

use pulp::Arch;
use trainer_core::Result;

pub(crate) use self::grid::{Grid, Walk};
use self::pack::Panels;
use self::task::{Job, Right, Scratch};
use self::tile::ROW_GROUP;
use crate::aligned::Aligned;
use crate::processor::{Disjoint, Processor};

/// The most products that are summed in registers at a time.
const DEPTH: usize = 128;
/// The most rows and columns of the result in a task.
const ROWS: usize = 8 * ROW_GROUP;
const COLUMNS: usize = 512;
/// The multiply-adds that are worth a task of their own.
const TASK_WORK: usize = 1 << 18;
/// A larger right factor is never packed whole.
const MOST_PACKED: usize = 1 << 22;
/// With no more rows than this, the right factor is read too seldom to pack it ahead.
const FEW_ROWS: usize = 2 * ROW_GROUP;

#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub values: &'a [f32],
    pub grid: Grid,
}

impl Operand<'_> {
    pub fn transposed(self) -> Self {
        Self { grid: self.grid.transposed(), ..self }
    }
}

/// A number for each row or each column of each matrix in the batch.
#[derive(Clone, Copy)]
pub(crate) enum Bias<'a> {
    Rows(&'a [f32]),
    Columns(&'a [f32]),
}

/// `output = left * right + bias`, for each of a batch.
pub(crate) struct Gemm<'a> {
    pub batch: usize,
    pub left: Operand<'a>,
    pub right: Operand<'a>,
    pub output: Grid,
    pub bias: Option<Bias<'a>>,
}

impl Gemm<'_> {
    /// The same result, computed as the transpose of the product of the transposes.
    pub fn transposed(self) -> Self {
        let bias = self.bias.map(|bias| match bias {
            Bias::Rows(bias) => Bias::Columns(bias),
            Bias::Columns(bias) => Bias::Rows(bias),
        });
        let (left, right) = (self.right.transposed(), self.left.transposed());
        Self { batch: self.batch, left, right, output: self.output.transposed(), bias }
    }

    /// Rows, depth and columns.
    fn size(&self) -> [usize; 3] {
        [self.output.rows.len(), self.left.grid.columns.len(), self.output.columns.len()]
    }

    /// All that the unchecked reads and the parallel writes rely on.
    fn is_sound(&self, output_len: usize) -> bool {
        let Self { batch, left, right, output, .. } = *self;
        self.size() == [left.grid.rows.len(), right.grid.rows.len(), right.grid.columns.len()]
            && left.grid.fits(batch, left.values.len())
            && right.grid.fits(batch, right.values.len())
            && output.fits(batch, output_len)
            && output.is_nested(batch)
    }

    /// The rows and columns of a task, if the tasks need not pack the right factor themselves.
    fn block(&self, threads: usize) -> [usize; 2] {
        let [rows, depth, columns] = self.size();
        let columns = columns.min(COLUMNS);
        let least = TASK_WORK.div_ceil(depth * columns);
        // A task that streams a large matrix follows few rows of it at once, for the prefetcher.
        let streams_left = self.left.grid.columns.is_contiguous() && depth > 4 * DEPTH;
        let streams_output = depth <= DEPTH / 2;
        let wanted = if streams_left || streams_output {
            least
        } else if threads > 1 {
            (self.batch * rows / (4 * threads)).max(least)
        } else {
            ROWS
        };
        [wanted.min(ROWS).next_multiple_of(ROW_GROUP), COLUMNS]
    }

    /// The rows and columns of a task that packs what it needs of the right factor.
    fn packing_block(&self, threads: usize) -> [usize; 2] {
        let [rows, depth, columns] = self.size();
        let least = TASK_WORK.div_ceil(rows * depth);
        let wanted =
            if threads > 1 { (self.batch * columns / (2 * threads)).max(least) } else { COLUMNS };
        [ROWS, wanted.min(COLUMNS).next_multiple_of(tile::WIDEST)]
    }
}

/// Multiplies on one thread, inside a task of a larger kernel.
pub(crate) struct Solo<'a> {
    pub thread: usize,
    arch: Arch,
    scratch: &'a mut Scratch,
}

impl Solo<'_> {
    pub fn run(&mut self, gemm: &Gemm, output: &mut [f32]) {
        assert!(gemm.is_sound(output.len()), "a product does not fit its buffers");
        let [rows, _, columns] = gemm.size();
        let panels = Panels::new(self.arch, columns);
        let stride = panels.stride_in_place(&gemm.right.grid, rows);
        let right = stride.map_or(Right::Unpacked, |stride| Right::InPlace { stride });
        let (arch, block, output) = (self.arch, [ROWS, COLUMNS], Disjoint::new(output));
        let job = Job { gemm, arch, panels, right, block, output };
        for task in 0..job.tasks() {
            // SAFETY: the product is sound, and this thread alone runs its tasks.
            unsafe { job.run(task, self.scratch) };
        }
    }
}

/// The memory that products need.
pub(crate) struct Multiplier {
    packed: Aligned,
    /// One for each thread.
    scratch: Vec<Mutex<Scratch>>,
}

impl Multiplier {
    pub fn new(processor: &Processor) -> Result<Self> {
        let scratch = (0..processor.pool.threads()).map(|_| Scratch::new().map(Mutex::new));
        Ok(Self { packed: Aligned::default(), scratch: scratch.collect::<Result<_>>()? })
    }

    /// Runs `work` for each task, with a way to multiply on the thread that it finds itself on.
    pub fn for_each(
        &self,
        processor: &Processor,
        tasks: usize,
        work: &(dyn Fn(usize, Solo) + Sync),
    ) {
        processor.pool.run(tasks, &|task, thread| {
            let scratch = &mut self.scratch[thread].lock().unwrap_or_else(PoisonError::into_inner);
            work(task, Solo { thread, arch: processor.arch, scratch });
        });
    }

    pub fn run(&mut self, processor: &Processor, gemm: &Gemm, output: &mut [f32]) -> Result<()> {
        assert!(gemm.is_sound(output.len()), "a product does not fit its buffers");
        let ([rows, depth, columns], threads) = (gemm.size(), processor.pool.threads());
        let panels = Panels::new(processor.arch, columns);
        let packed_len = gemm.batch * depth * panels.padded_columns();

        let (right, block) = if let Some(stride) = panels.stride_in_place(&gemm.right.grid, rows) {
            (Right::InPlace { stride }, gemm.block(threads))
        } else if rows > FEW_ROWS && packed_len <= MOST_PACKED {
            let packed = self.packed.at_least(packed_len)?;
            panels.pack_whole(processor, &gemm.right, packed);
            (Right::Packed(packed), gemm.block(threads))
        } else {
            (Right::Unpacked, gemm.packing_block(threads))
        };
        let output = Disjoint::new(output);
        let job = Job { gemm, arch: processor.arch, panels, right, block, output };
        processor.pool.run(job.tasks(), &|task, thread| {
            let mut scratch = self.scratch[thread].lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: the product is sound, and the pool runs each task once.
            unsafe { job.run(task, &mut scratch) };
        });
        Ok(())
    }
}
