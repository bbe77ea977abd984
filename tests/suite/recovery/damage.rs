//! The newest intact checkpoint is the one that is used.

use std::process::Command;

use super::*;

fn shell(project: &Project, script: &str) {
    let status = Command::new("sh").args(["-ec", script]).current_dir(project.path("")).status();
    assert!(status.unwrap().success(), "{script}");
}

#[test]
fn a_kill_while_saving_leaves_the_checkpoint_before() {
    let project = with_breakable_files(ENDLESS);
    let words = "--ranks 2 train.max_steps=30 checkpoint.every_steps=7 checkpoint.keep=1";
    project.die_saving(14, words);
    assert_eq!(project.checkpoints(), [".step-00000014.partial", "step-00000007"]);
    let resumed = project.run(words).exited(0);
    assert_eq!(resumed.resumed_at(), Some(7));
    assert_eq!(project.checkpoints(), ["step-00000030"]);
    resumed.assert_same_weights(&project.train(words));
}

#[test]
fn a_kill_or_a_full_disk_at_each_file_of_a_sharded_save_loses_nothing() {
    let (project, words) =
        (with_breakable_files(ENDLESS), "train.max_steps=25 checkpoint.every_steps=7");
    let (calm, sharded) =
        (project.train(words), format!("{words} train.max_steps=20 train.shard=true --ranks 3"));
    let files = fs::read_dir(project.path(&checkpoint(14))).unwrap().map(|it| it.unwrap());
    let files = Vec::from_iter(files.filter(|it| it.metadata().unwrap().len() > 0));
    assert!(files.len() >= 4);
    for file in files {
        let place = format!("step-00000014.partial/{}", file.file_name().display());
        for (act, status) in [("kill-once", None), ("full", Some(3))] {
            project.break_files(&format!("{place} {act}"));
            let failed = project.run(&format!("--overwrite {sharded} limits.save=100ms"));
            assert!(failed.status == status && project.has_fired(0), "{place}: {}", failed.stderr);
            _ = fs::remove_file(project.path("broken"));
            let resumed = project.run(&format!("{words} --ranks 2")).exited(0);
            assert!(resumed.resumed_at() >= Some(7));
            resumed.assert_same_weights(&calm);
        }
    }
}

#[test]
fn a_truncated_corrupt_or_missing_checkpoint_file_is_detected() {
    let project = with_breakable_files(WORKSHOP);
    let calm = project.train("");
    project.die_saving(16, "--overwrite checkpoint.every_steps=4");
    shell(&project, "cp -r out whole");
    let files: Vec<_> = fs::read_dir(project.path(&checkpoint(12))).unwrap().collect();
    assert_eq!(files.len(), 8, "every kind of file is there");

    for path in files.into_iter().map(|file| file.unwrap().path()) {
        let whole = fs::read(&path).unwrap();
        let (middle, mut flipped) = (whole.len() / 2, whole.clone());
        flipped[middle] ^= 1;
        for damaged in [Some(&whole[..middle]), Some(&flipped[..]), None] {
            damaged.map_or_else(|| fs::remove_file(&path), |it| fs::write(&path, it)).unwrap();
            let resumed = project.run("").exited(0);
            assert_eq!(resumed.resumed_at(), Some(8), "{path:?}");
            assert_has(&resumed.stderr, &["step-00000012 is damaged"]);
            resumed.assert_same_weights(&calm);
            shell(&project, "rm -r out; cp -r whole out");
        }
    }
}

/// Its checksums are made to fit.
fn edit_manifest(project: &Project, step: u64, from: &str, to: &str) {
    let folder = checkpoint(step);
    project.edit(&format!("{folder}/checkpoint.json"), from, to);
    let resum = "sums=$(sha256sum $(cut -c67- SHA256SUMS)); echo \"$sums\" > SHA256SUMS";
    shell(project, &format!("cd {folder}; {resum}"));
}

#[test]
fn a_step_that_would_overflow_is_refused() {
    let project = Project::new(ENDLESS);
    project.train("train.max_steps=10");
    edit_manifest(&project, 10, r#""step": 10"#, &format!(r#""step": {}"#, u64::MAX));
    let why = "it counts more steps or epochs than a run can have";
    project.run("train.max_steps=20").exited(2).saying(&["step-00000010", why]);
}

#[test]
fn a_step_past_that_of_its_folder_is_refused() {
    let project = Project::new(ENDLESS);
    project.train("train.max_steps=10");
    edit_manifest(&project, 10, r#""step": 10"#, r#""step": 11"#);
    project.run("train.max_steps=20").exited(2).saying(&["step-00000010", "is past its folder's"]);
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let project = Project::new(ENDLESS);
    project.train("train.max_steps=10 checkpoint.every_steps=5");
    edit_manifest(&project, 10, r#""format": 1"#, r#""format": 99"#);
    project.run("train.max_steps=20").exited(2).saying(&["step-00000010", "has format 99"]);
    assert_eq!(project.checkpoints(), ["step-00000005", "step-00000010"]);
}
