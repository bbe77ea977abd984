//! Conversions between these types and the ones generated from `wit/types.wit`.
//!
//! The guest's and the host's generators give types of the same names and fields, so one table,
//! [`wire_types!`](crate::wire_types), serves both sides.

use crate::op::Op;
use crate::{Key, Result};

/// A type whose form in the contract is `W`.
pub trait Wire<W>: Sized {
    fn lower(self) -> W;
    /// Fails where the contract's types allow what ours do not.
    fn lift(wire: W) -> Result<Self>;
}

macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl Wire<$type> for $type {
            fn lower(self) -> Self {
                self
            }
            fn lift(wire: Self) -> Result<Self> {
                Ok(wire)
            }
        }
    )*};
}
unchanged!((), bool, u64, f32, f64, String, Vec<u8>, Vec<i64>);

impl Wire<u32> for usize {
    fn lower(self) -> u32 {
        u32::try_from(self).unwrap_or(u32::MAX)
    }
    fn lift(wire: u32) -> Result<Self> {
        Ok(wire as usize)
    }
}

impl Wire<u64> for Key {
    fn lower(self) -> u64 {
        self.0
    }
    fn lift(wire: u64) -> Result<Self> {
        Ok(Self(wire))
    }
}

impl Wire<String> for Op {
    fn lower(self) -> String {
        // An `Op` has no maps, so it always serialises.
        serde_json::to_string(&self).unwrap_or_default()
    }
    fn lift(wire: String) -> Result<Self> {
        serde_json::from_str(&wire).map_err(|error| crate::Error::from(error).at("an operation"))
    }
}

impl<W, T: Wire<W>> Wire<Vec<W>> for Vec<T> {
    fn lower(self) -> Vec<W> {
        self.into_iter().map(T::lower).collect()
    }
    fn lift(wire: Vec<W>) -> Result<Self> {
        wire.into_iter().map(T::lift).collect()
    }
}

impl<W, T: Wire<W>> Wire<Option<W>> for Option<T> {
    fn lower(self) -> Option<W> {
        self.map(T::lower)
    }
    fn lift(wire: Option<W>) -> Result<Self> {
        wire.map(T::lift).transpose()
    }
}

impl<V, W, A: Wire<V>, B: Wire<W>> Wire<(V, W)> for (A, B) {
    fn lower(self) -> (V, W) {
        (self.0.lower(), self.1.lower())
    }
    fn lift(wire: (V, W)) -> Result<Self> {
        Ok((A::lift(wire.0)?, B::lift(wire.1)?))
    }
}

/// The bytes that a guest has spelt as characters.
pub fn from_latin1(text: &str) -> Result<Vec<u8>> {
    let bytes: Result<_, _> = text.chars().map(u8::try_from).collect();
    bytes.map_err(|_| crate::Error::new("a `latin1` text has a character past U+00FF"))
}

