//! Where the time and the memory go. Work that was later rolled back took its time all the same.

use std::collections::BTreeMap;

use maud::{Markup, html};
use trainer_base::limits::{RANKS, REPORT_SERIES};

use super::axis::{Axis, Unit};
use super::chart::{Chart, Series, along};
use super::curve::Curve;
use super::format;
use crate::event::{self, PHASES};

#[derive(Default)]
struct Rank {
    seconds: [f64; PHASES.len()],
    peak_memory: f64,
}

impl Rank {
    fn shares(&self) -> [f64; PHASES.len()] {
        let total: f64 = self.seconds.iter().sum();
        self.seconds.map(|seconds| if total > 0.0 { seconds / total } else { 0.0 })
    }
}

#[derive(Default)]
pub struct Usage {
    ranks: BTreeMap<usize, Rank>,
    /// Seconds, by name and kind.
    plugins: BTreeMap<(String, String), f64>,
    has_left_out_plugins: bool,
    largest_memory: Curve,
    smallest_memory: Curve,
}

impl Usage {
    /// `elapsed` is the run's age, in seconds.
    pub fn note(&mut self, usage: &event::Usage, elapsed: f64) {
        for used in usage.ranks.iter().filter(|it| it.rank < RANKS) {
            let rank = self.ranks.entry(used.rank).or_default();
            rank.seconds.iter_mut().zip(used.seconds()).for_each(|(sum, it)| *sum += it);
            rank.peak_memory = rank.peak_memory.max(used.memory.unwrap_or_default() as f64);
        }
        let memory = || usage.ranks.iter().filter_map(|rank| rank.memory);
        let at = (elapsed * 1e3) as u64;
        memory().max().inspect(|&bytes| self.largest_memory.add(at, bytes as f64));
        memory().min().inspect(|&bytes| self.smallest_memory.add(at, bytes as f64));

        for used in &usage.plugins {
            let key = (format::line(&used.plugin), format::line(&used.kind));
            if self.plugins.len() < REPORT_SERIES || self.plugins.contains_key(&key) {
                *self.plugins.entry(key).or_default() += used.seconds.0;
            } else {
                self.has_left_out_plugins = true;
            }
        }
    }

    pub fn draw(&self, elapsed: f64, memory_planned: Option<f64>) -> Markup {
        if self.ranks.is_empty() && self.plugins.is_empty() {
            return html! {};
        }
        let mut series = vec![("largest", 0, &self.largest_memory)];
        series.extend((self.ranks.len() > 1).then_some(("smallest", 2, &self.smallest_memory)));
        let series = series.into_iter().map(|(label, colour, curve)| Series {
            label: label.into(),
            colour,
            curve,
        });
        let memory = Chart {
            title: "Memory of a rank".into(),
            series: series.collect(),
            across: &Axis::horizontal(Unit::Milliseconds, elapsed * 1e3),
            unit: Unit::Bytes,
            level: memory_planned.map(|bytes| ("planned", bytes)),
        };
        html! {
            h2 { "Time and memory" }
            .charts {
                @if !self.ranks.is_empty() { (self.draw_ranks()) }
                @if !self.plugins.is_empty() { (self.draw_plugins()) }
                (memory.draw())
            }
        }
    }

    fn draw_ranks(&self) -> Markup {
        // A rank that holds the others up is one that does not wait.
        let waiting = |rank: &Rank| rank.shares()[PHASES.len() - 1];
        let mut shown = Vec::from_iter(&self.ranks);
        shown.sort_by(|(_, a), (_, b)| waiting(a).total_cmp(&waiting(b)));
        shown.truncate(REPORT_SERIES);
        shown.sort_by_key(|(number, _)| **number);
        html! {
            figure.card {
                figcaption {
                    h3 { "Each rank's time" }
                    ul.legend {
                        @for phase in PHASES { li class=(phase) { (phase) } }
                        li.column { "memory" }
                    }
                }
                table.bars {
                    @for (number, rank) in &shown {
                        tr {
                            th { "rank " (number) }
                            td { .bar {
                                @for (index, phase) in PHASES.iter().enumerate() {
                                    @let seconds = format::duration(rank.seconds[index]);
                                    @let share = rank.shares()[index];
                                    span class=(phase) style={ "width:" (along(share)) }
                                        title={ (phase) " " (seconds) ", " (format::percent(share)) } {
                                        @if share >= 0.15 { (format::percent(share)) }
                                    }
                                }
                            } }
                            td title="Its peak memory" { (format::bytes(rank.peak_memory)) }
                        }
                    }
                }
                @if shown.len() < self.ranks.len() {
                    p.aside {
                        "Of " (self.ranks.len()) " ranks, the " (shown.len()) " that wait least."
                    }
                }
            }
        }
    }

    fn draw_plugins(&self) -> Markup {
        let mut plugins = Vec::from_iter(&self.plugins);
        plugins.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let most = self.plugins.values().fold(f64::MIN_POSITIVE, |most, it| most.max(*it));
        html! {
            figure.card {
                figcaption { h3 { "Time in plugins " small { "over all threads" } } }
                table.bars {
                    @for ((name, kind), &seconds) in plugins {
                        tr {
                            th { div { bdi { (name) } " " small { (kind) } } }
                            td { .bar { span.c3 style={ "width:" (along(seconds / most)) } {} } }
                            td { (format::duration(seconds)) }
                        }
                    }
                }
                @if self.has_left_out_plugins {
                    p.aside { "Plugins after the first " (REPORT_SERIES) " are left out." }
                }
            }
        }
    }
}
