//! The functions that chains are made of, on one block.

use std::hint::select_unpredictable;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use trainer_core::op::{Binary, Compare, Distribution, Unary};
use trainer_core::{DType, Element, Key, with_dtype};
use trainer_graph::{Function, Link, uniform};

use super::gelu;
use crate::{bf16, math};

/// The larger number, or NaN if either is.
#[inline(always)]
pub(super) fn maximum(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

#[inline(always)]
pub(super) fn minimum(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

/// The same elements of a link's operands and of its result.
pub(super) struct Block<'a> {
    pub inputs: [&'a [u8]; 3],
    pub output: &'a mut [u8],
}

/// A closure that is inlined into its vectorised loop.
macro_rules! inlined {
    ($($closure:tt)*) => { std::convert::identity(#[inline(always)] $($closure)*) };
}

impl Block<'_> {
    /// `from` is the type of the first operand, and `start` the number of the first element.
    #[inline(always)]
    pub fn compute(self, link: &Link, from: DType, start: usize, key: Key) {
        match link.function {
            Function::Unary(function) => self.unary(function),
            Function::Binary(function) => match link.dtype {
                DType::Float32 => self.float_binary(function),
                DType::Int64 => self.zip(|a, b| integer_binary(function, a, b)),
                DType::Uint8 => {
                    self.zip(|a: u8, b| integer_binary(function, a.into(), b.into()) as u8)
                }
            },
            Function::Compare(function) => {
                with_dtype!(from, T => self.compare::<T>(function))
            }
            Function::Select => with_dtype!(link.dtype, T => self.select::<T>()),
            Function::Cast => with_dtype!(from, From => with_dtype!(link.dtype, To => {
                self.map(|x: From| To::from_f64(x.to_f64()));
            })),
            Function::Round => self.map(bf16::to_bf16),
            Function::ReluGradient => {
                self.zip(|gradient: f32, y| if y <= 0.0 { 0.0 } else { gradient })
            }
            Function::Gelu { approximate: true } => {
                self.map(inlined!(|x| gelu::tanh_form(x).value))
            }
            Function::Gelu { approximate: false } => self.map(inlined!(|x| gelu::exact(x).value)),
            Function::GeluGradient { approximate: true } => {
                self.zip(inlined!(|gradient: f32, x| gradient * gelu::tanh_form(x).slope))
            }
            Function::GeluGradient { approximate: false } => {
                self.zip(inlined!(|gradient: f32, x| gradient * gelu::exact(x).slope))
            }
            Function::Random { distribution, stream } => {
                self.random(distribution, key.at(stream), start)
            }
        }
    }

    #[inline(always)]
    #[expect(clippy::redundant_closure, reason = "a function by itself is not always inlined")]
    fn unary(self, function: Unary) {
        let slow: fn(f32) -> f32 = match function {
            Unary::Neg => return self.map(|x: f32| -x),
            Unary::Abs => return self.map(f32::abs),
            Unary::Floor => return self.map(inlined!(|x: f32| x.floor())),
            Unary::Sqrt => return self.map(f32::sqrt),
            Unary::Relu => return self.map(|x| maximum(x, 0.0)),
            Unary::Sign => return self.map(|x: f32| f32::from(x > 0.0) - f32::from(x < 0.0)),
            Unary::Exp => return self.map(inlined!(|x| math::exp(x))),
            Unary::Erf => return self.map(inlined!(|x| math::erf(x))),
            Unary::Tanh => return self.map(inlined!(|x| math::tanh(x))),
            Unary::Sigmoid => return self.map(inlined!(|x| math::sigmoid(x))),
            Unary::Log => libm::logf,
            Unary::Sin => libm::sinf,
            Unary::Cos => libm::cosf,
            Unary::Softplus => |x| if x > 20.0 { x } else { libm::log1pf(libm::expf(x)) },
        };
        self.map(slow);
    }

    #[inline(always)]
    fn float_binary(self, function: Binary) {
        match function {
            Binary::Add => self.zip(|a: f32, b| a + b),
            Binary::Sub => self.zip(|a: f32, b| a - b),
            Binary::Mul => self.zip(|a: f32, b| a * b),
            Binary::Div => self.zip(|a: f32, b| a / b),
            Binary::Pow => self.zip(power),
            Binary::Maximum => self.zip(maximum),
            Binary::Minimum => self.zip(minimum),
        }
    }

    #[inline(always)]
    fn compare<T: Pod + PartialOrd>(self, function: Compare) {
        // What the comparison gives for less, equal and greater; `Ne` is `Eq` turned over, for NaN.
        let ([less, equal, greater], negated) = match function {
            Compare::Eq => ([false, true, false], false),
            Compare::Ne => ([false, true, false], true),
            Compare::Lt => ([true, false, false], false),
            Compare::Le => ([true, true, false], false),
            Compare::Gt => ([false, false, true], false),
            Compare::Ge => ([false, true, true], false),
        };
        self.zip(inlined!(|a: T, b: T| {
            u8::from(((less & (a < b)) | (equal & (a == b)) | (greater & (a > b))) ^ negated)
        }));
    }

    #[inline(always)]
    fn select<T: Pod>(self) {
        let choices = cast_slice::<_, T>(self.inputs[1]).iter().zip(cast_slice(self.inputs[2]));
        let outputs = cast_slice_mut(self.output).iter_mut().zip(self.inputs[0]);
        for ((y, &condition), (&a, &b)) in outputs.zip(choices) {
            // An `if` would be compiled to a choice of addresses, and a gather.
            *y = select_unpredictable(condition != 0, a, b);
        }
    }

    #[inline(always)]
    fn random(self, distribution: Distribution, key: Key, start: usize) {
        let numbers = cast_slice_mut::<_, f32>(self.output).iter_mut().enumerate();
        match distribution {
            Distribution::Uniform => {
                for (nth, number) in numbers {
                    *number = uniform(key, (start as u32).wrapping_add(nth as u32));
                }
            }
            Distribution::Normal => {
                numbers.for_each(|(nth, number)| *number = key.normal((start + nth) as u64))
            }
        }
    }

    #[inline(always)]
    fn map<T: Pod, U: Pod>(self, function: impl Fn(T) -> U) {
        for (y, &x) in cast_slice_mut(self.output).iter_mut().zip(cast_slice(self.inputs[0])) {
            *y = function(x);
        }
    }

    #[inline(always)]
    fn zip<T: Pod, U: Pod>(self, function: impl Fn(T, T) -> U) {
        let pairs = cast_slice(self.inputs[0]).iter().zip(cast_slice(self.inputs[1]));
        for (y, (&a, &b)) in cast_slice_mut(self.output).iter_mut().zip(pairs) {
            *y = function(a, b);
        }
    }
}

/// Squares and their derivatives are most of the powers taken, and need no logarithm.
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
