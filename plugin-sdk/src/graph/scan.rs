//! Recurrences, unrolled into the graph.

use super::Value;
use crate::Result;

/// Which end of a sequence a [`scan`] starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the first time step to the last.
    Forward,
    /// From the last time step to the first.
    Backward,
}

/// Runs `step` on each element of `sequence` along `axis`, carrying a state from one to the next.
/// Gives the last state, and the steps' outputs stacked along `axis` in the sequence's order.
///
/// ```
/// use trainer_sdk::graph::{Direction, scan};
/// use trainer_sdk::prelude::*;
///
/// # fn main() -> Result<()> {
/// let graph = Graph::new(Mode::Train, vec![("input".into(), TensorType::float([4, 20, 8]))]);
/// let start = graph.full(&[4, 16], 0.0)?;
/// let (last, all) = scan(graph.input("input")?, 1, Direction::Forward, start, |state, x| {
///     let state = (nn::linear(x, "in", 16)? + nn::linear(state, "hidden", 16))?.tanh()?;
///     Ok((state, state))
/// })?;
/// assert_eq!((last.shape(), all.shape()), (vec![4, 16], vec![4, 20, 16]));
/// assert_eq!(graph.finish().variables().count(), 4);
/// # Ok(())
/// # }
/// ```
pub fn scan<'g, State>(
    sequence: Value<'g>,
    axis: isize,
    direction: Direction,
    mut state: State,
    mut step: impl FnMut(State, Value<'g>) -> Result<(State, Value<'g>)>,
) -> Result<(State, Value<'g>)> {
    let (mut places, mut outputs) = (sequence.unbind(axis)?, Vec::new());
    if direction == Direction::Backward {
        places.reverse();
    }
    for place in places {
        let (next, output) = step(state, place)?;
        state = next;
        outputs.push(output);
    }
    if direction == Direction::Backward {
        outputs.reverse();
    }
    Ok((state, sequence.graph.stack(&outputs, axis)?))
}
