//! A disk that is full, or does not answer.

use super::*;

const SAVING: &str = "--ranks 2 train.max_steps=30 checkpoint.every_steps=10 checkpoint.keep=1";

#[test]
fn a_save_is_tried_until_there_is_space() {
    let project = with_breakable_files(ENDLESS);
    project.break_files("step-00000020.partial/optimizer full");
    let running = project.start(SAVING);
    let fault = project.await_events("fault", 1).remove(0);
    assert_has(fault, &["step-00000020/optimizer.safetensors", "No space left", "limits.save"]);
    assert!(project.path(&checkpoint(10)).exists());

    project.restore_files();
    let run = running.end().exited(0);
    assert_eq!([run.events("checkpoint").len(), run.events("recovered").len()], [3, 1]);
    run.assert_same_bits(&project.train(SAVING));
}

#[test]
fn no_step_or_event_is_lost_while_nothing_can_be_written() {
    let project = with_breakable_files(ENDLESS);
    let running = project.start("--ranks 2 checkpoint.every=100ms");
    project.await_events("checkpoint", 1);
    project.break_files("/out/ full");
    wait_for("both warnings", || {
        let said = project.read("stderr");
        (said.contains("events wait in memory") && said.contains("stays in memory")).then_some(())
    });
    project.restore_files();
    project.await_events("recovered", 1);
    project.stop_and_compare(running, "");
}

#[test]
fn a_save_that_cannot_be_made_ends_the_run_and_spares_the_one_before() {
    for (act, limit, parts) in [
        ("full", "limits.save=1s", ["No space left", "tried for 1s (limits.save)"]),
        ("hold", "limits.io=3s", ["step-00000020", "no progress for 3s (limits.io)"]),
    ] {
        let project = with_breakable_files(ENDLESS);
        project.train("train.max_steps=10");
        project.break_files(&format!("checkpoints/ {act}"));
        let failed = project.run(&format!("{SAVING} {limit}")).exited(3).saying(&parts);
        assert_eq!(failed.summary["status"], "failed");

        project.restore_files();
        let resumed = project.run(SAVING).exited(0);
        assert_eq!((resumed.events("resumed").len(), resumed.resumed_at()), (2, Some(10)));
        resumed.assert_same_bits(&project.train(SAVING));
    }
}

#[test]
fn a_status_that_cannot_be_written_stops_nothing() {
    let project = with_breakable_files(ENDLESS);
    project.break_files("status.json hold");
    let running = project.start("--ranks 2 limits.io=1s checkpoint.every=3s");
    project.await_firing();
    project.await_events("checkpoint", 1);
    assert!(stop(running).events("fault").is_empty());
}

#[test]
fn a_supervisor_that_is_stuck_on_one_file_saves_what_it_has() {
    let project = with_breakable_files(ENDLESS);
    let running = project.start("--ranks 2 limits.io=3s");
    project.await_more_steps();
    project.break_files("events.jsonl hold");
    running.end().exited(3).saying(&["events.jsonl", "limits.io"]);
    project.restore_files();
    assert!(project.checkpoints().iter().any(|name| name.as_str() > "step-00000000"));
}

#[test]
fn a_signal_before_training_ends_the_job_with_its_status() {
    let project = with_breakable_files("examples/digits.toml");
    project.break_files("train.csv hold");
    let running = project.start("");
    project.await_firing();
    stop(running);
    assert!(!project.path("out").exists());
}
