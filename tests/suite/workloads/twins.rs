//! With randomness off, each example's first twenty steps follow a twin in PyTorch.
//!
//! Adam makes a whole step out of a gradient that is only rounding, and a ReLU that tips over moves
//! the gradient at once. So a twin drifts from a run as far as it drifts from itself on other
//! kernels: the runs are calmed, and gradients are compared while the weights are still the same.

use serde_json::Value;

use super::Example;
use crate::support::number;

/// How far a loss may drift, as a share of itself.
const WITH_RELU: f64 = 1e-2;
const SMOOTH: f64 = 1e-4;

/// `data` are the keys that make both sets the same samples, with no chance in their transforms.
fn follows_its_twin(Example { project, words }: Example, data: &[&str], more: &str, drift: f64) {
    let sets = data.iter().flat_map(|key| ["train", "eval"].map(|set| format!("data.{set}.{key}")));
    let sets = sets.collect::<Vec<_>>().join(" ");
    let words = format!(
        "{words} {sets} sampler.plugin=sequential train.epochs=100 train.eval_every_epochs=0 optimizer.eps=0.001 {more}"
    );
    project
        .train(&format!("{words} train.max_steps=0 checkpoint.best=[] metrics=[{{plugin='spy'}}]"));
    project.keep_run("start");
    let run = project.train(&format!("{words} train.max_steps=20 --ranks 3"));
    run.assert_every_rank_computed();
    let twin: Value = serde_json::from_str(&project.python("workloads start out")).unwrap();

    let apart = |ours: &Value, theirs: &Value| {
        (number(ours) - number(theirs)).abs() / number(theirs).max(1e-9)
    };
    let steps: Vec<_> =
        run.events("step").into_iter().zip(twin["steps"].as_array().unwrap()).collect();
    let worst = |key: &str, count: usize| {
        steps[..count]
            .iter()
            .map(|(ours, theirs)| apart(&ours[key], &theirs[key]))
            .fold(0.0, f64::max)
    };
    let metrics = twin["eval"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, theirs)| apart(&run.summary["eval"][key], theirs));
    let gaps = [
        ("losses", worst("loss", 20), drift),
        ("first loss", worst("loss", 1), 1e-5),
        ("rates", worst("lr", 20), 1e-9),
        ("first gradients", worst("gradient_norm", 2), 2.0 * drift),
        ("weights, beside how far they moved", number(&twin["apart"]), 25.0 * drift),
        ("metrics of the result, loaded there", metrics.fold(0.0, f64::max), 1e-5),
    ];
    println!("{gaps:?}");
    assert!(gaps.iter().all(|(_, gap, most)| gap < most), "{gaps:?}");
}

#[test]
#[ignore = "slow tier"]
fn ocr_follows_pytorch() {
    follows_its_twin(Example::ocr(), &["list=train.txt"], "model.layers=2", WITH_RELU);
}

#[test]
#[ignore = "slow tier"]
fn byol_follows_pytorch() {
    let views = "transforms=[{plugin='copy',to='view'},{plugin='flip',field='view',probability=1},\
                 {plugin='resize',field=['input','view'],size=28},{plugin='normalize',field=['input','view'],mean=72.9,std=90}]";
    follows_its_twin(
        Example::byol(),
        &["split=t10k", views],
        "train.batch=84 train.micro_batch=12",
        WITH_RELU,
    );
}

#[test]
#[ignore = "slow tier"]
fn finetune_follows_pytorch() {
    let transforms =
        "transforms=[{plugin='resize',size=[64,64]},{plugin='normalize',mean=116,std=58}]";
    follows_its_twin(
        Example::finetune(),
        &["path=data/finetune/train", transforms],
        "train.batch=56 train.micro_batch=8 optimizer.lr=0.00002 optimizer.groups.0.lr=0.0005",
        WITH_RELU,
    );
}

#[test]
#[ignore = "slow tier"]
fn gpt_follows_pytorch() {
    follows_its_twin(Example::gpt(), &["part=[0,0.01]", "stride=32"], "", SMOOTH);
}

#[test]
#[ignore = "slow tier"]
fn detect_follows_pytorch() {
    let transforms =
        "transforms=[{plugin='resize',size=[48,64]},{plugin='normalize',mean=90,std=64}]";
    follows_its_twin(Example::detect(), &["annotations=train.json", transforms], "", WITH_RELU);
}
