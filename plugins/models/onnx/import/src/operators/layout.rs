//! Operators that change a tensor's shape, cut it or join it.

use trainer_sdk::prelude::*;

use super::Rule::{Many, One};
use super::{MAX_PARTS, Operator, live};
use crate::call::{Call, Item, axes, axis, check_limit, size};
use crate::stored::sizes;

pub const OPERATORS: &[Operator] = &[
    ("Identity", "", Many(identity)),
    ("Reshape", "allowzero", One(reshape)),
    ("Flatten", "axis", One(flatten)),
    ("Squeeze", "axes", One(squeeze)),
    ("Unsqueeze", "axes", One(unsqueeze)),
    ("Transpose", "perm", One(transpose)),
    ("Expand", "", One(expand)),
    ("Tile", "", One(tile)),
    ("DepthToSpace", "blocksize mode", One(depth_to_space)),
    ("SpaceToDepth", "blocksize mode", One(space_to_depth)),
    ("Concat", "axis", One(concat)),
    ("Split", "axis num_outputs split", Many(split)),
    ("SplitToSequence", "axis keepdims", Many(split_to_sequence)),
    ("SequenceAt", "", One(sequence_at)),
];

fn identity<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    match call.item(0)? {
        Item::Live(x) if call.node.trace.is_detach() => live([x.stop_gradient()?]),
        item => Ok(vec![item.clone()]),
    }
}

fn reshape<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (x, wanted) = (call.input(0)?, call.known(1)?.values::<i64>()?);
    let (own, keeps_zeros) = (x.shape(), call.flag("allowzero")?);
    let given = wanted.iter().enumerate().map(|(axis, &size)| match size {
        -1 => 1,
        0 if !keeps_zeros => own.get(axis).map_or(-1, |&size| size as i64),
        _ => size,
    });
    let mut shape = sizes(&given.collect::<Vec<_>>())?;
    if let Some(free) = wanted.iter().position(|&size| size == -1) {
        shape[free] = x.count() / shape.iter().product::<usize>().max(1);
    }
    x.reshape(&shape)
}

/// The axes before `split` make the rows.
pub fn as_matrix(x: Value<'_>, split: usize) -> Result<Value<'_>> {
    let shape = x.shape();
    x.reshape(&[shape[..split].iter().product(), shape[split..].iter().product()])
}

fn flatten<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let (given, rank) = (call.int_or("axis", 1)?, x.shape().len());
    as_matrix(x, if given == rank as i64 { rank } else { axis(given, rank)? as usize })
}

fn squeeze<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let mut shape = x.shape();
    let Some(given) = call.listed("axes")? else {
        shape.retain(|&size| size != 1);
        return x.reshape(&shape);
    };
    let mut gone = axes(given, shape.len())?;
    gone.sort_unstable();
    gone.into_iter().rev().try_fold(x, Value::squeeze)
}

fn unsqueeze<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (x, given) = (call.input(0)?, call.listed("axes")?.unwrap_or_default());
    let mut new = axes(given, x.shape().len() + given.len())?;
    new.sort_unstable();
    new.into_iter().try_fold(x, Value::unsqueeze)
}

fn transpose<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let x = call.input(0)?;
    let reversed: Vec<_> = (0..x.shape().len() as i64).rev().collect();
    x.permute(&axes(call.ints("perm")?.unwrap_or(&reversed), reversed.len())?)
}

fn expand<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (x, wanted) = (call.input(0)?, sizes(call.known(1)?.values()?)?);
    x.broadcast(&trainer_core::broadcast_shapes(&x.shape(), &wanted)?)
}

fn tile<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (mut x, repeats) = (call.input(0)?, sizes(call.known(1)?.values()?)?);
    ensure!(repeats.len() == x.shape().len(), "repeats {repeats:?} must cover every dimension");
    for (axis, times) in repeats.into_iter().enumerate().filter(|(_, times)| *times != 1) {
        let mut shape = x.shape();
        let repeated = [&shape[..axis], &[times], &shape[axis..]].concat();
        x = x.unsqueeze(axis as isize)?.broadcast(&repeated)?;
        shape[axis] *= times;
        x = x.reshape(&shape)?;
    }
    Ok(x)
}

