//! What a run leaves, and that nothing there is overwritten without being asked.

use std::fs;

use rustix::process::Signal;
use sha2::{Digest, Sha256};

use crate::support::{Project, number, send, test_plugin};

#[test]
fn the_folder_tells_the_whole_run() {
    let project = Project::unruly();
    let run = project.train("--ranks 2");
    let hash = |bytes: Vec<u8>| format!("{:x}", Sha256::digest(bytes));
    let summary = &run.summary;
    assert!(
        summary["status"] == "finished"
            && summary["steps"] == 20
            && summary["eval"]["samples"] == 280
    );
    assert_eq!(
        summary["weights_sha256"],
        hash(fs::read(project.path("out/model.safetensors")).unwrap())
    );
    assert!(number(&summary["samples_per_second"]) > 0.0 && summary["skipped_samples"].is_array());

    assert_eq!(run.events.len(), project.read("out/events.jsonl").lines().count());
    assert!(run.events.iter().all(|event| number(&event["time"]) > 1.7e9));
    assert!(run.events("step").iter().map(|step| number(&step["step"]) as u64).eq(1..=20));
    assert_eq!((run.events("rank_started").len(), run.events("eval").len()), (2, 2));
    assert!(project.read("out/config.toml").contains(&hash(test_plugin("unruly"))));
}

#[test]
fn the_stored_config_repeats_the_run_from_anywhere() {
    let project = Project::digits();
    let first = project.train("train.max_steps=5 seed=9").result();
    project.write("elsewhere/copy.toml", project.read("out/config.toml"));
    assert_eq!(project.train("--config elsewhere/copy.toml").result(), first);
}

#[test]
fn a_finished_run_is_left_alone_and_another_is_refused_with_the_difference() {
    let project = Project::digits();
    let first = project.train("train.epochs=1");
    let again = project.run("train.epochs=1 --ranks 2 limits.io=1m").exited(0);
    assert!(again.stdout.contains("finished already") && again.events == first.events);

    let other = project.run("train.epochs=1 optimizer.lr=0.5").exited(2);
    let other = other.saying(&["optimizer.lr was 0.01, and is now 0.5", "--overwrite"]);
    let broken = project.run("--overwrite model.dropout=2").exited(2);
    assert!(other.summary == first.summary && broken.summary == first.summary);
}

#[test]
fn files_of_no_run_are_not_overwritten() {
    let project = Project::unruly();
    project.write("out/model.safetensors", "precious");
    project.write("out/notes.txt", "mine");
    project.run("").exited(2).saying(&["model.safetensors", "--overwrite"]);
    assert_eq!(project.read("out/model.safetensors"), "precious");
    project.train("");
    assert_eq!(project.read("out/notes.txt"), "mine");
}

#[test]
fn a_second_live_job_is_refused() {
    let project = Project::unruly();
    let first = project.start("train.epochs=1000000000");
    first.next_step();
    let second = Project::unruly();
    std::os::unix::fs::symlink(project.path("out"), second.path("out")).unwrap();
    let refused = second.start("--overwrite");
    crate::support::wait_for("the refusal", || second.read("stderr").contains('\n').then_some(()));
    send(first.supervisor(), Signal::INT);
    first.end().exited(130);
    refused.end().exited(2).saying(&["another trainer is running"]);
}

#[test]
fn a_finished_run_without_its_weights_is_not_called_finished() {
    let project = Project::unruly();
    project.train("");
    project.write("out/model.safetensors", "cut short");
    project.run("").exited(2).saying(&["weights are changed or missing"]);
}

#[test]
fn overwriting_spares_what_the_run_reads() {
    let project = Project::unruly();
    project.write("out/config.toml", project.read("trainer.toml"));
    project.write("out/kept/list.txt", "1 2 3");
    project.run("--overwrite --config out/config.toml").exited(2).saying(&["which this run reads"]);
    project.run("--overwrite sampler.path=out/kept/list.txt").exited(2).saying(&["list.txt"]);
    assert_eq!(project.read("out/config.toml"), project.read("trainer.toml"));
}
