//! With randomness off, each example's first twenty steps follow a twin in PyTorch.

use serde_json::Value;

use super::Example;
use crate::support::number;

/// `data` are the keys that make both sets the same samples, with no chance in their transforms.
fn follows_its_twin(Example { project, words }: Example, data: &[&str], more: &str, tolerance: f64) {
    let sets = data.iter().flat_map(|key| ["train", "eval"].map(|set| format!("data.{set}.{key}")));
    let sets = sets.collect::<Vec<_>>().join(" ");
    let words = format!("{words} {sets} sampler.plugin=sequential train.epochs=100 train.eval_every_epochs=0 {more}");
    project.train(&format!("{words} train.max_steps=0 checkpoint.best=[] metrics=[{{plugin='spy'}}]"));
    project.keep_run("start");
    let run = project.train(&format!("{words} train.max_steps=20 --ranks 3"));
    run.assert_every_rank_computed();
    let twin: Value = serde_json::from_str(&project.python("workloads start out")).unwrap();

    let apart = |ours: &Value, theirs: &Value| {
        let gaps = theirs.as_object().unwrap().iter().map(|(key, it)| (number(&ours[key]) - number(it)).abs() / number(it).max(1e-9));
        gaps.fold(0.0, f64::max)
    };
    let steps = run.events("step").into_iter().zip(twin["steps"].as_array().unwrap());
    let steps: Vec<_> = steps.map(|(ours, theirs)| apart(ours, theirs)).collect();
    let (weights, evaluation) = (number(&twin["apart"]), apart(&run.summary["eval"], &twin["eval"]));
    let report = format!("steps {steps:.1?}, weights {weights:.1e}, evaluation {evaluation:.1e}").replace("XX", "");
    println!("{:?} {report}", steps.iter().map(|it| format!("{it:.0e}")).collect::<Vec<_>>());
    assert!(steps.len() == 20 && steps[0] < 1e-4 && evaluation < 1e-4, "{report}");
    assert!(steps.iter().chain([&weights]).all(|&it| it < tolerance), "{report}");
}

#[test]
fn ocr() {
    follows_its_twin(Example::ocr(), &["list=train.txt"], "model.layers=2", 1e-3);
}

#[test]
fn byol() {
    let views = "transforms=[{plugin='copy',to='view'},{plugin='flip',field='view',probability=1},\
                 {plugin='resize',field=['input','view'],size=28},{plugin='normalize',field=['input','view'],mean=72.9,std=90}]";
    follows_its_twin(Example::byol(), &["split=t10k", views], "", 1e-3);
}

#[test]
fn finetune() {
    let transforms = "transforms=[{plugin='resize',size=[64,64]},{plugin='normalize',mean=116,std=58}]";
    follows_its_twin(Example::finetune(), &["path=data/finetune/train", transforms], "", 1e-3);
}

#[test]
fn gpt() {
    follows_its_twin(Example::gpt(), &["part=[0,0.01]", "stride=32"], "", 1e-3);
}

#[test]
fn detect() {
    let transforms = "transforms=[{plugin='resize',size=[48,64]},{plugin='normalize',mean=90,std=64}]";
    follows_its_twin(Example::detect(), &["annotations=train.json", transforms], "", 1e-3);
}
