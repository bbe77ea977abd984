//! Published weights give what their own libraries get from them, and mAP is pycocotools'.

use serde_json::{Value, json};

use super::Example;
use crate::support::{Project, number};

fn ask(project: &Project, words: &str) -> Vec<Value> {
    serde_json::from_str(&project.python(&format!("workloads.outside {words}"))).unwrap()
}

#[test]
#[ignore = "slow tier"]
fn resnets_give_torchvisions_logits() {
    let Example { project, .. } = Example::finetune();
    ask(&project, "make_resnets 34 50");
    let spy = "train.max_steps=0 metrics=[{plugin='spy',tensors=['input','output']}]";
    for (depth, weights) in [
        (18, "hf:timm/resnet18.a1_in1k model.outputs=1000"),
        (34, "resnet34.safetensors"),
        (50, "resnet50.safetensors"),
    ] {
        project.train(&format!("{spy} model.depth={depth} model.weights={weights}"));
        project.keep_run(&format!("resnet{depth}"));
    }
    let answers = ask(&project, "logits_apart resnet18 resnet34 resnet50");
    println!("{answers:?}");
    assert!(
        answers.len() == 3
            && answers.iter().all(|it| number(&it["apart"]) < 1e-4 && number(&it["spread"]) > 0.01),
        "{answers:?}"
    );
}

#[test]
#[ignore = "slow tier"]
fn distilgpt2_gives_transformers_loss() {
    let project = Project::new("examples/distilgpt2.toml");
    // A phrase that comes again and again, so that the loss depends on attention.
    let ids = (0..129u64).map(|at| trainer_core::Key(1).bits(at % 11) % 50_257);
    project.write("ids.json", json!(ids.collect::<Vec<_>>()).to_string());
    let set = "{plugin='tokens',path='ids.json',context=64}";
    let run = project.train(&format!("data.train={set} data.eval={set} train.max_steps=0"));
    let (ours, theirs) = (
        number(&run.summary["eval"]["loss"]),
        number(&ask(&project, "distilgpt2_loss ids.json 64")[0]),
    );
    println!("{ours} {theirs}");
    assert!((ours - theirs).abs() < 1e-3 && ours < 5.0, "{ours}, {theirs}");
}

#[test]
#[ignore = "slow tier"]
fn map_matches_pycocotools() {
    let Example { project, .. } = Example::detect();
    let mut truth: Value = serde_json::from_str(&project.read("data/detect/train.json")).unwrap();
    for (nth, object) in truth["annotations"].as_array_mut().unwrap().iter_mut().enumerate() {
        object["iscrowd"] = json!(u8::from(nth % 9 == 0));
        object["area"] = json!(number(&object["area"]) * if nth % 5 == 0 { 9.0 } else { 1.0 });
    }
    project.write("data/detect/eval.json", truth.to_string());
    let run = project.train("train.epochs=25 train.eval_every_epochs=0 optimizer.ema_decay=0.5 metrics.0.nms=0.8 metrics.0.min_score=0.02");
    let theirs =
        ask(&project, "coco_figures data/detect/eval.json out/kept/map/detections.json").remove(0);
    println!("{theirs}");
    for (name, theirs) in theirs.as_object().unwrap() {
        let (ours, theirs) = (number(&run.summary["eval"][name]), number(theirs));
        assert!(
            (ours - theirs).abs() < 1e-9 && (0.01..0.99).contains(&theirs),
            "{name}: {ours}, {theirs}"
        );
    }
}
