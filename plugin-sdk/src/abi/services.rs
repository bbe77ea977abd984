//! The host's services in a sandbox. `host::native` has the same functions for native builds.

use trainer_core::wire::Wire;

pub use super::worlds::imports::trainer::plugin::files::{entries, read as read_file};
pub use super::worlds::imports::trainer::plugin::host::{keep, progress};
pub use super::worlds::imports::trainer::plugin::index::{
    append as append_index, append_stamps, earlier_size, read as read_index, read_earlier,
    reserve as reserve_index, size as index_size,
};
use super::worlds::imports::trainer::plugin::{attributes, batching, files, host, images};
use crate::host::files::Metadata;
use crate::host::images::Filter;
use crate::host::{Level, Subject};
use crate::{Error, Result, Tensor};

pub fn log(level: Level, message: &str) {
    let level = match level {
        Level::Debug => host::Level::Debug,
        Level::Info => host::Level::Info,
        Level::Warn => host::Level::Warn,
    };
    host::log(level, message);
}

pub fn micro_batches() -> Vec<usize> {
    batching::micro_batches().into_iter().map(|size| size as usize).collect()
}

pub fn stat(path: &str) -> Result<Metadata, String> {
    let files::Metadata { is_folder, size, stamp } = files::stat(path)?;
    Ok(Metadata { is_folder, size, stamp })
}

pub fn set_attributes(subject: Subject, name: &str, json: &str) -> Result<(), String> {
    let subject = match subject {
        Subject::Variable => attributes::Subject::Variable,
        Subject::Field => attributes::Subject::Field,
    };
    attributes::set(subject, name, json)
}

pub fn field_attributes(name: &str) -> String {
    attributes::get(attributes::Subject::Field, name)
}

pub fn decode_exact_image(bytes: &[u8], channels: usize) -> Result<Tensor> {
    Wire::lift(images::decode_exact(bytes, channels.lower()).map_err(Error::new)?)
}

pub fn decode_image(bytes: &[u8], channels: usize) -> Result<Tensor> {
    Wire::lift(images::decode(bytes, channels.lower()).map_err(Error::new)?)
}

pub fn resize_image(image: Tensor, [height, width]: [usize; 2], filter: Filter) -> Result<Tensor> {
    let filter = match filter {
        Filter::Nearest => images::Filter::Nearest,
        Filter::Bilinear => images::Filter::Bilinear,
        Filter::Bicubic => images::Filter::Bicubic,
    };
    let resized = images::resize(&image.lower(), height.lower(), width.lower(), filter);
    Wire::lift(resized.map_err(Error::new)?)
}

pub fn warp_image(image: Tensor, matrix: &[f64], is_bilinear: bool, fill: f32) -> Result<Tensor> {
    Wire::lift(images::warp(&image.lower(), matrix, is_bilinear, fill).map_err(Error::new)?)
}
