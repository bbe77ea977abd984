//! The run folder. Every read and write is under `limits.io`, and every whole file appears at once.

mod appender;
mod checkpoint;
mod checkpoints;
mod disk;
mod event_log;
mod events;
mod folder;
mod hub;
mod owner;
mod pretrained;
mod tensors;

pub use appender::Appender;
pub use checkpoint::{Checkpoint, DataPrint, DataPrints, Reach, Unusable};
pub use checkpoints::{Checkpoints, Entry, Series};
pub use disk::StoreError;
pub use event_log::{EventLog, Follower};
pub use events::{Record, Status, Summary};
pub use folder::{CONFIG, RunFolder, RunView};
pub use hub::HubFile;
pub use pretrained::{Loaded, Pretrained, Rejection};
pub use tensors::{decode_weights, encode_weights, select_weights};
