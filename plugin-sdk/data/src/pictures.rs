//! What datasets of images share.

use trainer_sdk::prelude::*;

use crate::folders::{files_at, found_in, has_extension, walk};
use crate::labels::trained;
use crate::shelf::{Known, Tally};

pub const EXTENSIONS: [&str; 7] = ["jpg", "jpeg", "png", "webp", "bmp", "jpe", "jfif"];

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

/// Whether a file is an image. A name without a known extension is no proof against.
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
    ensure!(!images.is_empty(), key = "path", "{path} holds no JPEG, PNG, WebP or BMP image");
    others.warn("are left out, as they are not JPEG, PNG, WebP or BMP");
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

/// How many channels images are given: 1 or 3.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Channels(usize);

impl Channels {
    /// The config's number, or else the training set's, or else 3.
    pub fn new(given: Option<usize>, role: &Role) -> Result<Self> {
        let of_training =
            || trained(role, "input")?.shape.first().copied().flatten().filter(|&it| it == 1);
        let channels = given.or_else(of_training).unwrap_or(3);
        ensure!(matches!(channels, 1 | 3), key = "channels", "an image has 1 or 3 channels");
        Ok(Self(channels))
    }

    /// The field `input`.
    pub fn field(self) -> Field {
        Field::varying("input", DType::Uint8, &[Some(self.0), None, None])
    }

    pub fn decode(self, bytes: &[u8]) -> Result<Tensor> {
        images::decode(bytes, self.0)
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
