//! Arithmetic on boxes, which are `[.., 4]`: left, top, right and bottom.

use trainer_sdk::prelude::*;

/// A box grows by at most this factor in one regression.
const LARGEST_GROWTH: f32 = 1000.0 / 16.0;

/// The top left and bottom right corners, or a regression's shift and growth.
fn halves(boxes: Value<'_>) -> Result<[Value<'_>; 2]> {
    Ok([boxes.slice(-1, 0..2)?, boxes.slice(-1, 2..4)?])
}

/// Joins the two values along the last axis, and drops that axis.
fn reduce_pair<'g>(
    pair: Value<'g>,
    join: fn(Value<'g>, Value<'g>) -> Result<Value<'g>>,
) -> Result<Value<'g>> {
    join(pair.at(-1, 0)?, pair.at(-1, 1)?)
}

fn centres_and_sizes(boxes: Value<'_>) -> Result<[Value<'_>; 2]> {
    let [start, end] = halves(boxes)?;
    let sizes = (end - start)?;
    Ok([(start + sizes * 0.5)?, sizes])
}

pub fn area(boxes: Value<'_>) -> Result<Value<'_>> {
    reduce_pair(centres_and_sizes(boxes)?[1], |width, height| width * height)
}

pub fn shorter_side(boxes: Value<'_>) -> Result<Value<'_>> {
    reduce_pair(centres_and_sizes(boxes)?[1], Value::minimum)
}

/// Of boxes that broadcast together. It is 0 if they do not overlap.
pub fn iou<'g>(a: Value<'g>, b: Value<'g>) -> Result<Value<'g>> {
    let shared = |axis| {
        let end = a.at(-1, axis + 2)?.minimum(b.at(-1, axis + 2))?;
        (end - a.at(-1, axis)?.maximum(b.at(-1, axis)))?.relu()
    };
    let overlap = (shared(0)? * shared(1))?;
    overlap / ((area(a)? + area(b))? - overlap)?.maximum(f32::MIN_POSITIVE)
}

/// `sizes` are widths and heights `[images, 2]`, and the boxes begin with that axis too.
pub fn clip<'g>(boxes: Value<'g>, sizes: Value<'g>) -> Result<Value<'g>> {
    let shape = [vec![sizes.size(0)?], vec![1; boxes.shape().len() - 2], vec![4]].concat();
    boxes.relu()?.minimum(boxes.graph().concat(&[sizes, sizes], 1)?.reshape(&shape))
}

/// The boxes `[.., count, 4]` at indices `[.., picks]`.
pub fn pick<'g>(boxes: Value<'g>, indices: Value<'g>) -> Result<Value<'g>> {
    boxes.gather(-2, indices.unsqueeze(-1)?.broadcast(&[indices.shape(), vec![4]].concat())?)
}

/// Encodes a box as the shift and the logarithm of the growth from a reference, each with a weight.
#[derive(Clone, Copy)]
pub struct Coder {
    pub shift: f32,
    pub growth: f32,
}

impl Coder {
    pub fn encode<'g>(self, boxes: Value<'g>, references: Value<'g>) -> Result<Value<'g>> {
        let ([centres, sizes], [from, unit]) =
            (centres_and_sizes(boxes)?, centres_and_sizes(references)?);
        let shift = (((centres - from)? * self.shift)? / unit)?;
        boxes.graph().concat(&[shift, ((sizes / unit)?.log()? * self.growth)?], -1)
    }

    pub fn decode<'g>(self, deltas: Value<'g>, references: Value<'g>) -> Result<Value<'g>> {
        let ([shift, growth], [from, unit]) = (halves(deltas)?, centres_and_sizes(references)?);
        let centres = (((shift / self.shift)? * unit)? + from)?;
        let growth = (growth / self.growth)?.minimum(LARGEST_GROWTH.ln())?.exp()?;
        let half = ((growth * unit)? * 0.5)?;
        deltas.graph().concat(&[(centres - half)?, (centres + half)?], -1)
    }
}
