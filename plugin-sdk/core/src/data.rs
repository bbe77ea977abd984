//! Samples, micro-batches and their descriptions.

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
    /// The fields that hold numbers, without a batch dimension.
    pub tensors: Named<Tensor>,
    /// The fields that hold text. A graph cannot read them.
    pub texts: Named<String>,
}

/// A micro-batch. The first axis of each tensor runs over its samples.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// The number of samples.
    pub size: usize,
    /// The fields and, for a loss or a metric, the model's outputs, which hide fields of their
    /// names.
    pub tensors: Named<Tensor>,
    /// Each text field, with a string for each sample.
    pub texts: Named<Vec<String>>,
}

macro_rules! tensor_access {
    ($($holder:ty),*) => {$(
        impl $holder {
            /// The tensor of that name, or an error that lists the names there are.
            pub fn tensor(&self, name: &str) -> Result<&Tensor> {
                find(&self.tensors, name)
            }

            /// As [`tensor`](Self::tensor), to change it in place.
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

            /// [`set`](Self::set), for a chain of calls.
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

    /// Adds a text field, which must not be there already.
    #[must_use]
    pub fn with_text(mut self, name: &str, text: impl Into<String>) -> Self {
        self.texts.push((name.to_owned(), text.into()));
        self
    }
}

impl Batch {
    /// The type of each tensor: the inputs of a graph for this micro-batch.
    pub fn types(&self) -> Named<TensorType> {
        self.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.tensor_type())).collect()
    }

    /// The samples' tensors, row after row. `None` unless there are some samples, without texts, and
    /// alike in the names, order, types and shapes of their tensors.
    pub fn stack(samples: &[Sample]) -> Option<Self> {
        let first = &samples.first()?.tensors;
        if samples.iter().any(|it| !it.texts.is_empty() || it.tensors.len() != first.len()) {
            return None;
        }
        let tensors = first.iter().enumerate().map(|(nth, (name, like))| {
            let elements = with_elements!(&like.elements, row => {
                let mut rows = row[..0].to_vec();
                rows.reserve_exact(samples.len() * row.len());
                for (other, tensor) in samples.iter().map(|sample| &sample.tensors[nth]) {
                    let is_alike = other == name && tensor.shape == like.shape;
                    let values = tensor.values().ok().filter(|it| is_alike && it.len() == row.len());
                    rows.extend_from_slice(values?);
                }
                Element::wrap(rows)
            });
            Some((name.clone(), Tensor { shape: [&[samples.len()], &like.shape[..]].concat(), elements }))
        });
        Some(Self {
            size: samples.len(),
            tensors: tensors.collect::<Option<_>>()?,
            texts: Vec::new(),
        })
    }

    /// Some of the samples. A tensor without a row a sample stays whole.
    ///
    /// # Panics
    /// If `rows` reaches past the batch.
    #[must_use]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let cut = |tensor: &Tensor| tensor.rows_of_batch(self.size, rows.clone());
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
    /// What samples and graphs call it. By convention a model reads `input`, and a loss `target`.
    pub name: String,
    /// `None` for text.
    pub dtype: Option<DType>,
    /// One sample's axes; `None` where the size varies. The host then pads, and adds
    /// `<name>.lengths`: int64 `[batch, axes]`.
    pub shape: Vec<Option<usize>>,
    /// Samples may lack it. The host then fills it with padding, and adds `<name>.present`: uint8
    /// `[batch]`.
    pub optional: bool,
    /// What the host fills in where a sample is short of elements.
    #[serde(with = "any_float")]
    pub padding: f64,
    /// If not empty, each element is an index into these names, or the padding.
    pub classes: Vec<String>,
    /// If not empty, the names of the elements.
    pub columns: Vec<String>,
}

/// JSON has no NaN and no infinity, so there they go as text.
mod any_float {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Written {
        Number(f64),
        Text(String),
    }

    pub fn serialize<S: Serializer>(value: &f64, to: S) -> Result<S::Ok, S::Error> {
        let is_text = to.is_human_readable() && !value.is_finite();
        if is_text { to.collect_str(value) } else { value.serialize(to) }
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
        if !from.is_human_readable() {
            return f64::deserialize(from);
        }
        match Written::deserialize(from)? {
            Written::Number(value) => Ok(value),
            Written::Text(text) => text.parse().map_err(D::Error::custom),
        }
    }
}

impl Field {
    /// The label of a sample that has none; PyTorch's default `ignore_index`.
    pub const NO_CLASS: i64 = -100;
    /// A sampler is told of this field if the training set is rescanned, and may `read` it, alone:
    /// an int64 hash of all of a sample but its label, which finds it under another number.
    pub const SAMPLE_HASH: &str = "sample.hash";

    /// A tensor of the same shape in every sample.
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

    /// A string in each sample, such as a caption that a transform will tokenise.
    pub fn text(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// The shape, if it is the same for every sample.
    pub fn fixed_shape(&self) -> Option<Vec<usize>> {
        self.shape.iter().copied().collect()
    }
}

/// What a set holds. A dataset gives it, and each transform amends it for the plugins after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Description {
    /// The number of samples, whose indices are `0..length`.
    pub length: u64,
    /// All the tensors and texts that a sample may have.
    pub fields: Vec<Field>,
}

impl Description {
    /// Whether every sample has every field, and in one shape, so that none is ever padded.
    pub fn is_uniform(&self) -> bool {
        self.fields.iter().all(|field| !field.optional && !field.shape.contains(&None))
    }

    /// The types of a micro-batch of that many samples, for the fields whose shapes are fixed.
    pub fn batch_types(&self, size: usize) -> Named<crate::TensorType> {
        let of_field = |field: &Field| {
            let shape = [vec![size], field.fixed_shape()?].concat();
            Some((field.name.clone(), crate::TensorType::new(field.dtype?, shape)))
        };
        self.fields.iter().filter_map(of_field).collect()
    }

    /// The field of that name, or an error that lists the names there are.
    pub fn field(&self, name: &str) -> Result<&Field> {
        self.position(name).map(|at| &self.fields[at])
    }

    /// As [`field`](Self::field), for a transform to say what it changes.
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

/// What a set or a graph is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mode {
    /// Variables change, and dropout acts.
    Train,
    /// Outputs are compared with targets, and nothing changes.
    Evaluate,
    /// As evaluation, for samples that may have no targets.
    Predict,
}

/// What a dataset is opened for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Role {
    /// Whether this is the training set, an evaluated one, or one to predict.
    pub mode: Mode,
    /// Follows from the seed and the mode, for datasets that generate their samples.
    pub key: crate::Key,
    /// The training set, when this is another: its classes and columns are the ones to use. During
    /// a rescan, `build_index` finds the set's own description here.
    pub training: Option<Description>,
}

/// A dataset's samples as they cross to the host. The SDK joins them; no plugin has to.
#[doc(hidden)]
pub enum Joined {
    /// As [`Batch::stack`] gives them.
    Stacked(Batch),
    /// They cannot be stacked.
    Loose(Vec<Sample>),
}

/// What a transform takes and gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// One sample to one sample, before they are joined.
    Sample,
    /// Samples to a micro-batch, in place of the host's padding and stacking.
    Collate,
    /// A micro-batch to a micro-batch.
    Batch,
    /// As `Sample`, with a `map_batch` that gives each sample the very same, so it cannot draw from
    /// its key. The host may make that one call instead, where samples are small and need no padding.
    Either,
}
