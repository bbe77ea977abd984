//! `plugin call` gives what a run would, and what PyTorch does.

use serde_json::{Value, json};

use crate::support::{Project, assert_has, number};
use crate::workloads::Example;

#[track_caller]
fn call(project: &Project, words: &str) -> Value {
    project.ask(&format!("plugin call {words} --plugins plugins")).exited(0).json()
}

#[test]
fn a_loss_of_either_form_and_a_model_can_be_held_to_pytorch() {
    let project = Project::digits();
    let write = |words| project.ask(&format!("plugin call {words} --out made.npz --overwrite"));
    project.python("calls scores");
    for loss in ["cross-entropy", "focal loss={plugin='focal',gamma=0}"] {
        write(format!("{loss} --tensors given.npz")).exited(0);
        project.python("calls loss");
    }
    write("mlp model.hidden=[16,12] --samples 5,300,31".into()).exited(0);
    project.python("calls model");
}

#[test]
fn bad_starting_weights_are_bad_input() {
    let project = Project::digits();
    project.write("bad.safetensors", "no weights");
    for plugin in ["mlp", "cross-entropy"] {
        let words = format!("plugin call {plugin} model.weights=bad.safetensors");
        assert_has(project.ask(&words).exited(2).stderr, &["model.weights", "bad.safetensors"]);
    }
}

#[test]
fn a_sample_is_shown_after_each_transform() {
    let project = Project::digits();
    project.write("few.csv", "x,y,class\n1,2,a\n3,4,b\n5,8,a\n");
    let scale = "{plugin='normalize',mean=1,std=2}";
    let set = format!("{{plugin='csv',path='few.csv',label='class',transforms=[{scale},{scale}]}}");
    let words = format!("normalize data={{train={set}}}");
    let made = call(&project, &format!("{words} --samples 2,0"));
    assert_eq!(made["dataset/input"], json!([[5.0, 8.0], [1.0, 2.0]]));
    assert_eq!(made["transforms.0/input"], json!([[2.0, 3.5], [0.0, 0.5]]));
    assert_eq!(made["transforms.1/input"], json!([[0.5, 1.25], [-0.5, -0.25]]));
    assert_has(&made["names"][0], &["few.csv:4"]);

    project.write("given.json", r#"{"input": [[9, -1]], "target": [1]}"#);
    let made = call(&project, &format!("{words} --tensors given.json"));
    assert_eq!(made["transforms.0/input"], json!([[4.0, -1.0]]));
}

#[test]
fn batches_and_learning_rates_are_those_of_a_run() {
    let project = Project::digits();
    let rows = String::from_iter((0..56).map(|nth| format!("0,{nth}\n")));
    project.write("indices.csv", format!("x,index\n{rows}"));
    project.write(
        "trainer.toml",
        r#"model.plugin = "spy"
           loss.plugin = "spy"
           sampler.plugin = "shuffle"
           scheduler = { plugin = "cosine", warmup = 2 }
           data.train = { plugin = "csv", path = "indices.csv", label = "index", task = "regression" }
           optimizer.kind = "sgd"
           train = { epochs = 2, batch = 14, micro_batch = 2 }"#,
    );
    let run = project.train("");
    let (order, schedule) = (call(&project, "shuffle --epoch 1"), call(&project, "cosine"));
    assert_eq!(order["micro_batches"], json!(vec![2; 7]));
    for (nth, step) in run.events("step").into_iter().enumerate().skip(4) {
        let sum: f64 = order["batches"][nth - 4].as_array().unwrap().iter().map(number).sum();
        assert!((sum / 14.0 - number(&step["mean_target"])).abs() < 1e-4, "{order} {step}");
        assert_eq!(schedule["rates/default"][nth], step["lr"]);
    }
    assert_eq!(run.summary["steps"], 8);
}

#[test]
fn a_profile_names_the_function_that_takes_the_time() {
    let words = "synthetic data.train.shape=[3,200,200] --profile --out made.npz";
    let said = Project::empty().ask(&format!("plugin call {words}")).exited(0).stderr;
    assert_has(said, &["samples fell inside the plugin", "SELF", "plugin_synthetic"]);
}

#[test]
#[ignore = "slow tier"]
fn a_picture_shows_a_sample_with_its_boxes() {
    let Example { project, .. } = Example::detect();
    for out in ["made.png", "made.npz"] {
        project.ask(&format!("plugin call coco --samples 3 --out {out}")).exited(0);
    }
    project.python("calls boxes");
}

#[test]
fn a_call_that_cannot_be_made_is_refused_with_its_cause() {
    let project = Project::digits();
    project.write("mine.json", "mine");
    project.write("ragged.json", r#"{"output": [[1, 2], [3]], "target": [0, 1]}"#);
    project.write("halves.json", r#"{"output": [[1, 2]], "target": [0.5]}"#);
    project.write("cut.npz", "PK");
    for (words, cause) in [
        ("csv --samples 99999", "--samples has 99999"),
        ("csv --out mine.json", "--overwrite"),
        ("csv --out made.txt", "name a .json, .npz or .png file"),
        ("csv --table data.test", "[data.train, data.eval]"),
        ("mlp --out made.png", "it is not for a model"),
        ("plugins/flawed.wasm", "pass --kind"),
        ("cross-entropy --tensors ragged.json", "`output`: its lists differ in length"),
        ("cross-entropy --tensors halves.json", "cannot hold 0.5"),
        ("cross-entropy --tensors cut.npz", "cut.npz"),
    ] {
        assert_has(project.ask(&format!("plugin call {words}")).exited(2).stderr, &[cause]);
    }
    assert_eq!(project.read("mine.json"), "mine");
    let crashed = project.ask("plugin call plugins/flawed.wasm --kind loss loss.flaw=crashes");
    assert_has(crashed.exited(3).stderr, &["the floor gave way"]);
}
