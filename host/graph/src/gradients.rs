//! Reverse-mode differentiation of a tape.

use std::collections::HashMap;

use trainer_core::DType;
use trainer_core::op::Binary;

use crate::autodiff::Rule;
use crate::tape::{Source, Tape, Value};
use crate::{Axis, Kernel, View};

/// The gradient of each value, if the seeds reach it.
pub(crate) struct Gradients {
    sums: Vec<Option<Value>>,
    /// The gradients of a value's slices, which are not yet in its sum. Each is placed in a buffer
    /// of zeros.
    pieces: HashMap<Value, Vec<(View, Value)>>,
}

impl Gradients {
    /// Extends the tape by one backward pass from `seeds`: values, each with its gradient.
    ///
    /// The gradient of every input is written down; the schedule leaves out those nobody reads.
    pub fn new(tape: &mut Tape, seeds: &[(Value, Value)]) -> Self {
        let end = seeds.iter().map(|(value, _)| value.0 + 1).max().unwrap_or(0);
        let mut gradients = Self { sums: vec![None; end], pieces: HashMap::new() };
        for &(value, gradient) in seeds {
            gradients.accumulate(tape, value, gradient);
        }
        for output in (0..end).rev().map(Value) {
            gradients.gather_pieces(tape, output);
            let Some(gradient) = gradients.of(output) else { continue };
            let entry = tape[output].clone();
            let parts = match entry.source {
                Source::Kernel(kernel) => {
                    Rule { tape, output, gradient }.kernel(kernel, &entry.inputs)
                }
                Source::Composite(nth) => {
                    let parts = tape.shortcuts[nth].clone()(tape, gradient);
                    entry.inputs[1..].iter().copied().zip(parts).collect()
                }
                _ => continue,
            };
            for (input, part) in parts {
                gradients.accumulate(tape, input, part);
            }
        }
        gradients
    }

    pub fn of(&self, value: Value) -> Option<Value> {
        self.sums.get(value.0).copied().flatten()
    }

    fn accumulate(&mut self, tape: &mut Tape, value: Value, part: Value) {
        if !tape.is_differentiable(value) {
            return;
        }
        let zero = tape.scalar(DType::Float32, 0.0);
        match &tape[part].source {
            Source::Kernel(Kernel::Place(view)) if tape[part].inputs[1] == zero => {
                self.pieces.entry(value).or_default().push((view.clone(), part));
            }
            _ => self.add(tape, value, part),
        }
    }

    fn add(&mut self, tape: &mut Tape, value: Value, part: Value) {
        let sum = self.of(value).map_or(part, |sum| tape.binary(Binary::Add, sum, part));
        self.sums[value.0] = Some(sum);
    }

    /// Slices that cover a value side by side have their gradients joined. Adding them would cost
    /// a pass over the whole value for each.
    fn gather_pieces(&mut self, tape: &mut Tape, value: Value) {
        let Some(mut pieces) = self.pieces.remove(&value) else { return };
        pieces.sort_by_key(|(view, _)| view.offset());
        let rows = match *pieces[0].0.axes() {
            [outer, _] => outer.count,
            [only] if only.stride > 1 => only.count,
            _ => 1,
        };
        let (width, mut next) = (tape[value].count / rows, 0);
        let are_side_by_side = pieces.iter().all(|(view, _)| {
            let (start, columns) = (next, view.count() / rows);
            next += columns;
            *view == View::new(start, [Axis::new(rows, width), Axis::new(columns, 1)])
        });
        if are_side_by_side && next * rows == tape[value].count {
            let parts: Vec<_> = pieces.iter().map(|&(_, placed)| tape[placed].inputs[0]).collect();
            let joined = tape.concat(&parts, rows);
            return self.add(tape, value, joined);
        }
        for (_, placed) in pieces {
            // Placed anew, so that no more than one waits at full size.
            let placed = tape.repeat(placed);
            self.add(tape, value, placed);
        }
    }
}
