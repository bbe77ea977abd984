//! What a cluster does to a job: limits, load, a folder that goes, a rank that keeps dying.

use std::process::Command;

use super::*;

const SHORT: &str = "--ranks 2 train.max_steps=20";

impl Project {
    /// `prelude` is a line of shell.
    fn start_after(&self, prelude: &str, words: &str) -> Running<'_> {
        self.start_under(&["bash", "-c", &format!("{prelude}; exec \"$@\""), "bash"], words)
    }
}

#[test]
fn limited_address_space_changes_no_bit() {
    let project = Project::new(ENDLESS);
    let words = format!("{SHORT} loader.threads=8");
    let limited = project.start_after("ulimit -v 2097152", &words).end().exited(0);
    limited.assert_same_bits(&project.train(&words));
}

#[test]
fn a_limit_that_is_too_low_is_named_before_training() {
    let project = Project::new(ENDLESS);
    let large = "model.hidden=[4000,4000]";
    for (limit, words) in [
        ("-v 200000", ""),
        ("-v 900000", "loader.threads=8"),
        ("-d 20000", ""),
        ("-n 12", ""),
        ("-d 220000", large),
    ] {
        let running = project.start_after(&format!("ulimit {limit}"), &format!("{SHORT} {words}"));
        running.end().exited(2).saying(&[&format!("ulimit {}: it allows", &limit[..2])]);
        assert!(!project.path("out").exists());
    }
}

#[test]
fn under_nohup_a_hang_up_stops_nothing() {
    let project = Project::new(ENDLESS);
    let running = project.start_after("trap '' HUP", "--ranks 2");
    project.await_more_steps();
    rustix::process::kill_process_group(running.supervisor(), Signal::HUP).unwrap();
    project.await_more_steps();
    assert!(stop(running).events("fault").is_empty());
}

#[test]
fn time_spent_waiting_for_a_cpu_is_not_the_plugins() {
    let mut project = Project::new(ENDLESS);
    project.preload("starve_loaders");
    let running = project.start("--ranks 2 limits.plugin_call=100ms");
    project.await_firing();
    project.await_more_steps();
    let slowed = project.stop_and_compare(running, "");
    assert!(slowed.events("fault").is_empty(), "{}", slowed.stderr);
}

#[test]
fn a_job_whose_folder_is_deleted_never_writes_into_the_next() {
    let project = Project::new(ENDLESS);
    let old = project.start("--ranks 2 checkpoint.every_steps=5");
    project.await_more_steps();
    send(old.supervisor(), Signal::STOP);
    wait_for("the folder to go", || fs::remove_dir_all(project.path("out")).ok());
    let words = "--plugins plugins --device cpu --out out seed=9 train.max_steps=3";
    project.ask(words).exited(0);
    let listing = || {
        let mut find = Command::new("find");
        find.arg(project.path("out")).args(["-printf", "%p %s %T@\n"]).output().unwrap().stdout
    };
    let before = listing();
    send(old.supervisor(), Signal::CONT);
    old.end().exited(3).saying(&["out has been deleted, or taken over"]);
    assert!(before == listing());
}

/// The test stands in for a job on another machine, whose lock on the folder itself would not show.
#[test]
fn a_job_on_another_machine_is_not_written_over() {
    let project = Project::new(ENDLESS);
    let running = project.start("--ranks 2");
    project.await_more_steps();
    project.write("out/.trainer.lock", "another job's token");
    running.end().exited(3).saying(&["taken over by another job"]);
    assert!(
        !project.path("out/summary.json").exists() && !project.path("out/checkpoints").exists()
    );

    let (lock, events) = (
        fs::File::open(project.path("out/.trainer.lock")).unwrap(),
        project.read("out/events.jsonl"),
    );
    lock.lock().unwrap();
    project.run("--overwrite").exited(2).saying(&["another trainer is running in out"]);
    assert_eq!(project.read("out/events.jsonl"), events);
}

#[test]
#[ignore = "slow tier"]
fn a_panic_on_any_thread_is_named_and_loses_nothing() {
    for thread in ["checkpoints", "events", "loader 0"] {
        let mut project = Project::new(ENDLESS);
        project.preload("panic_thread");
        let running = project.start("--ranks 2 checkpoint.every_steps=10");
        project.await_events("checkpoint", 1);
        project.write("panic", thread);
        project.await_firing();
        let named = format!("thread {thread:?} panicked at");
        if thread == "loader 0" {
            project.await_recovery(1);
            assert_has(project.stop_and_compare(running, "").stderr, &[&named, "replaced"]);
        } else {
            running.end().exited(3).saying(&[&named]);
            let step =
                project.checkpoints().pop().unwrap()["step-".len()..].parse::<u64>().unwrap();
            let words = format!("--ranks 2 train.max_steps={}", step + 5);
            project.run(&words).exited(0).assert_same_weights(&project.train(&words));
        }
    }
}

#[test]
fn a_command_typed_in_an_interactive_slurm_shell_runs_alone() {
    let mut project = Project::new(ENDLESS);
    let step = [("SLURM_STEP_NUM_TASKS", "4"), ("SLURM_PROCID", "0"), ("SLURM_PTY_PORT", "1")];
    project.environment.extend(step.map(|(name, value)| (name, value.into())));
    let python = std::env::var("TRAINER_TEST_PYTHON").unwrap();
    let terminal =
        "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))";
    project.start_under(&[&python, "-c", terminal], SHORT).end().exited(0);
    // The tasks of an `srun` typed there have no terminal, and are machines.
    let task = project.start_under(&["setsid", "--wait"], SHORT).end();
    task.exited(2).saying(&["--coordinator"]);
}

#[test]
fn output_that_cannot_be_written_is_a_failure() {
    let project = Project::new(ENDLESS);
    project.train(SHORT);
    for words in ["eval out --device cpu", "status out", "keys", "plugin list", "completions bash"]
    {
        let mut command = Command::new(&project.program);
        command.args(words.split(' ')).current_dir(project.path(""));
        command.envs(project.environment.iter().cloned());
        let output = command.stdout(fs::File::create("/dev/full").unwrap()).output().unwrap();
        assert_eq!(output.status.code(), Some(3), "{words}");
        assert_has(String::from_utf8_lossy(&output.stderr), &["cannot write the output"]);
    }
}
