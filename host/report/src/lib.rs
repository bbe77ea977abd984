//! What people watch a run with, made from its events. No I/O: the caller writes the files.

mod board;
mod event;
#[cfg(test)]
mod made_up;
mod pace;
mod page;

pub use board::{Picture, TensorBoard, contact_sheet};
pub use pace::WARM_UP_STEPS;
pub use page::Report;