/// The images, their shape, and the side of a block.
fn blocks<'g>(call: &Call<'g>) -> Result<(Value<'g>, [usize; 4], usize)> {
    let (x, side) = (call.input(0)?, size(call.int_or("blocksize", 0)?)?);
    let Ok(shape) = x.shape().try_into() else { bail!("expected a 4D input") };
    ensure!(side > 0, "`blocksize` cannot be 0");
    Ok((x, shape, side))
}

fn depth_to_space<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (x, [batch, depth, height, width], side) = blocks(call)?;
    let channels = depth / side / side;
    let (inner, order) = match call.choice("mode", &["DCR", "CRD"])? {
        "DCR" => ([side, side, channels], [0, 3, 4, 1, 5, 2]),
        _ => ([channels, side, side], [0, 1, 4, 2, 5, 3]),
    };
    let x = x.reshape(&[&[batch][..], &inner, &[height, width]].concat())?.permute(&order)?;
    x.reshape(&[batch, channels, height * side, width * side])
}

fn space_to_depth<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let (x, [batch, channels, height, width], side) = blocks(call)?;
    let (rows, columns) = (height / side, width / side);
    let x = x.reshape(&[batch, channels, rows, side, columns, side])?;
    let order = match call.choice("mode", &["DCR", "CRD"])? {
        "DCR" => [0, 3, 5, 1, 2, 4],
        _ => [0, 1, 3, 5, 2, 4],
    };
    x.permute(&order)?.reshape(&[batch, channels * side * side, rows, columns])
}

fn concat<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let parts = call.all()?;
    call.graph.concat(&parts, call.axis(parts[0], 0)?)
}

fn cut<'g>(x: Value<'g>, axis: isize, lengths: &[i64]) -> Result<Vec<Value<'g>>> {
    let mut end = 0;
    let parts = lengths.iter().map(|&length| {
        let start = end;
        end += size(length)?;
        x.slice(axis, start..end)
    });
    let parts = parts.collect::<Result<_>>()?;
    ensure!(end == x.size(axis)?, "split sizes {lengths:?} do not fit {:?}", x.shape());
    Ok(parts)
}

/// Lengths of `each`, as far as `whole` lasts.
fn even(whole: usize, each: usize, parts: usize) -> Result<Vec<i64>> {
    let starts = (0..check_limit(parts, MAX_PARTS, "parts")?).map(|nth| nth.saturating_mul(each));
    Ok(starts.map(|start| whole.saturating_sub(start).min(each) as i64).collect())
}

fn split<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let (x, parts) = (call.input(0)?, call.node.outputs.len());
    let axis = call.axis(x, 0)?;
    let even = even(x.size(axis)?, x.size(axis)?.div_ceil(parts), parts)?;
    live(cut(x, axis, call.listed("split")?.unwrap_or(&even))?)
}

fn split_to_sequence<'g>(call: &Call<'g>) -> Result<Vec<Item<'g>>> {
    let x = call.input(0)?;
    let axis = call.axis(x, 0)?;
    let whole = x.size(axis)?;
    let parts = match call.known_ints(1)? {
        Some(&[each]) if call.known(1)?.shape.is_empty() => {
            let each = size(each)?.max(1);
            cut(x, axis, &even(whole, each, whole.div_ceil(each))?)?
        }
        Some(lengths) => cut(x, axis, lengths)?,
        None if call.int_or("keepdims", 1)? != 0 => cut(x, axis, &even(whole, 1, whole)?)?,
        None => check_limit(whole, MAX_PARTS, "parts").and_then(|_| x.unbind(axis))?,
    };
    Ok(vec![Item::Sequence(parts.into())])
}

fn sequence_at<'g>(call: &Call<'g>) -> Result<Value<'g>> {
    let Item::Sequence(parts) = call.item(0)? else { bail!("expected a sequence") };
    let place = call.known_number(1)?.unwrap_or_default() as i64;
    let Ok(at) = axis(place, parts.len()) else {
        bail!("index {place} is out of range for {} tensors", parts.len())
    };
    Ok(parts[at as usize])
}
