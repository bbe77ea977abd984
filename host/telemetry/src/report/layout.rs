//! The page, from top to bottom. The templates escape every value that they are given.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::along;
use super::curve::Curve;
use super::{Report, Start, format};

const STYLE: PreEscaped<&str> = PreEscaped(include_str!("style.css"));
/// No script runs, and nothing is fetched.
const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'";
const RELOAD_SECONDS: u32 = 5;
/// Of the evaluation's metrics, those that are headlines.
const HEADLINES: usize = 2;

pub fn page(report: &Report) -> Markup {
    let Report { title, start, elapsed, timeline, warnings, .. } = report;
    let (tone, status) = report.ending.unwrap_or(("live", "Running"));
    let body = html! {
        header class=(tone) {
            h1 { bdi { (title) } " " span.status { (status) } }
            p.aside { (facts(report)) }
            @if let planned @ 1.. = report.planned_steps {
                @let done = (report.step as f64 / planned as f64).min(1.0);
                .progress { div style={ "width:" (along(done)) } {} }
            }
        }
        @if let Some(cause) = &report.cause { ol.card.entries.cause { (cause.draw()) } }
        (headlines(report))
        (report.charts.draw(report.step))
        (report.usage.draw(*elapsed, start.as_ref().map(|it| it.memory_planned)))
        @if let Some(confusion) = &report.confusion { (confusion.draw()) }
        @if !warnings.is_empty() {
            h2 { "Warnings" }
            .card { (warnings.draw()) }
        }
        @if !timeline.is_empty() {
            h2 {
                "Faults and recoveries " small { (format::several(report.faults, "fault")) }
            }
            .card { (timeline.draw_strip(*elapsed)) (timeline.draw()) }
        }
        @if let Some(start) = start.as_ref().filter(|it| !it.settings.is_empty()) {
            (settings(start))
        }
    };
    document(&format!("{title} · {status}"), report.ending.is_none(), &body)
}

pub fn document(title: &str, reloads: bool, body: &Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if reloads { meta http-equiv="refresh" content=(RELOAD_SECONDS); }
                title { (title) }
                style { (STYLE) }
            }
            body { (body) }
        }
    }
}

fn facts(Report { start, time, .. }: &Report) -> String {
    let facts = start.iter().flat_map(|Start { parameters, ranks, device, .. }| {
        [format::several(*parameters, "parameter"), format::several(*ranks, "rank"), device.clone()]
    });
    let time = time.map(|time| format!("as of {}", format::date(time)));
    Vec::from_iter(facts.chain(time)).join(" · ")
}

fn headlines(report: &Report) -> Markup {
    let tile = |name: &str, value: String, remark: Option<String>| {
        html! {
            .card { dt title=(name) { (name) } dd { (value) } dd.aside { (remark.unwrap_or_default()) } }
        }
    };
    let latest = |name: &str, curve: &Curve| {
        let at = |step| Some(format!("at step {}", format::count(step)));
        html! {
            @if let Some(it) = curve.last() { (tile(name, format::figure(it.latest), at(it.last))) }
        }
    };
    let planned = Some(report.planned_steps).filter(|&steps| steps > 0);
    let position = [
        planned.map(|steps| format!("of {}", format::count(steps))),
        report.epoch.map(|epoch| format!("epoch {}", format::count(epoch))),
    ];
    let position = Vec::from_iter(position.into_iter().flatten()).join(", ");
    let steps_left = planned.filter(|_| report.ending.is_none());
    let left =
        steps_left.and_then(|it| report.throughput.seconds_for(it.saturating_sub(report.step)));
    let left = left.map(|seconds| format!("about {} left", format::duration(seconds.ceil())));
    html! {
        dl.headlines {
            (tile("Step", format::count(report.step), Some(position)))
            @if let Some(loss) = report.charts.training.get("loss") {
                (latest("Training loss", loss))
            }
            @for (name, curve) in report.charts.evaluation.iter().take(HEADLINES) {
                (latest(&format!("Eval {}", format::line(name)), curve))
            }
            @if let Some(speed) = report.throughput.samples_per_second() {
                (tile("Samples per second", format::figure(speed), Some("on average".into())))
            }
            (tile("Time", format::duration(report.elapsed), left))
            @if report.faults > 0 {
                (tile("Faults", format::count(report.faults), Some("listed below".into())))
            }
        }
    }
}

fn settings(start: &Start) -> Markup {
    html! {
        h2 { "Hyperparameters" }
        dl.card.settings {
            @for (key, value) in &start.settings { div { dt { (key) } dd { (value) } } }
        }
        @if start.settings_left_out > 0 {
            p.aside { (start.settings_left_out) " left out. config.toml has them all." }
        }
    }
}