/// Implements [`Wire`] for every type of the contract, given the module generated for `types`.
#[doc(hidden)]
#[macro_export]
macro_rules! wire_types {
    ($wit:ident) => {
        const _: () = {
            use $crate::graph::*;
            use $crate::wire::Wire;
            use $crate::*;

            $crate::wire_types! { @records $wit
                TensorType { dtype, shape }
                Sample { name, tensors, texts }
                Batch { size, tensors, texts }
                Field { name, dtype, shape, optional, padding, classes, columns }
                Description { length, fields }
                Role { mode, key, training }
                Variable { name, kind, shape, init }
                Average { value, weight, momentum }
                Follow { variable, momentum }
                Graph { nodes, outputs, updates }
                Term { name, weight, per }
                Ratio { name, per, better }
                Objective { form, terms, metrics, coupled }
                Gradient { term, output, tensor }
                LossValue { totals, gradients, per_sample }
                Figure { name, value, better }
                Evaluation { step, epoch, figures }
                Progress { step, epoch, step_in_epoch, steps_in_epoch, planned_steps }
                Group { name, rate }
                Epoch { number, dataset_length, batch, key }
                EpochPlan { length, distinct, observe }
                Scoring { indices, tensors }
                Observation { indices, tensors }
            }
            $crate::wire_types! { @variants $wit
                DType as Dtype { Float32, Int64, Uint8 }
                Joined as Joined { Stacked(v), Loose(v) }
                Mode as Mode { Train, Evaluate, Predict }
                Stage as Stage { Sample, Collate, Batch, Either }
                Init as Init { Constant(v), Uniform(v), Normal(v), Values(v), Copy(v), Count }
                VariableKind as VariableKind { Parameter, Frozen, Buffer }
                Node as Node { Input(v), Variable(v), Constant(v), Operation(v) }
                Rule as Rule { Average(v), Follow(v), Count }
                Better as Better { WhenHigher, WhenLower }
                Form as Form { Graph, Sandbox }
                Decision as Decision { Rates(v), Stop }
                Request as Request { Score(v), Read(v), Revise(v), Begin(v) }
            }

            // A Rust plugin's errors carry no trace; its panics have a backtrace.
            impl Wire<$wit::Error> for Error {
                fn lower(self) -> $wit::Error {
                    $wit::Error { message: self.message, key: self.key, trace: Vec::new() }
                }
                fn lift(wire: $wit::Error) -> Result<Self> {
                    Ok(Self { message: wire.message, key: wire.key })
                }
            }

            impl Wire<$wit::Operation> for Operation {
                fn lower(self) -> $wit::Operation {
                    $wit::Operation { json: self.op.lower(), inputs: self.inputs.lower() }
                }
                fn lift(wire: $wit::Operation) -> Result<Self> {
                    Ok(Self { op: Wire::lift(wire.json)?, inputs: Wire::lift(wire.inputs)? })
                }
            }

            // Elements are moved, never walked, and no tensor gets in with a false shape.
            impl Wire<$wit::Tensor> for Tensor {
                fn lower(self) -> $wit::Tensor {
                    let elements = match self.elements {
                        Elements::Float32(values) => $wit::Elements::Float32(values),
                        Elements::Int64(values) => $wit::Elements::Int64(values),
                        Elements::Uint8(values) => $wit::Elements::Uint8(values),
                    };
                    $wit::Tensor { shape: self.shape.lower(), elements }
                }
                fn lift(wire: $wit::Tensor) -> Result<Self> {
                    let shape: Vec<usize> = Wire::lift(wire.shape)?;
                    match wire.elements {
                        $wit::Elements::Float32(values) => Self::new(shape, values),
                        $wit::Elements::Int64(values) => Self::new(shape, values),
                        $wit::Elements::Uint8(values) => Self::new(shape, values),
                        $wit::Elements::Latin1(text) => Self::new(shape, wire::from_latin1(&text)?),
                    }
                }
            }
        };
    };
    (@records $wit:ident $($name:ident { $($field:ident),* })*) => {$(
        impl Wire<$wit::$name> for $name {
            fn lower(self) -> $wit::$name {
                $wit::$name { $($field: self.$field.lower()),* }
            }
            fn lift(wire: $wit::$name) -> Result<Self> {
                Ok(Self { $($field: Wire::lift(wire.$field)?),* })
            }
        }
    )*};
    (@variants $wit:ident $($name:ident as $wire:ident { $($case:ident $(($v:ident))?),* })*) => {$(
        impl Wire<$wit::$wire> for $name {
            fn lower(self) -> $wit::$wire {
                match self { $(Self::$case $(($v))? => $wit::$wire::$case $(($v.lower()))?),* }
            }
            fn lift(wire: $wit::$wire) -> Result<Self> {
                Ok(match wire { $($wit::$wire::$case $(($v))? => Self::$case $((Wire::lift($v)?))?),* })
            }
        }
    )*};
}
