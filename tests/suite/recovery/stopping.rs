//! Signals that stop a run, at any moment.

use std::time::Duration;

use rustix::process::kill_process_group;

use super::*;

/// Signals the whole job, as a terminal or a cluster's scheduler does.
#[track_caller]
fn interrupt(running: Running, signal: Signal) -> Ended {
    kill_process_group(running.supervisor(), signal).unwrap();
    let stopped = running.end().exited(128 + signal.as_raw());
    assert!(stopped.summary["status"] == "stopped" && stopped.events("fault").is_empty());
    stopped
}

#[test]
fn a_run_stopped_again_and_again_loses_no_step_and_repeats_none() {
    let project = with_rank_faults(ENDLESS, &["1 0 stick"]);
    let starting = project.start("--ranks 2 limits.silence=1h");
    project.await_firing();
    let mut stopped = interrupt(starting, Signal::INT);
    assert_eq!(stopped.steps(), 0);

    for (ranks, signal) in [
        (3, Signal::TERM),
        (1, Signal::INT),
        (2, Signal::HUP),
        (4, Signal::USR1),
        (2, Signal::USR2),
        (2, Signal::XCPU),
    ] {
        let running = project.start(&format!("--ranks {ranks}"));
        project.await_more_steps();
        stopped = interrupt(running, signal);
        stopped.assert_every_rank_computed();
    }
    let (resumed, calm) = project.finish_beside_calm(&stopped, "--ranks 2");
    assert_eq!(resumed.result(), calm.result());
}

#[test]
fn an_evaluation_that_is_cut_short_is_done_after_the_resume() {
    let project = with_breakable_files(ENDLESS);
    let words = format!("--ranks 2 train.max_steps=20 {}", project.probe("data.eval", 105));
    project.break_files("extra/probe hold");
    let running = project.start(&format!("{words} limits.io=1h"));
    project.await_firing();
    project.await_events("step", 10);
    let stopped = interrupt(running, Signal::TERM);
    assert!(stopped.steps() == 10 && stopped.events("eval").is_empty());

    project.restore_files();
    let (resumed, calm) = (project.run(&words).exited(0), project.train(&words));
    resumed.assert_same_bits(&calm);
    let losses =
        |run: &Ended| Vec::from_iter(run.events("eval").iter().map(|it| it["loss"].clone()));
    assert_eq!(losses(&resumed), losses(&calm));
}

#[test]
fn a_signal_reaches_a_job_that_is_inside_a_stuck_plugin() {
    let project = Project::new(ENDLESS);
    let words = "--ranks 2 sampler.plugin=sequential scheduler.plugin=unruly \
                 metrics=[{plugin='unruly'}] data.eval.transforms=[] data.eval.own_transforms=true \
                 limits.plugin_total=1h";
    // On a loader thread, on a step thread, and in the supervisor.
    for (table, at, steps, signal) in [
        ("data.train", 105, 3, Signal::TERM),
        ("metrics.0", 104, 10, Signal::INT),
        ("scheduler", 10, 10, Signal::INT),
    ] {
        _ = fs::remove_dir_all(project.path("out"));
        let running = project.start(&format!("{words} {table}.does=stall {table}.at={at}"));
        project.await_events("step", steps);
        project.await_events("eval", usize::from(table == "scheduler"));
        assert_eq!(interrupt(running, signal).steps(), steps as u64, "{table}");

        let weights =
            |folder: &str| fs::read(project.path(folder).join("model.safetensors")).unwrap();
        let saved = weights(&checkpoint(steps as u64));
        project.train(&format!("{words} train.max_steps={steps}"));
        assert!(saved == weights("out"), "{table}");
    }
}

#[test]
fn only_a_second_ctrl_c_gives_up_the_checkpoint() {
    for signal in [Signal::INT, Signal::TERM] {
        let project = with_breakable_files(ENDLESS);
        project.break_files("checkpoints/ hold");
        let running = project.start("--ranks 2 limits.io=1h");
        project.await_more_steps();
        send(running.supervisor(), signal);
        project.await_firing();
        // Two signals in quick succession count as one.
        std::thread::sleep(Duration::from_millis(100));
        send(running.supervisor(), signal);
        if signal == Signal::TERM {
            project.restore_files();
        }
        let ended = running.end().exited(128 + signal.as_raw());
        assert_eq!(ended.events("checkpoint").len(), usize::from(signal == Signal::TERM));
    }
}
