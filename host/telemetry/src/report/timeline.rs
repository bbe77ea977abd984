//! What befell the run, in order: faults, recoveries and attempts; or warnings.

use std::collections::VecDeque;

use maud::{Markup, html};
use trainer_base::limits::{REPORT_ENTRIES, REPORT_LINES};

use super::axis::{Axis, Unit};
use super::chart::{along, labels_below};
use super::format;
use crate::event::Event;

/// The first entries often hold the cause, and so are never dropped.
const EARLIEST: usize = REPORT_ENTRIES / 4;

#[derive(Clone)]
pub struct Entry {
    /// The run's age, in seconds.
    elapsed: f64,
    /// Its class in the style sheet.
    tone: &'static str,
    heading: String,
    place: String,
    message: Option<String>,
    sample: Option<String>,
    backtrace: Vec<String>,
    notes: Vec<String>,
}

impl Entry {
    /// None for an event that is no news.
    pub fn read(event: Event, elapsed: f64) -> Option<Self> {
        let text = |key| event.text(key).map(format::line);
        let (tone, heading) = match event.name() {
            "fault" => {
                let number = event.count("number").map(|it| format!(" {it}")).unwrap_or_default();
                let kind = text("kind").map(|it| format!(": {it}")).unwrap_or_default();
                ("bad", format!("Fault{number}{kind}"))
            }
            "recovered" => ("good", "Recovered".into()),
            "rolled_back" => ("wary", "Rolled back".into()),
            "set_aside" => ("wary", "Set aside".into()),
            "warning" => ("wary", "Warning".into()),
            "started" if event.step() > Some(0) => ("plain", "Resumed".into()),
            "started" => ("plain", "Started".into()),
            "node_joined" => ("plain", "Machine joined".into()),
            "ended" => {
                let (tone, heading) = ending(event)?;
                (tone, heading.into())
            }
            _ => return None,
        };
        let numbered = |key| event.count(key).map(|it| format!("{key} {}", format::count(it)));
        let plugin = text("plugin").map(|name| match text("plugin_kind") {
            Some(kind) => format!("{kind} plugin \"{name}\""),
            None => format!("plugin \"{name}\""),
        });
        let step = numbered("step").filter(|_| event.step() > Some(0));
        let place = [step, numbered("rank"), numbered("node"), text("host"), plugin, text("data")];
        let index = event.count("index").map(|it| format!("sample {it}"));
        let sample = Vec::from_iter(index.into_iter().chain(text("sample")));
        Some(Self {
            elapsed,
            tone,
            heading,
            place: Vec::from_iter(place.into_iter().flatten()).join(" · "),
            message: event.text("message").map(format::paragraph),
            sample: (!sample.is_empty()).then(|| sample.join(": ")),
            backtrace: lines(event, "backtrace"),
            notes: lines(event, "notes"),
        })
    }

    pub fn draw(&self) -> Markup {
        html! {
            li class=(self.tone) {
                time { (format::duration(self.elapsed)) }
                div {
                    p { b { (self.heading) } " " small { (self.place) } }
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
pub fn ending(event: Event) -> Option<(&'static str, &'static str)> {
    match event.text("status")? {
        "finished" => Some(("good", "Finished")),
        "stopped" => Some(("wary", "Stopped")),
        "failed" => Some(("bad", "Failed")),
        _ => None,
    }
}

fn lines(event: Event, key: &str) -> Vec<String> {
    let all = event.list(key);
    let kept = all.iter().take(REPORT_LINES).filter_map(|line| line.as_str().map(format::line));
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
