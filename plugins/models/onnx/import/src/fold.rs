//! Computes small graphs of constants in the plugin, so that shape arithmetic leaves no node.

use trainer_core::graph::{CheckedGraph, Node};
use trainer_core::op::{Binary, Compare, Op, Reduce, Unary};
use trainer_sdk::prelude::*;
use trainer_sdk::with_dtype;

/// Larger tensors are left to the device.
pub const MAX_FOLDED_ELEMENTS: usize = 1 << 16;

/// The graph's outputs, unless it is too large or has an operation that only a device has.
pub fn outputs(graph: &CheckedGraph) -> Option<Vec<Tensor>> {
    let mut counts = graph.types().iter().map(TensorType::count);
    counts.try_fold(4 * MAX_FOLDED_ELEMENTS, |left, count| left.checked_sub(count))?;
    let mut tensors: Vec<Tensor> = Vec::new();
    for (node, result) in graph.graph().nodes.iter().zip(graph.types()) {
        tensors.push(match node {
            Node::Constant(tensor) => tensor.clone(),
            Node::Operation(it) => {
                let inputs: Vec<_> = it.inputs.iter().map(|&id| &tensors[id]).collect();
                compute(&it.op, &inputs, result)?
            }
            Node::Input(_) | Node::Variable(_) => return None,
        });
    }
    Some(graph.graph().outputs.iter().map(|(_, id)| tensors[*id].clone()).collect())
}

fn compute(op: &Op, inputs: &[&Tensor], result: &TensorType) -> Option<Tensor> {
    let (x, shape) = (*inputs.first()?, &result.shape);
    match *op {
        Op::Unary { function } => {
            let function = unary(function)?;
            Tensor::new(&**shape, x.values().ok()?.iter().copied().map(function).collect()).ok()
        }
        Op::Binary { function } => match x.dtype() {
            DType::Float32 => zip(x, inputs[1], |a, b| of_floats(function, a, b)),
            DType::Int64 => zip(x, inputs[1], |a, b| of_integers(function, a, b)),
            DType::Uint8 => zip(x, inputs[1], |a: u8, b| {
                of_integers(function, a.into(), b.into()).map(|wide| wide as u8)
            }),
        },
        Op::Compare { function } => with_dtype!(x.dtype(), T => {
            zip(x, inputs[1], |a: T, b| Some(u8::from(holds(function, a, b))))
        }),
        Op::Cast { to } => with_elements!(&x.elements, all => with_dtype!(to, T => {
            let cast = |number: f64| if to == DType::Uint8 { number.rem_euclid(256.0) } else { number };
            Tensor::new(&**shape, all.iter().map(|it| T::from_f64(cast(it.to_f64()))).collect()).ok()
        })),
        Op::Reduce { function, ref axes, .. } if axes.len() == x.shape.len() => {
            let all = x.values::<f32>().ok()?.iter().copied();
            let joined = match function {
                Reduce::Sum => Some(all.sum()),
                Reduce::Max => all.reduce(|a, b| extreme(a, b, f32::max)),
                Reduce::Min => all.reduce(|a, b| extreme(a, b, f32::min)),
                Reduce::Mean | Reduce::Variance => None,
            };
            Tensor::new(&**shape, vec![joined?]).ok()
        }
        Op::Reshape { .. } => Some(Tensor { shape: shape.clone(), ..x.clone() }),
        _ => with_dtype!(result.dtype, T => {
            let picked = coordinates(shape).map(|coords| {
                let (input, coords) = source(op, inputs, coords)?;
                element::<T>(inputs[input], &coords)
            });
            Tensor::new(&**shape, picked.collect::<Option<_>>()?).ok()
        }),
    }
}

