use std::fmt;
use std::ops::Range;
use std::slice::ChunksExact;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, bail, ensure};

/// The longest that a tensor's shape may be, counting the batch dimension.
pub const MAX_AXES: usize = 8;
/// Every element of a tensor can be addressed by a signed 32-bit index.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    /// The only type that has gradients.
    Float32,
    /// Classes, indices and lengths.
    Int64,
    /// Bytes, and booleans as 0 and 1.
    Uint8,
}

impl DType {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Int64 => 8,
            Self::Uint8 => 1,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Float32 => "float32",
            Self::Int64 => "int64",
            Self::Uint8 => "uint8",
        })
    }
}

/// All that a graph knows of a tensor while it is built. It displays as `float32 [32, 8]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorType {
    /// The type of its elements.
    pub dtype: DType,
    /// The size of each axis, outermost first. A scalar has none.
    pub shape: Vec<usize>,
}

impl TensorType {
    /// Takes any shape; [`check`](Self::check) says whether it is within bounds.
    pub fn new(dtype: DType, shape: impl Into<Vec<usize>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// Float32 elements in this shape.
    pub fn float(shape: impl Into<Vec<usize>>) -> Self {
        Self::new(DType::Float32, shape)
    }

    /// Fails if it has more axes or elements than a tensor may.
    pub fn check(&self) -> Result<()> {
        checked_count(&self.shape).map(drop)
    }

    /// The number of elements, which is 1 for a scalar.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of all its elements together.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype.bytes()
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

/// The number of elements, once it is sure that no product of these sizes can overflow.
pub(crate) fn checked_count(shape: &[usize]) -> Result<usize> {
    ensure!(
        shape.len() <= MAX_AXES,
        "a tensor has {} dimensions; the limit is {MAX_AXES}",
        shape.len()
    );
    let extent = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    ensure!(
        extent.is_some_and(|count| count <= MAX_ELEMENTS),
        "shape {shape:?} has more than {MAX_ELEMENTS} elements"
    );
    Ok(shape.iter().product())
}

/// A tensor's values. [`with_elements!`](crate::with_elements) runs the same code on any of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Elements {
    /// Of [`DType::Float32`].
    Float32(Vec<f32>),
    /// Of [`DType::Int64`].
    Int64(Vec<i64>),
    /// Of [`DType::Uint8`].
    Uint8(Vec<u8>),
}

/// Evaluates `$body` with `$values` bound to the vector inside an [`Elements`], whatever its type.
#[macro_export]
macro_rules! with_elements {
    ($elements:expr, $values:ident => $body:expr) => {
        match $elements {
            $crate::Elements::Float32($values) => $body,
            $crate::Elements::Int64($values) => $body,
            $crate::Elements::Uint8($values) => $body,
        }
    };
}

/// Evaluates `$body` with `$element` naming the Rust type of a [`DType`].
#[macro_export]
macro_rules! with_dtype {
    ($dtype:expr, $element:ident => $body:expr) => {
        match $dtype {
            $crate::DType::Float32 => {
                type $element = f32;
                $body
            }
            $crate::DType::Int64 => {
                type $element = i64;
                $body
            }
            $crate::DType::Uint8 => {
                type $element = u8;
                $body
            }
        }
    };
}

/// A Rust type that tensors can hold: `f32`, `i64` or `u8`.
pub trait Element: Copy + Default + PartialOrd + Send + Sync + 'static {
    /// The type of a tensor that holds it.
    const DTYPE: DType;
    /// Takes the vector over, without a copy.
    fn wrap(values: Vec<Self>) -> Elements;
    /// `None` if the elements are of another type.
    fn view(elements: &Elements) -> Option<&[Self]>;
    /// As [`view`](Self::view), to change them in place.
    fn view_mut(elements: &mut Elements) -> Option<&mut [Self]>;
    /// Rounds toward zero and saturates, where `Self` is an integer.
    fn from_f64(value: f64) -> Self;
    /// Exact, except for an `i64` beyond 2⁵³.
    fn to_f64(self) -> f64;
}

macro_rules! element {
    ($($type:ty: $name:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$name;
            fn wrap(values: Vec<Self>) -> Elements {
                Elements::$name(values)
            }
            fn view(elements: &Elements) -> Option<&[Self]> {
                if let Elements::$name(values) = elements { Some(values) } else { None }
            }
            fn view_mut(elements: &mut Elements) -> Option<&mut [Self]> {
                if let Elements::$name(values) = elements { Some(values) } else { None }
            }
            #[inline(always)]
            fn from_f64(value: f64) -> Self {
                value as Self
            }
            #[inline(always)]
            fn to_f64(self) -> f64 {
                self as f64
            }
        }
    )*};
}
element!(f32: Float32, i64: Int64, u8: Uint8);

