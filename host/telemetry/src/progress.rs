//! The progress line, wrapped to fit the terminal.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use indicatif::FormattedDuration;

use crate::event::Step;

/// Speed and the time left are taken over about this long, evaluations included.
const WINDOW: Duration = Duration::from_secs(30);
/// Faster updates would be unreadable.
const LEAST_INTERVAL: Duration = Duration::from_millis(50);

pub struct Position {
    pub step: u64,
    pub planned_steps: u64,
    pub parts: Vec<String>,
}

#[derive(Default)]
pub struct ProgressMeter {
    steps: u64,
    samples: usize,
    /// When each of the latest positions was given, with the counts then.
    readings: VecDeque<(Instant, u64, usize)>,
}

impl ProgressMeter {
    /// Gives a position when another is worth showing.
    pub fn count(&mut self, done: &Step) -> Option<Position> {
        self.count_at(done, Instant::now())
    }

    fn count_at(&mut self, done: &Step, now: Instant) -> Option<Position> {
        let &Step { step, planned_steps, epoch, loss, .. } = done;
        (self.steps, self.samples) = (self.steps + 1, self.samples + done.samples);
        let is_soon = self.readings.back().is_some_and(|(last, ..)| now - *last < LEAST_INTERVAL);
        if is_soon && step < planned_steps {
            return None;
        }
        while self.readings.get(1).is_some_and(|(then, ..)| now - *then > WINDOW) {
            self.readings.pop_front();
        }
        let mut parts = vec![
            format!("epoch {epoch}"),
            format!("step {step}/{planned_steps}"),
            format!("loss {}", format_metric(loss.unwrap_or(f64::NAN))),
        ];
        parts.extend(done.lr.map(|rate| format!("lr {rate:.2e}")));
        // Steps may be reported in a burst, so a moment says nothing of their speed.
        if let Some((then, steps, samples)) = self.readings.front()
            && now - *then >= LEAST_INTERVAL
        {
            let seconds = (now - *then).as_secs_f64();
            let speed = (self.samples - samples) as f64 / seconds;
            parts.push(format!("{speed:.*} samples/s", usize::from(speed < 100.0)));
            let share = planned_steps.saturating_sub(step) as f64 / (self.steps - steps) as f64;
            let left = Duration::try_from_secs_f64((share * seconds).ceil()).ok();
            parts.extend(left.map(|left| format!("{} left", FormattedDuration(left))));
        }
        self.readings.push_back((now, self.steps, self.samples));
        Some(Position { step, planned_steps, parts })
    }
}

/// Four decimals, unless those would say nothing or too much.
pub fn format_metric(value: f64) -> String {
    match value == 0.0 || (1e-3..1e6).contains(&value.abs()) {
        true => format!("{value:.4}"),
        false => format!("{value:.2e}"),
    }
}

/// Lines of whole parts, each cut to `width` columns.
pub fn wrapped(parts: &[String], width: usize) -> Vec<String> {
    let (mut lines, measure) = (Vec::<String>::new(), console::measure_text_width);
    for part in parts {
        match lines.last_mut().filter(|line| measure(line) + 2 + measure(part) <= width) {
            Some(line) => *line += &format!("  {part}"),
            None => lines.push(console::truncate_str(part, width, "").into()),
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_steps_have_a_speed_only_if_time_lies_between_them() {
        let step = |step| Step { step, planned_steps: 2, samples: 8, ..Step::default() };
        let last_line = |gap: Duration| {
            let (mut meter, start) = (ProgressMeter::default(), Instant::now());
            meter.count_at(&step(1), start);
            meter.count_at(&step(2), start + gap).unwrap().parts.join(", ")
        };
        assert!(!last_line(Duration::from_micros(10)).contains("samples/s"));
        assert!(last_line(Duration::from_secs(2)).contains(", 4.0 samples/s"));
    }
}
