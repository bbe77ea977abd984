//! The files of a capture. `python/trainer/_capture/writer.py` writes them.

use serde_json::Value as Json;
use trainer_core::attributes::{FloatType, SavedType};
use trainer_sdk::prelude::*;
use trainer_sdk::{Named, with_dtype};

use crate::sizes::Size;

const FORMAT: u32 = 1;

#[derive(Deserialize)]
struct Header {
    format: u32,
}

#[derive(Deserialize)]
pub struct Capture {
    #[serde(skip)]
    folder: String,
    pub variables: Vec<Variable>,
    /// The loss's, each with its `per`.
    pub terms: Named<String>,
    pub train: Vec<Trace>,
    pub evaluate: Vec<Trace>,
    pub losses: Vec<Trace>,
    /// `trainer.fit` lists none, since it has asked about them itself.
    #[serde(default)]
    pub copies: Vec<UntrainedCopy>,
}

/// A module that no gradient reaches, and that is like the trained one `of`.
#[derive(Deserialize)]
pub struct UntrainedCopy {
    pub copy: String,
    pub of: String,
    /// Their names below either module.
    pub parameters: Vec<String>,
}

#[derive(Deserialize)]
pub struct Variable {
    pub name: String,
    pub kind: Kind,
    pub shape: Vec<usize>,
    pub saved_as: SavedType,
    pub start: Start,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Parameter,
    Frozen,
    Buffer,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// At this offset in `weights.bin`.
    Stored(u64, FloatType),
    /// Whole numbers that float32 cannot hold, at this offset in `constants.bin`.
    Exact(u64),
    /// It is another name of that variable.
    Tied(String),
}

/// One run of `forward`, or of the loss.
#[derive(Deserialize)]
pub struct Trace {
    pub inputs: Vec<Input>,
    /// What its sizes must satisfy, each with its place in `guards.json`.
    pub guards: Vec<(Size, usize)>,
    pub nodes: Vec<Node>,
    pub outputs: Named<usize>,
    pub updates: Named<Update>,
}

#[derive(Deserialize)]
pub struct Input {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Size>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Node {
    Input(usize),
    Variable(String),
    /// At this offset in `constants.bin`.
    Constant(DType, Vec<usize>, u64),
    Scalar(DType, Size),
    Arange(Size),
    /// An operation's JSON, with `{"formula": ...}` for some of its numbers, and its inputs.
    Operation(Json, Vec<usize>),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Update {
    Average { value: usize, weight: Size, momentum: f32 },
    Count,
}

impl Capture {
    pub fn read(folder: &str) -> Result<Self> {
        let path = files::join(folder, "graph.json");
        let read = || {
            let bytes = files::read(&path)?;
            let Header { format } = serde_json::from_slice(&bytes)?;
            ensure!(format == FORMAT, "it has format {format}, which needs a newer trainer");
            Ok(Self { folder: folder.into(), ..serde_json::from_slice(&bytes)? })
        };
        read().map_err(|error: Error| Error::config("path", error.at(&path).message))
    }

    pub fn path(&self, file: &str) -> String {
        files::join(&self.folder, file)
    }

    pub fn constant(&self, dtype: DType, shape: &[usize], offset: u64) -> Result<Tensor> {
        let wanted = TensorType::new(dtype, shape);
        wanted.check()?;
        let length = wanted.count().saturating_mul(dtype.bytes());
        let bytes = files::read_at(&self.path("constants.bin"), offset, length)?;
        with_dtype!(dtype, T => {
            let values = bytes.as_chunks().0.iter().map(|&it| T::from_le_bytes(it));
            Tensor::new(shape, values.collect())
        })
    }

    /// A guard as Python would write it, with its line. Those are kept apart from the graph, so that
    /// a run outlasts an edit that only moves them.
    pub fn describe_guard(&self, nth: usize) -> Result<String> {
        let all: Vec<String> = serde_json::from_slice(&files::read(&self.path("guards.json"))?)?;
        Ok(all.into_iter().nth(nth).unwrap_or_default())
    }
}
