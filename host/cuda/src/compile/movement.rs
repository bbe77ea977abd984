//! Copies along views, and reading by index.

use trainer_core::MAX_AXES;
use trainer_graph::{Axis, Lines, Lookup, View};

use super::Compiler;
use crate::modules::Family;
use crate::operation::{Call, Launch};
use crate::slice::Typed;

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

/// How many elements make 128 bits, if these buffers can be moved in such units, given that all
/// of `counts` must be whole units. Otherwise 1.
fn widest(buffers: [Typed; 2], mut counts: impl Iterator<Item = usize>) -> usize {
    let unit = 16 / buffers[0].element.bytes();
    let fits = buffers.iter().all(|it| it.at.has_lanes())
        && counts.all(|count| count.is_multiple_of(unit));
    if fits { unit } else { 1 }
}

impl Compiler<'_> {
    /// Does nothing if the two are one.
    pub(super) fn move_whole(&mut self, from: Typed, to: Typed) {
        self.calls.extend((from != to).then_some(Call::Copy { to: to.at, from: from.at }));
    }

    /// Writes all of `from` into a view of `to`, which may be bfloat16 where that is float32.
    pub(super) fn write_view(&mut self, view: &View, from: Typed, to: Typed) {
        let (&last, outer) = view.axes().split_last().expect("a view has a dimension");
        let starts =
            outer.iter().map(|axis| axis.stride.unsigned_abs()).chain([view.offset(), last.count]);
        let unit = if last.stride == 1 && from.element == to.element {
            widest([from, to], starts)
        } else {
            1
        };
        let outer = outer.iter().map(|&axis| Axis { stride: axis.stride / unit as isize, ..axis });
        let view = View::new(
            view.offset() / unit,
            outer.chain([Axis { count: last.count / unit, ..last }]),
        );
        let name = match from.element == to.element {
            true => format!("write_view_{}", unit * to.element.bytes()),
            false => "write_view_rounded".into(),
        };
        let launch = Launch::over(Family::Movement.kernel(&name), view.count())
            .on(&[to.part(0, from.count())], &[from]);
        self.launch(launch.value(view_argument(&view)).count(view.count()));
    }

    pub(super) fn place(&mut self, view: &View, from: &[Typed], to: Typed) {
        if from[0].count() < to.count() {
            self.copy(View::new(0, [Axis::new(to.count(), 0)]), from[1], to);
        }
        self.write_view(view, from[0], to);
    }

    pub(super) fn concat(&mut self, rows: usize, from: &[Typed], to: Typed) {
        from.iter().fold(0, |start, &part| {
            let columns = part.count() / rows;
            self.write_view(
                &View::new(start, [Axis::new(rows, to.count() / rows), Axis::new(columns, 1)]),
                part,
                to,
            );
            start + columns
        });
    }

    pub(super) fn gather(&mut self, to: Typed, from: &[Typed], mut lookup: Lookup) {
        let unit =
            if lookup.shared { widest([to, from[0]], [lookup.lines.inner].into_iter()) } else { 1 };
        lookup.lines.inner /= unit;
        let kernel = Family::Lookup.kernel(&format!("gather_{}", unit * to.element.bytes()));
        let values = from[0].part(0, from[0].count().min(to.count()));
        let launch = Launch::over(kernel, to.count() / unit).on(&[to], &[values, from[1]]);
        self.launch(launch.value(lookup_argument(lookup)).writes(self.target.fixtures.bad_index()));
    }

    pub(super) fn scatter_add(&mut self, to: Typed, from: &[Typed], lookup: Lookup) {
        let lines = lookup.lines.count();
        let parts = (THREADS_WANTED / lines).clamp(1, lookup.lines.length.min(lookup.picks).max(1));
        let launch = Launch::over(Family::Lookup.kernel("scatter_add"), lines * parts);
        let launch = launch.updates(to.at.at_most(from[0].at.bytes)).on(&[], from);
        self.launch(
            launch
                .value(lookup_argument(lookup))
                .writes(self.target.fixtures.bad_index())
                .count(parts),
        );
    }
}
