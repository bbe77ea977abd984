//! Checks of our own kernels. Their code does not depend on sizes, so each is checked once, at
//! sizes that are small and odd, and span several blocks.

use trainer_core::op::Pool;
use trainer_core::{DType, Key, Tensor};
use trainer_cuda::Cuda;
use trainer_graph::{
    Axis, Buffer, Chain, Instruction, Kernel, Lines, Link, Lookup, Operand, Rows, Task, View,
    Windows,
};

use super::is_close;
use crate::Failure;
use crate::standalone::Standalone;

const TOLERANCE: f32 = 1e-4;
const ELEMENTS: usize = 1031;
/// Whole numbers are drawn below this, so they can index a dimension of this length.
const LENGTH: usize = 37;
const WINDOWS: Windows = Windows {
    batch: 2,
    channels: 5,
    image: [13, 11],
    output: [7, 6],
    size: [3, 2],
    stride: [2, 2],
    padding: [1, 1],
};

#[derive(Clone, Default)]
pub struct Check {
    /// With no inputs yet, since most checks are remembered and never run.
    tasks: Standalone,
    inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
    /// For a chain: its links one by one, on the GPU. Rounding grows along a chain without bound, so
    /// the CPU is compared link by link.
    unfused: Option<Vec<Task>>,
}

/// The checks that cover the kernels of a task, in the order in which they rely on each other.
pub fn checks(task: &Task) -> Vec<Check> {
    match task {
        Task::Chain(chain) => of_chain(chain),
        Task::Single(instruction) => of_instruction(instruction).into_iter().collect(),
    }
}

impl Check {
    /// The same for all tasks that it stands for.
    pub fn subject(&self) -> String {
        format!("{:?}", self.tasks.tasks)
    }

    pub fn task(&self) -> &Task {
        self.tasks.tasks.last().expect("a check has a task")
    }

    pub fn run(&self, gpu: &mut Cuda) -> Result<(), Failure> {
        let mut tasks = self.tasks.clone();
        // Outputs too, so that an element that is not written shows.
        for (&buffer, nth) in self.inputs.iter().chain(&self.outputs).zip(0..) {
            tasks.upload(buffer, drawn(buffer, Key(nth)));
        }
        self.outputs.iter().for_each(|&output| tasks.fetch(output));
        let found = tasks.run(gpu)?;
        let (expected, reference) = match &self.unfused {
            None => (tasks.run_on_cpu()?, "on the CPU"),
            Some(links) => {
                tasks.tasks.clone_from(links);
                (tasks.run(gpu)?, "one operation at a time")
            }
        };

        // What cancellation leaves of a sum is only as good as its terms.
        let mut sizes: Vec<_> =
            expected.iter().map(|it| it.abs()).filter(|it| it.is_finite()).collect();
        sizes.sort_by(f32::total_cmp);
        let usual = sizes.get(sizes.len() / 2).map_or(1.0, |median| median.max(0.1));
        for (at, (&found, &expected)) in found.iter().zip(&expected).enumerate() {
            if !is_close(found, expected, TOLERANCE * (expected.abs() + usual)) {
                let trial = self.task();
                return Err(Failure::Mismatch(format!(
                    "in a trial of {trial}, element {at} is {found}, and {reference} {expected}"
                )));
            }
        }
        Ok(())
    }

    fn input(&mut self, dtype: DType, count: usize) -> Buffer {
        *self.inputs.push_mut(self.tasks.buffer(dtype, count))
    }
}

/// Half of them repeat, so that ties occur. A scalar is positive, so that its logarithm is a number.
fn drawn(Buffer { dtype, count, .. }: Buffer, key: Key) -> Tensor {
    let mut random = key.stream();
    let mut whole = |bound| {
        let bound = if random.chance(0.5) { 3 } else { bound };
        random.below(bound)
    };
    match dtype {
        DType::Uint8 => Tensor::vector((0..count).map(|_| whole(2) as u8).collect()),
        DType::Int64 => Tensor::vector((0..count).map(|_| whole(LENGTH as u64) as i64).collect()),
        DType::Float32 => {
            let float = |at| match (at, random.chance(0.5)) {
                (0, _) => random.between([0.5, 2.0]),
                (_, true) => random.between([-2.0, 2.0]),
                (_, false) => random.below(5) as f32 - 2.0,
            };
            Tensor::vector((0..count).map(float).collect())
        }
    }
}

fn of_chain(chain: &Chain) -> Vec<Check> {
    let fused = small_chain(chain);
    let Task::Chain(small) = fused.task() else { unreachable!("it is a chain") };
    if small.links.len() == 1 {
        return vec![fused];
    }
    let links: Vec<_> = small.links.iter().map(alone).collect();
    let mut checks: Vec<_> = links.iter().map(small_chain).collect();
    checks.push(Check { unfused: Some(links.into_iter().map(Task::Chain).collect()), ..fused });
    checks
}

fn alone(Link { instruction, .. }: &Link) -> Chain {
    let operands = (0..instruction.inputs.len()).map(Operand::Load).collect();
    let link = Link { instruction: instruction.clone(), operands, is_stored: true };
    Chain { count: instruction.output.count, loads: instruction.inputs.clone(), links: vec![link] }
}

