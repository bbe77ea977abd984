//! `report.html`: what is kept of the events, in bounded memory.

mod axis;
mod chart;
mod confusion;
mod curve;
mod curves;
mod format;
mod layout;
#[cfg(test)]
mod tests;
mod timeline;
mod usage;

use serde_json::{Map, Value};
use trainer_base::limits::REPORT_SETTINGS;

use self::confusion::Confusion;
use self::curves::Charts;
use self::timeline::{Entry, Timeline};
use self::usage::Usage;
use crate::event::Event;
use crate::throughput::Throughput;

/// What the latest attempt said as it started.
#[derive(Default)]
struct Start {
    planned_steps: Option<u64>,
    parameters: Option<u64>,
    ranks: Option<u64>,
    device: Option<String>,
    memory_planned: Option<f64>,
    settings: Vec<(String, String)>,
    settings_left_out: usize,
}

impl Start {
    fn read(event: Event) -> Self {
        let settings = event.hyperparameters().take(REPORT_SETTINGS).map(|(key, value)| {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            (format::line(key), format::line(&value))
        });
        Self {
            planned_steps: event.count("planned_steps"),
            parameters: event.count("parameters"),
            ranks: event.count("ranks"),
            device: event.text("device").map(format::line),
            memory_planned: event.amount("memory_planned"),
            settings: settings.collect(),
            settings_left_out: event.hyperparameters().skip(REPORT_SETTINGS).count(),
        }
    }
}

#[derive(Default)]
pub struct Report {
    title: String,
    start: Start,
    /// A tone and a word, once the latest attempt is over.
    ending: Option<(&'static str, &'static str)>,
    /// The fault that ended it.
    cause: Option<Entry>,
    step: u64,
    epoch: Option<u64>,
    /// Of the latest event.
    time: Option<f64>,
    /// Seconds, without those between attempts.
    elapsed: f64,
    faults: u64,
    throughput: Throughput,
    figures: Charts,
    confusion: Option<Confusion>,
    usage: Usage,
    timeline: Timeline,
    warnings: Timeline,
}

impl Report {
    pub fn new(title: &str) -> Self {
        Self { title: format::line(title), ..Self::default() }
    }

    /// Takes the run's events in order, those of earlier attempts included.
    pub fn note(&mut self, event: &Map<String, Value>) {
        let event = Event(event);
        self.keep_time(event);
        if event.begins_attempt() {
            (self.ending, self.cause) = (None, None);
        }
        if let Some(step) = event.goes_back_to() {
            self.go_back_to(step);
        }
        let speed = self.throughput.note(event);
        match (event.name(), event.step()) {
            ("step", Some(step)) => {
                (self.step, self.epoch) = (step, event.count("epoch"));
                self.figures.note_step(step, event, speed);
            }
            ("eval", Some(step)) => self.figures.evaluation.note(step, event),
            ("confusion", _) => self.confusion = Confusion::read(event).or(self.confusion.take()),
            ("usage", _) => self.usage.note(event, self.elapsed),
            ("started", _) => self.start = Start::read(event),
            ("fault", _) => self.faults += 1,
            ("ended", step) => {
                self.ending = timeline::ending(event).or(Some(("plain", "Ended")));
                self.step = step.unwrap_or(self.step);
            }
            _ => {}
        }
        let Some(entry) = Entry::read(event, self.elapsed) else { return };
        if event.flag("ends_run") {
            self.cause.get_or_insert_with(|| entry.clone());
        }
        if event.name() == "warning" { self.warnings.add(entry) } else { self.timeline.add(entry) }
    }

    /// The whole page. Until an `ended` event it reloads itself.
    pub fn html(&self) -> String {
        layout::page(self).into_string()
    }

    fn keep_time(&mut self, event: Event) {
        let Some(time) = event.time() else { return };
        let was_running = self.ending.is_none() && !event.begins_attempt();
        let before = self.time.filter(|_| was_running).unwrap_or(time);
        // Threads stamp their events and then queue them, so times may be a little out of order.
        self.time = Some(time.max(before));
        self.elapsed += (time - before).max(0.0);
    }

    fn go_back_to(&mut self, step: u64) {
        self.epoch.take_if(|_| step != self.step);
        self.step = step;
        self.figures.forget_after(step);
        self.confusion.take_if(|matrix| matrix.step > step);
    }
}
