//! Tests through the real binary, real Wasm and real processes. They are one program, to link once.

mod authors;
mod contract;
mod cuda;
mod files;
mod from_pytorch;
mod hub;
mod intent;
mod onnx;
mod parameters;
mod plugin_faults;
mod precision;
mod pytorch;
mod recovery;
mod refusals;
mod results;
mod run_folder;
mod same_bits;
mod samplers;
mod sandbox;
mod support;
mod torch_files;
mod training;
mod watching;
mod weights;
mod workloads;
