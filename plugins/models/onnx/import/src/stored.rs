//! A file's tensors. Their bytes stay in the file until a graph needs them.

use std::collections::HashMap;
use std::rc::Rc;

use half::{bf16, f16};
use trainer_sdk::host::attributes::{FilePlace, FloatType, SavedType};
use trainer_sdk::prelude::*;

use crate::proto;

/// Bytes read at once, which is a whole number of any element.
const PIECE: usize = 1 << 20;

/// The element types that can be read.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Float,
    Half,
    Bfloat,
    Double,
    Int32,
    Int64,
    Uint8,
    Bool,
}

impl Format {
    pub fn from_code(code: i64) -> Result<Self> {
        let name = match code {
            1 => return Ok(Self::Float),
            2 => return Ok(Self::Uint8),
            6 => return Ok(Self::Int32),
            7 => return Ok(Self::Int64),
            9 => return Ok(Self::Bool),
            11 => return Ok(Self::Double),
            3 => "int8",
            4 => "uint16",
            5 => "int16",
            8 => "string",
            10 => "float16",
            12 => "uint32",
            13 => "uint64",
            16 => "bfloat16",
            _ => &format!("number {code}"),
        };
        bail!("element type {name} is not supported; export the model in float32")
    }

    /// What it is computed as.
    pub fn dtype(self) -> DType {
        match self {
            Self::Float | Self::Half | Self::Bfloat | Self::Double => DType::Float32,
            Self::Int32 | Self::Int64 => DType::Int64,
            Self::Uint8 | Self::Bool => DType::Uint8,
        }
    }

    pub fn saved_type(self) -> SavedType {
        match self {
            Self::Float | Self::Half | Self::Bfloat | Self::Double => SavedType::Float32,
            Self::Int32 => SavedType::Int32,
            Self::Int64 => SavedType::Int64,
            Self::Uint8 => SavedType::Uint8,
            Self::Bool => SavedType::Bool,
        }
    }

    fn bytes(self) -> usize {
        match self {
            Self::Double | Self::Int64 => 8,
            Self::Float | Self::Int32 => 4,
            Self::Half | Self::Bfloat => 2,
            Self::Uint8 | Self::Bool => 1,
        }
    }
}

/// The model's file, while it is in memory.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub path: &'a str,
    pub bytes: &'a [u8],
}

enum Place {
    Here(Tensor),
    File { path: String, offset: u64 },
}

pub struct Stored {
    pub shape: Vec<usize>,
    pub format: Format,
    place: Place,
}

impl Stored {
    pub fn new(tensor: proto::Tensor, origin: Origin) -> Result<Self> {
        let format = match tensor.data_type {
            // Values may be stored so, though nothing is computed so.
            10 => Format::Half,
            16 => Format::Bfloat,
            code => Format::from_code(code.into())?,
        };
        let shape = sizes(&tensor.dims)?;
        let length = shape.iter().product::<usize>() as u64 * format.bytes() as u64;
        let place = if !tensor.external_data.is_empty() {
            external(&tensor.external_data, length, origin.path)?
        } else if let Some(first) = tensor.raw_data.first() {
            let held = tensor.raw_data.len() as u64;
            ensure!(held == length, "shape {shape:?} needs {length} bytes, not {held}");
            let Some(offset) = origin.bytes.element_offset(first) else { bail!("it is damaged") };
            Place::File { path: origin.path.into(), offset: offset as u64 }
        } else {
            Place::Here(listed(tensor, format, &shape)?)
        };
        Ok(Self { shape, format, place })
    }

    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// Where the host can read it by itself.
    pub fn file_place(&self) -> Option<FilePlace> {
        let Place::File { path, offset } = &self.place else { return None };
        let dtype = match self.format {
            Format::Float => FloatType::Float32,
            Format::Half => FloatType::Float16,
            Format::Bfloat => FloatType::Bfloat16,
            _ => return None,
        };
        Some(FilePlace { path: path.clone(), offset: *offset, dtype })
    }

