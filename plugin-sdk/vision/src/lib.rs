//! What the standard image transforms and models share. It uses only the public API of
//! `trainer-sdk`, and other plugins are welcome to it.

pub mod annotations;
pub mod augment;
pub mod boxes;
pub mod clips;
pub mod colour;
pub mod dense;
mod fields;
pub mod geometry;
pub mod masks;
pub mod networks;
pub mod overlap;
pub mod warp;

pub use fields::{FieldTransform, FieldsTable, OnFields};
