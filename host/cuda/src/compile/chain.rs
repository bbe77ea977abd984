//! Launches the kernel of a chain. How a line is shared among threads follows from its shape alone.

use trainer_graph::{Chain, ElementType, Lines, View};

use super::Compiler;
use crate::chain_source::{has_lanes, source, streams};
use crate::modules::KernelName;
use crate::operation::{BLOCK, Launch, WARP};
use crate::slice::LANES;
use crate::slice::Typed;

/// The steps that one thread folds in a pass. A longer line takes further passes.
const STEPS: usize = 32;

/// A `Walk` of chain.cu.
fn walk(view: &View) -> Vec<i32> {
    let axes = view.axes().iter().rev();
    let sizes =
        axes.clone().map(|axis| axis.count as i32).chain(axes.map(|axis| axis.stride as i32));
    [view.offset() as i32].into_iter().chain(sizes).collect()
}

/// A `Folding` of chain.cu, the parts of a line, and the threads that have work.
fn folding(Lines { outer, length, inner }: Lines, lanes: usize) -> ([u32; 6], usize, usize) {
    let (columns, steps) = if inner == 1 { (1, length / lanes) } else { (inner / lanes, length) };
    // A warp is to read whole cache lines.
    let most = if inner == 1 { WARP } else { BLOCK / columns.next_power_of_two().min(WARP) };
    let team = most.min(steps.div_ceil(if inner == 1 { 1 } else { 4 }).next_power_of_two());
    let parts = steps.div_ceil(team * STEPS);
    (
        [outer, length, inner, parts, team * STEPS, team].map(|it| it as u32),
        parts,
        outer * parts * columns * team,
    )
}

impl Compiler<'_> {
    pub(super) fn chain(&mut self, chain: &Chain, from: &[Typed], to: &[Typed]) {
        let (has_lanes, (stored, folded)) = (has_lanes(chain), to.split_at(chain.stores.len()));
        let kernel = KernelName::Generated {
            source: source(chain, from, to),
            has_lanes,
            folds: !folded.is_empty(),
        };
        let (lanes, mut parts) = (if has_lanes { LANES } else { 1 }, 1);
        let launch = match chain.lines {
            None => Launch::over(kernel, chain.count / lanes).count(chain.count),
            Some(lines) => {
                let (argument, count, threads) = folding(lines, lanes);
                parts = count;
                Launch::over(kernel, threads).value(argument)
            }
        };
        let loads = chain.loads.iter().zip(from);
        let launch =
            loads.fold(launch.reads(self.target.fixtures.key()), |launch, (view, input)| {
                launch.reads(input.part(0, view.distinct()).at).values(&walk(view))
            });
        let launch = streams(chain).fold(launch, |launch, (_, stream)| launch.value(stream));
        let mut partial = |it: &Typed| {
            if parts == 1 { *it } else { self.scratch_of(ElementType::Float32, it.count() * parts) }
        };
        let partial = Vec::from_iter(folded.iter().map(&mut partial));
        self.launch(launch.on(stored, &[]).on(&partial, &[]));
        if let Some(lines) = chain.lines.filter(|_| parts > 1) {
            for ((&(fold, _), &from), &to) in chain.folds.iter().zip(&partial).zip(folded) {
                self.chain(&Chain::fold(fold, Lines { length: parts, ..lines }), &[from], &[to]);
            }
        }
    }

    pub(super) fn copy(&mut self, view: View, from: Typed, to: Typed) {
        self.chain(&Chain::copy(view), &[from], &[to]);
    }
}
