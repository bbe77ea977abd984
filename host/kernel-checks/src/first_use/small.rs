//! Checks of our own kernels. Their code does not depend on sizes, so each is checked once, at
//! sizes that are small and odd, and span several blocks.

use trainer_core::op::Pool;
use trainer_core::{DType, Key, Tensor};
use trainer_cuda::{Cuda, LANES, SHORT_RANKING};
use trainer_graph::{
    Axis, Buffer, ElementType, Instruction, Kernel, Lines, Lookup, Regions, View, Windows,
};

use super::is_close;
use crate::Failure;
use crate::standalone::Standalone;

const TOLERANCE: f32 = 1e-4;
/// Two results may round to neighbours.
const BF16_TOLERANCE: f32 = 1e-2;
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
    pub tasks: Standalone,
    inputs: Vec<Buffer>,
    outputs: Vec<Buffer>,
    /// For a chain: its parts, to run one by one on the GPU.
    pub unfused: Option<Vec<Instruction>>,
}

impl Check {
    /// The same for all tasks that it stands for.
    pub fn subject(&self) -> String {
        format!("{:?}", self.tasks.tasks)
    }

    pub fn task(&self) -> &Instruction {
        self.tasks.tasks.last().expect("a check has a task")
    }

    pub fn run(&self, gpu: &mut Cuda) -> Result<(), Failure> {
        let ready = |tasks: &[Instruction]| {
            let mut all = self.tasks.clone();
            all.tasks = tasks.to_vec();
            // Outputs too, so that an element that is not written shows.
            for (&buffer, nth) in self.inputs.iter().chain(&self.outputs).zip(0..) {
                all.upload(buffer, drawn(buffer, Key(nth)));
            }
            self.outputs.iter().for_each(|&output| all.fetch(output));
            all
        };
        let found = ready(&self.tasks.tasks).run(gpu)?;
        let (expected, reference) = match &self.unfused {
            None => (ready(&self.tasks.tasks).run_on_cpu()?, "on the CPU"),
            Some(parts) => (ready(parts).run(gpu)?, "one operation at a time"),
        };
        let is_narrow = self.outputs.iter().any(|it| it.element.is_half());
        let tolerance = if is_narrow { BF16_TOLERANCE } else { TOLERANCE };
        // What cancellation leaves of a sum is only as good as its terms.
        let mut sizes: Vec<_> =
            expected.iter().map(|it| it.abs()).filter(|it| it.is_finite()).collect();
        sizes.sort_by(f32::total_cmp);
        let usual = sizes.get(sizes.len() / 2).map_or(1.0, |median| median.max(0.1));
        for (at, (&found, &expected)) in found.iter().zip(&expected).enumerate() {
            if !is_close(found, expected, tolerance * (expected.abs() + usual)) {
                let trial = self.task();
                return Err(Failure::Mismatch(format!(
                    "in a trial of {trial}, element {at} is {found}, and {reference} {expected}"
                )));
            }
        }
        Ok(())
    }

    pub fn input_like(&mut self, other: &Buffer, count: usize) -> Buffer {
        *self.inputs.push_mut(self.tasks.skewed_buffer(other.element, count, skew(other)))
    }

    pub fn output_like(&mut self, other: &Buffer, count: usize) -> Buffer {
        *self.outputs.push_mut(self.tasks.skewed_buffer(other.element, count, skew(other)))
    }
}

/// Our kernels care only whether a buffer is aligned to 128 bits.
fn skew(buffer: &Buffer) -> usize {
    if buffer.place.start().is_multiple_of(16) { 0 } else { 8 }
}

