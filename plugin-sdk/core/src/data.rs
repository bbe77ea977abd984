//! Samples, micro-batches and their descriptions. `wit/types.wit` gives each field's meaning.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{DType, Element, Error, Result, Tensor, TensorType, ensure, with_elements};

/// Values by name, in a fixed order.
pub type Named<T> = Vec<(String, T)>;

/// The value called `name`, or an error that lists the names there are.
pub fn find<'a, T>(named: &'a [(String, T)], name: &str) -> Result<&'a T> {
    position(named, name).map(|at| &named[at].1)
}

fn position<T>(named: &[(String, T)], name: &str) -> Result<usize> {
    let found = named.iter().position(|(other, _)| other == name);
    found.ok_or_else(|| unknown(name, named.iter().map(|(name, _)| name)))
}

pub(crate) fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> Error {
    let known: Vec<_> = known.map(|name| format!("`{name}`")).collect();
    Error::new(format!("unknown name `{name}`, expected one of {}", known.join(", ")))
}

/// One example: named tensors and texts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// Where it came from, for reports.
    pub name: String,
    pub tensors: Named<Tensor>,
    pub texts: Named<String>,
}

/// A micro-batch. The first axis of each tensor runs over its samples.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    pub size: usize,
    pub tensors: Named<Tensor>,
    pub texts: Named<Vec<String>>,
}

macro_rules! tensor_access {
    ($($holder:ty),*) => {$(
        impl $holder {
            pub fn tensor(&self, name: &str) -> Result<&Tensor> {
                find(&self.tensors, name)
            }

            pub fn tensor_mut(&mut self, name: &str) -> Result<&mut Tensor> {
                position(&self.tensors, name).map(|at| &mut self.tensors[at].1)
            }

            /// Adds a tensor, or replaces the one of that name.
            pub fn set(&mut self, name: &str, tensor: Tensor) {
                match self.tensors.iter_mut().find(|(other, _)| other == name) {
                    Some((_, held)) => *held = tensor,
                    None => self.tensors.push((name.to_owned(), tensor)),
                }
            }

            #[must_use]
            pub fn with(mut self, name: &str, tensor: Tensor) -> Self {
                self.set(name, tensor);
                self
            }
        }
    )*};
}
tensor_access!(Sample, Batch);

impl Sample {
    /// Takes a tensor out, if there is one of that name.
    pub fn remove(&mut self, name: &str) -> Option<Tensor> {
        let at = self.tensors.iter().position(|(other, _)| other == name)?;
        Some(self.tensors.remove(at).1)
    }

    #[must_use]
    pub fn with_text(mut self, name: &str, text: impl Into<String>) -> Self {
        self.texts.push((name.to_owned(), text.into()));
        self
    }
}

impl Batch {
    pub fn types(&self) -> Named<TensorType> {
        self.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.tensor_type())).collect()
    }

    /// Some of the samples. A tensor without a row a sample stays whole.
    ///
    /// # Panics
    /// If `rows` reaches past the batch.
    #[must_use]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let cut = |tensor: &Tensor| match &tensor.shape[..] {
            [size, rest @ ..] if *size == self.size => {
                let each: usize = rest.iter().product();
                let kept = rows.start * each..rows.end * each;
                let elements =
                    with_elements!(&tensor.elements, all => Element::wrap(all[kept].to_vec()));
                Tensor { shape: [&[rows.len()], rest].concat(), elements }
            }
            _ => tensor.clone(),
        };
        let tensors = self.tensors.iter().map(|(name, tensor)| (name.clone(), cut(tensor)));
        let texts = self
            .texts
            .iter()
            .map(|(name, all)| (name.clone(), all.get(rows.clone()).unwrap_or_default().to_vec()));
        Self { size: rows.len(), tensors: tensors.collect(), texts: texts.collect() }
    }
}

/// One named part of every sample.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    /// `None` for text.
    pub dtype: Option<DType>,
    /// `None` where the size varies from sample to sample.
    pub shape: Vec<Option<usize>>,
    pub optional: bool,
    pub padding: f64,
    /// If not empty, each element is an index into these names, or the padding.
    pub classes: Vec<String>,
    /// If not empty, the names of the elements.
    pub columns: Vec<String>,
}

impl Field {
    /// The label of a sample that has none; PyTorch's default `ignore_index`.
    pub const NO_CLASS: i64 = -100;

    pub fn tensor(name: &str, dtype: DType, shape: &[usize]) -> Self {
        let shape = shape.iter().copied().map(Some).collect();
        Self { dtype: Some(dtype), shape, ..Self::text(name) }
    }

    /// One class a sample, as an int64 scalar.
    pub fn class(name: &str, classes: Vec<String>) -> Self {
        Self::tensor(name, DType::Int64, &[]).of_classes(classes)
    }

    /// A tensor whose size may vary along the axes that are `None`.
    pub fn varying(name: &str, dtype: DType, shape: &[Option<usize>]) -> Self {
        Self { dtype: Some(dtype), shape: shape.to_vec(), ..Self::text(name) }
    }

    /// Makes each element an index into `classes`.
    #[must_use]
    pub fn of_classes(self, classes: Vec<String>) -> Self {
        Self { classes, padding: Self::NO_CLASS as f64, ..self }
    }

    pub fn text(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// The shape, if it is the same for every sample.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().copied().collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub length: u64,
    pub fields: Vec<Field>,
}

impl Description {
    pub fn field(&self, name: &str) -> Result<&Field> {
        self.position(name).map(|at| &self.fields[at])
    }

    pub fn field_mut(&mut self, name: &str) -> Result<&mut Field> {
        self.position(name).map(|at| &mut self.fields[at])
    }

    /// The class names of a field that holds one class a sample. Any other field is an error.
    pub fn classes(&self, name: &str) -> Result<&[String]> {
        let field = self.field(name)?;
        let is_class = field.shape.is_empty() && !field.classes.is_empty();
        ensure!(is_class, "`{name}` must hold one class a sample");
        Ok(&field.classes)
    }

    fn position(&self, name: &str) -> Result<usize> {
        let found = self.fields.iter().position(|field| field.name == name);
        found.ok_or_else(|| unknown(name, self.fields.iter().map(|field| &field.name)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    Train,
    Evaluate,
    Predict,
}

/// What a dataset is opened for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Role {
    pub mode: Mode,
    pub key: crate::Key,
    /// The training set, when this is another: its classes and columns are the ones to use.
    pub training: Option<Description>,
}

/// What a transform takes and gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Sample,
    Collate,
    Batch,
}
