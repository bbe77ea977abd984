//! Tracks the batch dimension through a graph, to find operations that mix samples. A fixed batch
//! size cannot be changed if there are any.

use trainer_core::graph::{CheckedGraph, Node};
use trainer_core::op::Op;
use trainer_sdk::prelude::*;

/// What `accept` calls it.
pub const BATCH: &str = "batch";

/// Along `axis`, the next sample comes after `run` elements.
#[derive(Clone, Copy, PartialEq)]
struct BatchDim {
    axis: usize,
    run: usize,
}

/// Samples that are only moved about, as by `Slice` or `Gather`, are not tracked, and pass.
pub fn check_independent(graph: &CheckedGraph, size: usize) -> Result<()> {
    let mut dims = Vec::<Option<BatchDim>>::new();
    for (at, node) in graph.graph().nodes.iter().enumerate() {
        let shape = |id: usize| &graph.types()[id].shape[..];
        dims.push(match node {
            Node::Input(_) => Some(BatchDim { axis: 0, run: 1 }),
            Node::Operation(it) => {
                let inputs: Vec<_> = it.inputs.iter().map(|&id| (shape(id), dims[id])).collect();
                follow(&it.op, &inputs, shape(at), size)?
            }
            _ => None,
        });
    }
    Ok(())
}

type Input<'a> = (&'a [usize], Option<BatchDim>);

fn follow(op: &Op, inputs: &[Input], result: &[usize], size: usize) -> Result<Option<BatchDim>> {
    let mixed = || {
        Error::new(format!(
            "it mixes samples outside batch norm, so the result would differ from PyTorch's (to \
             run them {size} at a time anyway, set accept = [{BATCH:?}])"
        ))
    };
    let aligned = |&(shape, dim): &Input| {
        dim.and_then(|it| {
            Some(BatchDim { axis: (it.axis + result.len()).checked_sub(shape.len())?, ..it })
        })
    };
    if let Op::Binary { .. } | Op::Compare { .. } | Op::Select | Op::Matmul | Op::Broadcast { .. } =
        op
    {
        let is_summed = |(&(shape, dim), from_end): (&Input, usize)| {
            dim.is_some_and(|it| it.axis + from_end == shape.len())
        };
        let mut dims = inputs.iter().filter_map(aligned);
        let first = dims.next();
        let is_crossed =
            size > 1 && dims.any(|other| first.is_some_and(|it| it.axis != other.axis));
        let mixes = is_crossed || *op == Op::Matmul && inputs.iter().zip([1, 2]).any(is_summed);
        return if mixes {
            Err(mixed())
        } else {
            Ok(first.filter(|it| result.get(it.axis) == Some(&(size * it.run))))
        };
    }
    let Some(&(shape, Some(dim @ BatchDim { axis: own, run }))) = inputs.first() else {
        return Ok(None);
    };
    Ok(match op {
        Op::Reduce { axes, .. } if axes.contains(&own) => return Err(mixed()),
        Op::Softmax { axis } | Op::LogSoftmax { axis } | Op::Argmax { axis } if *axis == own => {
            return Err(mixed());
        }
        Op::Reduce { axes, keep_axes: false, .. } => {
            Some(BatchDim { axis: own - axes.iter().filter(|&&axis| axis < own).count(), run })
        }
        Op::Permute { axes } => {
            axes.iter().position(|&it| it == own).map(|axis| BatchDim { axis, run })
        }
        // An axis of 1 cannot be told from any other.
        Op::Reshape { .. } if size == 1 => {
            (own == 0 && result.first() == Some(&1) && result.get(1) != Some(&1)).then_some(dim)
        }
        Op::Reshape { .. } => {
            let step = run * shape[own + 1..].iter().product::<usize>();
            (0..result.len()).find_map(|axis| {
                let run = step.checked_div(result[axis + 1..].iter().product())?;
                let is_whole = run * result[axis + 1..].iter().product::<usize>() == step;
                (is_whole && result[axis].is_multiple_of(run * size))
                    .then_some(BatchDim { axis, run })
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
        Op::Take { axis } => (own < *axis).then_some(dim),
        _ => (result.len() == shape.len() && result[own] == shape[own]).then_some(dim),
    })
}
