//! A sharded run that loses a rank goes back to the verified state. For any other fault it does not.

use std::ops::RangeInclusive;

use super::*;

const SHARDED: &str = "train.shard=true";

/// Kills each of three ranks in turn at these barriers, which must span a step.
fn kill_at_each_barrier(project: &Project, barriers: RangeInclusive<usize>) {
    let words = "train.max_steps=3 checkpoint.every_steps=1";
    let (calm, mut steps_hit) = (project.train(words), Vec::new());
    for barrier in barriers {
        _ = fs::remove_dir(project.path("fired-0"));
        project.write("strikes", format!("{} -{barrier} kill", barrier / 3 % 3));
        let run = project.train(&format!("{words} {SHARDED} --ranks 3"));
        let [fault] = run.events("fault")[..] else { panic!("{barrier}: {}", run.stderr) };
        assert!(project.has_fired(0) && fault["kind"] == "rank_exit", "{barrier}: {fault}");
        run.assert_same_bits(&calm);
        steps_hit.extend(fault["step"].as_u64());
    }
    steps_hit.dedup();
    assert_eq!(steps_hit, [1, 2, 3], "the kills must cover all of the second step");
}

#[test]
#[ignore = "slow tier"]
fn a_kill_at_each_barrier_of_a_step_ends_on_the_calm_bits() {
    kill_at_each_barrier(&with_rank_faults(ENDLESS, &[]), 60..=180);
}

#[test]
#[ignore = "slow tier"]
fn a_kill_at_each_barrier_of_a_step_on_gpus_ends_on_the_calm_bits() {
    kill_at_each_barrier(&with_rank_faults(ENDLESS, &[]).on_standins(), 60..=150);
}

#[test]
fn a_lost_rank_is_waited_for_and_all_roll_back() {
    let project = with_rank_faults(ENDLESS, &["1 8 kill"]);
    let running = project.start(&format!("{SHARDED} --ranks 3"));
    project.await_recovery(1);
    let stopped = project.stop_and_compare(running, "");
    assert_fault(stopped.events("fault")[0], "rank_exit", 1, &["The rank is replaced."]);
    assert!(project.has_fired(0) && !stopped.events("rolled_back").is_empty());
}

#[test]
fn master_weights_that_are_lost_with_their_owner_come_from_the_verified_state() {
    let project = with_rank_faults(ENDLESS, &["0 8 kill"]);
    let words = "train.precision=bf16 train.max_steps=12 checkpoint.every_steps=3";
    let run = project.train(&format!("{words} {SHARDED} --ranks 3"));
    assert!(project.has_fired(0) && !run.events("rolled_back").is_empty(), "{}", run.stderr);
    run.assert_same_bits(&project.train(words));
}

#[test]
fn a_rank_killed_while_it_copies_its_shard_spoils_no_checkpoint() {
    let saving = "train.max_steps=6 checkpoint.every_steps=2 checkpoint.keep=9";
    let saved = |project: &Project| {
        [2, 4, 6].map(|step| project.read(&format!("{}/SHA256SUMS", checkpoint(step))))
    };
    let undisturbed = Project::new(ENDLESS);
    let calm = undisturbed.train(saving);
    assert!(saved(&undisturbed).iter().all(|sums| !sums.is_empty()));
    let project = with_breakable_files(ENDLESS);
    project.break_files("trainer-state kill-rank-once");
    project.train(&format!("{saving} {SHARDED} --ranks 3")).assert_same_bits(&calm);
    assert!(project.has_fired(0));
    assert_eq!(saved(&project), saved(&undisturbed));
}

#[test]
fn a_stop_loses_no_step() {
    let project = Project::new(ENDLESS);
    for stops in 1..=5 {
        let running = project.start(&format!("{SHARDED} --ranks {}", 2 + stops % 2));
        project.await_more_steps();
        let stopped = stop(running);
        assert!(stopped.events("rolled_back").is_empty(), "{}", stopped.stderr);
        if stops == 5 {
            let (resumed, calm) = project.finish_beside_calm(&stopped, "");
            resumed.assert_same_bits(&calm);
        }
    }
}

#[test]
fn bad_and_non_finite_samples_are_skipped_as_without_sharding() {
    let project = Project::new(ENDLESS);
    for (does, precision) in [("refuse", "f32"), ("spoil", "f32"), ("spoil", "bf16")] {
        let words = format!(
            "train.max_steps=12 limits.bad_samples=0.01 data.train.does={does} data.train.at=105 \
             data.train.span=2 train.precision={precision}"
        );
        let (whole, sharded) =
            (project.train(&words), project.train(&format!("{words} {SHARDED} --ranks 3")));
        assert_eq!(sharded.summary["skipped_samples"], serde_json::json!(["item-105", "item-106"]));
        assert_eq!(sharded.result(), whole.result());
        assert!(sharded.events("rolled_back").is_empty());
    }
}

#[test]
fn a_bit_that_flips_in_a_copy_of_a_weight_is_found_by_the_next_comparison() {
    // Rank 0 owns the first weight. Rank 2 has just reported the step before a checkpoint.
    let (project, words) =
        (with_rank_faults(ENDLESS, &["2 7 flip"]), "train.max_steps=10 checkpoint.every_steps=5");
    let run = project.train(&format!("{words} {SHARDED} --ranks 3"));
    assert_fault(run.events("fault")[0], "divergence", 2, &["All ranks roll back"]);
    run.assert_same_bits(&project.train(words));
}
