//! Frozen tensors, which a run saves once.

use super::*;

pub const HEAD: &str = "model.hidden=[16,16] model.trainable=['layers.2.*']";
const FROZEN: &str = "out/frozen.safetensors";

fn names(project: &Project, file: &str) -> String {
    Vec::from_iter(project.tensors(file).into_keys()).join(" ")
}

#[test]
fn they_are_in_no_checkpoint_and_outlast_the_file_that_they_came_from() {
    let project = with_rank_faults(ENDLESS, &[]);
    project.train("model.hidden=[16,16] train.max_steps=5");
    project.shard("bfloat16");
    let words = |steps| format!("{HEAD} model.weights=bfloat16 train.max_steps={steps} --ranks 2");
    let calm = project.train(&words(40));
    let (first, last) =
        (project.tensors("bfloat16.wide"), project.tensors("out/model.safetensors"));
    let changed = first.keys().filter(|&name| first[name] != last[name]);
    assert_eq!(Vec::from_iter(changed), ["layers.2.bias", "layers.2.weight"]);

    project.write("strikes", "1 8 kill");
    project.train(&words(20));
    assert!(project.has_fired(0));
    let saved = checkpoint(20);
    assert_eq!(
        names(&project, FROZEN),
        "layers.0.bias layers.0.weight layers.1.bias layers.1.weight"
    );
    assert_eq!(
        names(&project, &format!("{saved}/model.safetensors")),
        "layers.2.bias layers.2.weight"
    );
    assert!(!names(&project, &format!("{saved}/optimizer.safetensors")).contains("layers.1"));
    let at_20 = project.tensors("out/model.safetensors");

    fs::remove_dir_all(project.path("bfloat16")).unwrap();
    let resumed = project.run(&words(40)).exited(0);
    assert_eq!((resumed.resumed_at(), &resumed.summary["eval"]), (Some(20), &calm.summary["eval"]));
    assert_eq!(resumed.summary["weights_sha256"], calm.summary["weights_sha256"]);
    let evaluated = project.ask("eval out --json --checkpoint 40").exited(0).json();
    assert_eq!(evaluated["loss"], calm.summary["eval"]["loss"]);
    project.ask("export out --checkpoint 20 --out exported").exited(0);
    assert!(project.tensors("exported").keys().eq(at_20.keys()));

    project.keep_run("earlier");
    for path in ["step-00000020", "step-00000020/model.safetensors"] {
        project.train(&format!(
            "model.hidden=[16,16] model.weights=earlier/checkpoints/{path} train.max_steps=0"
        ));
        assert_eq!(project.tensors("out/model.safetensors"), at_20);
    }
}

#[test]
fn a_run_whose_file_of_them_is_damaged_is_refused_and_loses_nothing() {
    let (project, words) = (Project::new(ENDLESS), format!("{HEAD} train.max_steps=20"));
    project.train(&format!("{HEAD} train.max_steps=10"));
    let intact = fs::read(project.path(FROZEN)).unwrap();
    let mut flipped = intact.clone();
    flipped[intact.len() - 9] ^= 1;
    project.write(FROZEN, flipped);
    project.run(&words).exited(2).saying(&["frozen.safetensors does not match its checksum"]);
    let from = format!(
        "model.hidden=[16,16] model.weights={} --out other --plugins plugins",
        checkpoint(10)
    );
    assert_has(project.ask(&from).exited(2).stderr, &["frozen.safetensors is not that file"]);
    fs::remove_file(project.path(FROZEN)).unwrap();
    project.run(&words).exited(2).saying(&["frozen.safetensors is missing"]);

    project.write(FROZEN, intact);
    let resumed = project.run(&words).exited(0);
    assert_eq!(resumed.resumed_at(), Some(10));
    resumed.assert_same_bits(&project.train(&words));
}

#[test]
fn a_death_or_a_full_disk_at_any_point_of_a_save_loses_nothing() {
    let words =
        format!("{HEAD} --ranks 2 train.max_steps=30 checkpoint.every_steps=10 limits.save=1s");
    let calm = Project::new(ENDLESS).train(&words);
    let files =
        ["model", "optimizer", "SHA256SUMS"].map(|it| format!("step-00000020.partial/{it}"));
    for (nth, file) in ["frozen.safetensors.partial".to_owned()].iter().chain(&files).enumerate() {
        for (act, status) in [("kill-once", None), ("full", Some(3))] {
            let project = with_breakable_files(ENDLESS);
            project.break_files(&format!("{file} {act}"));
            assert_eq!(project.run(&words).status, status, "{file} {act}");
            assert!(project.has_fired(0), "{file} {act}");
            _ = fs::remove_file(project.path("broken"));
            let resumed = project.run(&words).exited(0);
            assert!(nth == 0 || resumed.resumed_at() >= Some(10), "{file} {act}");
            assert_eq!(resumed.summary["weights_sha256"], calm.summary["weights_sha256"]);
        }
    }
}
