//! Periodically sends the supervisor a preview of the images that a step trains on.

use std::time::{Duration, Instant};

use trainer_control::Order;
use trainer_core::Batch;
use trainer_telemetry::{SamplePreview, image_grid};

use crate::link::Link;
use crate::protocol::Message;

const INTERVAL: Duration = Duration::from_secs(60);
const FIELDS: usize = 4;
/// As many as an image grid shows.
const SAMPLES: usize = 16;

#[derive(Default)]
pub struct Previews {
    last: Option<Instant>,
}

impl Previews {
    /// `leaf` is the micro-batch's place in its batch.
    pub fn offer(&mut self, link: &Link, order: &Order, leaf: usize, batch: &Batch) {
        if leaf > 0 || self.last.is_some_and(|last| last.elapsed() < INTERVAL) {
            return;
        }
        self.last = Some(Instant::now());
        let step = order.task.step().unwrap_or_default();
        let tensors = batch.rows(0..batch.size.min(SAMPLES)).tensors.into_iter();
        let previews = tensors.filter_map(|(field, mut tensor)| {
            let picture = image_grid(&tensor.shape.clone(), tensor.make_float())?;
            Some(Message::SamplePreview(SamplePreview { step, field, picture }))
        });
        previews.take(FIELDS).for_each(|preview| link.send(&preview));
    }
}
