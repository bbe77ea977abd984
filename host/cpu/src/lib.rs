//! Runs plans on the CPU.
//!
//! Results have the same bits for any number of threads, any alignment and any instruction set: the
//! order of each sum follows from shapes and constants alone, multiply-adds are fused on every
//! target, and transcendental functions are our own or `libm`'s. The exception is bfloat16 on a CPU that
//! [multiplies it](Bf16Instructions).

mod aligned;
mod bf16;
mod device;
mod dispatcher;
mod fused_batches;
mod gemm;
mod kernels;
mod math;
mod memory;
mod optimizer;
mod pool;
#[cfg(test)]
mod testing;

pub use bf16::to_bf16;
pub use device::{Cpu, INTERRUPTED};
pub use dispatcher::{Bf16Instructions, instruction_set};
