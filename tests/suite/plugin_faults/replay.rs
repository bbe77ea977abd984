//! `trainer replay` repeats the exact call that failed, whatever its kind.

use std::fs;

use super::{acting, assert_has, fail, fatal, reproduce, restless};
use crate::support::Project;

#[test]
fn every_kind_of_call_fails_again_until_its_cause_is_gone() {
    for (table, settings, parts) in [
        ("data.train", "at=105", &["dataset plugin", "at get (", "sample 105: item-105"][..]),
        ("data.eval", "at=105", &["dataset plugin", "sample 105: item-105"]),
        ("data.train.transforms.0", "at=105", &["transform plugin", "sample 105: item-105"]),
        ("model", "at=3", &["model plugin", "at build ("]),
        ("loss", "at=105", &["loss plugin", "at compute ("]),
        ("metrics.0", "at=105", &["metric plugin", "at records ("]),
        ("metrics.0", "during=fold at=105", &["metric plugin", "at fold ("]),
        ("metrics.0", "during=finish", &["metric plugin", "at finish ("]),
        ("sampler", "at=300", &["sampler plugin", "at index ("]),
        ("sampler", "during=prepare at=1", &["sampler plugin", "at prepare ("]),
        ("sampler", "during=observe at=105", &["sampler plugin", "at observe ("]),
        ("scheduler", "at=13", &["scheduler plugin", "at decide ("]),
        ("scheduler", "during=observe at=10", &["scheduler plugin", "at observe ("]),
        // Here `at` is a part of the state, so this fails only in an instance that was given it.
        ("scheduler", "during=save at=13", &["scheduler plugin", "at save_memory ("]),
    ] {
        let project = restless();
        fs::create_dir(project.path("cures")).unwrap();
        let words = acting(table, &format!("does=panic path=cures until=cure {settings}"));
        let run = fail(&project, &format!("limits.bad_samples=0 {words}"));
        let events = project.read("out/events.jsonl");

        let replay = reproduce(&project, fatal(&run)).exited(3);
        assert_has(&replay.stderr, &[parts, &["the sky is falling"]].concat());
        project.write("cures/cure", "");
        assert_has(&reproduce(&project, fatal(&run)).exited(0).stdout, &["does not fail now"]);
        assert_eq!(project.read("out/events.jsonl"), events, "a replay writes nothing");
    }
}

#[test]
fn a_wrong_gradient_is_found_again_in_the_whole_step() {
    let project = Project::unruly();
    let run = fail(&project, "loss.does=lie loss.at=105");
    assert_has(&reproduce(&project, fatal(&run)).exited(3).stderr, &["step 4: ", "[99, 2]"]);
}

#[test]
fn plugins_that_have_moved_can_be_pointed_to() {
    let project = Project::unruly();
    project.train("data.train.does=panic data.train.at=105");
    fs::rename(project.path("plugins"), project.path("moved")).unwrap();
    // As in a run folder of the first release.
    fs::remove_dir_all(project.path("out/plugin-copies")).unwrap();
    project.ask("replay out --fault 1").exited(2);
    let replay = project.ask("replay out --fault 1 --plugins moved").exited(3);
    assert_has(&replay.stderr, &["the sky is falling"]);
}

#[test]
fn what_cannot_be_replayed_is_refused() {
    let project = Project::unruly();
    project.train("");
    let refusal = |words| project.ask(words).exited(2).stderr;
    assert_has(refusal("replay out --fault 1"), &["--fault 1", "the fault does not exist"]);
    assert_has(refusal("replay digits --fault 1"), &["digits"]);
}
