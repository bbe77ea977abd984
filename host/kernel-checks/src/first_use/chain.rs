//! Checks of chains. Rounding grows along a chain without bound, so the CPU is compared with each link
//! by itself, and the whole chain with its links run one by one on the GPU.

use trainer_cuda::{LANES, has_lanes};
use trainer_graph::{
    Axis, Buffer, Chain, ElementType, Function, Instruction, Kernel, Lines, Link, Operand, View,
};

use super::small::Check;

/// In the order in which they rely on each other.
pub(super) fn checks(task: &Instruction, chain: &Chain) -> Vec<Check> {
    let mut fused = shrunk(task, chain);
    if chain.links.len() + chain.folds.len() <= 1 {
        return vec![fused];
    }
    let parts = unfused(&mut fused);
    let own = parts.iter().filter_map(|part| match &part.kernel {
        Kernel::Chain(one) if !one.links.is_empty() || !one.folds.is_empty() => {
            Some(shrunk(part, one))
        }
        _ => None,
    });
    let mut checks = Vec::from_iter(own);
    fused.unfused = Some(parts);
    checks.push(fused);
    checks
}

/// A small chain that has the same source: its loads have as many dimensions, and lie alike.
fn shrunk(task: &Instruction, chain: &Chain) -> Check {
    let (run, mut check) = (if has_lanes(chain) { LANES } else { 5 }, Check::default());
    let deepest = chain.loads.iter().map(|view| view.axes().len()).max().unwrap_or(0);
    let count = run * 47 * 3usize.pow(deepest.max(3) as u32 - 1);
    let loads = Vec::from_iter(chain.loads.iter().map(|view| small_view(view, run, count)));
    let inputs =
        loads.iter().zip(&task.inputs).map(|((_, len), input)| check.input_like(input, *len));
    let inputs = Vec::from_iter(inputs);
    let lines = chain.lines.map(|lines| match lines.inner {
        1 => Lines { outer: 3, length: count / 3, inner: 1 },
        _ => Lines { outer: 3, length: count / 3 / run, inner: run },
    });
    let links = chain.links.iter().zip(0..).map(|(link, stream)| match link.function {
        Function::Random { distribution, .. } => {
            Link { function: Function::Random { distribution, stream }, ..link.clone() }
        }
        _ => link.clone(),
    });
    let counts = (0..task.outputs.len())
        .map(|nth| if nth < chain.stores.len() { count } else { lines.map_or(0, Lines::count) });
    let outputs = Vec::from_iter(
        task.outputs.iter().zip(counts).map(|(output, count)| check.output_like(output, count)),
    );
    let small = Chain {
        count,
        loads: loads.into_iter().map(|it| it.0).collect(),
        links: links.collect(),
        lines,
        ..chain.clone()
    };
    check.tasks.push(Kernel::Chain(small), &inputs, &outputs);
    check
}

/// A view of `count` elements in runs of `run`, and the length of a buffer that holds it.
fn small_view(view: &View, run: usize, count: usize) -> (View, usize) {
    let (rank, offset) = (view.axes().len(), view.offset() % LANES);
    let (mut axes, mut span, mut rest) = (Vec::new(), 1, count);
    for (nth, axis) in view.axes().iter().rev().enumerate() {
        let count = if nth + 1 == rank {
            rest
        } else if nth == 0 {
            run
        } else {
            3
        };
        let stride = match axis.stride {
            0 => 0,
            stride if nth == 0 => {
                if stride == 1 {
                    1
                } else {
                    2
                }
            }
            // With a gap, so that it does not merge with the dimension within.
            stride => {
                (span + 1usize).next_multiple_of(LANES) + LANES + stride.unsigned_abs() % LANES
            }
        };
        axes.push(Axis::new(count, stride));
        (span, rest) = (span + (count - 1) * stride, rest / count);
    }
    (View::new(offset, axes.into_iter().rev()), offset + span)
}

/// The check's chain as one chain for each load, link, store and fold.
fn unfused(check: &mut Check) -> Vec<Instruction> {
    let Instruction { kernel: Kernel::Chain(chain), inputs, outputs, .. } = check.task().clone()
    else {
        unreachable!("it is a chain")
    };
    let (count, mut parts, mut values) = (chain.count, Vec::new(), Vec::<Buffer>::new());
    let place = |operand| match operand {
        Operand::Load(nth) => nth,
        Operand::Link(nth) => chain.loads.len() + nth,
    };
    let mut push = |one, inputs: &[Buffer], output| {
        parts.push(Instruction::new(Kernel::Chain(one), inputs, &[output]))
    };
    for (view, input) in chain.loads.iter().zip(inputs) {
        push(
            Chain::copy(view.clone()),
            &[input],
            *values.push_mut(check.tasks.buffer(input.element.dtype().into(), count)),
        );
    }
    for link in &chain.links {
        let operands = Vec::from_iter(link.operands.iter().map(|&it| values[place(it)]));
        let alone =
            Link { operands: (0..operands.len()).map(Operand::Load).collect(), ..link.clone() };
        let one = Chain {
            count,
            loads: vec![View::whole(count); operands.len()],
            links: vec![alone],
            stores: vec![Operand::Link(0)],
            ..Chain::default()
        };
        push(
            one,
            &operands,
            *values.push_mut(check.tasks.buffer(ElementType::from(link.dtype), count)),
        );
    }
    let stores = chain.stores.iter().map(|_| Chain::copy(View::whole(count)));
    let folds = chain
        .folds
        .iter()
        .zip(chain.lines.iter().cycle())
        .map(|(&(fold, _), &lines)| Chain::fold(fold, lines));
    for ((one, operand), output) in stores.chain(folds).zip(chain.results()).zip(outputs) {
        push(one, &[values[place(operand)]], output);
    }
    parts
}
