//! NaN and infinity never reach the weights, and a replay says where they came from.

use serde_json::json;

use super::{acting, assert_has, fail, fatal, last_words, reproduce, restless, variable};
use crate::support::Project;

#[test]
fn one_that_does_not_come_back_changes_no_bit_and_points_at_the_device() {
    let project = restless();
    let train = |words| project.train(&format!("--ranks 2 data.eval.length=8 {words}"));
    let calm = train("").result();
    // Only rank 0 computes this many micro-batches.
    let run = train("loss.does=spoil loss.nth=71");
    let fault = run.events("fault")[0];
    assert!(fault["kind"] == "non_finite" && fault["step"] == 18, "{fault}");
    assert_has(&run.stderr, &["computed once more"]);
    assert_has(&reproduce(&project, fault).exited(0).stdout, &["suspect the device"]);
    assert_eq!(run.summary["skipped_steps"], json!([]));
    assert_eq!(run.result(), calm);
}

#[test]
fn a_bad_samples_step_is_skipped_by_all_ranks_and_the_sample_is_named() {
    let (project, words) = (Project::unruly(), acting("data.train", "does=spoil at=105"));
    let alone = project.train(&words).result();
    let run = project.train(&format!("--ranks 3 {words}"));
    assert_eq!(run.result(), alone);
    assert_eq!(run.summary["skipped_steps"], json!([4, 14]));
    assert_eq!(run.events("step")[3]["skipped"], true);
    assert_has(&run.stderr, &["computed once more", "skipped (2 of 100 allowed)"]);
    for name in ["layer.weight", "layer.bias"] {
        assert!(variable(&project, name).iter().all(|value| value.is_finite()));
    }
    let replay = reproduce(&project, run.events("fault")[1]).exited(3);
    assert_has(&replay.stderr, &["sample 105: item-105", "a bad sample: 1 of 28"]);
}

#[test]
fn a_skipped_step_leaves_the_weights_as_they_were() {
    let project = restless();
    let words = acting("data.train", "does=spoil at=105");
    let [before, after] =
        [3, 4].map(|steps| project.train(&format!("--ranks 2 train.max_steps={steps} {words}")));
    assert_eq!(after.summary["skipped_steps"], json!([4]));
    assert_eq!(after.result()["hash"], before.result()["hash"]);
}

#[test]
fn past_the_budget_the_run_stops() {
    let words = acting("data.train", "does=spoil at=105");
    let run = fail(&Project::unruly(), &format!("limits.bad_steps=1 {words}"));
    assert_has(last_words(&run), &["step 14: ", "not finite", "limits.bad_steps"]);
    assert!(run.summary["steps"] == 13 && run.summary["skipped_steps"] == json!([4]));
}

#[test]
fn a_run_that_diverges_is_called_so() {
    let project = Project::unruly();
    let run = fail(&project, "scheduler.rate=1 sampler={plugin='shuffle'}");
    assert_has(last_words(&run), &["diverged", "optimizer.lr"]);
    assert!(fatal(&run)["kind"] == "non_finite" && fatal(&run)["rank"].is_null());
    for fault in [run.events("fault")[0], fatal(&run)] {
        assert_has(&reproduce(&project, fault).exited(3).stderr, &["the run has diverged"]);
    }
}

#[test]
fn a_finite_step_now_and_then_does_not_hide_it() {
    assert_has(last_words(&fail(&Project::unruly(), "scheduler.rate=1")), &["diverged"]);
}

#[test]
fn a_replay_without_the_steps_own_weights_clears_nobody() {
    let project = Project::unruly();
    let run = fail(&project, "scheduler.rate=1 sampler={plugin='shuffle'}");
    std::fs::remove_dir_all(project.path("out/checkpoints")).unwrap();
    let replay = reproduce(&project, fatal(&run)).exited(2);
    assert_has(&replay.stderr, &["no verdict"]);
    assert!(!replay.stdout.contains("device"), "{}", replay.stdout);
}
