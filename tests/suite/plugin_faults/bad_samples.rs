//! A sample that always fails is found, named and skipped, and nothing else changes.

use serde_json::json;

use super::{acting, assert_has, each, fail, fatal, last_words, restless, seen};
use crate::support::{Project, test_plugin};

/// Each makes a plugin panic on the training sample `at`. The last two see many samples at once.
fn choking(at: u64) -> [String; 4] {
    let panics = format!("does=panic at={at}");
    let weigh = format!("{{plugin='workshop',chokes_on={at}.0}}");
    [
        acting("data.train", &panics),
        acting("data.train.transforms.0", &panics),
        format!("data.train.transforms=[{{plugin='unruly',jitters=true}},{weigh}]"),
        acting("loss", &panics),
    ]
}

#[test]
fn a_bad_sample_gives_one_result_in_any_plugin_at_any_rank_count() {
    let project = restless();
    let mut results = Vec::new();
    for (words, ranks) in choking(105).iter().flat_map(|words| [(words, 1), (words, 3)]) {
        let run = project.train(&format!("--ranks {ranks} data.eval.length=100 {words}"));
        assert_has(&run.stderr, &["sample 105: item-105", "skipped (1 of 1 allowed)"]);
        assert_eq!(run.summary["skipped_samples"], json!(["item-105"]), "{words}");
        assert_eq!(each(&run, "step", "samples").iter().sum::<f64>(), 2.0 * 277.0);
        assert!(run.events("fault").iter().all(|fault| fault["step"] == 4), "it was met again");
        assert_eq!(run.events("rank_started").len(), ranks);
        results.push(run.result());
        assert_eq!(run.result(), results[0], "{words} at {ranks} ranks");
    }
}

#[test]
fn a_transform_that_is_given_whole_micro_batches_still_has_its_sample_named() {
    let project = restless();
    project.write("plugins/flawed.wasm", test_plugin("flawed"));
    // It fails on a whole micro-batch, so no sample there is left to pass alone.
    let run = project.train(
        "train.max_steps=2 limits.bad_samples=0.1 \
         data.train.transforms=[{plugin='flawed',flaw='chokes'}]",
    );
    let names: Vec<_> = (36..40).map(|index| format!("item-{index}")).collect();
    assert_eq!(run.summary["skipped_samples"], json!(names));
}

#[test]
fn a_sample_that_hangs_is_skipped() {
    let project = restless();
    let train = |words: &str| project.train(&format!("--ranks 2 data.train.at=105 {words}"));
    let hung = train("data.train.does=spin limits.plugin_call=500ms");
    assert_has(&hung.stderr, &["step 4, rank 1: ", "limits.plugin_call", "sample 105: item-105"]);
    assert_eq!(hung.result(), train("data.train.does=refuse").result());
}

#[test]
fn skipping_a_sample_moves_no_other() {
    let project = restless();
    let train = |words: &str| {
        let telling = "sampler.adapts=false sampler.tells=true limits.bad_samples=0.2";
        project.train(&format!("{telling} {words}"))
    };
    let calm = seen(&train(""));
    assert_eq!(calm.len(), 140);
    // One sample, a whole micro-batch, and a whole step.
    for holes in [105..106, 104..108, 28..56] {
        let mut rest = calm.clone();
        rest.iter_mut().for_each(|micro| micro.retain(|(index, _)| !holes.contains(index)));
        rest.retain(|micro| !micro.is_empty());
        let (at, span) = (holes.start, holes.end - holes.start);
        let words = acting("data.train", &format!("does=refuse at={at} span={span}"));
        let [alone, shared] = [1, 3].map(|ranks| train(&format!("--ranks {ranks} {words}")));
        assert_eq!(seen(&shared), rest, "{words}");
        assert_eq!(shared.summary["steps"], 20);
        assert_eq!(shared.result(), alone.result(), "{words}");
    }
}

