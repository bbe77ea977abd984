//! Reductions, softmax and layer norm. How a line is shared among threads follows from its shape alone.

use trainer_core::Result;
use trainer_graph::{Fold, Lines, Rows};

use super::{Compiler, launch};
use crate::modules::Family;
use crate::operation::{Call, WARP};
use crate::slice::Slice;

/// The numbers that one thread folds in a pass. A longer line takes further passes.
const STRETCH: usize = 128;

fn argument(Lines { outer, length, inner }: Lines) -> [u32; 3] {
    [outer, length, inner].map(|size| size as u32)
}

fn rows_argument(rows: Rows) -> [u32; 3] {
    [rows.count as u32, rows.width as u32, rows.epsilon().to_bits()]
}

/// A warp reads a contiguous line in whole cache lines, if it is long enough to share.
fn lanes(lines: Lines) -> usize {
    if lines.inner == 1 && lines.length >= WARP { WARP } else { 1 }
}

impl Compiler<'_> {
    pub(super) fn reduce(
        &mut self,
        to: Slice,
        from: Slice,
        fold: Fold,
        lines: Lines,
    ) -> Result<()> {
        let (lanes, stretch) = (lanes(lines), lanes(lines) * STRETCH);
        let parts = lines.length.div_ceil(stretch);
        let partial =
            if parts == 1 { to } else { self.scratch(lines.count() * parts * size_of::<f32>()) };
        let name = if lanes == 1 { "fold_by_thread" } else { "fold_by_warp" };
        let kind: u32 = match fold {
            Fold::Sum => 0,
            Fold::Max => 1,
            Fold::Min => 2,
        };
        let launch = launch(Family::Reduce, name, lines.count() * parts * lanes, partial, &[from]);
        self.push(Call::Launch(
            launch.value(argument(lines)).value(kind).count(parts).count(stretch),
        ))?;
        if parts == 1 {
            Ok(())
        } else {
            self.reduce(to, partial, fold, Lines { length: parts, ..lines })
        }
    }

    pub(super) fn argmax(&mut self, to: Slice, from: Slice, lines: Lines) -> Result<()> {
        let launch = launch(Family::Reduce, "argmax", lines.count(), to, &[from]);
        self.push(Call::Launch(launch.value(argument(lines))))
    }

    pub(super) fn softmax(
        &mut self,
        to: Slice,
        from: Slice,
        log: bool,
        lines: Lines,
    ) -> Result<()> {
        let name = if lanes(lines) == 1 { "softmax_by_thread" } else { "softmax_by_warp" };
        let launch = launch(Family::Reduce, name, lines.count() * lanes(lines), to, &[from]);
        self.push(Call::Launch(launch.value(argument(lines)).value(u32::from(log))))
    }

    pub(super) fn layer_norm(
        &mut self,
        name: &str,
        to: Slice,
        from: &[Slice],
        rows: Rows,
    ) -> Result<()> {
        let launch = launch(Family::Reduce, name, rows.count * WARP, to, from);
        self.push(Call::Launch(launch.value(rows_argument(rows))))
    }

    pub(super) fn layer_norm_weight_gradient(
        &mut self,
        to: Slice,
        from: &[Slice],
        rows: Rows,
    ) -> Result<()> {
        let (name, threads) = ("layer_norm_weight_gradient", rows.groups() * WARP);
        let launch = launch(Family::Reduce, name, threads, to, from);
        self.push(Call::Launch(launch.value(rows_argument(rows)).count(Rows::GROUP)))
    }
}
