//! Models that PyTorch exports train as they do there, and their weights load back.

mod files;

use serde_json::Value;

use crate::support::{Ended, Project, assert_has, number};

const KEEPING_OUTPUTS: &str = "metrics=[{plugin='spy',tensors=['output']}]";
/// How far each may be from PyTorch's, as a share of its size. For weights, of how far they moved.
const MOST_APART: [(&str, f64); 6] = [
    ("outputs", 1e-5),
    ("gradients", 1e-3),
    ("first loss", 1e-5),
    ("losses", 1e-4),
    ("parameters", 1e-2),
    ("buffers", 1e-3),
];

/// Writes `NAME-exported.onnx` and `NAME-traced.onnx` for two models that cannot be trained.
const UNSUPPORTED_MODELS: &str = r#"
import numpy as np
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.conv, self.last = nn.ConvTranspose3d(1, 1, 1), last

    def forward(self, x):
        return self.last(self.conv(x)).flatten(1)

class Net(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.blocks = nn.Sequential(Block(last))

    def forward(self, x):
        return self.blocks(x)

x = torch.randn(10, 1, 2, 2, 2)
np.savez("samples.npz", x=x, y=torch.arange(10) % 8)
for name, last in [("conv", torch.relu), ("tan", torch.tan)]:
    torch.onnx.export(Net(last), (x[:2],), f"{name}-exported.onnx", optimize=False)
    torch.onnx.export(Net(last), (x[:2],), f"{name}-traced.onnx", dynamo=False)
"#;

/// `job` and `ways` are as tests/reference/exported names them.
fn exported(job: &str, ways: &str) -> Project {
    let project = Project::new("tests/configs/exported.toml");
    project.python(&format!("exported export {job} {ways}"));
    project
}

fn warnings(run: &Ended) -> String {
    run.stderr.lines().filter(|line| line.starts_with("warning: ")).collect()
}

fn follows_pytorch(job: &str, ways: &str, words: &str) -> Project {
    let project = exported(job, ways);
    for way in ways.split(' ') {
        let words = format!("model.path={way}.onnx {words}");
        project.train(&format!("{words} train.max_steps=1 optimizer.lr=1"));
        project.keep_run(&format!("{way}-1"));
        let run = project.train(&format!("{words} {KEEPING_OUTPUTS}"));
        assert!(way.starts_with("traced") || warnings(&run).is_empty(), "{}", run.stderr);
        project.keep_run(&format!("{way}-10"));
    }
    let gaps = project.python(&format!("exported follow {job} {ways}"));
    println!("{gaps}");
    let gaps: Value = serde_json::from_str(&gaps).unwrap();
    for way in ways.split(' ') {
        let is_near = |(what, most): &(&str, f64)| number(&gaps[way][what]) < *most;
        assert!(MOST_APART.iter().all(is_near), "{way}: {}", gaps[way]);
    }
    project
}

#[test]
#[ignore = "slow tier"]
fn resnet_18_follows_pytorch() {
    follows_pytorch("resnet18", "advised", "optimizer.lr=0.001");
}

#[test]
#[ignore = "slow tier"]
fn mobilenet_v2_follows_pytorch() {
    follows_pytorch("mobilenet_v2", "advised", "optimizer.lr=0.001");
}

#[test]
#[ignore = "slow tier"]
fn a_vision_transformer_follows_pytorch() {
    follows_pytorch(
        "vit",
        "traced-two-samples advised",
        "model.accept=['class_token','*embedding']",
    );
}

#[test]
#[ignore = "slow tier"]
fn a_u_net_follows_pytorch_with_the_same_bits_on_two_ranks() {
    let project = follows_pytorch("unet", "traced-two-samples one-sample", "");
    let on = |ranks| project.train(&format!("model.path=one-sample.onnx --ranks {ranks}")).result();
    assert_eq!(on(2), on(1));
}

#[test]
#[ignore = "slow tier"]
fn a_transformer_encoder_follows_pytorch() {
    let project =
        follows_pytorch("encoder", "traced-one-sample advised", "model.frozen=['places']");
    let unsaid = project.run("model.path=traced-one-sample.onnx").exited(2);
    unsaid.saying(&["frozen = [\"places\"]", "accept = [\"places\"]"]);
    project
        .run("--overwrite model.frozen=['place']")
        .exited(2)
        .saying(&["no weight's name matches"]);
}

#[test]
#[ignore = "slow tier"]
fn an_lstm_tagger_follows_pytorch() {
    follows_pytorch("tagger", "any-length", "");
}

#[test]
#[ignore = "slow tier"]
fn a_traced_lstm_tagger_follows_pytorch() {
    follows_pytorch("plain-tagger", "traced-one-sample", "");
}

#[test]
#[ignore = "slow tier"]
fn buffers_and_tied_weights_follow_pytorch() {
    follows_pytorch("oddities", "advised", "model.frozen=['fixed.*']");
}

#[test]
#[ignore = "slow tier"]
fn traced_buffers_and_tied_weights_follow_pytorch() {
    let words = "model.frozen=['fixed.*','gain'] model.tied={'head.weight'='words.weight'}";
    follows_pytorch("oddities", "traced", words);
}

#[test]
#[ignore = "slow tier"]
fn large_arguments_follow_pytorch_and_tied_weights_load_under_either_name() {
    let project = follows_pytorch("steep", "advised", "");
    let trained = project.tensors("advised-10/model.safetensors");
    for dropped in ["first.weight", "second.weight"] {
        project.python(&format!("exported resave advised-10 {dropped}"));
        project.train("model.weights=start.bin train.max_steps=0");
        assert_eq!(project.tensors("out/model.safetensors"), trained, "{dropped}");
    }
    project.train("optimizer.ema_decay=0.5");
    let averaged = project.tensors("out/model.safetensors");
    assert_eq!(averaged["first.weight"], averaged["second.weight"]);
    assert_ne!(averaged["first.weight"], trained["first.weight"]);
}

#[test]
#[ignore = "slow tier"]
fn stochastic_depth_is_off_in_evaluation() {
    let project = exported("paths", "advised");
    assert_eq!(warnings(&project.train(KEEPING_OUTPUTS)), "");
    let found: Value = serde_json::from_str(&project.python("exported evaluate paths")).unwrap();
    assert!(number(&found["outputs"]) < 1e-5, "{found}");
}

#[test]
#[ignore = "slow tier"]
fn what_a_file_cannot_hold_is_refused() {
    let project = exported("small", "traced advised");
    for way in ["traced", "advised"] {
        let unasked = project.run(&format!("model.path={way}.onnx model.as_exported=false"));
        unasked.exited(2).saying(&["requires_grad", "as_exported = true", "frozen = [\"0.*\"]"]);
    }
    for (job, layer, cause) in [
        ("detaching", " in `Detaching.forward`: ", "`detach_()`"),
        ("alpha", "layer `1` (AlphaDropout): ", "alpha dropout"),
        ("tracking", "layer `1` (InstanceNorm1d): ", "running statistics"),
        ("hidden_detach", "`clone` in `Around.forward`: ", "`clone().detach_()`"),
    ] {
        let project = exported(job, "advised");
        project.run("").exited(2).saying(&["advised.onnx", layer, cause, "accept = [\"n"]);
        project.train("model.accept=['n*'] train.max_steps=0");
    }
    let project = exported("counting", "advised");
    project.run("").exited(2).saying(&["changes the buffers `centre`", "`frozen`"]);
    project.train("model.frozen=['centre']");
}

#[test]
#[ignore = "slow tier"]
fn errors_name_the_users_layer_and_the_pytorch_operation() {
    let project = Project::new("tests/configs/exported.toml");
    project.write("unsupported_models.py", UNSUPPORTED_MODELS);
    project.python("unsupported_models");
    for (name, message) in [
        (
            "conv-exported",
            "layer `blocks.0.conv` (ConvTranspose3d): ConvTranspose3d is not supported",
        ),
        ("conv-traced", "ConvTranspose in layer `blocks.0.conv`: ConvTranspose3d is not supported"),
        ("tan-exported", "not supported: Tan at `tan` in layer `blocks.0` (Block)\n"),
        ("tan-traced", "not supported: Tan at layer `blocks.0`\n"),
    ] {
        project.run(&format!("model.path={name}.onnx")).exited(2).saying(&[message]);
    }
}

#[test]
#[ignore = "slow tier"]
fn a_fixed_batch_model_that_mixes_samples_is_refused() {
    for (job, way) in
        [("centred", "one-sample"), ("centred", "two-samples"), ("attending", "two-samples")]
    {
        let refused = exported(job, way).run(&format!("model.path={way}.onnx")).exited(2);
        refused.saying(&["it mixes samples outside batch norm"]);
    }
}

#[test]
#[ignore = "slow tier"]
fn a_batch_norm_that_is_called_twice_follows_pytorch() {
    follows_pytorch("twice", "advised", "");
}

#[test]
#[ignore = "slow tier"]
fn common_functions_follow_pytorch() {
    follows_pytorch("medley", "two-samples", "");
}

#[test]
#[ignore = "slow tier"]
fn layers_follow_the_train_or_eval_mode() {
    let project = exported("moody", "advised");
    let run = project.train(KEEPING_OUTPUTS);
    assert_has(warnings(&run), &["left out `spare.weight`, `spare.bias`"]);
    let found: Value = serde_json::from_str(&project.python("exported evaluate moody")).unwrap();
    assert!(number(&found["outputs"]) < 1e-5, "{found}");
    assert_eq!(found["moved"], serde_json::json!(["norm.running_mean", "norm.running_var"]));
}

#[test]
#[ignore = "slow tier"]
fn each_kind_of_dropout_acts_in_training() {
    for (job, way) in [("attention-dropout", "traced"), ("channel-dropout", "advised")] {
        let project = exported(job, way);
        let [first, second] = [1, 2].map(|seed| {
            let run = project.train(&format!(
                "model.path={way}.onnx model.accept=['places'] optimizer.lr=0 seed={seed}"
            ));
            (run.events("step")[0]["loss"].clone(), run.summary["eval"].clone())
        });
        assert!(first.0 != second.0 && first.1 == second.1, "{job}: {first:?}, {second:?}");
    }
}

#[test]
#[ignore = "slow tier"]
fn a_file_for_inference_trains_with_a_warning() {
    let project = exported("small", "inference traced-inference traced-unfolded");
    for way in ["inference", "traced-inference"] {
        let run = project.train(&format!("model.path={way}.onnx"));
        assert_has(warnings(&run), &["for inference, with batch norm folded", "optimize=False"]);
    }

    let moved = |words: &str| {
        let run =
            project.train(&format!("model.path=traced-unfolded.onnx {words} {KEEPING_OUTPUTS}"));
        let found: Value =
            serde_json::from_str(&project.python("exported evaluate small")).unwrap();
        assert!(number(&found["outputs"]) < 1e-5, "{found}");
        (warnings(&run), found["moved"].as_array().unwrap().len())
    };
    let (warning, count) = moved("");
    assert!(warning.contains("Its batch norms will run as in") && count == 4, "{warning}: {count}");
    assert_eq!(moved("model.frozen=['*.running_*']"), (String::new(), 0));
}