/// Half of them repeat, so that ties occur. A scalar is positive, so that its logarithm is a number.
fn drawn(Buffer { element, count, .. }: Buffer, key: Key) -> Tensor {
    let mut random = key.stream();
    let mut whole = |bound| {
        let bound = if random.chance(0.5) { 3 } else { bound };
        random.below(bound)
    };
    match element.dtype() {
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

/// Lines that take the same kernels: contiguous or side by side, and too short for a warp or not.
fn small_lines(lines: Lines) -> Lines {
    let length = if lines.length < 32 { 19 } else { 1133 };
    Lines { outer: 3, length, inner: if lines.inner == 1 { 1 } else { 5 } }
}

/// A size that lets a thread take several elements at a time if, and only if, `real` does.
fn like(real: usize, odd: usize) -> usize {
    if real.is_multiple_of(LANES) { odd * LANES } else { odd }
}

/// The elements of the images and of what they are pooled to.
fn small_windows(windows: &mut Windows) -> [usize; 2] {
    *windows = Windows { channels: like(windows.channels, WINDOWS.channels), ..WINDOWS };
    [windows.image, windows.output]
        .map(|[height, width]| windows.batch * windows.channels * height * width)
}

/// The elements of the images, the boxes, and the elements that they are pooled to. The scale
/// spreads drawn boxes over the images and past their edges.
fn small_regions(regions: &mut Regions) -> [usize; 3] {
    let (batch, channels, boxes) = (2, like(regions.channels, 5), 23);
    let (image, size, scale) = ([7, 5], [3, 2], 3.7.into());
    *regions = Regions { batch, channels, image, boxes, size, scale, ..*regions };
    [image[0] * image[1] * channels, boxes, boxes * size[0] * size[1] * channels]
        .map(|it| batch * it)
}

/// For any kernel of our own but a chain.
pub fn of_kernel(Instruction { kernel, inputs, outputs, .. }: &Instruction) -> Check {
    use Kernel::*;
    let (mut kernel, mut check, rows) = (kernel.clone(), Check::default(), LENGTH);
    // The elements of each input, and of each output.
    let (taken, made) = match &mut kernel {
        Place(view) => {
            let (last, outer) = view.axes().split_last().expect("a view has a dimension");
            let mut starts =
                outer.iter().map(|it| it.stride.unsigned_abs()).chain([view.offset(), last.count]);
            let lanes = 16 / outputs[0].element.bytes();
            let is_aligned = last.stride == 1 && starts.all(|it| it.is_multiple_of(lanes));
            let width = if is_aligned { 67 * lanes } else { 67 };
            let reversed = Axis { count: 3, stride: -((rows * width) as isize) };
            *view = View::new(
                2 * rows * width,
                [Axis::new(rows - 1, width), reversed, Axis::new(width, 1)],
            );
            (vec![view.count(), 1], vec![3 * rows * width])
        }
        Concat { rows: own } => {
            // One part that moves 128 bits at a time, and one that may not.
            let widths = [16, 67, 13].map(|width| rows * width);
            *own = rows;
            (widths.into(), vec![widths.iter().sum()])
        }
        Argmax(lines) => {
            *lines = small_lines(*lines);
            (vec![lines.count() * lines.length], vec![lines.count()])
        }
        TopK(ranking) => {
            let length = if ranking.length <= SHORT_RANKING { 67 } else { SHORT_RANKING + 109 };
            let count = if ranking.count == ranking.length { length } else { length / 3 };
            (ranking.rows, ranking.length, ranking.count) = (3, length, count);
            (vec![3 * length], vec![3 * count])
        }
        Softmax { lines, .. } => {
            *lines = small_lines(*lines);
            (vec![lines.count() * lines.length], vec![lines.count() * lines.length])
        }
        LayerNorm(own) | LayerNormGradient(own) => {
            (own.count, own.width) = (rows, like(own.width, 67));
            let (width, block) = (own.width, rows * own.width);
            let taken = if outputs.len() == 1 {
                vec![block, width, width]
            } else {
                vec![block, block, width, block]
            };
            (taken[..inputs.len()].to_vec(), vec![block, 2 * own.groups() * width])
        }
        CrossEntropy(logits) | CrossEntropyGradient(logits) => {
            (logits.rows, logits.width) = (5, like(logits.width, 301));
            logits.classes = logits.width - 3;
            match outputs.len() {
                2 => (vec![5 * logits.width, 5], vec![10, 5]),
                _ => (vec![5, 10], vec![5 * logits.width, 10, 5]),
            }
        }
        Gather(lookup) => {
            let [values, indices, picked] = small_lookup(lookup, inputs[0].element);
            (vec![values, indices], vec![picked])
        }
        ScatterAdd(lookup) => {
            let [values, indices, picked] = small_lookup(lookup, inputs[0].element);
            (vec![picked, indices], vec![values])
        }
        Kernel::Pool(_, windows) => small_windows(windows).map(|count| vec![count]).into(),
        AveragePoolGradient(windows) => {
            let [images, pooled] = small_windows(windows);
            (vec![pooled], vec![images])
        }
        MaxPoolGradient(windows) => {
            let [images, pooled] = small_windows(windows);
            (vec![pooled, images, pooled], vec![images])
        }
        RoiAlign(regions) => {
            let [images, boxes, pooled] = small_regions(regions);
            (vec![images, 4 * boxes, boxes], vec![pooled])
        }
        RoiAlignGradient(regions) => {
            let [images, boxes, pooled] = small_regions(regions);
            (vec![pooled, 4 * boxes, boxes], vec![images])
        }
        Nms(suppression) => {
            (suppression.rows, suppression.boxes) = (3, 1133);
            (vec![4 * 3 * 1133, 3 * 1133], vec![3 * 1133])
        }
        other => unreachable!("{other:?} is a chain, or a library's"),
    };
    let inputs = Vec::from_iter(
        inputs.iter().cycle().zip(taken).map(|(input, count)| check.input_like(input, count)),
    );
    let outputs = Vec::from_iter(
        outputs.iter().zip(made).map(|(output, count)| check.output_like(output, count)),
    );
    if let MaxPoolGradient(windows) = kernel {
        check.tasks.push(Kernel::Pool(self::Pool::Max, windows), &inputs[1..2], &inputs[2..]);
    }
    check.tasks.push(kernel, &inputs, &outputs);
    check
}

/// Gives the numbers of values, of indices, and of the values that they pick.
fn small_lookup(lookup: &mut Lookup, element: ElementType) -> [usize; 3] {
    let inner = if (lookup.lines.inner * element.bytes()).is_multiple_of(16) { 16 } else { 5 };
    (lookup.lines, lookup.picks) = (Lines { outer: 3, length: LENGTH, inner }, 51);
    let [values, picked] = [LENGTH, lookup.picks].map(|each| each * lookup.lines.count());
    [values, if lookup.shared { lookup.picks } else { picked }, picked]
}
