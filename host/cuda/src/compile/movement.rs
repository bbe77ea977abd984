//! Copies along views, and reading by index.

use trainer_core::{DType, MAX_AXES, Result};
use trainer_graph::{Axis, Buffer, Lines, Lookup, View};

use super::{Compiler, launch};
use crate::modules::Family;
use crate::operation::{Call, Launch, for_width};
use crate::slice::Slice;

/// Enough threads to fill a large GPU.
const THREADS_WANTED: usize = 1 << 17;

/// A `View` of movement.cu.
fn view_argument(view: &View) -> [i32; 2 + 2 * MAX_AXES] {
    const _: () = assert!(MAX_AXES == 8, "movement.cu has room for 8 dimensions");
    let mut words = [0; 2 + 2 * MAX_AXES];
    [words[0], words[1]] = [view.offset() as i32, view.axes().len() as i32];
    for (nth, axis) in view.axes().iter().rev().enumerate() {
        [words[2 + nth], words[2 + MAX_AXES + nth]] = [axis.count as i32, axis.stride as i32];
    }
    words
}

fn lookup_argument(lookup: Lookup) -> [u32; 5] {
    let Lookup { lines: Lines { outer, length, inner }, picks, shared } = lookup;
    [outer, length, inner, picks, shared.into()].map(|size| size as u32)
}

impl Compiler<'_> {
    /// For any kernel of movement.cu that takes a view.
    pub(super) fn along(&mut self, name: &str, to: Slice, from: Slice, view: &View) -> Result<()> {
        let launch = launch(Family::Movement, name, view.count(), to, &[from]);
        self.push(Call::Launch(launch.value(view_argument(view)).count(view.count())))
    }

    pub(super) fn read_view(
        &mut self,
        to: Slice,
        from: Slice,
        view: &View,
        dtype: DType,
    ) -> Result<()> {
        if *view == View::whole(view.count()) {
            return self.push(Call::Copy { to, from });
        }
        self.along(&for_width("read_view", dtype), to, from.at_most(to.bytes), view)
    }

    /// Adds a bias to each of the output's rows.
    pub(super) fn add_bias(
        &mut self,
        to: Slice,
        bias: Slice,
        rows: usize,
        columns: usize,
    ) -> Result<()> {
        let launch =
            Launch::over(Family::Movement.kernel("add"), rows * columns).updates(to).reads(bias);
        self.push(Call::Launch(launch.count(columns).count(rows * columns)))
    }

    pub(super) fn place(&mut self, view: &View, inputs: &[Buffer], output: &Buffer) -> Result<()> {
        let to = self.at(output);
        if inputs[0].count < output.count {
            let everywhere = View::new(0, [Axis::new(output.count, 0)]);
            self.read_view(to, self.at(&inputs[1]), &everywhere, output.dtype)?;
        }
        let from = self.at(&inputs[0]);
        self.along(&for_width("write_view", output.dtype), to.at_most(from.bytes), from, view)
    }

    pub(super) fn concat(&mut self, rows: usize, inputs: &[Buffer], output: &Buffer) -> Result<()> {
        let (name, mut start) = (for_width("write_view", output.dtype), 0);
        for input in inputs {
            let columns = input.count / rows;
            let view =
                View::new(start, [Axis::new(rows, output.count / rows), Axis::new(columns, 1)]);
            self.along(&name, self.at(output).at_most(input.bytes()), self.at(input), &view)?;
            start += columns;
        }
        Ok(())
    }

    pub(super) fn gather(&mut self, output: &Buffer, from: &[Slice], lookup: Lookup) -> Result<()> {
        let name = for_width("gather", output.dtype);
        let from = [from[0].at_most(output.bytes()), from[1]];
        let launch = launch(Family::Lookup, &name, output.count, self.at(output), &from);
        let launch = launch.value(lookup_argument(lookup)).writes(self.target.fixtures.bad_index());
        self.push(Call::Launch(launch))
    }

    pub(super) fn scatter_add(
        &mut self,
        output: &Buffer,
        from: &[Slice],
        lookup: Lookup,
    ) -> Result<()> {
        let (to, lines) = (self.at(output), lookup.lines.count());
        let parts = (THREADS_WANTED / lines).clamp(1, lookup.lines.length.min(lookup.picks).max(1));
        self.push(Call::Zero(to))?;
        let launch = Launch::over(Family::Lookup.kernel("scatter_add"), lines * parts);
        let launch = launch.updates(to.at_most(from[0].bytes)).reads(from[0]).reads(from[1]);
        let launch = launch.value(lookup_argument(lookup)).writes(self.target.fixtures.bad_index());
        self.push(Call::Launch(launch.count(parts)))
    }
}
