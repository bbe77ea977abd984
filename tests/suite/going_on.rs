//! `--from`: which checkpoint it finds, and what counts as a change.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Project, assert_has};

/// It ends within the first epoch, with checkpoints at steps 3 and 6.
const SHORT: &str = "train.max_steps=6 checkpoint.every_steps=3";

fn parent(project: &Project) -> Value {
    let description: Value = serde_json::from_str(&project.read("out/description.json")).unwrap();
    description["parent"].clone()
}

#[test]
fn an_evaluation_set_counts_by_its_contents_and_not_its_path() {
    let project = Project::digits();
    let rows = project.read("digits/eval.csv");
    let header = rows.lines().next().unwrap();
    let others = rows.lines().skip(1).collect::<Vec<_>>().into_iter().rev();
    let reversed = Vec::from_iter([header].into_iter().chain(others)).join("\n") + "\n";
    project.write("moved/eval.csv", &rows);
    project.write("other.csv", &reversed);
    project.train(SHORT);
    project.keep_run("first");
    let changes = |words: &str| {
        project.train(&format!("--from first --checkpoint 3 {words}"));
        parent(&project)["changes"].clone()
    };

    assert_eq!(changes(""), json!([]));
    assert_eq!(changes("data.eval.path=moved/eval.csv"), json!([]));
    assert_has(changes("data.eval.path=other.csv"), &["data.eval.path was", "other.csv"]);
    project.write("digits/eval.csv", &reversed);
    assert_has(changes(""), &["eval.csv, which data.eval reads, has changed"]);
}

#[test]
fn a_path_names_a_run_or_one_checkpoint() {
    let project = Project::digits();
    project.train(SHORT);
    fs::create_dir(project.path("checkpoints")).unwrap();
    project.keep_run("checkpoints/first");

    project.train("--from checkpoints/first --checkpoint 3");
    assert_eq!(parent(&project)["step"], 3);
    let from = "--from checkpoints/first/checkpoints/step-00000003";
    project.train(from);
    assert_eq!(parent(&project)["step"], 3);
    let refused = project.run(&format!("--overwrite {from} --checkpoint 6")).exited(2);
    refused.saying(&["--checkpoint 6", "step-00000003"]);
}

#[test]
fn the_micro_batch_changes_within_an_epoch_only_under_a_standard_sampler() {
    let words = "--overwrite --from first --checkpoint 3 train.micro_batch=7";
    let [own, standard] = [Project::unruly(), Project::digits()].map(|project| {
        project.train(SHORT);
        project.keep_run("first");
        project.run(words)
    });
    own.exited(2).saying(&["within an epoch", "train.micro_batch was 4, and is now 7"]);
    standard.exited(0);
}
