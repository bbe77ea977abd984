//! `trainer plugin new` and `trainer plugin build`. A project gets its own copy of the SDK from the
//! binary, so it needs no checkout, and is built against the contract of the trainer that builds it.

mod c;
mod cargo;
mod carried;
mod project;
mod python;
mod rust;
mod tools;
pub mod version;

pub use project::{Language, Project, Template};
