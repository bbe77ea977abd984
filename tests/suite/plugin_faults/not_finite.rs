//! NaN and infinity never reach the weights, and a replay says where they came from.

use serde_json::json;

use super::{acting, assert_has, fail, fatal, last_words, reproduce, restless, variable};
use crate::support::Project;

const WHOLE_STEP: &str = "does=spoil at=84 span=28";

#[test]
fn a_transient_nan_changes_no_bit_and_its_replay_suspects_the_device() {
    let project = restless();
    let train = |words| project.train(&format!("--ranks 2 data.eval.length=8 {words}"));
    let calm = train("").result();
    // Only rank 0 computes this many micro-batches.
    let run = train("loss.does=spoil loss.nth=71");
    let fault = run.events("fault")[0];
    assert!(fault["kind"] == "non_finite" && fault["step"] == 18, "{fault}");
    assert_has(&run.stderr, &["The step is retried"]);
    assert_has(&reproduce(&project, fault).exited(0).stdout, &["suspect the device"]);
    assert_eq!(run.summary["skipped_steps"], json!([]));
    assert_eq!(run.result(), calm);
}

#[test]
fn a_sample_that_is_not_finite_alone_is_skipped_alone() {
    let project = restless();
    // Two in one micro-batch, and one in another rank's.
    for (bad, names) in [
        ("at=105 span=2", json!(["item-105", "item-106"])),
        ("at=5 every=200", json!(["item-5", "item-205"])),
    ] {
        let train = |does, ranks| {
            let words = acting("data.train", &format!("does={does} {bad}"));
            project.train(&format!("--ranks {ranks} limits.bad_samples=0.01 {words}"))
        };
        let (refused, run) = (train("refuse", 1).result(), train("spoil", 3));
        assert_eq!(run.result(), refused);
        assert_eq!(
            (&run.summary["skipped_samples"], &run.summary["skipped_steps"]),
            (&names, &json!([]))
        );
        assert_has(
            &run.stderr,
            &["The step is retried", "even with the initial weights, so it is skipped"],
        );
        assert_has(
            &reproduce(&project, run.events("fault")[1]).exited(3).stderr,
            &["a bad sample"],
        );
    }
    let words = acting("data.train", "does=spoil at=105");
    let run = fail(&Project::unruly(), &format!("limits.bad_samples=0 {words}"));
    assert_has(last_words(&run), &["sample 105: item-105", "limits.bad_samples"]);
}

#[test]
fn a_step_with_no_finite_sample_is_skipped_by_all_ranks() {
    let (project, words) = (Project::unruly(), acting("data.train", WHOLE_STEP));
    let alone = project.train(&words).result();
    let run = project.train(&format!("--ranks 3 {words}"));
    assert_eq!(run.result(), alone);
    assert_eq!(
        (&run.summary["skipped_steps"], &run.summary["skipped_samples"]),
        (&json!([4, 14]), &json!([]))
    );
    assert_eq!(run.events("step")[3]["skipped"], true);
    assert_has(&run.stderr, &["The step is retried", "skipped (2 of 100 allowed)"]);
    for name in ["layer.weight", "layer.bias"] {
        assert!(variable(&project, name).iter().all(|value| value.is_finite()));
    }
    let replay = reproduce(&project, run.events("fault")[1]).exited(3);
    assert_has(&replay.stderr, &["sample 84: item-84", "all the data: 28 of 28"]);
}

#[test]
fn a_skipped_step_leaves_the_weights_as_they_were() {
    let project = restless();
    let words = acting("data.train", WHOLE_STEP);
    let [before, after] =
        [3, 4].map(|steps| project.train(&format!("--ranks 2 train.max_steps={steps} {words}")));
    assert_eq!(after.summary["skipped_steps"], json!([4]));
    assert_eq!(after.result()["hash"], before.result()["hash"]);
}

#[test]
fn the_run_stops_past_the_bad_steps_limit() {
    let words = acting("data.train", WHOLE_STEP);
    let run = fail(&Project::unruly(), &format!("limits.bad_steps=1 {words}"));
    assert_has(last_words(&run), &["step 14: ", "not finite", "limits.bad_steps"]);
    assert!(run.summary["steps"] == 13 && run.summary["skipped_steps"] == json!([4]));
}

#[test]
fn a_run_that_diverges_is_reported_as_diverged() {
    let project = Project::unruly();
    let run = fail(&project, "scheduler.rate=1 sampler={plugin='shuffle'}");
    assert_has(last_words(&run), &["diverged", "optimizer.lr"]);
    assert!(fatal(&run)["kind"] == "non_finite" && fatal(&run)["rank"].is_null());
    assert_eq!(run.summary["skipped_samples"], json!([]));
    for fault in [run.events("fault")[0], fatal(&run)] {
        assert_has(&reproduce(&project, fault).exited(3).stderr, &["the run has diverged"]);
    }
}

#[test]
fn occasional_finite_steps_do_not_hide_divergence() {
    assert_has(last_words(&fail(&Project::unruly(), "scheduler.rate=1")), &["diverged"]);
}

#[test]
fn a_replay_without_the_steps_weights_says_the_cause_is_unknown() {
    let project = Project::unruly();
    let run = fail(&project, "scheduler.rate=1 sampler={plugin='shuffle'}");
    std::fs::remove_dir_all(project.path("out/checkpoints")).unwrap();
    let replay = reproduce(&project, fatal(&run)).exited(2);
    assert_has(&replay.stderr, &["the cause is unknown"]);
    assert!(!replay.stdout.contains("device"), "{}", replay.stdout);
}
