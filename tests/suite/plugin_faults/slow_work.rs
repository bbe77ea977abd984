//! Slow work that makes progress is not a fault.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use super::{ENDLESS, acting, assert_has, fail, fatal, last_words, restless};
use crate::support::{Project, stop, wait_for};

const LIMITS: &str = "limits.plugin_call=1s limits.stall=2s limits.silence=2s limits.io=2s";
const PAST_THE_LIMITS: Duration = Duration::from_secs(3);

#[test]
#[ignore = "slow tier"]
fn a_step_an_evaluation_and_a_scheduler_may_outlast_every_deadline() {
    let mut project = restless();
    let calm = project.train("--ranks 2 train.epochs=1").result();
    fs::remove_dir_all(project.path("out")).unwrap();
    // Sixty reads of 50 ms.
    project.write("granted/data.crawls", [b'.'; 60]);
    project.preload("stall_reads");
    let words = [
        acting("data.train", "path=granted at=105 peek=data.crawls"),
        acting("scheduler", "path=granted at=1 does=stall until=decided"),
        acting("metrics.0", "path=granted at=105 does=stall until=measured"),
    ];
    let running = project.start(&format!("--ranks 2 train.epochs=1 {LIMITS} {}", words.concat()));
    for cure in ["decided", "measured"] {
        let line = format!("stalling until {cure}");
        wait_for(&line, || project.read("stdout").contains(&line).then_some(()));
        sleep(PAST_THE_LIMITS);
        project.write(&format!("granted/{cure}"), "");
    }
    let run = running.end().exited(0);
    assert_has(&run.stdout, &["peeked at ...."]);
    assert!(run.events("fault").is_empty(), "{}", run.stderr);
    assert_eq!(run.result(), calm);
}

#[test]
fn progress_does_not_extend_the_plugin_total_limit() {
    let limits = "limits.plugin_total=1s limits.bad_samples=0";
    let run =
        fail(&Project::unruly(), &format!("{limits} data.train.does=stall data.train.at=105"));
    assert_has(last_words(&run), &["within 1s (limits.plugin_total)", "sample 105: item-105"]);
    assert_eq!(fatal(&run)["kind"], "plugin_timeout");
}

#[test]
fn a_rank_that_is_steadily_slower_gets_a_warning() {
    let mut project = Project::unruly();
    project.write("granted/data.crawls", "....");
    project.preload("stall_reads");
    // The last sample of each batch, which falls to the last rank.
    let words = acting("data.train", "path=granted at=27 every=28 peek=data.crawls");
    let running = project.start(&format!("--ranks 3 {ENDLESS} {words}"));
    wait_for("a warning", || project.read("stderr").contains("slower").then_some(()));
    let run = stop(running);
    let is_last = |warning: &&serde_json::Value| warning["rank"] == 2;
    assert!(run.events("warning").iter().any(is_last), "{}", run.stderr);
    assert_has(&run.stderr, &["rank 2: it is steadily", "times slower than the others"]);
    assert!(run.events("fault").is_empty(), "{}", run.stderr);
}

#[test]
#[ignore = "slow tier"]
fn ranks_that_all_load_slowly_get_no_warning() {
    let mut project = Project::unruly();
    project.write("granted/data.crawls", ".");
    project.preload("stall_reads");
    // One slow sample in each micro-batch. The rank that has four of the seven does all the waiting.
    let words = acting("data.train", "path=granted at=0 every=4 peek=data.crawls");
    let run = project.train(&format!("--ranks 2 loader.threads=1 train.epochs=4 {words}"));
    assert_has(&run.stdout, &["peeked at ."]);
    assert!(!run.stderr.contains("slower"), "{}", run.stderr);
}
