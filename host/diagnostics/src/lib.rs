//! The diagnostic commands: `trainer doctor`, `gpu-plan` and `replay`.

mod args;
pub mod doctor;
pub mod gpu_plan;
pub mod replay;

pub use args::{DoctorArgs, GpuPlanArgs, ReplayArgs};
