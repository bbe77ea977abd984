//! A fault that comes back after every restart ends the run, with a command that reproduces it.

use std::path::Path;
use std::process::{Command, Output};

use super::*;

/// Runs the command of the report in a shell, after `prelude`.
fn reproduce(project: &Project, failed: &Ended, prelude: &str) -> Output {
    let (_, command) = failed.stderr.rsplit_once("Reproduce: ").expect(&failed.stderr);
    let folder = Path::new(env!("CARGO_BIN_EXE_trainer")).parent().unwrap();
    Command::new("sh")
        .args(["-c", &format!("{prelude}\ntimeout 120 {}", command.lines().next().unwrap())])
        .env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()))
        .envs(project.environment.iter().cloned())
        .current_dir(project.path(""))
        .output()
        .unwrap()
}

fn said(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into_owned()
}

#[test]
fn out_of_memory_names_the_rank_the_size_and_the_setting() {
    let project = with_rank_faults(ENDLESS, &["0 0 starve"; 3]);
    let large = "model.hidden=[600000] train.batch=280 train.micro_batch=40 train.max_steps=1";
    let failed = project.run(&format!("--ranks 1 {large}")).exited(3);
    let parts = ["out of memory: cannot allocate ", " MiB", "train.micro_batch"];
    assert_eq!(failed.events("fault").len(), 3, "{}", failed.stderr);
    failed.events("fault").iter().for_each(|fault| assert_fault(fault, "device", 0, &parts));
    assert!(failed.steps() == 0 && failed.events("step").is_empty());

    let replay = reproduce(&project, &failed, "ulimit -d 160000");
    assert_eq!(replay.status.code(), Some(3), "{}", said(&replay));
    assert_has(String::from_utf8_lossy(&replay.stderr), &parts);

    // Nothing of the failed step has stayed in the state.
    let resumed = project.run(&format!("--ranks 2 {large}")).exited(0);
    resumed.assert_same_bits(&project.train(large));
}

#[test]
fn a_sample_that_crashes_the_process_gets_three_tries() {
    let project = with_breakable_files(ENDLESS);
    let words = format!("--ranks 2 train.max_steps=20 {}", project.probe("data.train", 245));
    project.break_files("extra/probe abort");
    let failed = project.run(&words).exited(3).saying(&["SIGABRT", "item-245", "3 times"]);
    assert!(failed.summary["status"] == "failed" && failed.steps() < 9);

    let replay = reproduce(&project, &failed, "");
    assert_eq!(replay.status.code(), Some(128 + 6), "{}{}", failed.stderr, said(&replay));
    project.restore_files();
    assert_has(said(&reproduce(&project, &failed, "")), &["it does not fail now"]);
    project.run(&words).exited(0).assert_same_bits(&project.train(&words));
}

#[test]
fn a_rank_that_keeps_dying_is_given_up_while_another_is_healthy() {
    // Rank 0 is held at one step, while rank 1 is lost each time that it has joined.
    let project = with_breakable_files(ENDLESS);
    let words = format!("--ranks 2 train.max_steps=20 {}", project.probe("data.train", 225));
    project.break_files("extra/probe hold");
    let running = project.start(&format!("{words} limits.io=1h"));
    project.await_firing();
    project.await_events("step", 8);
    for loss in 1..=3 {
        let joined = || project.logged("rank_joined").iter().filter(|it| it["rank"] == 1).count();
        wait_for("rank 1 to join", || (joined() == loss).then_some(()));
        send(project.process(1), Signal::KILL);
        project.await_events("fault", loss);
    }
    project.restore_files();
    let finished = running.end().exited(0);
    assert_has(&finished.stderr, &["3 times on the same work", "fewer ranks (1)"]);
    finished.assert_same_bits(&project.train(&words));
}
