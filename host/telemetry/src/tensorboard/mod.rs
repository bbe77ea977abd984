//! The bytes of a TensorBoard event file.

mod grid;
mod histogram;
#[cfg(test)]
mod tests;
mod wire;

use serde_json::Value;
use trainer_base::wall_clock;

pub use self::grid::{Picture, image_grid};
use self::wire::{
    Content, Dashboard, Datum, Entry, Image, Metadata, Record, Setting, Status, Summary, Trial,
    TrialStart,
};
use crate::event::{self, Event, PHASES, RankUsage};
use crate::throughput::Throughput;

/// One file's worth. Records gather here until they are taken.
pub struct TensorBoard {
    bytes: Vec<u8>,
    throughput: Throughput,
}

impl Default for TensorBoard {
    fn default() -> Self {
        Self::new()
    }
}

impl TensorBoard {
    pub fn new() -> Self {
        let mut tensorboard = Self { bytes: Vec::new(), throughput: Throughput::default() };
        tensorboard.write(now(), 0, Content::FileVersion(wire::FILE_VERSION.into()));
        tensorboard
    }

    pub fn note(&mut self, record: &event::Record) {
        let (speed, time) = (self.throughput.note(record), record.time);
        let under = |folder| move |(name, value)| scalar(format!("{folder}/{name}"), value);
        match &record.event {
            Event::Step(step) => {
                let rates = step.group_rates();
                let rates = rates.map(|(group, rate)| scalar(format!("lr/group_{group}"), rate));
                let decays = step.decays.iter().enumerate();
                let decays = decays.map(|(nth, &decay)| scalar(format!("decay/{nth}"), decay));
                let speed = speed.map(|speed| scalar("usage/samples_per_second".into(), speed));
                let scalars = step.scalars().map(under("train"));
                self.summarize(time, step.step, scalars.chain(rates).chain(decays).chain(speed));
            }
            Event::Eval(eval) => self.summarize(time, eval.step, eval.scalars().map(under("eval"))),
            Event::Usage(used) => self.summarize(time, used.step, usage(&used.ranks)),
            Event::Started(started) => {
                self.purge_after(time, started.step);
                let settings =
                    started.hyperparameters.iter().map(|(key, it)| (key.clone(), setting(it)));
                let start = Some(TrialStart { settings: settings.collect(), time });
                self.summarize(time, 0, [trial("session_start_info", Trial { start, end: None })]);
            }
            Event::RolledBack { step } => self.purge_after(time, *step),
            // TensorBoard keeps the first ending it reads, and a run may go on after any other.
            Event::Ended { status: trainer_checkpoint::Status::Finished, .. } => {
                let end = Some(Status { status: wire::STATUS_SUCCESS });
                self.summarize(time, 0, [trial("session_end_info", Trial { start: None, end })]);
            }
            _ => {}
        }
    }

    /// Values that are not finite are left out. Nothing is written if no other is left.
    pub fn histogram(&mut self, step: u64, name: &str, values: &[f32]) {
        let histogram = histogram::of(values).map(Datum::Histogram);
        self.summarize(now(), step, histogram.map(|datum| entry(name.into(), datum)));
    }

    /// `pixels` are as in a [`Picture`]. Nothing is written if they do not fit the sizes.
    pub fn image(
        &mut self,
        step: u64,
        tag: &str,
        width: usize,
        height: usize,
        channels: usize,
        pixels: &[u8],
    ) {
        let image = encode_image(width, height, channels, pixels).map(Datum::Image);
        self.summarize(now(), step, image.map(|datum| entry(tag.into(), datum)));
    }

    /// The whole records since the last call, to be appended to the file.
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    /// TensorBoard forgets all that it has read from a session's first step on.
    fn purge_after(&mut self, time: f64, step: u64) {
        let start = Content::Session(Status { status: wire::SESSION_START });
        self.write(time, step.saturating_add(1), start);
    }

    fn summarize(&mut self, time: f64, step: u64, entries: impl IntoIterator<Item = Entry>) {
        let entries = Vec::from_iter(entries);
        if !entries.is_empty() {
            self.write(time, step, Content::Summary(Summary { entries }));
        }
    }

    fn write(&mut self, wall_time: f64, step: u64, content: Content) {
        let step = step.try_into().unwrap_or(i64::MAX);
        Record { wall_time, step, content: Some(content) }.append_to(&mut self.bytes);
    }
}

fn now() -> f64 {
    wall_clock().as_secs_f64()
}

fn entry(tag: String, datum: Datum) -> Entry {
    Entry { tag, datum: Some(datum), metadata: None }
}

fn scalar(tag: String, value: f64) -> Entry {
    entry(tag, Datum::Scalar(value as f32))
}

/// Each phase's share of all ranks' time, and the largest rank's memory.
fn usage(ranks: &[RankUsage]) -> Vec<Entry> {
    let seconds: Vec<_> = ranks.iter().map(RankUsage::seconds).collect();
    let total: f64 = seconds.iter().flatten().sum();
    let shares = PHASES.iter().enumerate().filter(|_| total > 0.0).map(|(index, phase)| {
        let spent: f64 = seconds.iter().map(|rank| rank[index]).sum();
        scalar(format!("usage/{phase}_share"), spent / total)
    });
    let memory = ranks.iter().filter_map(|rank| rank.memory).max();
    shares
        .chain(memory.map(|bytes| scalar("usage/rank_memory_bytes".into(), bytes as f64)))
        .collect()
}

/// No experiment is declared, so the dashboard offers every scalar as a metric, whatever plugins
/// come to name them.
fn trial(tag: &str, content: Trial) -> Entry {
    let dashboard = Some(Dashboard { name: "hparams".into(), content: Some(content) });
    Entry { tag: format!("_hparams_/{tag}"), datum: None, metadata: Some(Metadata { dashboard }) }
}

fn setting(value: &Value) -> Setting {
    let text = match value {
        Value::Number(_) | Value::Bool(_) => None,
        Value::String(text) => Some(text.clone()),
        other => Some(other.to_string()),
    };
    Setting { number: value.as_f64(), text, flag: value.as_bool() }
}

fn encode_image(width: usize, height: usize, channels: usize, pixels: &[u8]) -> Option<Image> {
    let (width, height) = (width.try_into().ok()?, height.try_into().ok()?);
    let mut png = Vec::new();
    let mut encoder = png::Encoder::new(&mut png, width, height);
    encoder.set_color(match channels {
        1 => png::ColorType::Grayscale,
        3 => png::ColorType::Rgb,
        _ => return None,
    });
    encoder.set_compression(png::Compression::Fast);
    let mut writer = encoder.write_header().ok()?;
    writer.write_image_data(pixels).ok()?;
    writer.finish().ok()?;
    Some(Image { height, width, channels: channels as u32, png })
}
