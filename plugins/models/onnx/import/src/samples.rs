//! Follows the axis of samples through a graph, to find where they meet. A fixed batch in which they
//! do cannot be made another size.

use trainer_core::graph::{CheckedGraph, Node};
use trainer_core::op::Op;
use trainer_sdk::prelude::*;

/// What `accept` calls it.
pub const BATCH: &str = "batch";

/// Along `axis`, the next sample comes after `run` elements.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    axis: usize,
    run: usize,
}

/// Samples that are only moved about, as by `Slice` or `Gather`, are lost sight of and pass.
pub fn check_apart(graph: &CheckedGraph, size: usize) -> Result<()> {
    let mut places = Vec::<Option<Place>>::new();
    for (at, node) in graph.graph().nodes.iter().enumerate() {
        let shape = |id: usize| &graph.types()[id].shape[..];
        places.push(match node {
            Node::Input(_) => Some(Place { axis: 0, run: 1 }),
            Node::Operation(it) => {
                let inputs: Vec<_> = it.inputs.iter().map(|&id| (shape(id), places[id])).collect();
                follow(&it.op, &inputs, shape(at), size)?
            }
            _ => None,
        });
    }
    Ok(())
}

type Input<'a> = (&'a [usize], Option<Place>);

fn follow(op: &Op, inputs: &[Input], result: &[usize], size: usize) -> Result<Option<Place>> {
    let meet = || {
        Error::new(format!(
            "its samples meet outside batch norm, so the result would differ from PyTorch's (to take \
             them {size} at a time all the same, set accept = [{BATCH:?}])"
        ))
    };
    let aligned = |&(shape, place): &Input| {
        place.and_then(|it| {
            Some(Place { axis: (it.axis + result.len()).checked_sub(shape.len())?, ..it })
        })
    };
    if let Op::Binary { .. } | Op::Compare { .. } | Op::Select | Op::Matmul | Op::Broadcast { .. } =
        op
    {
        let is_summed = |(&(shape, place), from_end): (&Input, usize)| {
            place.is_some_and(|it| it.axis + from_end == shape.len())
        };
        let mut places = inputs.iter().filter_map(aligned);
        let first = places.next();
        let is_crossed =
            size > 1 && places.any(|other| first.is_some_and(|it| it.axis != other.axis));
        let meets = is_crossed || *op == Op::Matmul && inputs.iter().zip([1, 2]).any(is_summed);
        return if meets {
            Err(meet())
        } else {
            Ok(first.filter(|it| result.get(it.axis) == Some(&(size * it.run))))
        };
    }
    let Some(&(shape, Some(place @ Place { axis: own, run }))) = inputs.first() else {
        return Ok(None);
    };
    Ok(match op {
        Op::Reduce { axes, .. } if axes.contains(&own) => return Err(meet()),
        Op::Softmax { axis } | Op::LogSoftmax { axis } | Op::Argmax { axis } if *axis == own => {
            return Err(meet());
        }
        Op::Reduce { axes, keep_axes: false, .. } => {
            Some(Place { axis: own - axes.iter().filter(|&&axis| axis < own).count(), run })
        }
        Op::Permute { axes } => {
            axes.iter().position(|&it| it == own).map(|axis| Place { axis, run })
        }
        // An axis of 1 cannot be told from any other.
        Op::Reshape { .. } if size == 1 => {
            (own == 0 && result.first() == Some(&1) && result.get(1) != Some(&1)).then_some(place)
        }
        Op::Reshape { .. } => {
            let step = run * shape[own + 1..].iter().product::<usize>();
            (0..result.len()).find_map(|axis| {
                let run = step.checked_div(result[axis + 1..].iter().product())?;
                let is_whole = run * result[axis + 1..].iter().product::<usize>() == step;
                (is_whole && result[axis].is_multiple_of(run * size)).then_some(Place { axis, run })
            })
        }
        Op::Slice { axis, .. }
        | Op::Concat { axis }
        | Op::Pad { axis, .. }
        | Op::Gather { axis }
            if *axis == own =>
        {
            None
        }
        Op::Take { axis } => (own < *axis).then_some(place),
        _ => (result.len() == shape.len() && result[own] == shape[own]).then_some(place),
    })
}
