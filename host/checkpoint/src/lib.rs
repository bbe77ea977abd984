//! The run folder. Every read and write is under `limits.io`, and files are replaced atomically.

mod appender;
mod checkpoint;
mod checkpoints;
mod description;
mod disk;
mod event_log;
mod folder;
mod owner;
mod summary;
mod tensor_files;
mod tensors;

pub use appender::Appender;
pub use checkpoint::{Checkpoint, DataFingerprint, DataFingerprints, Reach};
pub use checkpoints::{Checkpoints, Entry, Series, frozen_beside};
pub use description::{Adaptation, Lineage, Origin, Preparation, RunDescription, class_names};
pub use disk::{StoreError, Unusable};
pub use event_log::{EventLog, TailReader};
pub use folder::{CONFIG, RunFolder, RunView};
pub use summary::{EvalSummary, Metrics, Status, Summary};
pub use tensor_files::{WeightFiles, WriteState, float_type};
pub use tensors::{CLASSES_KEY, ReadState, select_weights};
