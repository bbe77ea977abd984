//! Runs plugins: the only crate that knows WebAssembly.
//!
//! A [`Sandbox`] compiles a file to a [`Plugin`]. A [`Binding`] adds a config table and the paths
//! that it grants. Each kind ([`Dataset`], [`Model`], …) opens a binding as an instance with a
//! store of its own, and checks what comes back. Every failure is a `Fault`.

mod admission;
mod deadline;
mod digests;
mod engine;
mod files;
mod grants;
mod imports;
mod index;
mod initial_values;
mod instance;
mod kind;
mod kinds;
mod open_file;
mod profiler;
mod retry;
mod spec;
mod stack;

pub use admission::{CONTRACT, LoadError, Manifest};
pub use digests::{BLOCK, Conflict, Digests, FileDigests, Version};
pub use engine::{Plugin, ROOM_TO_GROW, Sandbox};
pub use files::{Extent, FileSizes, SampleRead};
pub use grants::{FileName, Grants, Pattern};
pub use imports::{FieldsAttributes, Keeper};
pub use index::{Index, IndexBytes};
pub use initial_values::InitialValues;
pub use instance::Binding;
pub use kind::Kind;
pub use kinds::{Dataset, Loss, Metric, Model, Sampler, Scheduler, Transform};
pub use open_file::OpenFile;
pub use profiler::Profiler;
pub use retry::{Note, Restartable, retry_by_sample, with_retry};
pub use spec::{PYTHON_PLUGIN, PluginSpec};

mod bindings {
    wasmtime::component::bindgen!({ path: "../../wit", world: "all-exports" });

    use trainer::plugin::types;
    trainer_core::wire_types!(types);
}
