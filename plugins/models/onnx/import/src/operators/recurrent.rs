//! Recurrent layers, unrolled.

use trainer_sdk::graph::{Direction, scan};
use trainer_sdk::prelude::*;

use super::Rule::Many;
use super::{MAX_PARTS, Operator, live};
use crate::call::{Call, Item, check_limit};

pub const OPERATORS: &[Operator] = &[
    ("RNN", "activations direction hidden_size layout", Many(|it| unroll(it, Cell::Plain))),
    (
        "GRU",
        "activations direction hidden_size layout linear_before_reset",
        Many(|it| unroll(it, Cell::Gru)),
    ),
    (
        "LSTM",
        "activations direction hidden_size input_forget layout",
        Many(|it| unroll(it, Cell::Lstm)),
    ),
];

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Plain,
    Gru,
    Lstm,
}

/// The hidden state, and the cell state, which only an LSTM changes.
type State<'g> = [Value<'g>; 2];

/// A layer in one direction.
struct Pass<'a, 'g> {
    call: &'a Call<'g>,
    cell: Cell,
    /// Its place along the first axis of the weights.
    nth: usize,
    hidden: usize,
    /// The weight and the bias that the state goes through.
    weight: Value<'g>,
    bias: Option<Value<'g>>,
    peepholes: Option<Value<'g>>,
}

fn unroll<'g>(call: &Call<'g>, cell: Cell) -> Result<Vec<Item<'g>>> {
    ensure!(!call.flag("input_forget")?, "`input_forget` is not supported");
    let directions = match call.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[Direction::Forward][..],
        "reverse" => &[Direction::Backward],
        _ => &[Direction::Forward, Direction::Backward],
    };
    let mut outputs = [const { Vec::new() }; 3];
    for (nth, &direction) in directions.iter().enumerate() {
        let ([state, cell_state], all) = Pass::new(call, cell, nth)?.run(direction)?;
        outputs.iter_mut().zip([all, state, cell_state]).for_each(|(list, part)| list.push(part));
    }
    let batch_first = isize::from(call.flag("layout")?);
    let stacked = outputs
        .iter()
        .zip([1, 0, 0])
        .map(|(parts, axis)| call.graph.stack(parts, axis + batch_first));
    live(stacked.collect::<Result<Vec<_>>>()?)
}

impl<'a, 'g> Pass<'a, 'g> {
    fn new(call: &'a Call<'g>, cell: Cell, nth: usize) -> Result<Self> {
        let own = |input| call.optional(input)?.map(|all| all.at(0, nth)).transpose();
        let weight = call.input(2)?.at(0, nth)?;
        let (hidden, bias, peepholes) = (weight.size(1)?, own(3)?, own(7)?);
        let pass = Self { call, cell, nth, hidden, weight, bias, peepholes };
        let usual: &[&str] = match cell {
            Cell::Plain if pass.uses_relu() => &["Relu"],
            Cell::Plain => &["Tanh"],
            Cell::Gru => &["Sigmoid", "Tanh"],
            Cell::Lstm => &["Sigmoid", "Tanh", "Tanh"],
        };
        let given = call.texts("activations")?.unwrap_or_default();
        let is_usual = given.iter().zip(usual.iter().cycle()).all(|(given, usual)| given == usual);
        ensure!(is_usual, "activations {given:?} are not supported");
        Ok(pass)
    }

    fn uses_relu(&self) -> bool {
        matches!(self.call.texts("activations"), Ok(Some([first, ..])) if first == "Relu")
    }

    /// The last state, and the outputs of all steps.
    fn run(mut self, direction: Direction) -> Result<(State<'g>, Value<'g>)> {
        let (call, time) = (self.call, isize::from(self.call.flag("layout")?));
        let (x, gates) = (call.input(0)?, self.weight.size(0)?);
        let (steps, batch) = (check_limit(x.size(time)?, MAX_PARTS, "steps")?, x.size(1 - time)?);
        let [first, second] = [0..gates, gates..2 * gates]
            .map(|half| self.bias.map(|both| both.slice(0, half)).transpose());
        self.bias = second?;
        // One matmul covers the inputs of all steps.
        let inputs = x.linear(call.input(1)?.at(0, self.nth)?, first?)?;
        let start = |input| match call.optional(input)? {
            Some(all) => all.at(time, self.nth),
            None => call.graph.full(&[batch, self.hidden], 0.0),
        };

        let (lengths, mut places) = (call.optional(4)?, 0..steps as i64);
        scan(inputs, time, direction, [start(5)?, start(6)?], |old, input| {
            let new = self.step(old, input)?;
            let place =
                if direction == Direction::Forward { places.next() } else { places.next_back() };
            let Some((lengths, place)) = lengths.zip(place) else { return Ok((new, new[0])) };
            let inside = lengths.gt(place)?.unsqueeze(1)?;
            let state = [inside.select(new[0], old[0])?, inside.select(new[1], old[1])?];
            Ok((state, inside.select(new[0], 0)?))
        })
    }

    fn gate(&self, all: Value<'g>, axis: isize, nth: usize) -> Result<Value<'g>> {
        let start = nth * self.hidden;
        all.slice(axis, start..start.saturating_add(self.hidden))
    }

    fn step(&self, [state, cell_state]: State<'g>, input: Value<'g>) -> Result<State<'g>> {
        let recurrent = state.linear(self.weight, self.bias)?;
        let sum = (input + recurrent)?;
        let gate = |nth| self.gate(sum, 1, nth);
        match self.cell {
            Cell::Plain => {
                Ok([if self.uses_relu() { sum.relu()? } else { sum.tanh()? }, cell_state])
            }
            Cell::Gru => {
                let (kept, reset) = (gate(0)?.sigmoid()?, gate(1)?.sigmoid()?);
                let recurrent = if self.call.flag("linear_before_reset")? {
                    reset * self.gate(recurrent, 1, 2)
                } else {
                    self.gate((reset * state)?.linear(self.weight, self.bias)?, 1, 2)
                };
                let candidate = (self.gate(input, 1, 2)? + recurrent)?.tanh()?;
                Ok([(candidate + kept * (state - candidate))?, cell_state])
            }
            Cell::Lstm => {
                let sigmoid_gate = |nth, cell_state: Value<'g>| match self.peepholes {
                    Some(all) => (gate(nth)? + cell_state * self.gate(all, 0, nth))?.sigmoid(),
                    None => gate(nth)?.sigmoid(),
                };
                let added = sigmoid_gate(0, cell_state)? * gate(3)?.tanh();
                let cell_state = ((sigmoid_gate(2, cell_state)? * cell_state)? + added)?;
                Ok([(sigmoid_gate(1, cell_state)? * cell_state.tanh())?, cell_state])
            }
        }
    }
}
