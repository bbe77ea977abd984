//! `report.html`: what is kept of the events, in bounded memory.

mod axis;
mod chart;
mod comparison;
mod confusion;
mod curve;
mod curves;
mod format;
mod layout;
#[cfg(test)]
mod tests;
mod timeline;
mod usage;

use trainer_base::limits::REPORT_SETTINGS;

pub use self::comparison::{RunCurves, comparison_page};
use self::confusion::Confusion;
use self::curves::Charts;
use self::timeline::{Entry, Timeline};
use self::usage::Usage;
use crate::event::{Event, Record, Started};
use crate::throughput::Throughput;

/// What the latest attempt said as it started.
struct Start {
    parameters: u64,
    ranks: u64,
    device: String,
    memory_planned: f64,
    settings: Vec<(String, String)>,
    settings_left_out: usize,
}

impl Start {
    fn new(started: &Started) -> Self {
        let settings = started.hyperparameters.iter().take(REPORT_SETTINGS).map(|(key, value)| {
            let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            (format::line(key), format::line(&value))
        });
        Self {
            parameters: started.parameters,
            ranks: started.ranks as u64,
            device: format::line(&started.device),
            memory_planned: started.memory_planned as f64,
            settings: settings.collect(),
            settings_left_out: started.hyperparameters.len().saturating_sub(REPORT_SETTINGS),
        }
    }
}

#[derive(Default)]
pub struct Report {
    title: String,
    start: Option<Start>,
    /// 0 if that is not known.
    pub planned_steps: u64,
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
    charts: Charts,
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
    pub fn note(&mut self, record: &Record) {
        let event = &record.event;
        self.keep_time(record);
        if event.begins_attempt() {
            (self.ending, self.cause) = (None, None);
        }
        if let Some(step) = event.goes_back_to() {
            self.go_back_to(step);
        }
        let speed = self.throughput.note(record);
        match event {
            Event::Step(step) => {
                (self.step, self.epoch) = (step.step, Some(step.epoch));
                self.charts.note_step(step, speed);
            }
            Event::Eval(eval) => self.charts.evaluation.note(eval.step, eval.scalars()),
            Event::Confusion(it) => self.confusion = Confusion::new(it).or(self.confusion.take()),
            Event::Usage(usage) => self.usage.note(usage, self.elapsed),
            Event::Started(started) => self.start = Some(Start::new(started)),
            Event::Fault(_) => self.faults += 1,
            &Event::Ended { status, step } => {
                (self.ending, self.step) = (Some(timeline::ending(status)), step);
            }
            _ => {}
        }
        let Some(entry) = Entry::new(event, self.elapsed) else { return };
        if matches!(event, Event::Fault(fault) if fault.ends_run) {
            self.cause.get_or_insert_with(|| entry.clone());
        }
        match event {
            Event::Warning { .. } => self.warnings.add(entry),
            _ => self.timeline.add(entry),
        }
    }

    /// The whole page. Until an `ended` event it reloads itself.
    pub fn html(&self) -> String {
        layout::page(self).into_string()
    }

    fn keep_time(&mut self, &Record { time, ref event }: &Record) {
        let was_running = self.ending.is_none() && !event.begins_attempt();
        let before = self.time.filter(|_| was_running).unwrap_or(time);
        // Threads stamp their events and then queue them, so times may be a little out of order.
        self.time = Some(time.max(before));
        self.elapsed += (time - before).max(0.0);
    }

    fn go_back_to(&mut self, step: u64) {
        self.epoch.take_if(|_| step != self.step);
        self.step = step;
        self.charts.forget_after(step);
        self.confusion.take_if(|matrix| matrix.step > step);
    }
}
