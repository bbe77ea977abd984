//! `trainer status` answers whatever state a run is in.

use serde_json::Value;

use super::{acting, assert_has, fail};
use crate::support::{Project, stop, wait_for};

fn status(project: &Project) -> Value {
    serde_json::from_str(&project.ask("status out --json").stdout).unwrap_or_default()
}

#[test]
fn status_shows_a_stuck_loaders_sample_and_who_waits_for_it() {
    let mut project = Project::unruly();
    project.write("granted/data.stalls", "never seen");
    project.preload("stall_reads");
    let words = acting("data.train", "path=granted at=105 peek=data.stalls");
    let running = project.start(&format!("--ranks 2 loader.threads=1 limits.io=1h {words}"));
    let job = wait_for("the stuck sample's name", || {
        let status = status(&project);
        let (job, ranks) = (&status["job"], &status["job"]["ranks"]);
        let is_stuck = job["step"] == 3
            && ranks[0]["threads"][0]["doing"].as_str()?.contains("reduc")
            && ranks[1]["threads"][1]["sample"] == "item-105";
        (status["status"] == "running" && is_stuck).then(|| job.clone())
    });
    let loader = &job["ranks"][1]["threads"][1];
    assert!(loader["index"] == 105 && loader["seconds"].as_f64() > Some(0.0), "{loader}");
    let parts =
        ["at step 3 of 20", "rank 1 (pid ", "loader 0", "data.stalls", "sample 105: item-105"];
    assert_has(&project.ask("status out").exited(0).stdout, &parts);

    stop(running);
    assert_eq!(project.ask("status out").exited(0).stdout, "stopped after 3 steps\n");
}

#[test]
fn status_says_how_a_run_ended() {
    let project = Project::unruly();
    let run = project.train("");
    assert_eq!(project.ask("status out").exited(0).stdout, "finished after 20 steps\n");
    assert_eq!(status(&project)["summary"]["weights_sha256"], run.result()["hash"]);
    fail(&project, "scheduler.does=refuse scheduler.at=3");
    assert_eq!(project.ask("status out").exited(0).stdout, "failed after 3 steps\n");
}

#[test]
fn status_refuses_what_is_not_a_run_folder() {
    let project = Project::unruly();
    for path in ["digits", "nowhere"] {
        let answer = project.ask(&format!("status {path}")).exited(2);
        assert_has(&answer.stderr, &[path, "not a run folder", "--out"]);
    }
    assert_has(&project.ask("status trainer.toml").exited(2).stderr, &["trainer.toml"]);
}
