//! Kernels in which each element of the output depends on one element of each input.

use bytemuck::Pod;
use trainer_core::op::{Binary, Compare, Distribution, Unary};
use trainer_core::{DType, Element, Key, with_dtype};

use crate::memory::{Inputs, Output};
use crate::processor::{Processor, TASK};

/// A broadcast input is spelled out this many elements at a time.
const BLOCK: usize = 512;
/// The elements in a task that calls a transcendental function for each.
const SLOW_TASK: usize = TASK / 8;

/// The larger number, or NaN if either is.
#[inline(always)]
pub(super) fn maximum(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

#[inline(always)]
pub(super) fn minimum(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

pub(super) fn unary(processor: &Processor, function: Unary, x: &[f32], output: &mut [f32]) {
    let slow: fn(f32) -> f32 = match function {
        Unary::Neg => return map(processor, x, output, |x| -x),
        Unary::Abs => return map(processor, x, output, f32::abs),
        Unary::Floor => return map(processor, x, output, f32::floor),
        Unary::Sqrt => return map(processor, x, output, f32::sqrt),
        Unary::Relu => return map(processor, x, output, |x| maximum(x, 0.0)),
        Unary::Sign => {
            return map(processor, x, output, |x| f32::from(x > 0.0) - f32::from(x < 0.0));
        }
        Unary::Exp => libm::expf,
        Unary::Log => libm::logf,
        Unary::Sin => libm::sinf,
        Unary::Cos => libm::cosf,
        Unary::Erf => libm::erff,
        Unary::Tanh => libm::tanhf,
        Unary::Sigmoid => |x| 1.0 / (1.0 + libm::expf(-x)),
        Unary::Softplus => |x| if x > 20.0 { x } else { libm::log1pf(libm::expf(x)) },
    };
    processor.chunks(output, SLOW_TASK, &|start, chunk| {
        chunk.iter_mut().zip(&x[start..]).for_each(|(y, &x)| *y = slow(x));
    });
}

pub(super) fn binary(processor: &Processor, function: Binary, inputs: &Inputs, output: Output) {
    match output.dtype {
        DType::Float32 => float_binary(processor, function, inputs, output.into_slice()),
        DType::Int64 => {
            zip(processor, inputs, output.into_slice(), |a, b| integer_binary(function, a, b));
        }
        DType::Uint8 => zip(processor, inputs, output.into_slice(), |a: u8, b: u8| {
            integer_binary(function, a.into(), b.into()) as u8
        }),
    }
}

fn float_binary(processor: &Processor, function: Binary, inputs: &Inputs, output: &mut [f32]) {
    match function {
        Binary::Add => zip(processor, inputs, output, |a: f32, b| a + b),
        Binary::Sub => zip(processor, inputs, output, |a: f32, b| a - b),
        Binary::Mul => zip(processor, inputs, output, |a: f32, b| a * b),
        Binary::Div => zip(processor, inputs, output, |a: f32, b| a / b),
        Binary::Pow => zip(processor, inputs, output, power),
        Binary::Maximum => zip(processor, inputs, output, maximum),
        Binary::Minimum => zip(processor, inputs, output, minimum),
    }
}

/// Squares and their slopes are most of the powers taken, and need no logarithm.
#[inline(always)]
fn power(base: f32, exponent: f32) -> f32 {
    match exponent {
        1.0 => base,
        2.0 => base * base,
        _ => libm::powf(base, exponent),
    }
}

#[inline(always)]
fn integer_binary(function: Binary, a: i64, b: i64) -> i64 {
    match function {
        Binary::Add => a.wrapping_add(b),
        Binary::Sub => a.wrapping_sub(b),
        Binary::Mul => a.wrapping_mul(b),
        Binary::Maximum => a.max(b),
        Binary::Minimum => a.min(b),
        Binary::Div | Binary::Pow => unreachable!("the shape rules allow these for floats alone"),
    }
}

pub(super) fn compare(
    processor: &Processor,
    function: Compare,
    inputs: &Inputs,
    output: &mut [u8],
) {
    // What the comparison gives for less, equal and greater; `Ne` is `Eq` turned over, for NaN.
    let ([less, equal, greater], negated) = match function {
        Compare::Eq => ([false, true, false], false),
        Compare::Ne => ([false, true, false], true),
        Compare::Lt => ([true, false, false], false),
        Compare::Le => ([true, true, false], false),
        Compare::Gt => ([false, false, true], false),
        Compare::Ge => ([false, true, true], false),
    };
    with_dtype!(inputs.buffers[0].dtype, T => zip(processor, inputs, output, move |a: T, b: T| {
        u8::from(((less & (a < b)) | (equal & (a == b)) | (greater & (a > b))) ^ negated)
    }));
}

pub(super) fn relu_gradient(processor: &Processor, inputs: &Inputs, output: &mut [f32]) {
    zip(processor, inputs, output, |gradient: f32, y| if y <= 0.0 { 0.0 } else { gradient });
}

pub(super) fn select(processor: &Processor, inputs: &Inputs, output: Output) {
    with_dtype!(output.dtype, T => select_among::<T>(processor, inputs, output.into_slice()));
}

fn select_among<T: Pod + Element>(processor: &Processor, inputs: &Inputs, output: &mut [T]) {
    let len = output.len();
    processor.vector_chunks(
        output,
        TASK,
        #[inline(always)]
        |start, chunk| {
            let mut conditions = Reader::<u8>::new(inputs, 0, len);
            let (mut a, mut b) = (Reader::<T>::new(inputs, 1, len), Reader::new(inputs, 2, len));
            for (block, at) in chunk.chunks_mut(BLOCK).zip((start..).step_by(BLOCK)) {
                let choices = a.block(at, block.len()).iter().zip(b.block(at, block.len()));
                let conditions = conditions.block(at, block.len());
                for ((y, &condition), (&a, &b)) in block.iter_mut().zip(conditions).zip(choices) {
                    *y = if condition != 0 { a } else { b };
                }
            }
        },
    );
}

pub(super) fn cast(processor: &Processor, inputs: &Inputs, output: Output) {
    with_dtype!(inputs.buffers[0].dtype, From => with_dtype!(output.dtype, To => {
        let x = inputs.get::<From>(0);
        processor.chunks(output.into_slice(), TASK, &|start, chunk| {
            chunk.iter_mut().zip(&x[start..]).for_each(|(y, x)| *y = To::from_f64(x.to_f64()));
        });
    }));
}

pub(super) fn random(
    processor: &Processor,
    distribution: Distribution,
    key: Key,
    output: &mut [f32],
) {
    match distribution {
        Distribution::Uniform => processor.vector_chunks(
            output,
            TASK,
            #[inline(always)]
            |start, chunk| {
                for (nth, number) in chunk.iter_mut().enumerate() {
                    *number = key.uniform((start + nth) as u64);
                }
            },
        ),
        Distribution::Normal => processor.chunks(output, SLOW_TASK, &|start, chunk| {
            chunk.iter_mut().zip(start as u64..).for_each(|(number, at)| *number = key.normal(at));
        }),
    }
}

fn map(processor: &Processor, x: &[f32], output: &mut [f32], function: impl Fn(f32) -> f32 + Sync) {
    processor.vector_chunks(
        output,
        TASK,
        #[inline(always)]
        |start, chunk| {
            for (y, &x) in chunk.iter_mut().zip(&x[start..]) {
                *y = function(x);
            }
        },
    );
}

fn zip<T: Pod + Element, U: Send>(
    processor: &Processor,
    inputs: &Inputs,
    output: &mut [U],
    function: impl Fn(T, T) -> U + Sync,
) {
    let len = output.len();
    processor.vector_chunks(
        output,
        TASK,
        #[inline(always)]
        |start, chunk| {
            let (mut a, mut b) = (Reader::new(inputs, 0, len), Reader::new(inputs, 1, len));
            for (block, at) in chunk.chunks_mut(BLOCK).zip((start..).step_by(BLOCK)) {
                let pairs = a.block(at, block.len()).iter().zip(b.block(at, block.len()));
                for (y, (&a, &b)) in block.iter_mut().zip(pairs) {
                    *y = function(a, b);
                }
            }
        },
    );
}

/// Reads an input as if it were as long as the output.
struct Reader<'a, T> {
    values: &'a [T],
    run: usize,
    broadcast: bool,
    /// A block of the broadcast, and where in its period that starts.
    spelled: [T; BLOCK],
    phase: Option<usize>,
}

impl<'a, T: Pod> Reader<'a, T> {
    #[inline(always)]
    fn new(inputs: &Inputs<'a>, at: usize, output_len: usize) -> Self {
        let (values, run) = (inputs.get(at), inputs.buffers[at].run);
        let broadcast = values.len() != output_len;
        // A lone value has a period of one, so it is spelled out once.
        let run = if values.len() == 1 { 1 } else { run };
        Self { values, run, broadcast, spelled: [T::zeroed(); BLOCK], phase: None }
    }

    #[inline(always)]
    fn block(&mut self, start: usize, len: usize) -> &[T] {
        if !self.broadcast {
            return &self.values[start..][..len];
        }
        let phase = start % (self.values.len() * self.run);
        if self.phase != Some(phase) {
            self.spell(phase);
        }
        &self.spelled[..len]
    }

    fn spell(&mut self, phase: usize) {
        self.phase = Some(phase);
        if let [value] = *self.values {
            return self.spelled.fill(value);
        }
        let (mut index, mut done) = (phase / self.run, phase % self.run);
        let mut rest = &mut self.spelled[..];
        while !rest.is_empty() {
            let alike = if self.run == 1 { self.values.len() - index } else { self.run - done };
            let (part, after) = rest.split_at_mut(alike.min(rest.len()));
            if self.run == 1 {
                part.copy_from_slice(&self.values[index..][..part.len()]);
                index = 0;
            } else {
                part.fill(self.values[index]);
                (index, done) = (if index + 1 == self.values.len() { 0 } else { index + 1 }, 0);
            }
            rest = after;
        }
    }
}
