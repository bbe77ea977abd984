//! The engine through its public interface, checked against PyTorch, finite differences and itself.

mod check;
mod coverage;
mod differences;
mod first_use;
mod fused_batches;
mod fusions;
mod gpu;
mod losses;
mod onnx;
mod optimizers;
mod pytorch;
mod randomness;
mod refusals;
mod same_bits;
#[path = "../support/mod.rs"]
mod support;
mod variables;
