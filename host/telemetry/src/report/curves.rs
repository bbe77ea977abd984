//! All that is drawn against steps.

use maud::{Markup, html};
use trainer_base::limits::REPORT_SERIES;

use super::axis::{Axis, Unit};
use super::chart::{COLOURS, Chart, Series};
use super::curve::Curve;
use super::format;
use crate::event::Step;

const LOSS: &str = "loss";
const RATE: &str = "lr";
const NORM: &str = "gradient_norm";
const OURS: [&str; 3] = [LOSS, RATE, NORM];

/// Curves by name, in the order that they first came.
#[derive(Default)]
pub struct Curves {
    named: Vec<(String, Curve)>,
    has_left_out: bool,
}

impl Curves {
    pub fn note<'a>(&mut self, step: u64, scalars: impl Iterator<Item = (&'a str, f64)>) {
        // A metric that is null this time must not keep its value from the last.
        self.forget_after(step.saturating_sub(1));
        for (name, value) in scalars {
            let name = format::head(name);
            if self.get(name).is_none() && self.named.len() < REPORT_SERIES {
                self.named.push((name.into(), Curve::default()));
            }
            match self.named.iter_mut().find(|(known, _)| known == name) {
                Some((_, curve)) => curve.add(step, value),
                None => self.has_left_out = true,
            }
        }
    }

    fn forget_after(&mut self, step: u64) {
        self.named.iter_mut().for_each(|(_, curve)| curve.forget_after(step));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Curve)> {
        self.named.iter().map(|(name, curve)| (name.as_str(), curve))
    }

    pub fn get(&self, name: &str) -> Option<&Curve> {
        self.iter().find_map(|(known, curve)| (known == name).then_some(curve))
    }
}

#[derive(Default)]
pub struct Charts {
    pub training: Curves,
    pub evaluation: Curves,
    group_rates: Vec<Curve>,
    speed: Curve,
}

impl Charts {
    pub fn note_step(&mut self, event: &Step, speed: Option<f64>) {
        let step = event.step;
        self.training.note(step, event.scalars());
        for (group, rate) in event.group_rates().filter(|(group, _)| *group <= REPORT_SERIES) {
            self.group_rates.resize_with(self.group_rates.len().max(group), Curve::default);
            self.group_rates[group - 1].add(step, rate);
        }
        speed.inspect(|&speed| self.speed.add(step, speed));
    }

    pub fn forget_after(&mut self, step: u64) {
        self.training.forget_after(step);
        self.evaluation.forget_after(step);
        self.group_rates.iter_mut().for_each(|curve| curve.forget_after(step));
        self.speed.forget_after(step);
    }

    /// A training metric shares its chart with the evaluation metric of that name.
    pub fn draw(&self, last_step: u64) -> Markup {
        let (training, evaluation) = (&self.training, &self.evaluation);
        let ends = training.iter().chain(evaluation.iter()).filter_map(|(_, curve)| curve.last());
        let Some(end) = ends.map(|bucket| bucket.last.max(last_step)).max() else {
            return html! {};
        };
        let across = &Axis::horizontal(Unit::Steps, end as f64);
        let chart = |title: &str, unit, series| {
            Chart { title: format::line(title), series, across, unit, level: None }.draw()
        };
        let series = |label: &str, colour, curve| Series { label: label.into(), colour, curve };
        let both = |name| {
            let trained = training.get(name).map(|curve| series("training", 0, curve));
            let evaluated = evaluation.get(name).map(|curve| series("evaluation", 1, curve));
            Vec::from_iter(trained.into_iter().chain(evaluated))
        };
        let mut rates = both(RATE);
        rates.extend(
            (1..)
                .zip(&self.group_rates)
                .map(|(group, curve)| series(&format!("group {group}"), group % COLOURS, curve)),
        );
        let only_evaluated = evaluation.iter().filter(|(name, _)| training.get(name).is_none());
        let only_evaluated = only_evaluated.filter(|(name, _)| !OURS.contains(name));
        // Metrics from 0 to 1, such as precision and recall, can share an axis.
        let (shares, others): (Vec<_>, Vec<_>) = only_evaluated.partition(|(_, curve)| {
            curve.buckets().iter().all(|it| it.low >= 0.0 && it.high <= 1.0)
        });
        let names = training.iter().chain(others).map(|(name, _)| name);
        html! {
            h2 { "Curves " small { "by step" } }
            .charts {
                (chart("Loss", Unit::Figure, both(LOSS)))
                @for name in names.filter(|name| !OURS.contains(name)) {
                    (chart(name, Unit::Figure, both(name)))
                }
                @for shares in shares.chunks(COLOURS) {
                    @let named = shares.iter().enumerate().map(|(colour, (name, curve))| {
                        series(&format::line(name), colour, curve)
                    });
                    (chart("Evaluation", Unit::Figure, named.collect()))
                }
                (chart("Learning rate", Unit::Rate, rates))
                (chart("Gradient norm", Unit::Figure, both(NORM)))
                (chart("Samples per second", Unit::Rate, vec![series("training", 0, &self.speed)]))
            }
            @if training.has_left_out || evaluation.has_left_out {
                p.aside {
                    "Metrics after the first " (REPORT_SERIES) " are left out. events.jsonl has them all."
                }
            }
        }
    }
}
