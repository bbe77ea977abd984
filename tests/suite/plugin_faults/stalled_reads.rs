//! A regular file whose read never returns. That is the file system's fault, never the sample's.

use serde_json::json;

use super::{acting, assert_has, fail, fatal, last_words, reproduce, restless};
use crate::support::Project;

fn reading(project: &mut Project, file: &str) -> String {
    project.write(&format!("granted/{file}"), "contents");
    project.preload("stall_reads");
    acting("data.train", &format!("path=granted at=105 peek={file}"))
}

#[test]
#[ignore = "slow tier"]
fn three_stalls_end_the_run_with_a_command_that_stalls_too() {
    let mut project = restless();
    let words = reading(&mut project, "data.stalls");
    let run = fail(&project, &format!("limits.io=2s limits.bad_samples=1 {words}"));
    let parts = ["data.stalls", "dataset plugin \"unruly\"", "limits.io"];
    assert_has(last_words(&run), &[&parts[..], &["sample 105: item-105", "3 times"]].concat());
    let faults = run.events("fault");
    // The work may move to the other rank, and two that fall together are one try.
    assert!((3..=6).contains(&faults.len()), "{}", run.stderr);
    assert!(faults.iter().all(|fault| fault["kind"] == "io" && fault["step"] == 4), "{faults:?}");
    assert!(run.summary["steps"] == 3 && run.summary["skipped_samples"] == json!([]));
    assert_has(&reproduce(&project, fatal(&run)).exited(3).stderr, &parts);
}

#[test]
fn one_stall_changes_no_bit() {
    let mut project = restless();
    let calm = project.train("--ranks 2").result();
    let words = reading(&mut project, "data.hiccups");
    // The other deadlines are shorter, and must not be the ones that fire.
    let limits = "limits.io=3s limits.plugin_call=1s limits.stall=2s";
    let run = project.train(&format!("--ranks 2 {limits} {words}"));
    let [fault] = run.events("fault")[..] else { panic!("{}", run.stderr) };
    assert!(fault["kind"] == "io" && fault["sample"] == "item-105", "{fault}");
    assert_eq!(run.result(), calm);
}

#[test]
fn a_missing_file_skips_its_sample() {
    let project = Project::unruly();
    project.write("granted/other", "");
    let run = project.train(&acting("data.train", "path=granted at=105 peek=absent"));
    assert_has(&run.stderr, &["absent", "No such file"]);
    assert_eq!(run.summary["skipped_samples"], json!(["item-105"]));
}
