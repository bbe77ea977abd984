//! Operators that select elements by index.

use trainer_sdk::prelude::*;

use super::Rule::One;
use super::{MAX_INDICES, Operator, zeros};
use crate::call::{Call, axes, check_limit, size};

pub const OPERATORS: &[Operator] = &[
    ("Slice", "", One(slice)),
    ("Gather", "axis", One(gather)),
    ("GatherElements", "axis", One(gather_elements)),
    ("GatherND", "batch_dims", One(gather_nd)),
    ("ScatterND", "reduction", One(scatter_nd)),
    ("Pad", "mode", One(pad)),
    ("Trilu", "upper", One(trilu)),
];

/// The axes that input `nth` names, or else the first `count`.
fn named_axes(call: &Call, nth: usize, count: usize, x: Value) -> Result<Vec<isize>> {
    let first: Vec<_> = (0..count as i64).collect();
    let axes = axes(call.known_ints(nth)?.unwrap_or(&first), x.shape().len())?;
    ensure!(axes.len() == count, "`axes` has {} entries, expected {count}", axes.len());
    Ok(axes)
}

fn slice<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let mut x = call.input(0)?;
    let (starts, ends) = (call.known(1)?.values::<i64>()?, call.known(2)?.values::<i64>()?);
    let ones = vec![1; starts.len()];
    let steps = call.known_ints(4)?.unwrap_or(&ones);
    ensure!(
        [ends.len(), steps.len()] == [starts.len(); 2],
        "`starts`, `ends` and `steps` differ in length"
    );
    for (nth, axis) in named_axes(call, 3, starts.len(), x)?.into_iter().enumerate() {
        let size = x.size(axis)? as i64;
        let step = steps[nth].clamp(-size.max(1), size.max(1));
        ensure!(step != 0, "the slice step cannot be 0");
        let [start, end] = [starts[nth], ends[nth]].map(|at| if at < 0 { at + size } else { at });
        let (start, span) = if step > 0 {
            (start.clamp(0, size), end.clamp(0, size) - start.clamp(0, size))
        } else {
            let start = start.max(0).min(size - 1);
            (start.max(0), start - end.clamp(-1, size - 1))
        };
        let count = (span.max(0) as usize).div_ceil(step.unsigned_abs() as usize);
        x = x.strided(axis, start as usize, count, step as isize)?;
    }
    Ok(x)
}

/// Negative indices count from the end.
fn from_start(indices: Value<'_>, size: usize) -> Result<Value<'_>> {
    indices.ge(0)?.select(indices, indices + size as i64)
}

fn gather<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let axis = call.axis(x, 0)?;
    let length = x.size(axis)?;
    if let Ok(&[index]) = call.known(1).and_then(Tensor::values::<i64>)
        && call.known(1)?.shape.is_empty()
    {
        return x.at(axis, size(if index < 0 { index + length as i64 } else { index })?);
    }
    let indices = from_start(call.input(1)?, length)?;
    let rows = x.take(axis, indices)?;
    match call.node.trace.padding_index() {
        Some(padding) => indices.ne(padding)?.unsqueeze(-1)?.select(rows, rows.stop_gradient()),
        None => Ok(rows),
    }
}

fn gather_elements<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (mut x, indices) = (call.input(0)?, call.input(1)?);
    let axis = call.axis(x, 0)?;
    for (other, size) in (0..).zip(indices.shape()).filter(|(other, _)| *other != axis) {
        x = x.slice(other, 0..size)?;
    }
    x.gather(axis, from_start(indices, x.size(axis)?)?)
}

fn gather_nd<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (x, indices) = (call.input(0)?, call.input(1)?);
    let (shape, shared) = (x.shape(), size(call.int_or("batch_dims", 0)?)?);
    let (picked, picks) = (shared + indices.size(-1)?, indices.shape());
    let fits = picked <= shape.len() && picks[..picks.len() - 1].starts_with(&shape[..shared]);
    ensure!(fits, "indices of {picks:?} do not fit {shape:?}");

    let groups = check_limit(shape[..shared].iter().product(), MAX_INDICES, "batches")?;
    let each_group = [&shape[..shared], &vec![1; picks.len() - 1 - shared]].concat();
    let mut rows = call.indices(0..groups as i64)?.reshape(&each_group)?;
    for (nth, &size) in shape[shared..picked].iter().enumerate() {
        let index = from_start(indices.at(-1, nth)?, size)?;
        // One that is out of range must stay so, for the device to refuse it.
        let is_inside = index.ge(0)?.minimum(index.lt(size as i64))?.minimum(rows.ge(0))?;
        rows = is_inside.select(((rows * size as i64)? + index)?, -1)?;
    }
    x.reshape(&[&[shape[..picked].iter().product()], &shape[picked..]].concat())?.take(0, rows)
}