    pub fn read(&self) -> Result<Tensor> {
        let file = match &self.place {
            Place::Here(tensor) => return Ok(tensor.clone()),
            Place::File { path, offset } => (&**path, *offset),
        };
        match self.format {
            Format::Float => self.decode(file, f32::from_le_bytes),
            Format::Half => self.decode(file, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Format::Bfloat => self.decode(file, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Format::Double => self.decode(file, |bytes| f64::from_le_bytes(bytes) as f32),
            Format::Int32 => self.decode(file, |bytes| i64::from(i32::from_le_bytes(bytes))),
            Format::Int64 => self.decode(file, i64::from_le_bytes),
            Format::Uint8 | Format::Bool => self.decode(file, u8::from_le_bytes),
        }
    }

    fn decode<const WIDTH: usize, T: Element>(
        &self,
        (path, offset): (&str, u64),
        element: impl Fn([u8; WIDTH]) -> T,
    ) -> Result<Tensor> {
        let (count, mut values) = (self.count(), Vec::new());
        values.try_reserve_exact(count)?;
        while values.len() < count {
            let at = offset + values.len() as u64 * WIDTH as u64;
            let bytes =
                files::read_at(path, at, (count - values.len()).min(PIECE / WIDTH) * WIDTH)?;
            values.extend(bytes.as_chunks().0.iter().copied().map(&element));
        }
        Tensor::new(&*self.shape, values)
    }
}

/// The initializers in order, and then each deduplicated one with the values of the one that was
/// kept.
pub fn by_name(
    initializers: Vec<proto::Tensor>,
    deduplicated: Vec<(String, String)>,
    origin: Origin,
) -> Result<Vec<(String, Rc<Stored>)>> {
    let mut all = Vec::new();
    for tensor in initializers {
        let name = tensor.name.clone();
        let stored = Stored::new(tensor, origin).map_err(|it| it.at(format_args!("`{name}`")))?;
        all.push((name, Rc::new(stored)));
    }
    let known: HashMap<_, _> = all.iter().cloned().collect();
    all.extend(
        deduplicated.into_iter().filter_map(|(name, kept)| Some((name, known.get(&kept)?.clone()))),
    );
    Ok(all)
}

/// A shape that a tensor may have.
pub fn sizes(given: &[i64]) -> Result<Vec<usize>> {
    let Ok(shape) = given.iter().map(|&size| size.try_into()).collect::<Result<Vec<_>, _>>() else {
        bail!("{given:?} is not a valid shape")
    };
    TensorType::float(&*shape).check().map(|()| shape)
}

fn listed(tensor: proto::Tensor, format: Format, shape: &[usize]) -> Result<Tensor> {
    let (doubles, words) = (tensor.double_data.iter(), tensor.int32_data.iter());
    match format {
        Format::Float => Tensor::new(shape, tensor.float_data),
        Format::Half => {
            Tensor::new(shape, words.map(|&it| f16::from_bits(it as u16).to_f32()).collect())
        }
        Format::Bfloat => {
            Tensor::new(shape, words.map(|&it| bf16::from_bits(it as u16).to_f32()).collect())
        }
        Format::Double => Tensor::new(shape, doubles.map(|&it| it as f32).collect()),
        Format::Int32 => Tensor::new(shape, words.map(|&it| i64::from(it)).collect()),
        Format::Int64 => Tensor::new(shape, tensor.int64_data),
        Format::Uint8 | Format::Bool => Tensor::new(shape, words.map(|&it| it as u8).collect()),
    }
}

fn external(entries: &[proto::Entry], length: u64, model: &str) -> Result<Place> {
    let location = proto::look_up(entries, "location").unwrap_or_default();
    ensure!(
        !location.starts_with('/') && location.split(['/', '\\']).all(|part| part != ".."),
        "its data is in {location:?}, which is outside the model's folder"
    );
    let number = |key: &str, default| match proto::look_up(entries, key) {
        Some(text) => {
            text.parse().map_err(|_| Error::new(format!("{text:?} is not a valid {key}")))
        }
        None => Ok(default),
    };
    let (offset, held): (u64, u64) = (number("offset", 0)?, number("length", length)?);
    ensure!(held == length, "its shape needs {length} bytes, not {held}");

    let path = files::join(&model[..model.rfind('/').map_or(0, |slash| slash + 1)], location);
    let Ok(size) = File::open(&path).map(|file| file.size()) else {
        let advice =
            if path == format!("{model}.data") { "" } else { ", and list it under `read`" };
        bail!(
            "its data is in {path}, which cannot be read. Keep that file beside the model{advice}"
        )
    };
    let fits = offset.checked_add(length).is_some_and(|end| end <= size);
    ensure!(fits, "{path} ends before the {length} bytes at offset {offset}");
    Ok(Place::File { path, offset })
}
