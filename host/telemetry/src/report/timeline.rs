//! The run's timeline: faults, recoveries and attempts; or its warnings.

use std::collections::VecDeque;

use maud::{Markup, html};
use trainer_base::limits::{REPORT_ENTRIES, REPORT_LINES};
use trainer_checkpoint::Status;

use super::axis::{Axis, Unit};
use super::chart::{along, labels_below};
use super::format;
use crate::event::{Event, Place, Started};

/// The first entries often hold the cause, and so are never dropped.
const EARLIEST: usize = REPORT_ENTRIES / 4;

#[derive(Clone, Default)]
pub struct Entry {
    /// The run's age, in seconds.
    elapsed: f64,
    /// Its class in the style sheet.
    tone: &'static str,
    heading: String,
    place: Vec<String>,
    message: Option<String>,
    sample: Option<String>,
    backtrace: Vec<String>,
    notes: Vec<String>,
}

impl Entry {
    /// `None` for an event that is not shown.
    pub fn new(event: &Event, elapsed: f64) -> Option<Self> {
        let entry = |tone, heading: &str, place: Place| Self::at(elapsed, (tone, heading), &place);
        let at_step = |step| Place { step: Some(step), ..Place::default() };
        Some(match event {
            Event::Fault(fault) => {
                let kind = serde_json::json!(fault.kind);
                let heading = format!("Fault {}: {}", fault.number, kind.as_str()?);
                Self {
                    message: Some(format::paragraph(&fault.message)),
                    backtrace: lines(&fault.backtrace),
                    notes: lines(&fault.notes),
                    ..entry("bad", &heading, fault.place.clone()).and(fault.data.as_deref())
                }
            }
            Event::Recovered(place) => entry("good", "Recovered", place.clone()),
            Event::RolledBack { step } => entry("wary", "Rolled back", at_step(*step)),
            Event::SampleSkipped { data, sample, index } => {
                let (sample, index) = (Some(sample.clone()), Some(*index));
                entry("wary", "Sample skipped", Place { sample, index, ..Place::default() })
                    .and([&**data])
            }
            Event::Warning { rank, message } => Self {
                message: Some(format::paragraph(message)),
                ..entry("wary", "Warning", Place { rank: *rank, ..Place::default() })
            },
            Event::Started(Started { step: 0, .. }) => entry("plain", "Started", Place::default()),
            Event::Started(started) => entry("plain", "Resumed", at_step(started.step)),
            Event::NodeJoined { node, host, .. } => {
                entry("plain", "Machine joined", Place::default())
                    .and([&*format!("node {node}"), host])
            }
            &Event::Ended { status, step } => Self::at(elapsed, ending(status), &at_step(step)),
            _ => return None,
        })
    }

    fn at(elapsed: f64, (tone, heading): (&'static str, &str), place: &Place) -> Self {
        let step =
            place.step.filter(|&step| step > 0).map(|it| format!("step {}", format::count(it)));
        let plugin =
            place.plugin.as_deref().map(format::line).map(|name| match &place.plugin_kind {
                Some(kind) => format!("{} plugin \"{name}\"", format::line(kind)),
                None => format!("plugin \"{name}\""),
            });
        let index = place.index.map(|it| format!("sample {it}"));
        let sample =
            Vec::from_iter(index.into_iter().chain(place.sample.as_deref().map(format::line)));
        let rank = place.rank.map(|it| format!("rank {it}"));
        Self {
            elapsed,
            tone,
            heading: heading.into(),
            place: [step, rank, plugin].into_iter().flatten().collect(),
            sample: (!sample.is_empty()).then(|| sample.join(": ")),
            ..Self::default()
        }
    }

    /// Adds to its place.
    fn and<'a>(mut self, more: impl IntoIterator<Item = &'a str>) -> Self {
        self.place.extend(more.into_iter().map(format::line));
        self
    }

    pub fn draw(&self) -> Markup {
        html! {
            li class=(self.tone) {
                time { (format::duration(self.elapsed)) }
                div {
                    p { b { (self.heading) } " " small { (self.place.join(" · ")) } }
                    @if let Some(message) = &self.message { p.message { (message) } }
                    @if let Some(sample) = &self.sample { p { code { (sample) } } }
                    @if !self.backtrace.is_empty() { pre { (self.backtrace.join("\n")) } }
                    @for note in &self.notes { p.note { (note) } }
                }
            }
        }
    }
}

/// The tone and the word for an `ended` event.
pub fn ending(status: Status) -> (&'static str, &'static str) {
    match status {
        Status::Finished => ("good", "Finished"),
        Status::Stopped => ("wary", "Stopped"),
        Status::Failed => ("bad", "Failed"),
    }
}

fn lines(all: &[String]) -> Vec<String> {
    let kept = all.iter().take(REPORT_LINES).map(|line| format::line(line));
    let more = (all.len() > REPORT_LINES).then(|| format!("… {} more", all.len() - REPORT_LINES));
    kept.chain(more).collect()
}

#[derive(Default)]
pub struct Timeline {
    entries: VecDeque<Entry>,
    left_out: u64,
}

impl Timeline {
    pub fn add(&mut self, entry: Entry) {
        if self.entries.len() == REPORT_ENTRIES {
            self.entries.remove(EARLIEST);
            self.left_out += 1;
        }
        self.entries.push_back(entry);
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The entries as marks along the run's `elapsed` seconds.
    pub fn draw_strip(&self, elapsed: f64) -> Markup {
        let axis = Axis::horizontal(Unit::Milliseconds, elapsed * 1e3);
        html! {
            .strip { svg role="img" aria-label="When each entry came" {
                line.rule x2="100%" y1="50%" y2="50%" {}
                (labels_below(&axis))
                @for entry in &self.entries {
                    // A recovery follows its fault so closely that it would hide it.
                    @let tip = if entry.tone == "bad" { "0" } else { "100%" };
                    @let x = along(axis.place(entry.elapsed * 1e3));
                    line class={ "mark " (entry.tone) } x1=(x) x2=(x) y1="50%" y2=(tip) {
                        title { (entry.heading) }
                    }
                }
            } }
        }
    }

    pub fn draw(&self) -> Markup {
        html! {
            ol.entries {
                @for (index, entry) in self.entries.iter().enumerate() {
                    @if index == EARLIEST && self.left_out > 0 {
                        li.aside {
                            (format::count(self.left_out)) " left out here. events.jsonl has them all."
                        }
                    }
                    (entry.draw())
                }
            }
        }
    }
}
