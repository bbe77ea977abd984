//! NVIDIA GPUs as a `Device`, and NCCL as their `AllReduce`.
//!
//! The libraries are found at run time, so this builds and loads without them. No call here blocks
//! on the device if it can be polled instead; the few that must are under the supervisor's deadline.

mod all_reduce;
pub mod api;
mod blas;
mod chain_source;
mod communicator;
mod compile;
mod context;
mod conv_pass;
mod cost;
mod cudnn;
mod device;
mod deviceless;
mod driver;
mod estimate;
mod install;
mod loopback;
mod modules;
mod operation;
mod optimizer;
mod program;
mod settings;
mod slice;
mod staging;
mod transfer;

pub use all_reduce::{NcclAllReduce, RENDEZVOUS_FLOATS};
pub use chain_source::has_lanes;
pub use communicator::GroupOptions;
pub use compile::detection::SHORT_RANKING;
pub use cost::Cost;
pub use cudnn::ConvMethod;
pub use device::{Cuda, GradBuffer};
pub use deviceless::{engines_without_gpu, sources_of};
pub use estimate::{DeviceMemory, Estimate};
pub use install::*;
pub use loopback::loop_back;
pub use modules::{compile_to_cubin, static_sources};
pub use settings::Settings;
pub use slice::LANES;
pub use staging::{Staged, Stager};
