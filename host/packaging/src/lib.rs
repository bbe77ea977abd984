//! `trainer plugin new`, `build`, `inspect` and `list`. A project gets its own copy of the SDK from the
//! binary, so it needs no checkout, and is built against the contract of the trainer that builds it.

mod c;
mod cargo;
mod carried;
pub mod inspect;
mod plugin_file;
mod project;
mod python;
mod rust;
mod tools;
mod version;

pub use plugin_file::PluginFile;
pub use project::{Language, Project, Template};
