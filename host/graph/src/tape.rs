//! A straight-line program of kernels, in which nothing is computed twice.

use std::collections::HashMap;
use std::rc::Rc;

use trainer_core::op::{Binary, Compare, Unary};
use trainer_core::{DType, Element, Tensor, with_dtype};

use crate::{Axis, Fold, Kernel, Lines, View};

/// A flat buffer: the result of the tape's entry of this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Value(pub usize);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    /// The batch's tensor of this name.
    Field(String),
    State {
        offset: usize,
        trainable: bool,
    },
    Constant(usize),
    /// The gradient that a loss in sandbox form gives a model output, for one gradient sum.
    Seed {
        output: usize,
        gradient: usize,
    },
    /// The same buffer as its input, through which no gradient flows.
    Detached,
    /// The same buffer as its first input. Its gradient flows to the others, by this [`Shortcut`].
    Composite(usize),
    Kernel(Kernel),
}

/// From the gradient of a composite's result, those of its inputs. It stands in for the rules of
/// the kernels that made the result, which would keep and read far more.
pub(crate) type Shortcut = Rc<dyn Fn(&mut Tape, Value) -> Vec<Value>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Entry {
    pub source: Source,
    pub inputs: Vec<Value>,
    pub dtype: DType,
    pub count: usize,
}

#[derive(Default)]
pub(crate) struct Tape {
    entries: Vec<Entry>,
    /// For each entry, whether a gradient flows from it to a parameter.
    differentiable: Vec<bool>,
    known: HashMap<Entry, Value>,
    constants: Vec<Tensor>,
    scalars: HashMap<(DType, u32), Value>,
    pub shortcuts: Vec<Shortcut>,
}

impl std::ops::Index<Value> for Tape {
    type Output = Entry;

    fn index(&self, value: Value) -> &Entry {
        &self.entries[value.0]
    }
}

impl Tape {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_differentiable(&self, value: Value) -> bool {
        self.differentiable[value.0]
    }

    pub fn into_constants(self) -> Vec<Tensor> {
        self.constants
    }

    /// Adds an entry, unless an equal one is there already.
    pub fn push(&mut self, source: Source, inputs: &[Value], dtype: DType, count: usize) -> Value {
        let entry = Entry { source, inputs: inputs.to_vec(), dtype, count };
        if let Some(&value) = self.known.get(&entry) {
            return value;
        }
        self.known.insert(entry.clone(), Value(self.len()));
        self.append(entry)
    }

    fn append(&mut self, entry: Entry) -> Value {
        let Entry { ref inputs, dtype, .. } = entry;
        self.differentiable.push(match entry.source {
            Source::State { trainable, .. } => trainable,
            Source::Kernel(_) | Source::Composite(_) => {
                dtype == DType::Float32 && inputs.iter().any(|&input| self.is_differentiable(input))
            }
            Source::Field(_) | Source::Constant(_) | Source::Seed { .. } | Source::Detached => {
                false
            }
        });
        self.entries.push(entry);
        Value(self.len() - 1)
    }

    /// A kernel whose result has the element type of its first input.
    pub fn run(&mut self, kernel: Kernel, inputs: &[Value], count: usize) -> Value {
        self.push(Source::Kernel(kernel), inputs, self[inputs[0]].dtype, count)
    }

    pub fn composite(
        &mut self,
        result: Value,
        inputs: &[Value],
        shortcut: impl Fn(&mut Self, Value) -> Vec<Value> + 'static,
    ) -> Value {
        self.shortcuts.push(Rc::new(shortcut));
        let source = Source::Composite(self.shortcuts.len() - 1);
        self.push(source, &[&[result], inputs].concat(), DType::Float32, self[result].count)
    }

    /// An elementwise kernel that is computed here, even if it is elsewhere too. So is all that
    /// follows from it.
    pub fn afresh(&mut self, kernel: Kernel, inputs: &[Value]) -> Value {
        let Entry { dtype, count, .. } = self[inputs[0]];
        self.append(Entry { source: Source::Kernel(kernel), inputs: inputs.into(), dtype, count })
    }

    /// The same entry again, at the end of the tape.
    pub fn repeat(&mut self, value: Value) -> Value {
        self.append(self[value].clone())
    }

    pub fn constant(&mut self, tensor: Tensor) -> Value {
        let (dtype, count) = (tensor.dtype(), tensor.count());
        self.constants.push(tensor);
        self.push(Source::Constant(self.constants.len() - 1), &[], dtype, count)
    }

