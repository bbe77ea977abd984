//! The host's services outside a sandbox, for unit tests. Each thread is a host of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Seek, SeekFrom};
use std::time::UNIX_EPOCH;

pub use codecs::{decode_image, resize_image};

use super::Level;
use super::files::Metadata;
use crate::Named;

thread_local! {
    pub static INDEX: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    pub static EARLIER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    pub static LOG: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
    pub static KEPT: RefCell<Named<Vec<u8>>> = const { RefCell::new(Vec::new()) };
    pub static MICRO_BATCHES: RefCell<Vec<usize>> = RefCell::new(vec![1]);
    pub static FILES: RefCell<BTreeMap<String, Vec<u8>>> = const { RefCell::new(BTreeMap::new()) };
}

pub fn log(level: Level, message: &str) {
    LOG.with_borrow_mut(|log| log.push(format!("{level:?}: {message}")));
}

/// No clock runs natively.
pub fn progress() {}

pub fn micro_batches() -> Vec<usize> {
    MICRO_BATCHES.with_borrow(Clone::clone)
}

pub fn keep(name: &str, contents: &[u8]) -> Result<(), String> {
    KEPT.with_borrow_mut(|kept| kept.push((name.to_owned(), contents.to_vec())));
    Ok(())
}

fn at_path<T>(path: &str, action: impl FnOnce() -> io::Result<T>) -> Result<T, String> {
    action().map_err(|error| format!("{path}: {error}"))
}

fn in_memory(contents: &[u8]) -> Metadata {
    let stamp = BuildHasherDefault::<DefaultHasher>::new().hash_one(contents);
    Metadata { is_folder: false, size: contents.len() as u64, stamp }
}

pub fn stat(path: &str) -> Result<Metadata, String> {
    if let Some(metadata) = FILES.with_borrow(|files| files.get(path).map(|it| in_memory(it))) {
        return Ok(metadata);
    }
    let found = at_path(path, || fs::metadata(path))?;
    let since = found.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let stamp = since.unwrap_or_default().as_nanos() as u64;
    Ok(Metadata { is_folder: found.is_dir(), size: found.len(), stamp })
}

pub fn read_file(path: &str, offset: u64, length: u32) -> Result<Vec<u8>, String> {
    at_path(path, || {
        FILES.with_borrow(|files| match files.get(path) {
            Some(contents) => read_part(io::Cursor::new(contents), offset, length),
            None => read_part(fs::File::open(path)?, offset, length),
        })
    })
}

fn read_part(mut file: impl Read + Seek, offset: u64, length: u32) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(length.into()).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn entries(path: &str) -> Result<Vec<String>, String> {
    at_path(path, || {
        let names = fs::read_dir(path)?.map(|entry| Ok(entry?.file_name().display().to_string()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    })
}

thread_local! {
    static FIELDS: std::cell::RefCell<std::collections::HashMap<String, String>> = Default::default();
}

pub fn set_attributes(subject: super::Subject, name: &str, json: &str) -> Result<(), String> {
    if subject == super::Subject::Field {
        FIELDS.with_borrow_mut(|fields| fields.insert(name.into(), json.into()));
    }
    Ok(())
}

pub fn field_attributes(name: &str) -> String {
    FIELDS.with_borrow(|fields| fields.get(name).cloned()).unwrap_or_else(|| "{}".into())
}

pub fn warp_image(
    image: crate::Tensor,
    matrix: &[f64],
    is_bilinear: bool,
    fill: f32,
) -> crate::Result<crate::Tensor> {
    trainer_core::warp::warp(&image, matrix, is_bilinear, fill)
}

/// Natively, every image has 8 bits.
pub use codecs::decode_image as decode_exact_image;

pub fn append_index(bytes: &[u8]) -> Result<(), String> {
    INDEX.with_borrow_mut(|index| index.extend_from_slice(bytes));
    Ok(())
}

pub fn index_size() -> u64 {
    INDEX.with_borrow(|index| index.len() as u64)
}

pub use append_index as append_stamps;

/// No limit holds natively.
pub fn reserve_index(_bytes: u64) -> Result<(), String> {
    Ok(())
}

pub fn earlier_size() -> u64 {
    EARLIER.with_borrow(|index| index.len() as u64)
}

pub fn read_index(offset: u64, length: u32) -> Result<Vec<u8>, String> {
    INDEX.with_borrow(|index| part(index, offset, length))
}

pub fn read_earlier(offset: u64, length: u32) -> Result<Vec<u8>, String> {
    EARLIER.with_borrow(|index| part(index, offset, length))
}

fn part(index: &[u8], offset: u64, length: u32) -> Result<Vec<u8>, String> {
    let bytes = index.get(offset as usize..).and_then(|rest| rest.get(..length as usize));
    bytes
        .map(<[u8]>::to_vec)
        .ok_or_else(|| format!("the index ends before {length} bytes at {offset}"))
}

#[cfg(feature = "native-images")]
mod codecs {
    use image::imageops::{self, FilterType};
    use image::{DynamicImage, GrayImage, ImageDecoder, ImageReader};

    use crate::host::images::Filter;
    use crate::{Result, Tensor, bail, ensure};

    pub fn decode_image(bytes: &[u8], channels: usize) -> Result<Tensor> {
        ensure!(matches!(channels, 1 | 3), "an image has 1 or 3 channels, not {channels}");
        let reader = ImageReader::new(std::io::Cursor::new(bytes)).with_guessed_format()?;
        let mut decoder = reader.into_decoder()?;
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        let shape = [channels, image.height() as usize, image.width() as usize];
        let pixels = match channels {
            1 => image.into_luma8().into_raw(),
            _ => image.into_rgb8().into_raw(),
        };
        let planes = (0..channels).flat_map(|plane| pixels.iter().skip(plane).step_by(channels));
        Tensor::new(shape, planes.copied().collect())
    }

    pub fn resize_image(image: Tensor, size: [usize; 2], filter: Filter) -> Result<Tensor> {
        let [channels @ (1 | 3), height @ (1..), width @ (1..)] = image.shape[..] else {
            bail!("shape {:?} is not that of an image", image.shape);
        };
        let filter = match filter {
            Filter::Nearest => FilterType::Nearest,
            Filter::Bilinear => FilterType::Triangle,
            Filter::Bicubic => FilterType::CatmullRom,
        };
        let planes = image.values::<u8>()?.chunks(height * width);
        let resized = planes
            .filter_map(|plane| GrayImage::from_raw(width as u32, height as u32, plane.to_vec()))
            .flat_map(|plane| {
                imageops::resize(&plane, size[1] as u32, size[0] as u32, filter).into_raw()
            });
        Tensor::new([channels, size[0], size[1]], resized.collect())
    }
}

#[cfg(not(feature = "native-images"))]
mod codecs {
    use crate::host::images::Filter;
    use crate::{Result, Tensor, bail};

    const OFF: &str = "outside a sandbox, images need trainer-sdk's `native-images` feature";

    pub fn decode_image(_bytes: &[u8], _channels: usize) -> Result<Tensor> {
        bail!("{OFF}")
    }

    pub fn resize_image(_image: Tensor, _size: [usize; 2], _filter: Filter) -> Result<Tensor> {
        bail!("{OFF}")
    }
}
