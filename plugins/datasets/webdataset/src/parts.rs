//! The files of a sample that become fields as they are: images, NumPy arrays and text.

use std::io::Read;

use trainer_data::labels::trained;
use trainer_data::npy::{Encoding, Header};
use trainer_data::pictures::{Channels, EXTENSIONS};
use trainer_data::shelf::{Place, Shelf};
use trainer_data::table::Extent;
use trainer_sdk::MAX_AXES;
use trainer_sdk::prelude::*;

const LARGEST_ARRAY: u64 = 1 << 28;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Form {
    Image,
    Array,
    Text,
}

impl Form {
    pub fn of(extension: &str) -> Self {
        match extension.rsplit('.').next() {
            Some("npy") => Self::Array,
            Some("txt") => Self::Text,
            _ => Self::Image,
        }
    }
}

/// One file of one sample, past any header.
#[derive(Clone, Serialize, Deserialize)]
pub struct Member {
    pub place: Place,
    pub size: u64,
    pub array: Option<(Encoding, Vec<usize>)>,
}

impl Member {
    pub fn read(&self, shards: Shelf) -> Result<Vec<u8>> {
        self.place.read(shards, 0, self.size.try_into()?)
    }
}

/// A field, as far as the samples so far tell.
pub struct Part {
    pub name: String,
    /// `None` for that of any image.
    pub extension: Option<String>,
    pub form: Form,
    pub dtype: Option<DType>,
    /// Whether the first sample has it, unless the config says so.
    pub is_present: Option<bool>,
    extent: Extent,
}

impl Part {
    pub fn new(name: &str, extension: Option<String>, is_present: Option<bool>) -> Self {
        let (name, form) = (name.to_owned(), extension.as_deref().map_or(Form::Image, Form::of));
        Self { name, extension, form, dtype: None, is_present, extent: Extent::default() }
    }

    pub fn takes(&self, extension: &str) -> bool {
        self.extension.as_ref().map_or(EXTENSIONS.contains(&extension), |own| own == extension)
    }

    /// Reads an array up to its elements.
    pub fn read_header(&mut self, file: &mut impl Read, size: u64) -> Result<(Header, Vec<usize>)> {
        let header = Header::read(file, size)?;
        let Some(dtype) = header.encoding.dtype() else { bail!("it holds text, not numbers") };
        let first = *self.dtype.get_or_insert(dtype);
        ensure!(first == dtype, "it is read as {dtype}, and earlier samples as {first}");
        ensure!(header.bytes <= LARGEST_ARRAY, "it is over {} MiB", LARGEST_ARRAY >> 20);
        ensure!(header.shape.len() < MAX_AXES, "a sample has at most {} dimensions", MAX_AXES - 1);
        ensure!(
            !header.is_fortran || header.shape.len() < 2,
            "it is in Fortran order; save numpy.ascontiguousarray of it"
        );
        let sizes = header.shape.iter().map(|&size| Ok(size.try_into()?));
        let mut shape = sizes.collect::<Result<Vec<_>>>()?;
        // As in other datasets, a scalar input or regression target has one axis.
        let is_regression = self.name == "target" && dtype == DType::Float32;
        if shape.is_empty() && (self.name == "input" || is_regression) {
            shape.push(1);
        }
        self.extent.include(&shape).map(|()| (header, shape))
    }

    pub fn field(&self, channels: Channels, role: &Role) -> Field {
        let mut shape = self.extent.0.clone().unwrap_or_default();
        // A small set may lack the variety that the model was built for.
        let known = trained(role, &self.name).filter(|known| known.shape.len() == shape.len());
        for (size, known) in shape.iter_mut().zip(known.iter().flat_map(|known| &known.shape)) {
            *size = known.and(*size);
        }
        match (self.form, self.dtype) {
            (Form::Image, _) => channels.field(),
            (_, Some(dtype)) => Field::varying(&self.name, dtype, &shape),
            _ if self.name == "input" => Field::varying("input", DType::Uint8, &[None]),
            _ => Field::text(&self.name),
        }
    }
}