/// As an assignment to a slice is exported. Each row is taken from the updates or from the input.
fn scatter_nd<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    call.choice("reduction", &["none"])?;
    let (x, indices) = (call.input(0)?, call.known(1)?);
    let (shape, depth) = (x.shape(), indices.shape.last().copied().unwrap_or_default());
    ensure!((1..=shape.len()).contains(&depth), "indices of {:?} do not fit", indices.shape);
    let x = super::layout::as_matrix(x, depth)?;
    let mut sources = Vec::from_iter(0..check_limit(x.size(0)?, MAX_INDICES, "rows")? as i64);
    let places = indices.values::<i64>()?.chunks(depth);
    let updates = call.input(2)?.reshape(&[places.len(), x.size(1)?])?;
    for (place, update) in places.zip(sources.len() as i64..) {
        let row = place.iter().zip(&shape).try_fold(0, |row, (&index, &size)| {
            crate::call::axis(index, size).ok().map(|index| row * size + index as usize)
        });
        let Some(row) = row else { bail!("{place:?} is outside {shape:?}") };
        sources[row] = update;
    }
    let sources = call.indices(sources.into_iter())?;
    call.graph.concat(&[x, updates], 0)?.take(0, sources)?.reshape(&shape)
}

fn pad<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (mut x, amounts) = (call.input(0)?, call.known(1)?.values::<i64>()?);
    let mode = call.choice("mode", &["constant", "edge", "reflect", "wrap"])?;
    let (befores, afters) = amounts.split_at(amounts.len() / 2);
    ensure!(befores.len() == afters.len(), "padding {amounts:?} has an odd length");
    for (nth, axis) in named_axes(call, 3, befores.len(), x)?.into_iter().enumerate() {
        let ends = [befores[nth], afters[nth]];
        let margins = [size(ends[0].max(0))?, size(ends[1].max(0))?];
        let [front, back] = ends.map(|amount| size(amount.saturating_neg().max(0)));
        let cropped = |x: Value<'g>| x.slice(axis, front?..x.size(axis)?.saturating_sub(back?));
        x = match (margins, mode) {
            ([0, 0], _) => cropped(x)?,
            (_, "constant") => cropped(pad_constant(x, axis, margins, call.optional(2)?)?)?,
            _ => {
                let x = cropped(x)?;
                x.take(axis, padded_indices(call, mode, x.size(axis)?, margins)?)?
            }
        };
    }
    Ok(x)
}

fn pad_constant<'g>(
    x: Value<'g>,
    axis: isize,
    margins: [usize; 2],
    fill: Option<Value<'g>>,
) -> Result<Value<'g>> {
    let fill = fill.map_or_else(|| zeros(x, &[]), |fill| fill.reshape(&[]))?;
    let [before, after] = margins.map(|margin| {
        let mut shape = x.shape();
        shape[axis as usize] = margin;
        fill.broadcast(&shape)
    });
    x.graph().concat(&[before?, x, after?], axis)
}

/// The source index of each position of the padded axis.
fn padded_indices<'g>(
    call: &Call<'g>,
    mode: &str,
    size: usize,
    [before, after]: [usize; 2],
) -> Result<Value<'g>> {
    ensure!(size > 0, "an empty dimension cannot take {mode} padding");
    let count = check_limit((before + after).saturating_add(size), MAX_INDICES, "positions")?;
    let last = size as i64 - 1;
    call.indices((0..count as i64).map(|nth| nth - before as i64).map(|place| match mode {
        "edge" => place.clamp(0, last),
        "wrap" => place.rem_euclid(last + 1),
        _ => last - (last - place.rem_euclid((2 * last).max(1))).abs(),
    }))
}

fn trilu<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let places =
        |axis| call.indices(0..check_limit(x.size(axis)?, MAX_INDICES, "positions")? as i64);
    let above = (places(-1)? - places(-2)?.unsqueeze(1))?;
    let diagonal = call.optional(1)?.map_or_else(|| zeros(above, &[]), |it| it.reshape(&[]));
    let is_upper = call.int_or("upper", 1)? != 0;
    if is_upper { above.ge(diagonal)? } else { above.le(diagonal)? }.select(x, 0)
}
