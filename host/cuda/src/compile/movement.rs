//! Copies along views, and reading by index.

use trainer_core::{DType, MAX_AXES, Result};
use trainer_graph::{Axis, Buffer, Lines, Lookup, View};

use super::Compiler;
use crate::modules::Family;
use crate::operation::{At, Operation, for_width};

/// Enough threads to fill a large GPU.
const THREADS_WANTED: usize = 1 << 17;

/// A `View` of movement.cu.
fn view_argument(view: &View) -> [i32; 2 + 2 * MAX_AXES] {
    const _: () = assert!(MAX_AXES == 8, "movement.cu has room for 8 axes");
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
    pub(super) fn along(&mut self, name: &str, to: At, from: At, view: &View) -> Result<()> {
        let launch = self.launch(Family::Movement, name, view.count(), to, &[from])?;
        self.push(Operation::Launch(launch.value(view_argument(view)).count(view.count())))
    }

    pub(super) fn read_view(&mut self, to: At, from: At, view: &View, dtype: DType) -> Result<()> {
        if *view == View::whole(view.count()) {
            return self.push(Operation::Copy { to, from, bytes: view.count() * dtype.bytes() });
        }
        self.along(&for_width("read_view", dtype), to, from, view)
    }

    /// Adds a bias to each of the output's rows.
    pub(super) fn add_bias(&mut self, to: At, bias: At, rows: usize, columns: usize) -> Result<()> {
        let launch = self.launch(Family::Movement, "add", rows * columns, to, &[bias])?;
        self.push(Operation::Launch(launch.count(columns).count(rows * columns)))
    }

    pub(super) fn place(&mut self, view: &View, inputs: &[Buffer], output: &Buffer) -> Result<()> {
        let to = self.at(output);
        if inputs[0].count < output.count {
            let everywhere = View::new(0, [Axis::new(output.count, 0)]);
            self.read_view(to, self.at(&inputs[1]), &everywhere, output.dtype)?;
        }
        self.along(&for_width("write_view", output.dtype), to, self.at(&inputs[0]), view)
    }

    pub(super) fn concat(&mut self, rows: usize, inputs: &[Buffer], output: &Buffer) -> Result<()> {
        let (name, mut start) = (for_width("write_view", output.dtype), 0);
        for input in inputs {
            let columns = input.count / rows;
            let view =
                View::new(start, [Axis::new(rows, output.count / rows), Axis::new(columns, 1)]);
            self.along(&name, self.at(output), self.at(input), &view)?;
            start += columns;
        }
        Ok(())
    }

    pub(super) fn gather(&mut self, output: &Buffer, from: &[At], lookup: Lookup) -> Result<()> {
        let name = for_width("gather", output.dtype);
        let launch = self.launch(Family::Lookup, &name, output.count, self.at(output), from)?;
        let launch = launch.value(lookup_argument(lookup)).pointer(At::Fixed(self.fixtures.stray));
        self.push(Operation::Launch(launch))
    }

    pub(super) fn scatter_add(
        &mut self,
        output: &Buffer,
        from: &[At],
        lookup: Lookup,
    ) -> Result<()> {
        let (to, lines) = (self.at(output), lookup.lines.count());
        let parts = (THREADS_WANTED / lines).clamp(1, lookup.lines.length.min(lookup.picks).max(1));
        self.push(Operation::Zero { at: to, bytes: output.bytes() })?;
        let launch = self.launch(Family::Lookup, "scatter_add", lines * parts, to, from)?;
        let launch = launch.value(lookup_argument(lookup)).pointer(At::Fixed(self.fixtures.stray));
        self.push(Operation::Launch(launch.count(parts)))
    }
}
