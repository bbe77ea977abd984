//! Elementwise operations of two or three values, which broadcast together.

use std::ops;

use trainer_core::op::{Binary, Compare, Op, Unary};

use super::Value;
use crate::{DType, Element, Result, ensure, with_dtype};

/// The other side of an operation: a [`Value`], a number, or the result of another operation.
pub trait Operand<'g> {
    /// As a value in `other`'s graph. A number takes `other`'s element type.
    fn beside(self, other: Value<'g>) -> Result<Value<'g>>;
}

impl<'g> Operand<'g> for Value<'g> {
    fn beside(self, _other: Value<'g>) -> Result<Value<'g>> {
        Ok(self)
    }
}

impl<'g> Operand<'g> for Result<Value<'g>> {
    fn beside(self, _other: Value<'g>) -> Result<Value<'g>> {
        self
    }
}

impl<'g> Operand<'g> for f64 {
    fn beside(self, other: Value<'g>) -> Result<Value<'g>> {
        let dtype = other.dtype();
        with_dtype!(dtype, T => {
            let number = T::from_f64(self);
            let fits = dtype == DType::Float32 || number.to_f64() == self;
            ensure!(fits, "{dtype} cannot hold {self}; cast the tensor first");
            other.graph.scalar(number)
        })
    }
}

impl<'g> Operand<'g> for f32 {
    fn beside(self, other: Value<'g>) -> Result<Value<'g>> {
        f64::from(self).beside(other)
    }
}

impl<'g> Operand<'g> for i64 {
    fn beside(self, other: Value<'g>) -> Result<Value<'g>> {
        match other.dtype() {
            DType::Int64 => other.graph.scalar(self),
            _ => (self as f64).beside(other),
        }
    }
}

impl<'g> Operand<'g> for i32 {
    fn beside(self, other: Value<'g>) -> Result<Value<'g>> {
        i64::from(self).beside(other)
    }
}

macro_rules! comparisons {
    ($($method:ident: $function:ident $sign:literal),*) => {$(
        #[doc = concat!("1 where `self ", $sign, " other`, and 0 elsewhere, as uint8.")]
        pub fn $method(self, other: impl Operand<'g>) -> Result<Self> {
            let op = Op::Compare { function: Compare::$function };
            self.graph.apply(op, &[self, other.beside(self)?])
        }
    )*};
}

impl<'g> Value<'g> {
    /// Each element to a power.
    pub fn pow(self, exponent: impl Operand<'g>) -> Result<Self> {
        self.binary(Binary::Pow, exponent)
    }

    /// The larger of each pair of elements.
    pub fn maximum(self, other: impl Operand<'g>) -> Result<Self> {
        self.binary(Binary::Maximum, other)
    }

    /// The smaller of each pair of elements.
    pub fn minimum(self, other: impl Operand<'g>) -> Result<Self> {
        self.binary(Binary::Minimum, other)
    }

    comparisons! { eq: Eq "==", ne: Ne "!=", lt: Lt "<", le: Le "<=", gt: Gt ">", ge: Ge ">=" }

    /// `torch.where` of this condition: `chosen` where it is not 0, and `otherwise` where it is.
    pub fn select(self, chosen: Self, otherwise: impl Operand<'g>) -> Result<Self> {
        self.graph.apply(Op::Select, &[self, chosen, otherwise.beside(chosen)?])
    }

    fn binary(self, function: Binary, other: impl Operand<'g>) -> Result<Self> {
        self.graph.apply(Op::Binary { function }, &[self, other.beside(self)?])
    }
}

macro_rules! operators {
    ($($operator:ident: $method:ident),*) => {$(
        impl<'g, T: Operand<'g>> ops::$operator<T> for Value<'g> {
            type Output = Result<Self>;

            fn $method(self, other: T) -> Result<Self> {
                self.binary(Binary::$operator, other)
            }
        }

        impl<'g> ops::$operator<Value<'g>> for f32 {
            type Output = Result<Value<'g>>;

            fn $method(self, other: Value<'g>) -> Self::Output {
                self.beside(other)?.binary(Binary::$operator, other)
            }
        }
    )*};
}
operators!(Add: add, Sub: sub, Mul: mul, Div: div);

impl ops::Neg for Value<'_> {
    type Output = Result<Self>;

    fn neg(self) -> Result<Self> {
        self.apply(Op::Unary { function: Unary::Neg })
    }
}
