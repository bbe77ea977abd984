//! Recurrent layers.

use super::{Direction, Init, Value, scan};
use crate::{Result, Tensor, ensure};

/// The shape of an [`lstm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recurrence {
    /// The width of the state, in each direction.
    pub hidden: usize,
    /// How many layers are stacked.
    pub layers: usize,
    /// Whether each layer also reads from the end, which doubles its outputs.
    pub bidirectional: bool,
}

/// `nn.LSTM` with `batch_first`, on `[batch, steps, features]`. With int64 `lengths` of `[batch]`
/// it acts as on a packed sequence: padding reaches no state, and its outputs are zeros.
pub fn lstm<'g>(
    mut x: Value<'g>,
    name: &str,
    how: Recurrence,
    lengths: Option<Value<'g>>,
) -> Result<Value<'g>> {
    ensure!(x.shape().len() == 3, "{name}: {:?} is not [batch, steps, features]", x.shape());
    let inside =
        lengths.map(|lengths| length_mask(lengths, x.size(1)?)?.unsqueeze(2)).transpose()?;
    let directions = [(Direction::Forward, ""), (Direction::Backward, "_reverse")];
    for layer in 0..how.layers {
        let outputs =
            directions[..1 + usize::from(how.bidirectional)].iter().map(|(way, suffix)| {
                let variable = |part: &str| format!("{name}.{part}_l{layer}{suffix}");
                lstm_pass(x, &variable, how.hidden, *way, inside)
            });
        x = x.graph.concat(&outputs.collect::<Result<Vec<_>>>()?, 2)?;
    }
    Ok(x)
}

/// Float32 `[batch, places]`: 1 at the places before each sample's int64 length, and 0 after.
pub fn length_mask(lengths: Value<'_>, places: usize) -> Result<Value<'_>> {
    let places = lengths.graph.constant(Tensor::vector((0..places as i64).collect()))?;
    places.lt(lengths.unsqueeze(1)?)?.float()
}

fn lstm_pass<'g>(
    x: Value<'g>,
    variable: &dyn Fn(&str) -> String,
    hidden: usize,
    direction: Direction,
    inside: Option<Value<'g>>,
) -> Result<Value<'g>> {
    let (graph, gates) = (x.graph, hidden.saturating_mul(4));
    let declare =
        |part, shape: &[usize]| graph.parameter(&variable(part), shape, Init::fan_in(hidden));
    let from_input = declare("weight_ih", &[gates, x.size(2)?])?;
    let from_state = declare("weight_hh", &[gates, hidden])?;
    let bias = (declare("bias_ih", &[gates])? + declare("bias_hh", &[gates]))?;

    // One matmul covers the inputs of all steps.
    let inputs = x.linear(from_input, Some(bias))?;
    let mut masks = inside.map(|inside| inside.unbind(1)).transpose()?.unwrap_or_default();
    if direction == Direction::Forward {
        masks.reverse();
    }
    let zeros = graph.full(&[x.size(0)?, hidden], 0.0)?;
    let scanned = scan(inputs, 1, direction, (zeros, zeros), |(state, cell), input| {
        let all = (input + state.linear(from_state, None))?;
        let gate = |nth: usize| all.slice(1, nth * hidden..(nth + 1) * hidden);
        let (kept, added) = (gate(1)?.sigmoid()? * cell, gate(0)?.sigmoid()? * gate(2)?.tanh());
        // An empty cell gives an empty state, so a backward pass starts afresh at a sample's end.
        let cell = masks.pop().into_iter().try_fold((kept? + added)?, |cell, mask| cell * mask)?;
        let state = (gate(3)?.sigmoid()? * cell.tanh())?;
        Ok(((state, cell), state))
    });
    Ok(scanned?.1)
}
