//! Runs a chain a block at a time, so that what passes between its links stays in the first-level
//! cache. The order of a fold follows from the length and the stride of its lines alone.

mod program;

use std::ops::Range;

use trainer_core::{Key, Result};
use trainer_graph::{Chain, Instruction, Lines};

pub(super) use self::program::Program;
use self::program::{BLOCK, Pass};
use super::{Workspace, reduce};
use crate::aligned::LINE;
use crate::dispatcher::{Disjoint, Dispatcher, TASK, vectorised};
use crate::memory::Memory;

/// The blocks that are folded into one partial result.
const STRETCH: usize = 64;

/// How rows are cut into blocks: several whole ones to a block, or each in even pieces. What repeats
/// from row to row then lies alike in every block.
#[derive(Clone, Copy)]
struct Tiling {
    width: usize,
    /// In a block.
    rows: usize,
    columns: usize,
    /// In a row.
    pieces: usize,
}

impl Tiling {
    fn new(width: usize) -> Self {
        let columns = width.div_ceil(width.div_ceil(BLOCK)).next_multiple_of(LINE).min(width);
        Self { width, rows: (BLOCK / width).max(1), columns, pieces: width.div_ceil(columns) }
    }

    fn piece(self, nth: usize) -> Range<usize> {
        nth * self.columns..self.width.min((nth + 1) * self.columns)
    }

    /// The blocks of `count` elements.
    fn blocks(self, count: usize) -> usize {
        count.div_ceil(self.rows * self.width) * self.pieces
    }

    #[inline(always)]
    fn block(self, nth: usize, count: usize) -> Range<usize> {
        let (first, piece) =
            (nth / self.pieces * self.rows * self.width, self.piece(nth % self.pieces));
        first + piece.start..count.min(first + (self.rows - 1) * self.width + piece.end)
    }
}

/// How a chain's work is cut into units, each of which one thread does.
#[derive(Clone, Copy)]
enum Units {
    /// A block each. Any lines are its rows.
    Blocks(Tiling),
    /// A stretch of one long, contiguous line each.
    Along { tiling: Tiling, parts: usize },
    /// A stretch of blocks, each below the last.
    Down { tiling: Tiling, length: usize, parts: usize },
}

impl Units {
    fn new(chain: &Chain) -> Self {
        match chain.lines {
            None => {
                let repeated = chain.loads.iter().find(|view| view.axes().len() > 1);
                Self::Blocks(Tiling::new(repeated.map_or(BLOCK, |view| view.innermost().count)))
            }
            Some(Lines { length: length @ ..=BLOCK, inner: 1, .. }) => {
                Self::Blocks(Tiling::new(length))
            }
            Some(Lines { length, inner: 1, .. }) => {
                let tiling = Tiling::new(length);
                Self::Along { tiling, parts: tiling.pieces.div_ceil(STRETCH) }
            }
            Some(Lines { length, inner, .. }) => {
                let tiling = Tiling::new(inner);
                Self::Down { tiling, length, parts: length.div_ceil(STRETCH * tiling.rows) }
            }
        }
    }

    /// The partial results of each line.
    fn parts(self) -> usize {
        match self {
            Self::Blocks(_) => 1,
            Self::Along { parts, .. } | Self::Down { parts, .. } => parts,
        }
    }

    fn count(self, chain: &Chain) -> usize {
        match self {
            Self::Blocks(tiling) => tiling.blocks(chain.count),
            Self::Along { tiling, parts } => chain.count / tiling.width * parts,
            Self::Down { tiling, length, parts } => {
                chain.count / tiling.width / length * parts * tiling.pieces
            }
        }
    }

