//! Deadlines name the rank that holds the others up, and nobody when nothing is wrong.

use std::time::Duration;

use rustix::process::kill_process_group;

use super::*;

const TIGHT: &str = "limits.silence=2s limits.stall=2s limits.plugin_call=2s limits.io=2s";

#[test]
fn a_frozen_rank_is_replaced() {
    let faults = survive(&["1 8 freeze"], 1, "--ranks 3 limits.silence=2s");
    assert_fault(&faults[0], "rank_silent", 1, &["2s (limits.silence)", "step: updating"]);
}

#[test]
fn a_heartbeat_does_not_hide_a_stuck_step_thread() {
    let faults = survive(&["2 8 stick"], 1, "--ranks 3 limits.silence=2s limits.stall=3s");
    assert_fault(&faults[0], "rank_stall", 2, &["finished nothing for 3s (limits.stall)"]);
}

#[test]
fn the_start_has_a_deadline_that_says_who_is_missing() {
    let faults = survive(&["1 0 stick"], 1, "--ranks 3 limits.startup=4s limits.silence=1m");
    let parts = ["(limits.startup); it was starting", "Ready: ranks 0, 2. Still starting: rank 1."];
    assert_fault(&faults[0], "startup", 1, &parts);
}

#[test]
fn an_all_reduce_that_never_delivers_is_found_before_the_first_step() {
    let faults = survive(&["1 0 cut-off"], 1, "--ranks 3 limits.stall=1500ms limits.silence=2s");
    assert_fault(&faults[0], "rank_stall", 1, &["its gradients did not reach ranks 0, 2"]);
    assert!(faults[0]["step"].is_null());
}

#[test]
fn a_suspended_job_continues_without_a_fault() {
    let project = Project::new(ENDLESS);
    let running = project.start(&format!("--ranks 3 {TIGHT}"));
    project.await_more_steps();
    kill_process_group(running.supervisor(), Signal::STOP).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    kill_process_group(running.supervisor(), Signal::CONT).unwrap();
    project.await_more_steps();
    project.await_more_steps();
    assert!(project.stop_and_compare(running, "").events("fault").is_empty());
}

#[test]
fn a_save_that_outlasts_every_deadline_but_progresses_is_no_fault() {
    let project = with_breakable_files(ENDLESS);
    project.break_files("step-00000020.partial slow");
    let run =
        project.train(&format!("--ranks 2 train.max_steps=30 checkpoint.every_steps=20 {TIGHT}"));
    project.restore_files();
    assert!(run.events("fault").is_empty(), "{}", run.stderr);
    assert_eq!(project.checkpoints(), ["step-00000020", "step-00000030"]);
}