    pub fn scalar(&mut self, dtype: DType, number: f32) -> Value {
        let key = (dtype, number.to_bits());
        if let Some(&value) = self.scalars.get(&key) {
            return value;
        }
        let value =
            with_dtype!(dtype, T => self.constant(Tensor::scalar(T::from_f64(number.into()))));
        self.scalars.insert(key, value);
        value
    }

    /// `count` floats, all equal to `number`.
    pub fn filled(&mut self, number: f32, count: usize) -> Value {
        let scalar = self.scalar(DType::Float32, number);
        self.copy(scalar, View::new(0, [Axis::new(count, 0)]))
    }

    pub fn copy(&mut self, x: Value, view: View) -> Value {
        let count = view.count();
        if view == View::whole(self[x].count) {
            x
        } else {
            self.run(Kernel::Copy(view), &[x], count)
        }
    }

    /// `count` elements: `x` in the view, and `fill` around it.
    pub fn place(&mut self, x: Value, view: View, fill: f32, count: usize) -> Value {
        if view == View::whole(count) {
            return x;
        }
        if let Some(inverse) = view.inverse(count) {
            return self.copy(x, inverse);
        }
        let fill = self.scalar(self[x].dtype, fill);
        self.run(Kernel::Place(view), &[x, fill], count)
    }

    /// Joins the parts row by row. Consecutive cuts of one buffer give that buffer back.
    pub fn concat(&mut self, parts: &[Value], rows: usize) -> Value {
        let (count, mut offset) = (parts.iter().map(|&part| self[part].count).sum(), 0);
        let whole = self[parts[0]].inputs.first().copied().filter(|&it| self[it].count == count);
        let is_cut = |part: &Value| {
            let Entry { source, inputs, count, .. } = &self[*part];
            let cut = View::new(offset, [Axis::new(*count, 1)]);
            offset += count;
            *source == Source::Kernel(Kernel::Copy(cut)) && Some(inputs[0]) == whole
        };
        let whole = whole.filter(|_| rows == 1 && parts.iter().all(is_cut));
        whole.unwrap_or_else(|| self.run(Kernel::Concat { rows }, parts, count))
    }

    pub fn unary(&mut self, function: Unary, x: Value) -> Value {
        self.run(Kernel::Unary(function), &[x], self[x].count)
    }

    pub fn binary(&mut self, function: Binary, a: Value, b: Value) -> Value {
        self.run(Kernel::Binary(function), &[a, b], self[a].count)
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        self.binary(Binary::Mul, a, b)
    }

    pub fn binary_with(&mut self, function: Binary, a: Value, number: f32) -> Value {
        let b = self.filled(number, self[a].count);
        self.binary(function, a, b)
    }

    pub fn compare(&mut self, function: Compare, a: Value, b: Value) -> Value {
        self.push(Source::Kernel(Kernel::Compare(function)), &[a, b], DType::Uint8, self[a].count)
    }

    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Value {
        self.push(Source::Kernel(Kernel::Select), &[condition, a, b], self[a].dtype, self[a].count)
    }

    pub fn cast(&mut self, x: Value, to: DType) -> Value {
        let Entry { dtype, count, .. } = self[x];
        if dtype == to { x } else { self.push(Source::Kernel(Kernel::Cast), &[x], to, count) }
    }

    pub fn reduce(&mut self, fold: Fold, x: Value, lines: Lines) -> Value {
        if lines.length == 1 {
            x
        } else {
            self.run(Kernel::Reduce(fold, lines), &[x], lines.count())
        }
    }

    /// Sums over the marked dimensions of `x`, given as a size and a mark each.
    pub fn sum_axes(&mut self, mut x: Value, axes: &[(usize, bool)]) -> Value {
        let axes: Vec<_> = axes.iter().filter(|(size, _)| *size != 1).collect();
        let runs: Vec<_> = axes.chunk_by(|a, b| a.1 == b.1).collect();
        let mut shape: Vec<usize> =
            runs.iter().map(|run| run.iter().map(|(size, _)| size).product()).collect();
        for at in (0..runs.len()).rev().filter(|&at| runs[at][0].1) {
            x = self.reduce(Fold::Sum, x, Lines::along(&shape, at));
            shape[at] = 1;
        }
        x
    }
}
