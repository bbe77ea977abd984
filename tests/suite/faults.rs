//! A fault ends the run promptly, with exit 3, its cause, and no process left.

use std::time::Duration;

use rustix::process::{Signal, kill_process_group};

use crate::support::{Ended, Project, send, wait_for};

const ENDLESS: &str = "--overwrite --ranks 3 train.epochs=1000000000";

/// Each table, the `at` that strikes in training, and the kind of plugin in it.
const PLACES: [(&str, u64, &str); 7] = [
    ("data.train", 105, "dataset"),
    ("data.train.transforms.0", 105, "transform"),
    ("sampler", 300, "sampler"),
    ("model", 2, "model"),
    ("loss", 104, "loss"),
    ("metrics.0", 104, "metric"),
    ("scheduler", 3, "scheduler"),
];

fn misbehave(project: &Project, (table, at, _): (&str, u64, &str), act: &str, more: &str) -> Ended {
    // The model is asked for a new graph only when a micro-batch of another size comes.
    let batch = if table == "model" { "train.batch=139" } else { "" };
    project.run(&format!("--overwrite --ranks 2 {table}.does={act} {table}.at={at} {batch} {more}"))
}

#[test]
fn every_kind_of_plugin_is_named_however_it_fails() {
    let project = Project::unruly();
    for place in PLACES {
        let title = format!("{} plugin \"unruly\"", place.2);
        for (act, limit, kind, cause) in [
            ("refuse", "", "plugin_error", "no, thank you"),
            ("panic", "", "plugin_trap", "the sky is falling"),
            ("recurse", "", "plugin_trap", "call stack exhausted"),
            (
                "spin",
                "limits.plugin_call=500ms",
                "plugin_timeout",
                "within 500ms (limits.plugin_call)",
            ),
            (
                "hoard",
                "limits.plugin_memory=32MiB",
                "plugin_memory",
                "32MiB of memory (limits.plugin_memory)",
            ),
        ] {
            let fault = misbehave(&project, place, act, limit).fault(kind, &[&title, cause]);
            assert_eq!(fault["plugin"], "unruly");
        }
    }
}

#[test]
fn a_fault_in_loading_names_the_step_rank_sample_and_line() {
    let project = Project::unruly();
    for place in &PLACES[..2] {
        let parts = [
            "step 4, rank 1: ",
            "sample 105: item-105",
            "at act (tests/plugins/unruly/src/lib.rs:",
        ];
        let fault = misbehave(&project, *place, "panic", "").fault("plugin_trap", &parts);
        assert!(
            fault["step"] == 4 && fault["rank"] == 1 && fault["sample"] == "item-105",
            "{fault}"
        );
    }
    misbehave(&project, ("data.eval", 105, ""), "refuse", "")
        .fault("plugin_error", &["sample 105: item-105"]);
}

#[test]
fn what_the_contract_forbids_is_caught_before_it_is_used() {
    let project = Project::unruly();
    let causes = [
        "has class 7; the classes are 0 to 1",
        "is float32 [3], and is described as float32 [2]",
        "index 280, and the dataset has 280 samples",
        "`other.weight`",
        "[99, 2]",
        "5 records for 4",
        "[NaN]",
    ];
    for (place, cause) in PLACES.into_iter().zip(causes) {
        misbehave(&project, place, "lie", "").fault("contract", &[cause]);
    }
    misbehave(&project, PLACES[2], "repeat", "").fault("contract", &["gave 0 twice"]);
}

#[test]
fn progress_holds_off_every_deadline_but_the_total() {
    let limits = "limits.plugin_call=500ms limits.stall=1s limits.plugin_total=3s";
    misbehave(&Project::unruly(), PLACES[0], "stall", limits)
        .fault("plugin_timeout", &["limits.plugin_total"]);
}

#[test]
fn a_run_that_diverges_ends_without_weights() {
    let project = Project::digits();
    let fault = project
        .run("--ranks 2 optimizer={kind='sgd',lr=1e30}")
        .fault("non_finite", &["not finite"]);
    assert!(fault["rank"].is_null() && !project.path("out/model.safetensors").exists());
}

#[test]
fn a_killed_or_frozen_rank_is_the_one_named() {
    let project = Project::unruly();
    for (rank, signal, kind, cause) in [
        (0, Signal::KILL, "rank_exit", "SIGKILL"),
        (2, Signal::ABORT, "rank_exit", "SIGABRT"),
        (1, Signal::STOP, "rank_silent", "limits.silence"),
    ] {
        _ = std::fs::remove_dir_all(project.path("out"));
        let running = project.start(&format!("{ENDLESS} limits.silence=2s"));
        send(running.next_step()[rank], signal);
        assert_eq!(running.end().fault(kind, &[cause])["rank"], rank);
    }
}

#[test]
fn a_suspended_job_goes_on_and_a_signal_stops_it() {
    let project = Project::unruly();
    let running = project
        .start(&format!("{ENDLESS} limits.silence=2s limits.stall=2s limits.plugin_call=2s"));
    running.next_step();
    kill_process_group(running.supervisor(), Signal::STOP).unwrap();
    std::thread::sleep(Duration::from_secs(3));
    kill_process_group(running.supervisor(), Signal::CONT).unwrap();
    for _ in 0..20 {
        running.next_step();
    }
    kill_process_group(running.supervisor(), Signal::TERM).unwrap();
    let stopped = running.end().exited(128 + 15);
    assert!(stopped.summary["status"] == "stopped" && stopped.events("fault").is_empty());
}

#[test]
fn no_rank_outlives_its_supervisor() {
    let project = Project::unruly();
    let running = project.start(ENDLESS);
    let ranks = running.next_step();
    send(ranks[1], Signal::STOP);
    send(running.supervisor(), Signal::KILL);
    // `end` waits for each rank to go.
    assert_eq!((ranks.len(), running.end().status), (3, None));
}

#[test]
fn the_steps_before_a_fault_are_committed() {
    let project = Project::unruly();
    for place in [PLACES[0], PLACES[6]].repeat(5) {
        assert_eq!(misbehave(&project, place, "refuse", "").exited(3).summary["steps"], 3);
    }
}

#[test]
fn a_signal_reaches_a_supervisor_that_is_inside_a_plugin() {
    let project = Project::unruly();
    let running = project.start("scheduler.does=stall scheduler.at=10");
    wait_for("the first epoch", || project.read("stdout").contains("eval at").then_some(()));
    send(running.supervisor(), Signal::INT);
    assert_eq!(running.end().exited(130).summary["steps"], 10);
}
