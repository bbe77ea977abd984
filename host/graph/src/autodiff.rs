//! The gradient of each kernel. At a kink or a tie, it is PyTorch's.

use std::f32::consts::FRAC_2_SQRT_PI;

use trainer_core::DType;
use trainer_core::op::{Binary, Compare, Pool, Unary};

use crate::tape::{Tape, Value};
use crate::{Axis, Fold, Heads, Kernel, Lines, Matmul, Rows, View};

/// Carries the gradient of one kernel's output back to its inputs.
pub(crate) struct Rule<'a> {
    pub tape: &'a mut Tape,
    pub output: Value,
    pub gradient: Value,
}

impl Rule<'_> {
    /// Inputs, each with its gradient.
    pub fn kernel(&mut self, kernel: Kernel, inputs: &[Value]) -> Vec<(Value, Value)> {
        let (x, gradient) = (inputs[0], self.gradient);
        let parts = match kernel {
            Kernel::Copy(view) => vec![self.copy(x, &view)],
            Kernel::Place(view) => vec![self.tape.copy(gradient, view)],
            Kernel::Concat { rows } => self.split(gradient, inputs, rows),
            Kernel::Unary(function) => vec![self.unary(function, x)],
            Kernel::Binary(function) => self.binary(function, x, inputs[1]).to_vec(),
            Kernel::Gelu { approximate } => {
                vec![self.by(Kernel::GeluGradient { approximate }, &[x], x)]
            }
            Kernel::Select => {
                let zeros = self.filled(0.0);
                let chosen = self.tape.select(x, gradient, zeros);
                return vec![
                    (inputs[1], chosen),
                    (inputs[2], self.tape.select(x, zeros, gradient)),
                ];
            }
            Kernel::Reduce(Fold::Sum, lines) => vec![self.tape.copy(gradient, lines.spread())],
            Kernel::Reduce(Fold::Max | Fold::Min, lines) => vec![self.extremum(x, lines)],
            Kernel::Softmax { log, lines } => vec![self.softmax(log, lines)],
            Kernel::LayerNorm(rows) => self.layer_norm(rows, x, inputs[1]).to_vec(),
            Kernel::Gather(lookup) => vec![self.by(Kernel::ScatterAdd(lookup), &inputs[1..], x)],
            Kernel::Matmul(product) => {
                let [left, right] = self.matmul(product, x, inputs[1]);
                vec![left, right, self.bias(product.columns)]
            }
            Kernel::Attention(heads) => self.attention(heads, inputs),
            Kernel::Conv(conv) => {
                // The bias first, while the output's gradient is still in the cache.
                let bias = self.bias(conv.filters);
                let weight = self.by(Kernel::ConvWeightGradient(conv), &[x], inputs[1]);
                vec![self.by(Kernel::ConvInputGradient(conv), &[inputs[1]], x), weight, bias]
            }
            // A transposed convolution, in which the images and the output trade places.
            Kernel::ConvInputGradient(conv) => {
                let (kernel, count) =
                    (Kernel::ConvWeightGradient(conv), self.tape[inputs[1]].count);
                let weight = self.tape.run(kernel, &[x, gradient], count);
                vec![self.by(Kernel::Conv(conv), &[inputs[1]], x), weight]
            }
            Kernel::Pool(Pool::Max, windows) => {
                vec![self.by(Kernel::MaxPoolGradient(windows), &[x, self.output], x)]
            }
            Kernel::Pool(Pool::Average, windows) => {
                vec![self.by(Kernel::AveragePoolGradient(windows), &[], x)]
            }
            Kernel::Compare(_) | Kernel::Cast | Kernel::Argmax(_) | Kernel::Random { .. } => {
                unreachable!("{kernel:?} does not take floats to floats")
            }
            Kernel::ReluGradient
            | Kernel::GeluGradient { .. }
            | Kernel::LayerNormGradient(_)
            | Kernel::LayerNormWeightGradient(_)
            | Kernel::ScatterAdd(_)
            | Kernel::AttentionGradient(_)
            | Kernel::ConvWeightGradient(_)
            | Kernel::MaxPoolGradient(_)
            | Kernel::AveragePoolGradient(_) => {
                unreachable!("{kernel:?} is not part of a forward pass")
            }
        };
        inputs.iter().copied().zip(parts).collect()
    }

    /// The gradient of `input`, by a kernel that takes the output's gradient and then `others`.
    fn by(&mut self, kernel: Kernel, others: &[Value], input: Value) -> Value {
        self.tape.run(kernel, &[&[self.gradient], others].concat(), self.tape[input].count)
    }

    /// As many floats as the output has.
    fn filled(&mut self, number: f32) -> Value {
        self.tape.filled(number, self.tape[self.output].count)
    }

    fn copy(&mut self, x: Value, view: &View) -> Value {
        let repeats: Vec<_> =
            view.axes().iter().map(|axis| (axis.count, axis.stride == 0)).collect();
        let summed = self.tape.sum_axes(self.gradient, &repeats);
        let moving = view.axes().iter().copied().filter(|axis| axis.stride != 0);
        self.tape.place(summed, View::new(view.offset(), moving), 0.0, self.tape[x].count)
    }

    fn attention(&mut self, heads: Heads, inputs: &[Value]) -> Vec<Value> {
        let count = inputs.iter().map(|&input| self.tape[input].count).sum();
        let operands = [&[self.gradient], inputs].concat();
        let joined = self.tape.run(Kernel::AttentionGradient(heads), &operands, count);
        self.split(joined, inputs, 1)
    }

    /// Cuts each row of `joined` into parts as wide as the rows of `inputs`.
    fn split(&mut self, joined: Value, inputs: &[Value], rows: usize) -> Vec<Value> {
        let width = |tape: &Tape, value: Value| tape[value].count / rows.max(1);
        let each_row = Axis::new(rows, width(self.tape, joined));
        let mut offset = 0;
        let parts = inputs.iter().map(|&input| {
            let columns = Axis::new(width(self.tape, input), 1);
            let view = View::new(offset, [each_row, columns]);
            offset += columns.count;
            self.tape.copy(joined, view)
        });
        parts.collect()
    }

    fn unary(&mut self, function: Unary, x: Value) -> Value {
        let ones = self.filled(1.0);
        let (y, gradient) = (self.output, self.gradient);
        let slope = match function {
            Unary::Relu => return self.by(Kernel::ReluGradient, &[y], x),
            Unary::Sign | Unary::Floor => return self.filled(0.0),
            Unary::Neg => return self.tape.unary(Unary::Neg, gradient),
            Unary::Log => return self.tape.binary(Binary::Div, gradient, x),
            Unary::Sqrt => {
                let twice = self.tape.binary_with(Binary::Mul, y, 2.0);
                return self.tape.binary(Binary::Div, gradient, twice);
            }
            Unary::Abs => self.tape.unary(Unary::Sign, x),
            Unary::Exp => y,
            Unary::Sin => self.tape.unary(Unary::Cos, x),
            Unary::Softplus => self.tape.unary(Unary::Sigmoid, x),
            Unary::Cos => {
                let sine = self.tape.unary(Unary::Sin, x);
                self.tape.unary(Unary::Neg, sine)
            }
            Unary::Erf => {
                let square = self.tape.mul(x, x);
                let exponent = self.tape.unary(Unary::Neg, square);
                let bell = self.tape.unary(Unary::Exp, exponent);
                self.tape.binary_with(Binary::Mul, bell, FRAC_2_SQRT_PI)
            }
            Unary::Tanh => {
                let square = self.tape.mul(y, y);
                self.tape.binary(Binary::Sub, ones, square)
            }
            Unary::Sigmoid => {
                let rest = self.tape.binary(Binary::Sub, ones, y);
                self.tape.mul(rest, y)
            }
        };
        self.tape.mul(gradient, slope)
    }

    fn binary(&mut self, function: Binary, a: Value, b: Value) -> [Value; 2] {
        let gradient = self.gradient;
        match function {
            Binary::Add => [gradient, gradient],
            Binary::Sub => [gradient, self.tape.unary(Unary::Neg, gradient)],
            Binary::Mul => [self.tape.mul(gradient, b), self.tape.mul(gradient, a)],
            Binary::Div => {
                let of_dividend = self.tape.binary(Binary::Div, gradient, b);
                let product = self.tape.mul(of_dividend, self.output);
                [of_dividend, self.tape.unary(Unary::Neg, product)]
            }
            Binary::Pow => self.power(a, b),
            Binary::Maximum => [self.unless(Compare::Lt, a, b), self.unless(Compare::Gt, a, b)],
            Binary::Minimum => [self.unless(Compare::Gt, a, b), self.unless(Compare::Lt, a, b)],
        }
    }

    /// The gradient, halved where `a` and `b` tie, and zero where the comparison holds.
    fn unless(&mut self, lost: Compare, a: Value, b: Value) -> Value {
        let zeros = self.filled(0.0);
        let tied = self.tape.compare(Compare::Eq, a, b);
        let half = self.tape.binary_with(Binary::Mul, self.gradient, 0.5);
        let share = self.tape.select(tied, half, self.gradient);
        let lost = self.tape.compare(lost, a, b);
        self.tape.select(lost, zeros, share)
    }

    /// Both derivatives are zero where the formula would multiply zero by an infinity.
    fn power(&mut self, base: Value, exponent: Value) -> [Value; 2] {
        let zeros = self.filled(0.0);
        let tape = &mut *self.tape;

        let lowered = tape.binary_with(Binary::Sub, exponent, 1.0);
        let power = tape.binary(Binary::Pow, base, lowered);
        let slope = tape.mul(exponent, power);
        let flat = tape.compare(Compare::Eq, exponent, zeros);
        let by_base = tape.select(flat, zeros, slope);

        let logarithm = tape.unary(Unary::Log, base);
        let slope = tape.mul(self.output, logarithm);
        let at_zero = tape.compare(Compare::Eq, base, zeros);
        let bounded = tape.compare(Compare::Ge, exponent, zeros);
        let flat = tape.mul(at_zero, bounded);
        let by_exponent = tape.select(flat, zeros, slope);

        [by_base, by_exponent].map(|slope| tape.mul(self.gradient, slope))
    }

    /// The elements that tie for a line's extremum share its gradient evenly.
    fn extremum(&mut self, x: Value, lines: Lines) -> Value {
        let tape = &mut *self.tape;
        let extremum = tape.copy(self.output, lines.spread());
        let wins = tape.compare(Compare::Eq, x, extremum);
        let wins = tape.cast(wins, DType::Float32);
        let winners = tape.reduce(Fold::Sum, wins, lines);
        let share = tape.binary(Binary::Div, self.gradient, winners);
        let share = tape.copy(share, lines.spread());
        tape.mul(share, wins)
    }

    fn softmax(&mut self, log: bool, lines: Lines) -> Value {
        let tape = &mut *self.tape;
        let weighted = if log { self.gradient } else { tape.mul(self.gradient, self.output) };
        let total = tape.reduce(Fold::Sum, weighted, lines);
        let total = tape.copy(total, lines.spread());
        let chances = if log { tape.unary(Unary::Exp, self.output) } else { self.output };
        let expected = tape.mul(chances, total);
        tape.binary(Binary::Sub, weighted, expected)
    }

    fn layer_norm(&mut self, rows: Rows, x: Value, weight: Value) -> [Value; 3] {
        let (of_bias, groups) = (self.bias(rows.width), rows.groups());
        let kernel = Kernel::LayerNormWeightGradient(rows);
        let parts = self.tape.run(kernel, &[self.gradient, x], groups * rows.width);
        let lines = Lines { outer: 1, length: groups, inner: rows.width };
        let of_weight = self.tape.reduce(Fold::Sum, parts, lines);
        [self.by(Kernel::LayerNormGradient(rows), &[x, weight], x), of_weight, of_bias]
    }

    fn matmul(&mut self, product: Matmul, left: Value, right: Value) -> [Value; 2] {
        let Matmul { batch, rows, depth, columns, transposed: [left_turned, right_turned] } =
            product;
        let gradient = self.gradient;
        let mut multiply = |factors: [Value; 2], transposed, [rows, depth, columns]: [usize; 3]| {
            let product = Matmul { batch, rows, depth, columns, transposed };
            self.tape.run(Kernel::Matmul(product), &factors, batch * rows * columns)
        };
        let of_left = if left_turned {
            multiply([right, gradient], [right_turned, true], [depth, columns, rows])
        } else {
            multiply([gradient, right], [false, !right_turned], [rows, columns, depth])
        };
        let of_right = if right_turned {
            multiply([gradient, left], [true, left_turned], [columns, rows, depth])
        } else {
            multiply([left, gradient], [!left_turned, false], [depth, rows, columns])
        };
        [of_left, of_right]
    }

    fn bias(&mut self, columns: usize) -> Value {
        let length = self.tape[self.output].count / columns.max(1);
        self.tape.reduce(Fold::Sum, self.gradient, Lines { outer: 1, length, inner: columns })
    }
}
