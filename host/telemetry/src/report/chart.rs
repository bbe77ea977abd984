//! Draws curves. The lines stretch with the window, and the labels keep their size.

use maud::{Markup, html};

use super::axis::{Axis, Unit};
use super::curve::{Bucket, Curve, merged_runs};

/// The style sheet's, for series.
pub const COLOURS: usize = 6;
/// The width and height of the space that lines are drawn in.
const GRID: f64 = 1000.0;
/// A curve with no more points than this has a dot on each.
const DOTS: usize = 40;
/// Strips that tell their values when pointed at.
const STRIPS: usize = 41;

pub struct Series<'a> {
    pub label: String,
    pub colour: usize,
    pub curve: &'a Curve,
}

pub struct Chart<'a> {
    pub title: String,
    pub series: Vec<Series<'a>>,
    pub across: &'a Axis,
    pub unit: Unit,
    /// A value to compare with, and its name.
    pub level: Option<(&'a str, f64)>,
}

/// A place from 0 to 1, as an attribute.
pub fn along(place: f64) -> String {
    format!("{:.1}%", place * 100.0)
}

pub fn labels_below(axis: &Axis) -> Markup {
    html! {
        @for (place, label) in axis.ticks() {
            text.below x=(along(place)) y="100%" dy="16" { (label) }
        }
    }
}

impl Chart<'_> {
    /// Nothing, if there are no points.
    pub fn draw(&self) -> Markup {
        let buckets = self.series.iter().flat_map(|series| series.curve.buckets());
        let Some(all) = buckets.copied().reduce(Bucket::merged) else { return html! {} };
        let high = self.level.map_or(all.high, |(_, level)| level.max(all.high));
        let up = Axis::vertical(self.unit, all.low, high);
        let height = |value| along(1.0 - up.place(value));
        html! {
            figure.card {
                figcaption {
                    h3 { (self.title) @if up.is_logarithmic { " " small { "log scale" } } }
                    ul.legend {
                        @for Series { label, colour, curve } in &self.series {
                            @if let Some(last) = curve.last() {
                                li class={ "c" (colour) } {
                                    (label) " " b { (self.unit.show(last.latest)) }
                                }
                            }
                        }
                        @if let Some((name, level)) = self.level {
                            li.level { (name) " " b { (self.unit.show(level)) } }
                        }
                    }
                }
                .plot { svg role="img" aria-label=(self.title) {
                    @for (place, label) in up.ticks() {
                        @let y = along(1.0 - place);
                        line.rule x2="100%" y1=(y) y2=(y) {}
                        text.beside x="-8" y=(y) { (label) }
                    }
                    (labels_below(self.across))
                    @if let Some((_, level)) = self.level {
                        line.level x2="100%" y1=(height(level)) y2=(height(level)) {}
                    }
                    @for series in &self.series { (self.trace(series, &up)) }
                    (self.readings())
                } }
            }
        }
    }

    /// The means as a line, on a band from the least to the greatest values.
    fn trace(&self, series: &Series, up: &Axis) -> Markup {
        let buckets = series.curve.buckets();
        let place = |it: &Bucket, value| (self.across.place(it.middle()), 1.0 - up.place(value));
        let point = |bucket, value| {
            let (x, y) = place(bucket, value);
            format!("{:.0},{:.0} ", x * GRID, y * GRID)
        };
        html! {
            g class={ "c" (series.colour) } {
                svg viewBox={ "0 0 " (GRID) " " (GRID) } preserveAspectRatio="none" {
                    @if buckets.iter().any(|it| it.low < it.high) {
                        polygon points={
                            @for it in buckets { (point(it, it.high)) }
                            @for it in buckets.iter().rev() { (point(it, it.low)) }
                        } {}
                    }
                    polyline points={ @for it in buckets { (point(it, it.mean)) } } {}
                }
                @if buckets.len() <= DOTS {
                    @for (x, y) in buckets.iter().map(|it| place(it, it.mean)) {
                        circle cx=(along(x)) cy=(along(y)) r="2.5" {}
                    }
                }
            }
        }
    }

    /// Tooltips, which need no script.
    fn readings(&self) -> Markup {
        let (across, show) = (self.across, |value| self.unit.show(value));
        let strip_of =
            |it: &Bucket| (across.place(it.middle()) * (STRIPS - 1) as f64).round() as usize;
        let mut strips = vec![Vec::new(); STRIPS];
        for Series { label, curve, .. } in &self.series {
            for it in merged_runs(curve.buckets().chunk_by(|a, b| strip_of(a) == strip_of(b))) {
                let [first, last] = [it.first, it.last].map(|at| across.unit.show(at as f64));
                let [mean, low, high] = [it.mean, it.low, it.high].map(show);
                strips[strip_of(&it).min(STRIPS - 1)].push(match it.count {
                    1 => format!("{label} at {first}: {mean}"),
                    _ => format!("{label} at {first}–{last}: {mean} ({low} to {high})"),
                });
            }
        }
        let width = 1.0 / (STRIPS - 1) as f64;
        html! {
            @for (index, lines) in strips.iter().enumerate().filter(|(_, it)| !it.is_empty()) {
                @let x = along((index as f64 - 0.5) * width);
                rect.reading x=(x) width=(along(width)) height="100%" {
                    title { (lines.join("\n")) }
                }
            }
        }
    }
}
