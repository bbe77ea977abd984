//! Elementwise functions and reductions of tensors, which broadcast as PyTorch's do.

use std::ops::{Add, Div, Mul, Neg, Sub};

use trainer_core::op::{Binary, Compare, Distribution, Unary};

use super::{Tape, Tensor, Work};
use crate::strided::{Strided, broadcast_together};
use crate::{ElementType, Fold, Function, Lines};

/// A tensor, or a number.
pub(crate) trait Operand<'t> {
    fn on(self, tape: &'t Tape) -> Tensor<'t>;
}

impl<'t> Operand<'t> for Tensor<'t> {
    fn on(self, _: &'t Tape) -> Self {
        self
    }
}

impl<'t> Operand<'t> for f32 {
    fn on(self, tape: &'t Tape) -> Tensor<'t> {
        tape.scalar(ElementType::Float32, self)
    }
}

impl Tape {
    /// Its floats are bfloat16 if an operand's are.
    pub fn map<'t>(&'t self, function: Function, operands: &[Tensor<'t>]) -> Tensor<'t> {
        let is_narrow = operands.iter().any(|it| it.element() == ElementType::BFloat16);
        let element = match function {
            Function::Compare(_) => ElementType::Uint8,
            _ if is_narrow => ElementType::BFloat16,
            _ => operands[operands.len() - 1].element(),
        };
        self.map_to(function, operands, element)
    }

    /// The result lies as the first of the largest operands does.
    pub fn map_to<'t>(
        &'t self,
        function: Function,
        operands: &[Tensor<'t>],
        element: ElementType,
    ) -> Tensor<'t> {
        let mut layouts = Vec::from_iter(operands.iter().map(|it| it.layout));
        let shape = broadcast_together(&mut layouts);
        let largest = layouts.iter().rev().max_by_key(|it| it.view(&it.order()).distinct());
        let order = largest.expect("there is an operand").order();
        let inputs = operands.iter().zip(&layouts).map(|(it, own)| (it.value, own.view(&order)));
        let layout = Strided::dense(&layouts[0].shape(), &order);
        let made = self.push(Work::Map(function), inputs.collect(), &[(element, layout.count())]);
        self.tensor(made[0], layout.broadcast(&shape))
    }

    /// The numbers are drawn in the order in which they lie.
    pub fn random(&self, distribution: Distribution, stream: u64, layout: Strided) -> Tensor<'_> {
        let work = Work::Map(Function::Random { distribution, stream });
        self.tensor(
            self.push(work, Vec::new(), &[(ElementType::Float32, layout.count())])[0],
            layout,
        )
    }
}

impl<'t> Tensor<'t> {
    pub fn to(self, element: ElementType) -> Self {
        match [self, self.before_widening()] {
            [x, _] | [_, x] if x.element() == element => x,
            [_, x] => self.tape.map_to(Function::Cast, &[x], element),
        }
    }

    pub fn unary(self, function: Unary) -> Self {
        self.tape.map(Function::Unary(function), &[self])
    }

    pub fn binary(self, function: Binary, other: impl Operand<'t>) -> Self {
        self.tape.map(Function::Binary(function), &[self, other.on(self.tape)])
    }

    pub fn compare(self, function: Compare, other: impl Operand<'t>) -> Self {
        self.tape.map(Function::Compare(function), &[self, other.on(self.tape)])
    }

    /// `torch.where`, with this as its condition.
    pub fn select(self, a: impl Operand<'t>, b: impl Operand<'t>) -> Self {
        self.tape.map(Function::Select, &[self, a.on(self.tape), b.on(self.tape)])
    }

    /// The dimensions stay, with a size of 1. Unless they had that already, the result is float32.
    pub fn fold(self, fold: Fold, axes: &[usize]) -> Self {
        let mut shape = self.shape();
        if self.count() == 0 {
            axes.iter().for_each(|&axis| shape[axis] = 1);
            return self.tape.full(&shape, 0.0);
        }
        // One kernel folds dimensions that are neighbours in memory. The longest such run goes first.
        let order = self.order();
        let stored = Vec::from_iter(order.iter().copied().filter(|&axis| shape[axis] > 1));
        let runs = stored.chunk_by(|a, b| axes.contains(a) == axes.contains(b));
        let count = |run: &[usize]| run.iter().map(|&axis| self.size(axis)).product::<usize>();
        let Some(run) = runs.filter(|run| axes.contains(&run[0])).max_by_key(|run| count(run))
        else {
            return self;
        };
        let (outer, length) = (self.lines(&order, run[0]).outer, count(run));
        let lines = Lines { outer, length, inner: self.count() / outer / length };
        let input = vec![(self.value, self.view(&order))];
        let made = self.tape.push(
            Work::Fold(fold, lines),
            input,
            &[(ElementType::Float32, lines.count())],
        );
        run.iter().for_each(|&axis| shape[axis] = 1);
        self.tape.tensor(made[0], Strided::dense(&shape, &order)).fold(fold, axes)
    }

    pub fn sum(self, axes: &[usize]) -> Self {
        self.fold(Fold::Sum, axes)
    }

    /// The gradient of a broadcast from `shape`.
    pub fn sum_to(self, shape: &[usize]) -> Self {
        let added = self.rank() - shape.len();
        let is_repeated = |&axis: &usize| axis < added || shape[axis - added] != self.size(axis);
        self.sum(&Vec::from_iter((0..self.rank()).filter(is_repeated))).reshape(shape)
    }

    /// The elements along these dimensions. It is at least 1, so that an empty mean is zero.
    pub fn divisor(self, axes: &[usize]) -> f32 {
        axes.iter().map(|&axis| self.size(axis)).product::<usize>().max(1) as f32
    }
}

macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<'t, T: Operand<'t>> $name<T> for Tensor<'t> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(Binary::$name, other)
            }
        }

        impl<'t> $name<Tensor<'t>> for f32 {
            type Output = Tensor<'t>;

            fn $method(self, other: Tensor<'t>) -> Tensor<'t> {
                self.on(other.tape).binary(Binary::$name, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Tensor<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}
