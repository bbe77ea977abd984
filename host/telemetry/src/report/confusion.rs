//! The latest evaluation's confusion matrix.

use std::cmp::Reverse;

use maud::{Markup, html};
use trainer_base::limits::REPORT_CLASSES;

use super::format;
use crate::event;

/// With more classes than this there is no room for names and counts.
const TABLE_CLASSES: usize = 20;
/// The style sheet's shades, beside none.
const SHADES: usize = 8;
const MISTAKES: usize = 10;

pub struct Confusion {
    pub step: u64,
    classes: Vec<String>,
    /// A row for each true class.
    counts: Vec<Vec<u64>>,
    /// Of each row.
    totals: Vec<f64>,
    omitted: u64,
}

impl Confusion {
    /// `None` if the matrix is empty, or smaller than its classes.
    pub fn new(matrix: &event::Confusion) -> Option<Self> {
        let size = matrix.classes.len().min(REPORT_CLASSES);
        let counts = matrix.counts.get(..size)?.iter().map(|row| Some(row.get(..size)?.to_vec()));
        let counts: Vec<_> = counts.collect::<Option<_>>().filter(|_| size > 0)?;
        Some(Self {
            step: matrix.step,
            classes: matrix.classes[..size].iter().map(|name| format::line(name)).collect(),
            totals: counts.iter().map(|row| row.iter().map(|&it| it as f64).sum()).collect(),
            counts,
            omitted: matrix.omitted.saturating_add((matrix.classes.len() - size) as u64),
        })
    }

    /// Each cell that is not empty: its true class, its predicted class and its count.
    fn cells(&self) -> impl Iterator<Item = (usize, usize, u64)> {
        self.counts.iter().enumerate().flat_map(|(truth, row)| {
            let filled = row.iter().enumerate().filter(|(_, count)| **count > 0);
            filled.map(move |(guess, &count)| (truth, guess, count))
        })
    }

    /// Of the true class's samples.
    fn share(&self, truth: usize, count: u64) -> f64 {
        count as f64 / self.totals[truth].max(1.0)
    }

    /// By the root of the share, so that rare mistakes differ too.
    fn shade(&self, truth: usize, count: u64) -> usize {
        (self.share(truth, count).sqrt() * SHADES as f64).ceil() as usize
    }

    pub fn draw(&self) -> Markup {
        let mut mistakes = Vec::from_iter(self.cells().filter(|(truth, guess, _)| truth != guess));
        mistakes.sort_by_key(|&(.., count)| Reverse(count));
        html! {
            h2 { "Confusion matrix " small { "at step " (format::count(self.step)) } }
            .card.confusion {
                figure {
                    @if self.classes.len() <= TABLE_CLASSES {
                        (self.table())
                    } @else {
                        (self.picture())
                    }
                    figcaption.aside {
                        "Rows are the true class, and columns the predicted one."
                        @if self.omitted > 0 {
                            " Rarer classes left out: " (format::count(self.omitted)) "."
                        }
                    }
                }
                @if !mistakes.is_empty() {
                    table.mistakes {
                        caption { h3 { "Most common mistakes" } }
                        tr {
                            th { "True" } th { "Predicted" } th { "Samples" } th title="Of the true class" { "Share" }
                        }
                        @for &(truth, guess, count) in mistakes.iter().take(MISTAKES) {
                            tr {
                                td { (self.classes[truth]) }
                                td { (self.classes[guess]) }
                                td { (format::count(count)) }
                                td { (format::percent(self.share(truth, count))) }
                            }
                        }
                    }
                }
            }
        }
    }

    fn table(&self) -> Markup {
        let is_upright = self.classes.iter().any(|name| name.chars().count() > 3);
        html! {
            .scrolls { table.matrix.upright[is_upright] {
                tr {
                    td {} @for name in &self.classes { th scope="col" title=(name) { div { (name) } } }
                }
                @for (truth, name) in self.classes.iter().enumerate() {
                    tr {
                        th scope="row" title=(name) { div { (name) } }
                        @for &count in &self.counts[truth] {
                            td class={ "s" (self.shade(truth, count)) } {
                                @if count > 0 { (format::short(count as f64)) }
                            }
                        }
                    }
                }
            } }
        }
    }

    fn picture(&self) -> Markup {
        let size = self.classes.len();
        html! {
            svg.matrix viewBox={ "0 0 " (size) " " (size) } role="img" aria-label="Confusion matrix" {
                @for shade in 1..=SHADES {
                    path class={ "s" (shade) } d={
                        @for (truth, guess, count) in self.cells() {
                            @if self.shade(truth, count) == shade {
                                "M" (guess) " " (truth) "h1v1h-1z"
                            }
                        }
                    } {}
                }
                @for (truth, name) in self.classes.iter().enumerate() {
                    rect.reading y=(truth) width=(size) height="1" {
                        title {
                            (name) ": " (format::percent(self.share(truth, self.counts[truth][truth]))) " right"
                        }
                    }
                }
            }
        }
    }
}