    /// `results` gives a range of one fold's `[outer, parts, inner]`.
    ///
    /// # Safety
    ///
    /// No other thread may run this unit.
    #[inline(always)]
    unsafe fn run<'r>(
        self,
        unit: usize,
        chain: &Chain,
        pass: &mut Pass,
        results: impl Fn(usize, Range<usize>) -> &'r mut [f32],
    ) {
        // The blocks to go through: `count` of them, each `step` after the last, up to `end`.
        let (first, step, end) = match self {
            Self::Blocks(tiling) => {
                let block = tiling.block(unit, chain.count);
                (block.clone(), block.len(), block.end)
            }
            Self::Along { tiling, parts } => {
                let (line, piece) =
                    (unit / parts * tiling.width, tiling.piece(unit % parts * STRETCH));
                let end = tiling.width.min(piece.start + STRETCH * tiling.columns);
                (line + piece.start..line + piece.end, tiling.columns, line + end)
            }
            Self::Down { tiling: tiling @ Tiling { width, rows, pieces, .. }, length, parts } => {
                let (outer, top) = (unit / pieces / parts, unit / pieces % parts * STRETCH * rows);
                let [start, end] = [top, length.min(top + STRETCH * rows)]
                    .map(|row| (outer * length + row) * width);
                let piece = tiling.piece(unit % pieces);
                (
                    start + piece.start..end.min(start + (rows - 1) * width + piece.end),
                    rows * width,
                    end,
                )
            }
        };
        for start in (first.start..end).step_by(step) {
            // SAFETY: no two units have an element in common.
            unsafe {
                pass.run(start..end.min(start + first.len()), start + step, start == first.start)
            };
        }
        for (nth, &(fold, _)) in chain.folds.iter().enumerate() {
            let folded = pass.folded(nth, first.len());
            match self {
                Self::Blocks(Tiling { width, .. }) => {
                    let lines = results(nth, first.start / width..first.end / width);
                    for (result, line) in lines.iter_mut().zip(folded.chunks_exact(width)) {
                        *result = reduce::fold_line(fold, line);
                    }
                }
                Self::Along { .. } => {
                    results(nth, unit..unit + 1)[0] = reduce::fold_line(fold, folded)
                }
                Self::Down { tiling, .. } => {
                    let (row, piece) =
                        (unit / tiling.pieces * tiling.width, tiling.piece(unit % tiling.pieces));
                    let (columns, (top, rest)) = (
                        results(nth, row + piece.start..row + piece.end),
                        folded.split_at(piece.len()),
                    );
                    columns.copy_from_slice(top);
                    for row in rest.chunks_exact(piece.len()) {
                        reduce::join(fold, columns, row);
                    }
                }
            }
        }
    }
}

pub(super) fn run(
    dispatcher: &Dispatcher,
    Workspace { shared, own, .. }: &mut Workspace,
    memory: &mut Memory,
    (instruction, chain): (&Instruction, &Chain),
    key: Key,
) -> Result<()> {
    let (reader, units) = (memory.split(&[]).0, Units::new(chain));
    let program = Program::new(instruction, chain, key, |buffer| reader.address(buffer));
    let (folded, parts, count) =
        (&instruction.outputs[chain.stores.len()..], units.parts(), units.count(chain));
    let each = chain.lines.map_or(0, |lines| lines.count() * parts);
    let partial = shared.at_least(if parts > 1 { folded.len() * each } else { 0 })?;
    let (shared_partial, units_a_task) =
        (Disjoint::new(partial), (TASK * count).div_ceil(chain.count));
    let results = |nth: usize, range: Range<usize>| {
        assert!(range.end <= each);
        let start = match parts {
            1 => reader.address(&folded[nth]).cast(),
            _ => shared_partial.as_ptr().wrapping_add(nth * each),
        };
        // SAFETY: a fold's results overlap no other buffer, and each unit has its own among them.
        unsafe { std::slice::from_raw_parts_mut(start.add(range.start), range.len()) }
    };
    dispatcher.with_scratch(
        count.div_ceil(units_a_task),
        (own, program.floats()),
        &|task, _, registers| {
            let mut pass = program.pass(registers);
            vectorised(
                dispatcher.arch,
                #[inline(always)]
                || {
                    for unit in task * units_a_task..count.min((task + 1) * units_a_task) {
                        // SAFETY: each task runs once, and has units of its own.
                        unsafe { units.run(unit, chain, &mut pass, results) };
                    }
                },
            );
        },
    )?;
    if let Some(lines) = chain.lines.filter(|_| parts > 1) {
        for (((fold, _), output), partial) in
            chain.folds.iter().zip(folded).zip(partial.chunks_exact(each))
        {
            reduce::finish(
                dispatcher,
                *fold,
                Lines { length: parts, ..lines },
                partial,
                memory.write(output),
            );
        }
    }
    Ok(())
}
