//! Recurrent layers, unrolled.

use trainer_sdk::graph::{Direction, scan};
use trainer_sdk::prelude::*;

use super::Rule::Many;
use super::{MOST_PARTS, Operator, live};
use crate::call::{Call, Item, few};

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

/// The hidden state, and the memory that only an LSTM changes.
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
    let ways = match call.choice("direction", &["forward", "reverse", "bidirectional"])? {
        "forward" => &[Direction::Forward][..],
        "reverse" => &[Direction::Backward],
        _ => &[Direction::Forward, Direction::Backward],
    };
    let mut outputs = [const { Vec::new() }; 3];
    for (nth, &way) in ways.iter().enumerate() {
        let ([state, memory], all) = Pass::new(call, cell, nth)?.run(way)?;
        outputs.iter_mut().zip([all, state, memory]).for_each(|(list, part)| list.push(part));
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
    fn run(mut self, way: Direction) -> Result<(State<'g>, Value<'g>)> {
        let (call, time) = (self.call, isize::from(self.call.flag("layout")?));
        let (x, gates) = (call.input(0)?, self.weight.size(0)?);
        let (steps, batch) = (few(x.size(time)?, MOST_PARTS, "steps")?, x.size(1 - time)?);
        let [first, second] = [0..gates, gates..2 * gates]
            .map(|half| self.bias.map(|both| both.slice(0, half)).transpose());
        self.bias = second?;
        // One product serves every step's input.
        let inputs = x.linear(call.input(1)?.at(0, self.nth)?, first?)?;
        let start = |input| match call.optional(input)? {
            Some(all) => all.at(time, self.nth),
            None => call.graph.full(&[batch, self.hidden], 0.0),
        };

        let (lengths, mut places) = (call.optional(4)?, 0..steps as i64);
        scan(inputs, time, way, [start(5)?, start(6)?], |old, input| {
            let new = self.step(old, input)?;
            let place = if way == Direction::Forward { places.next() } else { places.next_back() };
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

    fn step(&self, [state, memory]: State<'g>, input: Value<'g>) -> Result<State<'g>> {
        let recalled = state.linear(self.weight, self.bias)?;
        let sum = (input + recalled)?;
        let gate = |nth| self.gate(sum, 1, nth);
        match self.cell {
            Cell::Plain => Ok([if self.uses_relu() { sum.relu()? } else { sum.tanh()? }, memory]),
            Cell::Gru => {
                let (kept, reset) = (gate(0)?.sigmoid()?, gate(1)?.sigmoid()?);
                let recalled = if self.call.flag("linear_before_reset")? {
                    reset * self.gate(recalled, 1, 2)
                } else {
                    self.gate((reset * state)?.linear(self.weight, self.bias)?, 1, 2)
                };
                let fresh = (self.gate(input, 1, 2)? + recalled)?.tanh()?;
                Ok([(fresh + kept * (state - fresh))?, memory])
            }
            Cell::Lstm => {
                let opening = |nth, memory: Value<'g>| match self.peepholes {
                    Some(all) => (gate(nth)? + memory * self.gate(all, 0, nth))?.sigmoid(),
                    None => gate(nth)?.sigmoid(),
                };
                let added = opening(0, memory)? * gate(3)?.tanh();
                let memory = ((opening(2, memory)? * memory)? + added)?;
                Ok([(opening(1, memory)? * memory.tanh())?, memory])
            }
        }
    }
}
