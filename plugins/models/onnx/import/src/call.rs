//! One node with its inputs, as an operator sees it.

use std::rc::Rc;

use trainer_sdk::prelude::*;

use crate::nodes::{Attribute, Node};

/// What a name in the file stands for.
#[derive(Clone)]
pub enum Item<'g> {
    /// Its numbers are known already, as a shape's are.
    Known(Rc<Tensor>),
    Live(Value<'g>),
    Sequence(Rc<[Value<'g>]>),
}

impl<'g> Item<'g> {
    pub fn value(&self, graph: &'g Graph) -> Result<Value<'g>> {
        match self {
            Self::Known(tensor) => graph.constant(Tensor::clone(tensor)),
            Self::Live(value) => Ok(*value),
            Self::Sequence(_) => bail!("expected a tensor, found a sequence"),
        }
    }

    /// A large constant goes into the graph now, so that its readers share one node.
    pub fn placed(self, graph: &'g Graph) -> Result<Self> {
        match self {
            Self::Known(tensor) if tensor.count() > crate::fold::MAX_FOLDED_ELEMENTS => {
                graph.constant(Rc::unwrap_or_clone(tensor)).map(Self::Live)
            }
            other => Ok(other),
        }
    }

    pub fn tensor_type(&self) -> Result<TensorType> {
        match self {
            Self::Known(tensor) => Ok(tensor.tensor_type()),
            Self::Live(value) => Ok(value.tensor_type()),
            Self::Sequence(_) => bail!("expected a tensor, found a sequence"),
        }
    }
}

impl From<Tensor> for Item<'_> {
    fn from(tensor: Tensor) -> Self {
        Self::Known(tensor.into())
    }
}

pub struct Call<'g> {
    pub graph: &'g Graph,
    pub node: &'g Node,
    /// `None` where an optional one is left out.
    pub inputs: Vec<Option<Item<'g>>>,
    pub opset: i64,
}

macro_rules! attributes {
    ($($method:ident: $case:ident $type:ty, $what:literal;)*) => {$(
        pub fn $method(&self, name: &str) -> Result<Option<&'g $type>> {
            match self.node.attribute(name) {
                None => Ok(None),
                Some(Attribute::$case(value)) => Ok(Some(value)),
                Some(_) => bail!("attribute `{name}` must be {}", $what),
            }
        }
    )*};
}

impl<'g> Call<'g> {
    pub fn has(&self, nth: usize) -> bool {
        self.item(nth).is_ok()
    }

    /// Whether anything reads this output.
    pub fn wants(&self, nth: usize) -> bool {
        self.node.outputs.get(nth).is_some_and(|name| !name.is_empty())
    }

    pub fn item(&self, nth: usize) -> Result<&Item<'g>> {
        let item = self.inputs.get(nth).and_then(Option::as_ref);
        item.ok_or_else(|| Error::new(format!("input {nth} is missing")))
    }

    pub fn input(&self, nth: usize) -> Result<Value<'g>> {
        self.item(nth)?.value(self.graph)
    }

    pub fn optional(&self, nth: usize) -> Result<Option<Value<'g>>> {
        self.has(nth).then(|| self.input(nth)).transpose()
    }

    pub fn all(&self) -> Result<Vec<Value<'g>>> {
        (0..self.inputs.len().max(1)).map(|nth| self.input(nth)).collect()
    }

    /// An input that decides a shape, or else what is computed.
    pub fn known(&self, nth: usize) -> Result<&Tensor> {
        let Item::Known(tensor) = self.item(nth)? else {
            bail!("input {nth} depends on the data; it must be computed from shapes and constants")
        };
        Ok(tensor)
    }

    pub fn known_ints(&self, nth: usize) -> Result<Option<&[i64]>> {
        self.has(nth).then(|| self.known(nth)?.values()).transpose()
    }

    pub fn known_number(&self, nth: usize) -> Result<Option<f64>> {
        let only = |tensor: &Tensor| {
            ensure!(tensor.count() == 1, "input {nth} must be one number");
            Ok(with_elements!(&tensor.elements, all => all[0].to_f64()))
        };
        self.has(nth).then(|| only(self.known(nth)?)).transpose()
    }

    /// A list that was an attribute in older operator sets, and is input 1 in newer ones.
    pub fn listed(&self, name: &str) -> Result<Option<&[i64]>> {
        self.ints(name)?.map_or_else(|| self.known_ints(1), |list| Ok(Some(list)))
    }

    attributes! {
        int: Int i64, "an integer";
        float: Float f32, "a number";
        text: Text str, "a string";
        ints: Ints [i64], "integers";
        floats: Floats [f32], "numbers";
        texts: Texts [String], "strings";
        tensor: Tensor Tensor, "a tensor";
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        Ok(*self.int(name)?.unwrap_or(&default))
    }

    pub fn float_or(&self, name: &str, default: f32) -> Result<f32> {
        Ok(*self.float(name)?.unwrap_or(&default))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.int_or(name, 0)? != 0)
    }

    /// A string that is one of the choices, of which the first is the default.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'g str> {
        let given = self.text(name)?.unwrap_or(choices[0]);
        ensure!(choices.contains(&given), "`{name}` {given:?} is not supported");
        Ok(given)
    }

    /// The attribute `axis`, counted from the start of `x`.
    pub fn axis(&self, x: Value, default: i64) -> Result<isize> {
        axis(self.int_or("axis", default)?, x.shape().len())
    }

    pub fn indices(&self, indices: impl Iterator<Item = i64>) -> Result<Value<'g>> {
        self.graph.constant(Tensor::vector(indices.collect()))
    }
}

/// One of `rank` axes, counted from the start.
pub fn axis(given: i64, rank: usize) -> Result<isize> {
    let axis = if given < 0 { given + rank as i64 } else { given };
    ensure!((0..rank as i64).contains(&axis), "dim {given} is out of range for {rank} dimensions");
    Ok(axis as isize)
}

pub fn axes(given: &[i64], rank: usize) -> Result<Vec<isize>> {
    given.iter().map(|&each| axis(each, rank)).collect()
}

/// A size, of which two can be added without overflow.
pub fn size(given: i64) -> Result<usize> {
    ensure!((0..=trainer_sdk::MAX_ELEMENTS as i64).contains(&given), "{given} is not a valid size");
    Ok(given as usize)
}

/// Bounds a count of things that the plugin lists or unrolls itself.
pub fn check_limit(count: usize, limit: usize, what: &str) -> Result<usize> {
    ensure!(count <= limit, "{count} {what} are too many; the limit is {limit}");
    Ok(count)
}

/// A shape that lays `size` elements along one of `rank` axes.
pub fn along(axis: isize, size: usize, rank: usize) -> Vec<usize> {
    (0..rank as isize).map(|each| if each == axis { size } else { 1 }).collect()
}
