//! Groups of parameters, and their moving average. The examples' twins check both against PyTorch.

use std::collections::BTreeMap;
use std::fs;

use safetensors::SafeTensors;

use crate::support::Project;

impl Project {
    pub fn tensors(&self, file: &str) -> BTreeMap<String, Vec<u8>> {
        let bytes = fs::read(self.path(file)).unwrap();
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        tensors.into_iter().map(|(name, tensor)| (name, tensor.data().to_vec())).collect()
    }
}

#[test]
fn a_group_is_frozen_for_exactly_its_spans() {
    let project = Project::new("tests/configs/twin.toml");
    let groups = "optimizer={kind='adamw',groups=[{parameters=['layers.0.*'],frozen_until=2,frozen_after=4},\
                  {parameters=['layers.1.bias'],frozen=true}]}";
    let after: Vec<_> = (0..6)
        .map(|steps| {
            project.train(&format!("{groups} train.max_steps={steps}"));
            project.tensors("out/model.safetensors")
        })
        .collect();
    let moves = |name: &str| {
        after.windows(2).map(|pair| pair[0][name] != pair[1][name]).collect::<Vec<_>>()
    };
    assert_eq!(moves("layers.0.weight"), [false, false, true, true, false]);
    assert_eq!(moves("layers.1.bias"), [false; 5]);
    assert_eq!(moves("layers.1.weight"), [true; 5]);
}

#[test]
fn a_pattern_that_matches_nothing_is_refused() {
    let project = Project::digits();
    for (groups, parts) in [
        ("{parameters=['layers.0']}", ["groups.0.parameters", "no parameter matches `layers.0`"]),
        ("{parameters=['*']},{parameters=['*.bias']}", ["groups.1.parameters", "earlier groups"]),
        ("{parameters=['*'],kind='muon'}", ["muon trains only matrices", "`layers.0.bias` is ["]),
        (
            "{parameters=['*'],kind='sgd',betas=[0.9,0.9]}",
            ["groups.0.betas", "adam and adamw only"],
        ),
        ("{parameters=['*'],kind='adafactor',eps=0.1}", ["groups.0.eps", "a list of two"]),
        ("{parameters=['*'],kind='moun'}", ["groups.0.kind", "muon"]),
        (
            "{parameters=['*'],frozen_untill=3}",
            ["groups.0.frozen_untill", "did you mean `frozen_until`"],
        ),
        ("{parameters=['*'],lr=-1}", ["groups.0.lr", "0 or more"]),
        ("{parameters=['*'],frozen_until='soon'}", ["groups.0.frozen_until", "0.5 epochs"]),
    ] {
        project.run(&format!("optimizer.groups=[{groups}]")).exited(2).saying(&parts);
    }
    project.run("model.trainable=['head.*']").exited(2).saying(&["model.trainable", "`head.*`"]);
    project.run("model.trainable=[]").exited(2).saying(&["model.trainable", "is empty"]);
}

#[test]
fn the_ema_is_the_result_and_a_resume_continues_from_the_trained_weights() {
    let project = Project::new("tests/configs/twin.toml");
    let plain = project.train("");
    let trained = project.tensors("out/model.safetensors");
    let averaged = project.train("optimizer.ema_decay=0.9");
    assert_eq!(averaged.result()["steps"], plain.result()["steps"]);
    assert_ne!(averaged.summary["eval"], plain.summary["eval"]);
    assert!(project.tensors("out/model.safetensors").keys().eq(trained.keys()));
    let state = project.tensors("out/checkpoints/step-00000020/optimizer.safetensors");
    assert_eq!(state["layers.0.weight.trained"], trained["layers.0.weight"]);

    project.keep_run("whole");
    let reloaded =
        "model.weights=whole/model.safetensors optimizer.ema_decay=0.5 train.max_steps=0";
    assert_eq!(project.train(reloaded).summary["eval"], averaged.summary["eval"]);
    project.train("optimizer.ema_decay=0.9 train.max_steps=8");
    let resumed = project.run("optimizer.ema_decay=0.9 --ranks 3").exited(0);
    assert_eq!(resumed.result()["hash"], averaged.result()["hash"]);
}
