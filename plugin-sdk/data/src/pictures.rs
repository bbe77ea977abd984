//! What datasets of images share.

use trainer_sdk::host::attributes::{self, FieldAttributes};
use trainer_sdk::prelude::*;

use crate::folders::{files_at, found_in, has_extension, walk};
use crate::labels::trained;
use crate::shelf::{Known, Tally};

pub const EXTENSIONS: [&str; 11] =
    ["jpg", "jpeg", "png", "webp", "bmp", "jpe", "jfif", "tif", "tiff", "ppm", "pgm"];

/// Whether a file's first bytes are those of an image that the host decodes.
pub fn is_image(start: &[u8]) -> bool {
    matches!(
        start,
        [0xff, 0xd8, 0xff, ..]
            | [0x89, b'P', b'N', b'G', ..]
            | [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..]
            | [b'B', b'M', _, _, _, _, 0, 0, 0, 0, ..]
    )
}

/// Whether a file is an image. A file without a known extension may still be one.
pub fn is_image_file(path: &str, size: u64) -> Result<bool> {
    Ok(has_extension(path, &EXTENSIONS)
        || is_image(&files::read_at(path, 0, size.min(12) as usize)?))
}

/// The image at `path`, or else those in and below that folder, in the order of their names.
pub fn all_at(path: &str) -> Result<Vec<Known>> {
    let (mut images, mut others) = (Vec::new(), Tally::default());
    let mut add = |path: String, found: files::Metadata| {
        if is_image_file(&path, found.size)? {
            images.push(Known::new(path, found));
        } else {
            others.add(&path);
        }
        Ok(())
    };
    match files::stat(path)? {
        found if found.is_folder => walk(path, &mut add)?,
        found => add(path.to_owned(), found)?,
    }
    ensure!(
        !images.is_empty(),
        key = "path",
        "{path} holds no JPEG, PNG, WebP, BMP, TIFF or PNM image"
    );
    others.warn("are skipped, as they are not JPEG, PNG, WebP, BMP, TIFF or PNM");
    Ok(images)
}

/// The plain images that a model of images is to predict, if `path` holds those and no file of the
/// dataset's own format, which has these extensions.
pub fn instead_of(path: &str, extensions: &[&str], role: &Role) -> Result<Option<Vec<Known>>> {
    let is_picture = |input: &Field| {
        input.dtype == Some(DType::Uint8) && matches!(input.shape[..], [Some(1 | 3), None, None])
    };
    if role.mode != Mode::Predict || !trained(role, "input").is_some_and(is_picture) {
        return Ok(None);
    }
    let are_plain = match files::stat(path) {
        Ok(found) if found.is_folder => files_at(path, extensions).is_err(),
        Ok(found) => is_image_file(path, found.size)?,
        // It may be a pattern.
        Err(_) => false,
    };
    are_plain.then(|| all_at(path)).transpose()
}

/// For a dataset whose images are named in a file: the plain images to predict, unless `path` is
/// such a file, or a folder that has the one called `listing`.
pub fn unlisted(path: &str, listing: Option<&str>, role: &Role) -> Result<Option<Vec<Known>>> {
    let is_listed = listing.is_some_and(|name| found_in(path, name).is_some());
    if is_listed { Ok(None) } else { instead_of(path, &[], role) }
}

/// Enough of a file to tell a PNG's depth.
pub const HEAD_BYTES: u64 = 26;

/// The first images of a set, whose depth is looked at.
pub const LOOKED_AT: u64 = 4;

/// How many channels images are given, 1 or 3, and whether they have more than 8 bits.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Channels {
    Bytes(usize),
    Deep { deep: usize },
}

impl Channels {
    /// The config's number, or else the training set's, or else 3.
    pub fn new(given: Option<usize>, role: &Role) -> Result<Self> {
        let input = trained(role, "input");
        let of_training = || input?.shape.first().copied().flatten().filter(|&it| it == 1);
        let count = given.or_else(of_training).unwrap_or(3);
        ensure!(matches!(count, 1 | 3), key = "channels", "an image has 1 or 3 channels");
        let is_deep = input.is_some_and(|it| it.dtype == Some(DType::Float32));
        Ok(if is_deep { Self::Deep { deep: count } } else { Self::Bytes(count) })
    }

    fn count(self) -> usize {
        let (Self::Bytes(count) | Self::Deep { deep: count }) = self;
        count
    }

    /// A training set has the depth of its first images; any other, the training set's. `whole`
    /// reads the image that begins with `head`.
    pub fn fit(&mut self, role: &Role, head: &[u8], whole: impl FnOnce() -> Result<Vec<u8>>) {
        let is_deep = match head {
            _ if role.training.is_some() || matches!(self, Self::Deep { .. }) => return,
            [0x89, b'P', b'N', b'G', ..] => head.get(24) == Some(&16),
            [b'I', b'I', 42 | 43, 0, ..]
            | [b'M', b'M', 0, 42 | 43, ..]
            | [b'P', b'1'..=b'7', ..] => {
                let image = whole().and_then(|bytes| images::decode_exact(&bytes, 1));
                image.is_ok_and(|image| image.dtype() == DType::Float32)
            }
            _ => false,
        };
        if is_deep {
            *self = Self::Deep { deep: self.count() };
        }
    }

    /// As [`fit`](Self::fit), for the file of that number. One that cannot be read says nothing.
    pub fn fit_file(&mut self, role: &Role, nth: u64, file: &Known) {
        if nth < LOOKED_AT && role.training.is_none() {
            let head = files::read_at(&file.path, 0, file.size.min(HEAD_BYTES) as usize);
            self.fit(role, &head.unwrap_or_default(), || file.read());
        }
    }

    /// The field `input`. It also tells the host of its units, so `describe` must call it.
    pub fn field(self) -> Field {
        let dtype = if let Self::Bytes(_) = self { DType::Uint8 } else { DType::Float32 };
        let units = Some(attributes::Units::Levels);
        _ = attributes::set_field("input", &FieldAttributes { units, ..Default::default() });
        Field::varying("input", dtype, &[Some(self.count()), None, None])
    }

    pub fn decode(self, bytes: &[u8]) -> Result<Tensor> {
        let Self::Deep { deep } = self else { return images::decode(bytes, self.count()) };
        let mut image = images::decode_exact(bytes, deep)?;
        image.make_float();
        Ok(image)
    }

    pub fn load(self, file: &Known) -> Result<Tensor> {
        self.decode(&file.read()?).map_err(|error| error.at(&file.path))
    }
}

/// Adds `input` to a sample, unless a [`peek`](Dataset::peek) is for other fields.
pub fn with_input(
    sample: Sample,
    fields: &[String],
    load: impl FnOnce() -> Result<Tensor>,
) -> Result<Sample> {
    Ok(if fields.iter().any(|field| field == "input") {
        sample.with("input", load()?)
    } else {
        sample
    })
}