/// A dense tensor in row-major order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tensor {
    /// The size of each axis, outermost first. A scalar has none.
    pub shape: Vec<usize>,
    /// As many values as the shape's product. The last axis varies fastest.
    pub elements: Elements,
}

impl Tensor {
    /// Fails unless the values fill the shape exactly.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Result<Self> {
        let tensor = Self { shape: shape.into(), elements: T::wrap(values) };
        tensor.check()?;
        Ok(tensor)
    }

    /// One value and no axes, as a sample's class is.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self { shape: Vec::new(), elements: T::wrap(vec![value]) }
    }

    /// One axis, as long as `values`.
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self { shape: vec![values.len()], elements: T::wrap(values) }
    }

    /// Whether the shape is within bounds and matches the number of elements.
    pub fn check(&self) -> Result<()> {
        let (wanted, held) = (checked_count(&self.shape)?, self.count());
        ensure!(wanted == held, "shape {:?} needs {wanted} elements, not {held}", self.shape);
        Ok(())
    }

    /// The number of elements that it holds.
    pub fn count(&self) -> usize {
        with_elements!(&self.elements, values => values.len())
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        match self.elements {
            Elements::Float32(_) => DType::Float32,
            Elements::Int64(_) => DType::Int64,
            Elements::Uint8(_) => DType::Uint8,
        }
    }

    /// Those rows, if it has one for each sample of a batch of `size`, and otherwise all of it.
    ///
    /// # Panics
    /// If `rows` reaches past the batch.
    #[must_use]
    pub fn rows_of_batch(&self, size: usize, rows: Range<usize>) -> Self {
        match &self.shape[..] {
            [first, rest @ ..] if *first == size => {
                let each: usize = rest.iter().product();
                let kept = rows.start * each..rows.end * each;
                let elements =
                    with_elements!(&self.elements, all => Element::wrap(all[kept].to_vec()));
                Self { shape: [&[rows.len()], rest].concat(), elements }
            }
            _ => self.clone(),
        }
    }

    /// Its element type and shape.
    pub fn tensor_type(&self) -> TensorType {
        TensorType::new(self.dtype(), self.shape.clone())
    }

    /// The size of all its elements together.
    pub fn bytes(&self) -> usize {
        self.count() * self.dtype().bytes()
    }

    /// All elements, or an error if they are not of type `T`. Nothing is converted.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        T::view(&self.elements).ok_or_else(|| wrong_type(T::DTYPE, self.dtype()))
    }

    /// As [`values`](Self::values), to change them in place.
    pub fn values_mut<T: Element>(&mut self) -> Result<&mut [T]> {
        let dtype = self.dtype();
        T::view_mut(&mut self.elements).ok_or_else(|| wrong_type(T::DTYPE, dtype))
    }

    /// Each row of a tensor with two axes, such as one sample's scores out of `[batch, classes]`.
    ///
    /// ```
    /// let scores = trainer_core::Tensor::new([2, 2], vec![1i64, 2, 3, 4])?;
    /// assert!(scores.each_row::<i64>()?.eq([[1, 2], [3, 4]]));
    /// assert!(scores.each_row::<f32>().is_err());
    /// # trainer_core::Result::<()>::Ok(())
    /// ```
    pub fn each_row<T: Element>(&self) -> Result<ChunksExact<'_, T>> {
        let [_, columns @ (1..)] = self.shape[..] else {
            bail!("expected a tensor of [rows, columns], found {:?}", self.shape);
        };
        Ok(self.values()?.chunks_exact(columns))
    }

    /// Converts the tensor to float32 if it is not, and gives its values.
    pub fn make_float(&mut self) -> &mut [f32] {
        let floats = match &self.elements {
            Elements::Float32(_) => None,
            Elements::Int64(values) => Some(values.iter().map(|&v| v as f32).collect()),
            Elements::Uint8(values) => Some(floats_of_bytes(values)),
        };
        if let Some(floats) = floats {
            self.elements = Elements::Float32(floats);
        }
        f32::view_mut(&mut self.elements).unwrap_or_default()
    }
}

/// In chunks, since a sandboxed loop checks its deadline on each iteration.
fn floats_of_bytes(bytes: &[u8]) -> Vec<f32> {
    let (runs, rest) = bytes.as_chunks::<16>();
    let mut floats = Vec::with_capacity(bytes.len().div_ceil(16));
    floats.extend(runs.iter().map(|run| run.map(f32::from)));
    let mut floats = floats.into_flattened();
    floats.extend(rest.iter().map(|&byte| f32::from(byte)));
    floats
}

fn wrong_type(wanted: DType, found: DType) -> Error {
    Error::new(format!("expected a tensor of {wanted}, found {found}"))
}
