//! Spoken words. One plugin is the dataset, the transform and the model.

mod clips;
mod log_mel;
mod network;

use trainer_sdk::prelude::*;

/// In hertz. The dataset refuses any other, so the transform can count on it.
const SAMPLE_RATE: u32 = 16_000;

dataset!(clips::Clips);
transform!(log_mel::LogMel);
model!(network::Network);