/// A chain that has the same source: its loads are whole, scalar or repeated as they were.
fn small_chain(chain: &Chain) -> Check {
    let mut check = Check::default();
    let loads = chain.loads.iter().map(|load| match load.count {
        count if count == chain.count => check.input(load.dtype, ELEMENTS),
        1 => check.input(load.dtype, 1),
        _ => Buffer { run: 3, ..check.input(load.dtype, 7) },
    });
    let mut small = Chain { count: ELEMENTS, loads: loads.collect(), links: Vec::new() };
    for link in &chain.links {
        let inputs = link.operands.iter().map(|operand| match *operand {
            Operand::Load(nth) => small.loads[nth],
            Operand::Link(nth) => small.links[nth].instruction.output,
        });
        let mut kernel = link.instruction.kernel.clone();
        if let Kernel::Random { stream, .. } = &mut kernel {
            *stream = small.links.len() as u64;
        }
        let output = check.tasks.buffer(link.instruction.output.dtype, ELEMENTS);
        let instruction = Instruction { kernel, inputs: inputs.collect(), output };
        small.links.push(Link { instruction, ..link.clone() });
    }
    check.outputs.extend(small.stores());
    check.tasks.tasks.push(Task::Chain(small));
    check
}

/// Lines that take the same kernels: contiguous or side by side, and too short for a warp or so
/// long that a sum takes two passes.
fn small_lines(lines: Lines) -> Lines {
    let length = if lines.length < 32 { 19 } else { 4133 };
    Lines { outer: 3, length, inner: if lines.inner == 1 { 1 } else { 5 } }
}

/// `None` if the task launches no kernel of ours.
fn of_instruction(Instruction { kernel, inputs, output }: &Instruction) -> Option<Check> {
    use Kernel::*;
    let (mut kernel, mut check) = (kernel.clone(), Check::default());
    let Windows { batch, channels, image, output: pooled, .. } = WINDOWS;
    let [images, pooled] = [image, pooled].map(|[height, width]| batch * channels * height * width);
    let (rows, width) = (LENGTH, 67);
    let block = rows * width;
    let reversed = Axis { count: 3, stride: -(block as isize) };
    let walk = View::new(2 * block, [Axis::new(width, 1), reversed, Axis::new(rows - 1, width)]);

    // The elements of each input, and of the output.
    let (counts, made) = match &mut kernel {
        Copy(view) if *view == View::whole(view.count()) => return None,
        Copy(view) => {
            *view = walk;
            (vec![3 * block], view.count())
        }
        Place(view) => {
            *view = walk;
            (vec![view.count(), 1], 3 * block)
        }
        Concat { rows: own } => {
            *own = rows;
            (vec![block, rows], block + rows)
        }
        _ if inputs.iter().any(|input| input.count == 0) => return None,
        Reduce(_, lines) | Argmax(lines) => {
            *lines = small_lines(*lines);
            (vec![lines.count() * lines.length], lines.count())
        }
        Softmax { lines, .. } => {
            *lines = small_lines(*lines);
            (vec![lines.count() * lines.length], lines.count() * lines.length)
        }
        LayerNorm(own) => {
            (own.count, own.width) = (rows, width);
            (vec![block, width, width], block)
        }
        LayerNormGradient(own) => {
            (own.count, own.width) = (rows, width);
            (vec![block, block, width], block)
        }
        LayerNormWeightGradient(own) => {
            (own.count, own.width) = (rows, width);
            (vec![block, block], rows.div_ceil(Rows::GROUP) * width)
        }
        Gather(lookup) => {
            let [values, indices, picked] = small_lookup(lookup);
            (vec![values, indices], picked)
        }
        ScatterAdd(lookup) => {
            let [values, indices, picked] = small_lookup(lookup);
            (vec![picked, indices], values)
        }
        Kernel::Pool(_, windows) => {
            *windows = WINDOWS;
            (vec![images], pooled)
        }
        AveragePoolGradient(windows) => {
            *windows = WINDOWS;
            (vec![pooled], images)
        }
        MaxPoolGradient(windows) => {
            *windows = WINDOWS;
            (vec![pooled, images, pooled], images)
        }
        other => unreachable!("{other:?} is elementwise, or a library's"),
    };
    let dtypes = inputs.iter().map(|input| input.dtype).cycle();
    let inputs: Vec<_> =
        dtypes.zip(counts).map(|(dtype, count)| check.input(dtype, count)).collect();
    if let MaxPoolGradient(windows) = kernel {
        check.tasks.push(Kernel::Pool(self::Pool::Max, windows), &inputs[1..2], inputs[2]);
    }
    let output = *check.outputs.push_mut(check.tasks.buffer(output.dtype, made));
    check.tasks.push(kernel, &inputs, output);
    Some(check)
}

/// Gives the numbers of values, of indices, and of the values that they pick.
fn small_lookup(lookup: &mut Lookup) -> [usize; 3] {
    (lookup.lines, lookup.picks) = (Lines { outer: 3, length: LENGTH, inner: 5 }, 51);
    let [values, picked] = [LENGTH, lookup.picks].map(|each| each * lookup.lines.count());
    [values, if lookup.shared { lookup.picks } else { picked }, picked]
}
