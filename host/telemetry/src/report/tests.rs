//! Tests of `report.html`.

use serde_json::json;
use trainer_base::limits::{REPORT_ENTRIES, REPORT_POINTS};

use super::curve::Bucket;
use super::{Report, format};
use crate::event::{Event, Record, Step};
use crate::test_events::{damaged_runs, event, run_with, step};

fn report(events: impl IntoIterator<Item = Record>) -> Report {
    let mut report = Report::new("run");
    events.into_iter().for_each(|event| report.note(&event));
    report
}

fn losses(report: &Report) -> &[Bucket] {
    report.charts.training.get("loss").unwrap().buckets()
}

fn points(buckets: &[Bucket]) -> Vec<(u64, f64)> {
    buckets.iter().map(|it| (it.last, it.mean)).collect()
}

#[test]
fn shows_each_kind_of_event() {
    let page = report(run_with("name")).html();
    for shown in [
        "1,234 parameters",
        "<dt title=\"Eval name\">Eval name</dt><dd>0.75</dd>",
        "group 1 <b>0.25</b>",
        "loading 1s, 25%",
        "compute 2s, 50%",
        "largest <b>5 MiB</b>",
        "planned <b>1 MiB</b>",
        "<td>name</td><td>cat</td><td>1</td><td>25%</td>",
        "Rarer classes left out: 7.",
        "Fault 1: io",
        "<code>sample 3: name</code>",
        "<pre>name</pre>",
        "<dt>name</dt><dd>name</dd>",
    ] {
        assert!(page.contains(shown), "no {shown} in {page}");
    }
}

#[test]
fn names_are_html_escaped() {
    let page = |text| {
        let mut report = Report::new(text);
        run_with(text).iter().for_each(|event| report.note(event));
        report.html()
    };
    let hostile = page("</script></title>\"><img onerror=alert(1) src=x>&lt;\u{202e}");
    let escaped = r"&lt;/script&gt;&lt;/title&gt;&quot;&gt;&lt;img onerror=alert(1) src=x&gt;&amp;lt;\u{202e}";
    assert!(hostile.matches(escaped).count() > 25);
    assert_eq!(hostile.replace(escaped, "plain words"), page("plain words"));
}

#[test]
fn reloads_only_while_the_run_is_live() {
    let mut report = report([step(1, 1.0)]);
    let mut reloads_after = |value| {
        report.note(&event(value));
        report.html().contains("http-equiv=\"refresh\"")
    };
    assert!(reloads_after(json!({"event": "fault", "number": 1, "kind": "io", "message": ""})));
    assert!(!reloads_after(json!({"event": "ended", "status": "stopped", "step": 1})));
    assert!(!reloads_after(json!({"event": "checkpoint", "step": 1, "path": ""})));
    assert!(reloads_after(json!({"event": "started", "step": 1})));
}

#[test]
fn rolled_back_steps_no_longer_count() {
    let eval = |step, loss| event(json!({"event": "eval", "step": step, "loss": loss}));
    for name in ["rolled_back", "resumed", "started"] {
        let matrix = json!({"event": "confusion", "step": 4, "classes": ["a"], "counts": [[1]]});
        let mut report = report([step(1, 1.0), step(2, 2.0), eval(2, 20.0), step(3, 3.0)]);
        [step(4, 4.0), eval(4, 40.0), event(matrix)].iter().for_each(|it| report.note(it));
        assert!(report.confusion.is_some());
        report.note(&event(json!({"event": name, "step": 2, "path": ""})));
        assert_eq!((report.step, report.confusion.is_some()), (2, false));
        assert_eq!(points(losses(&report)), [(1, 1.0), (2, 2.0)]);

        [eval(2, 21.0), step(3, 0.5)].iter().for_each(|it| report.note(it));
        assert_eq!(points(losses(&report)), [(1, 1.0), (2, 2.0), (3, 0.5)]);
        assert_eq!(points(report.charts.evaluation.get("loss").unwrap().buckets()), [(2, 21.0)]);
    }
}

#[test]
fn a_live_run_shows_its_planned_steps_and_the_time_left() {
    let mut report = report((1..=20).map(|number| step(number, 1.0)));
    assert!(!report.html().contains("s left"));
    report.planned_steps = 125;
    let page = report.html();
    assert!(page.contains("of 125") && page.contains("about 11s left"), "{page}");
}

#[test]
fn a_skipped_step_has_no_point() {
    let skipped = event(json!({"event": "step", "step": 2, "loss": null, "skipped": true}));
    let report = report([step(1, 1.0), step(2, 2.0), skipped, step(3, 3.0)]);
    assert_eq!(points(losses(&report)), [(1, 1.0), (3, 3.0)]);
    assert_eq!(report.charts.training.iter().count(), 1);
}

