//! The page of `trainer compare`: the curves of several runs, overlaid.

use maud::html;
use trainer_checkpoint::{RunView, StoreError};

use super::axis::{Axis, Unit};
use super::chart::{COLOURS, Chart, Series};
use super::curves::{Charts, Curves};
use super::{format, layout};
use crate::event::{Eval, Event, Record};

/// What a run has logged, less what it has since gone back on.
#[derive(Default)]
pub struct RunCurves {
    pub step: u64,
    pub evaluations: Vec<Eval>,
    charts: Charts,
}

impl RunCurves {
    pub fn read(folder: &RunView) -> Result<Self, StoreError> {
        let (mut events, mut this) = (folder.follow_events()?, Self::default());
        while events.read_some(|_, line| {
            Record::parse(line).into_iter().for_each(|it| this.note(it.event))
        })? {}
        Ok(this)
    }

    fn note(&mut self, event: Event) {
        if let Some(step) = event.goes_back_to() {
            self.step = step;
            self.charts.forget_after(step);
            self.evaluations.retain(|it| it.step <= step);
        }
        match event {
            Event::Step(step) => {
                self.step = step.step;
                self.charts.training.note(step.step, step.scalars());
            }
            Event::Eval(eval) => {
                self.charts.evaluation.note(eval.step, eval.scalars());
                self.evaluations.push(eval);
            }
            _ => {}
        }
    }
}

/// `rows` are a table whose first row is its head.
pub fn comparison_page(runs: &[(&str, &RunCurves)], rows: &[Vec<String>]) -> String {
    let across =
        &Axis::horizontal(Unit::Steps, runs.iter().map(|(_, it)| it.step).fold(1, u64::max) as f64);
    let section = |title: &str, part: fn(&Charts) -> &Curves| {
        let mut names = Vec::new();
        for (name, _) in runs.iter().flat_map(|(_, run)| part(&run.charts).iter()) {
            names.extend(Some(name).filter(|it| !names.contains(it)));
        }
        let chart = |name: &str| {
            let series = runs.iter().enumerate().filter_map(|(nth, (label, run))| {
                Some(Series {
                    label: format::line(label),
                    colour: nth % COLOURS,
                    curve: part(&run.charts).get(name)?,
                })
            });
            let unit = if name == "lr" { Unit::Rate } else { Unit::Figure };
            Chart { title: format::line(name), series: series.collect(), across, unit, level: None }
                .draw()
        };
        html! {
            @if !names.is_empty() {
                h2 { (title) " " small { "by step" } }
                .charts { @for name in &names { (chart(name)) } }
            }
        }
    };
    let body = html! {
        header { h1 { "Comparison of " (format::several(runs.len() as u64, "run")) } }
        .card { table.runs {
            @for row in rows { tr { @for cell in row { td { bdi { (format::line(cell)) } } } } }
        } }
        (section("Evaluation", |it| &it.evaluation))
        (section("Training", |it| &it.training))
    };
    layout::document("Comparison", false, &body).into_string()
}