#[test]
fn a_bad_first_sample_is_skipped_like_any_other() {
    let project = Project::unruly();
    let [dataset, transform, _, loss] = choking(0);
    let in_evaluation = ["data.eval", "metrics.0"].map(|table| acting(table, "does=panic at=0"));
    for words in [dataset, transform, loss].iter().chain(&in_evaluation) {
        let run = project.train(&format!("--ranks 2 {words}"));
        assert_eq!(run.summary["skipped_samples"][0], "item-0", "{words}");
    }
}

#[test]
fn a_plugin_that_fails_on_every_sample_is_refused_before_training() {
    let project = Project::unruly();
    for table in ["data.train", "data.train.transforms.0", "data.eval", "loss", "metrics.0"] {
        project.run(&acting(table, "does=refuse span=280")).exited(2).saying(&["no, thank you"]);
    }
}

#[test]
fn a_skipped_sample_stays_skipped_on_resume() {
    let (project, words) = (restless(), acting("data.train", "does=panic at=105"));
    let whole = project.train(&format!("--ranks 2 {words}"));
    let first = project.train(&format!("--ranks 2 train.epochs=1 {words}"));
    let resumed = project.run(&format!("--ranks 3 {words}")).exited(0);
    assert!(!first.events("fault").is_empty());
    assert_eq!(resumed.events("fault"), first.events("fault"));
    assert_eq!(resumed.summary["skipped_samples"], json!(["item-105"]));
    assert_eq!(resumed.result(), whole.result());
}

#[test]
fn past_the_budget_the_run_stops_and_a_larger_one_resumes_it() {
    let (project, words) = (restless(), acting("data.train", "does=panic at=75 every=100"));
    let roomy = format!("--ranks 2 limits.bad_samples=0.02 {words}");
    let whole = project.train(&roomy);
    assert_eq!(whole.summary["skipped_samples"], json!(["item-75", "item-175", "item-275"]));

    let run = fail(&project, &format!("limits.bad_samples=0.01 {words}"));
    assert_has(last_words(&run), &["sample 275: item-275", "2 allowed", "limits.bad_samples"]);
    assert_eq!(run.summary["skipped_samples"], json!(["item-75", "item-175"]));
    let fault = fatal(&run);
    assert!(fault["step"] == 10 && fault["rank"] == 1 && fault["sample"] == "item-275", "{fault}");
    assert_eq!(project.run(&roomy).exited(0).result(), whole.result());
}

#[test]
fn a_bad_evaluation_sample_is_reported_and_counted_as_skipped() {
    let project = Project::unruly();
    let calm = project.train("--ranks 2").result();
    // The loss meets the training set too, which is kept too short to have the sample.
    for (table, kind, more) in [
        ("data.eval", "dataset", ""),
        ("metrics.0", "metric", ""),
        ("loss", "loss", "data.train.length=84"),
    ] {
        let words = acting(table, "does=panic at=105");
        let run = project.train(&format!("--ranks 2 {more} {words}"));
        let title = format!("{kind} plugin \"unruly\"");
        let line = "at act (tests/plugins/unruly/src/lib.rs:";
        assert_has(&run.stderr, &[&title, "the sky is falling", "sample 105: item-105", line]);
        assert!(!run.stderr.contains("trainer:plugin/"), "a frame of the SDK: {}", run.stderr);
        assert_has(&run.stdout, &["without 1 skipped"]);
        assert_eq!(run.events("set_aside")[0]["data"], "data.eval");
        assert_eq!(each(&run, "eval", "skipped"), [1.0, 1.0]);
        let eval = &run.result()["eval"];
        assert!(eval["samples"] == 279 && eval["skipped"] == 1, "{eval}");
        assert_eq!(eval["index_sum"], f64::from((0..280).sum::<u32>() - 105));
        assert!(!more.is_empty() || run.result()["hash"] == calm["hash"]);
    }
}