#[test]
fn time_leaves_out_pauses_and_speed_leaves_out_evaluation() {
    let mut report = report((1..=20).map(|number| step(number, 1.0)));
    report.note(&event(json!({"time": 10.0, "event": "eval", "step": 20})));
    report.note(&step(101, 1.0));
    assert_eq!(report.throughput.samples_per_second().map(f64::round), Some(320.0));
    report.note(&event(json!({"time": 5000.0, "event": "started", "step": 20})));
    report.note(&event(json!({"time": 5002.0, "event": "rank_joined", "rank": 0})));
    assert_eq!(format::duration(report.elapsed), "12s");
}

#[test]
fn a_million_steps_stay_small_and_keep_their_spike() {
    let mut report = Report::new("long");
    for step in 1..=1_000_000 {
        let loss = Some(if step == 654_321 { 900.0 } else { 1.0 });
        report.note(&Record {
            time: 0.0,
            event: Event::Step(Step { step, loss, ..Step::default() }),
        });
    }
    let kept = losses(&report);
    assert!((REPORT_POINTS / 2..=REPORT_POINTS).contains(&kept.len()));
    assert_eq!(kept.iter().map(|it| it.count).sum::<u64>(), 1_000_000);
    let spike = *kept.iter().find(|it| it.high == 900.0).unwrap();
    assert!((spike.first..=spike.last).contains(&654_321) && spike.count < 10_000);
    let page = report.html();
    assert!(page.contains("(1 to 900)") && page.len() < 50_000, "{}", page.len());

    // Not even inside a bucket does an undone step linger.
    report.note(&event(json!({"event": "rolled_back", "step": 654_320})));
    assert!(losses(&report).iter().all(|it| it.high == 1.0));
    assert_eq!(losses(&report).last().unwrap().last, spike.first - 1);
    report.note(&event(json!({"event": "started", "step": 0})));
    (1..=100).for_each(|number| report.note(&step(number, 1.0)));
    assert_eq!(losses(&report).len(), 100);
}

#[test]
fn a_flood_keeps_its_first_and_last_faults_and_counts_the_rest() {
    let fault =
        |number| event(json!({"event": "fault", "number": number, "kind": "io", "message": ""}));
    let page = report((1..=REPORT_ENTRIES + 5000).map(fault)).html();
    assert_eq!(page.matches("<b>Fault ").count(), REPORT_ENTRIES);
    let last = format!("Fault {}: io", REPORT_ENTRIES + 5000);
    assert!(["Fault 1: io", "5,000 left out", &last].iter().all(|text| page.contains(text)));
}

#[test]
fn endless_new_names_do_not_grow_the_page() {
    let size = |names: u64| {
        let runs = (0..names).map(|name| run_with(&format!("{name:04}{}", "é".repeat(5000))));
        let page = report(runs.flatten()).html();
        assert!(page.contains("Metrics after the first") && page.contains("Plugins after the"));
        page.len()
    };
    // Only the curve of memory has room for more points.
    assert!(size(1000) < size(100) + 10_000);
}

#[test]
fn many_classes_make_a_picture() {
    let classes = Vec::from_iter((0..200).map(|class| format!("class {class}")));
    let counts = vec![vec![1; 200]; 200];
    let matrix = json!({"event": "confusion", "step": 1, "classes": classes, "counts": counts});
    let page = report([event(matrix)]).html();
    assert_eq!(page.matches("h1v1h-1z").count(), 128 * 128);
    assert!(page.contains("left out: 72.") && page.len() < 300_000);
}

#[test]
fn a_malformed_event_spoils_no_number() {
    for run in damaged_runs() {
        let page = report(run.clone()).html();
        assert!(!page.contains("NaN") && !page.contains("inf"), "{run:?}");
    }
}

#[test]
fn numbers_are_formatted_compactly() {
    let numbers = [0.0, 100.0, 0.969_359, -1234.5, 0.000_25, 1e-5, 3.456e20].map(format::figure);
    assert_eq!(numbers, ["0", "100", "0.9694", "-1,235", "2.5e-4", "1e-5", "3.46e20"]);
    let durations = [0.0, 0.25, 1.26, 59.7, 125.0, 7260.0, 90_000.0].map(format::duration);
    assert_eq!(durations, ["0s", "250ms", "1.3s", "1m", "2m 5s", "2h 1m", "1d 1h"]);
}