/// For an operation that only moves elements: the input, and the coordinates there, of one of them.
fn source(op: &Op, inputs: &[&Tensor], mut coords: Vec<usize>) -> Option<(usize, Vec<usize>)> {
    let mut input = 0;
    match *op {
        Op::Broadcast { .. } => {}
        Op::Select => input = if element::<u8>(inputs[0], &coords)? != 0 { 1 } else { 2 },
        Op::Permute { ref axes } => {
            axes.iter().zip(coords.clone()).for_each(|(&axis, at)| coords[axis] = at);
        }
        Op::Slice { axis, start, step, .. } => {
            coords[axis] = start.checked_add_signed(coords[axis] as isize * step)?;
        }
        Op::Concat { axis } => {
            while let Some(later) = coords[axis].checked_sub(inputs[input].shape[axis]) {
                (coords[axis], input) = (later, input + 1);
            }
        }
        Op::Take { axis } => {
            let span = axis..axis + inputs[1].shape.len();
            let index = element::<i64>(inputs[1], &coords[span.clone()])?.try_into().ok();
            coords.splice(span, [index.filter(|&index| index < inputs[0].shape[axis])?]);
        }
        _ => return None,
    }
    Some((input, coords))
}

/// A function of each pair of elements, broadcast together, if it has a value for all.
pub fn zip<T: Element, U: Element>(
    a: &Tensor,
    b: &Tensor,
    function: impl Fn(T, T) -> Option<U>,
) -> Option<Tensor> {
    let joined = Op::Binary { function: Binary::Add }.infer(&[&a.tensor_type(), &b.tensor_type()]);
    let shape = joined.ok().filter(|it| it.count() <= MAX_FOLDED_ELEMENTS)?.shape;
    let values =
        coordinates(&shape).map(|coords| function(element(a, &coords)?, element(b, &coords)?));
    Tensor::new(&*shape, values.collect::<Option<_>>()?).ok()
}

/// Every multi-index of a shape, in row-major order.
fn coordinates(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut rest: usize| {
        let mut coords = shape.to_vec();
        for at in coords.iter_mut().rev() {
            (*at, rest) = (rest % *at, rest / *at);
        }
        coords
    })
}

/// The element that broadcasts to these coordinates.
fn element<T: Element>(tensor: &Tensor, coords: &[usize]) -> Option<T> {
    let axes = tensor.shape.iter().zip(&coords[coords.len() - tensor.shape.len()..]);
    let at = axes.fold(0, |at, (&size, &index)| at * size + if size == 1 { 0 } else { index });
    T::view(&tensor.elements)?.get(at).copied()
}

fn unary(function: Unary) -> Option<fn(f32) -> f32> {
    match function {
        Unary::Neg => Some(|x| -x),
        Unary::Abs => Some(f32::abs),
        Unary::Floor => Some(f32::floor),
        Unary::Sqrt => Some(f32::sqrt),
        _ => None,
    }
}

fn of_floats(function: Binary, a: f32, b: f32) -> Option<f32> {
    Some(match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Pow => a.powf(b),
        Binary::Maximum => extreme(a, b, f32::max),
        Binary::Minimum => extreme(a, b, f32::min),
    })
}

fn extreme(a: f32, b: f32, choose: fn(f32, f32) -> f32) -> f32 {
    if a.is_nan() || b.is_nan() { f32::NAN } else { choose(a, b) }
}

fn of_integers(function: Binary, a: i64, b: i64) -> Option<i64> {
    match function {
        Binary::Add => Some(a.wrapping_add(b)),
        Binary::Sub => Some(a.wrapping_sub(b)),
        Binary::Mul => Some(a.wrapping_mul(b)),
        Binary::Maximum => Some(a.max(b)),
        Binary::Minimum => Some(a.min(b)),
        Binary::Div | Binary::Pow => None,
    }
}

fn holds<T: PartialOrd>(function: Compare, a: T, b: T) -> bool {
    match function {
        Compare::Eq => a == b,
        Compare::Ne => a != b,
        Compare::Lt => a < b,
        Compare::Le => a <= b,
        Compare::Gt => a > b,
        Compare::Ge => a >= b,
    }
}
