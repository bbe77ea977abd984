//! How a matmul's result is cut into tasks. None of it changes a bit.

use super::tile::{ROW_GROUP, WIDEST};
use super::{COLUMNS, DEPTH, Gemm, ROWS, STAGED_ROWS};

/// The multiply-adds that are worth a task of their own.
const TASK_WORK: usize = 1 << 18;
/// A right factor of this size stays near the cores.
const CACHED: usize = 1 << 18;
/// A larger one is never packed whole.
const MOST_PACKED: usize = 1 << 22;
/// With no more rows than this, the right factor is read too seldom to pack it ahead.
const FEW_ROWS: usize = 2 * ROW_GROUP;
/// A packed block of this many columns stays in the second-level cache.
const STRIP: usize = 384;
/// A task of more rows would gain little, and take long.
const TALLEST: usize = 2048;
/// Fetching an element of a factor, and packing it, takes about as long as this many multiply-adds.
const FETCH: usize = 8;
const PACK: usize = 20;

pub(super) struct Blocking<'a> {
    pub gemm: &'a Gemm<'a>,
    /// Of its batch, in all the parts of its depth.
    pub matrices: usize,
    pub threads: usize,
    /// A task's height is a multiple of it.
    pub tile_rows: usize,
    /// Whether the result is bfloat16.
    pub is_narrow: bool,
}

impl Blocking<'_> {
    /// Whether to pack the right factor, of `len` floats, once for all tasks.
    pub fn shares_right(&self, len: usize) -> bool {
        let ([rows, _, columns], right) = (self.gemm.size(), self.gemm.right.grid);
        // Tasks that are low, or must gather it element by element, would pack it too often.
        let is_dear =
            self.gemm.is_staged() || !(right.rows.is_contiguous() || right.columns.is_contiguous());
        match rows {
            _ if rows <= FEW_ROWS => false,
            ..=ROWS => len <= CACHED && columns < self.threads * WIDEST,
            _ => len <= if is_dear { MOST_PACKED } else { CACHED },
        }
    }

    /// The rows and columns of a task, if the tasks need not pack the right factor themselves.
    pub fn block(&self) -> [usize; 2] {
        let Self { matrices, threads, tile_rows, .. } = *self;
        let [rows, depth, columns] = self.gemm.size();
        let (across, width) = (matrices * columns.div_ceil(COLUMNS), columns.min(COLUMNS));
        // A task that streams a large matrix follows few rows of it at once, for the prefetcher.
        let streams_left =
            self.gemm.left.grid.columns.is_contiguous() && width <= 32 && depth > DEPTH;
        // Long rows fall in few sets of the cache, so fewer stay there.
        let has_long_rows = self.gemm.left.grid.rows.step().unsigned_abs() > DEPTH;
        let most = match streams_left || depth <= 64 {
            true => ROW_GROUP,
            false if has_long_rows && depth * columns <= CACHED => 2 * ROW_GROUP,
            false => 8 * ROW_GROUP,
        };
        let for_threads = if threads > 1 { (2 * threads).div_ceil(across) } else { 1 };
        let down = rows.div_ceil(most).next_multiple_of(for_threads);
        let least = TASK_WORK.div_ceil(depth * width);
        [
            rows.div_ceil(down)
                .max(least)
                .next_multiple_of(tile_rows)
                .min(ROWS / tile_rows * tile_rows),
            COLUMNS,
        ]
    }

    /// The rows and columns of a task that packs what it needs of the right factor: those with
    /// which the threads should be done soonest. `panel` is a panel's width.
    pub fn packing_block(&self, panel: usize) -> [usize; 2] {
        let Self { matrices, threads, tile_rows, .. } = *self;
        let [rows, depth, columns] = self.gemm.size();
        let tallest = match (self.gemm.is_staged(), self.is_narrow) {
            (true, _) => ROWS / tile_rows * tile_rows,
            (_, true) => STAGED_ROWS,
            _ => TALLEST,
        };
        let widest = if rows > FEW_ROWS { STRIP } else { COLUMNS };
        let left = if self.gemm.is_left_transposed() { PACK } else { FETCH };
        let time = |&[height, width]: &[usize; 2]| {
            let tasks = matrices * rows.div_ceil(height) * columns.div_ceil(width);
            let each = depth * (height * width + left * height + PACK * width) + TASK_WORK / 8;
            // Threads are not equally fast, so one ends up waiting for part of a task.
            each * (8 * tasks.div_ceil(threads) + 1)
        };
        let blocks = (columns.div_ceil(widest)..).take(2 * threads).flat_map(|across| {
            (1..=4).map(move |rounds| {
                let down =
                    (rounds * threads).div_ceil(matrices * across).max(rows.div_ceil(tallest));
                let height = rows.div_ceil(down).next_multiple_of(tile_rows);
                [height, columns.div_ceil(across).next_multiple_of(panel)]
            })
        });
        blocks.min_by_key(time).expect("there is a thread")
    }
}
