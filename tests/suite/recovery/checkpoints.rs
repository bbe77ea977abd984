//! Which checkpoints are made and kept, and that other tools can read one.

use std::process::Command;
use std::time::Instant;

use super::*;
use crate::support::{number, pytorch};

#[test]
fn only_the_latest_checkpoints_are_kept() {
    let project = Project::new(ENDLESS);
    let run = project.train("train.max_steps=23 checkpoint.every_steps=5 checkpoint.keep=2");
    let saved = run.events("checkpoint");
    assert!(saved.iter().map(|it| number(&it["step"])).eq([5.0, 10.0, 15.0, 20.0, 23.0]));
    assert!(saved[4]["path"].as_str().unwrap().ends_with(&checkpoint(23)));
    assert_eq!(project.checkpoints(), ["step-00000020", "step-00000023"]);
}

#[test]
fn checkpoints_can_be_saved_by_time() {
    let (project, started) = (Project::new(ENDLESS), Instant::now());
    let running = project.start("checkpoint.every=200ms");
    project.await_events("checkpoint", 3);
    let saved = stop(running).events("checkpoint").len() as u128;
    assert!(saved <= 1 + started.elapsed().as_millis() / 200, "{saved}");
}

#[test]
fn the_best_checkpoint_is_remembered_across_a_resume() {
    let project = Project::new(ENDLESS);
    let words =
        "optimizer.lr=0.3 train.eval_every_steps=1 checkpoint.best=['loss'] checkpoint.keep=1";
    let calm = project.train(&format!("{words} train.max_steps=30"));
    let losses: Vec<_> = calm.events("eval").iter().map(|it| number(&it["loss"])).collect();
    assert_eq!(losses.len(), 30);
    let best_of =
        |steps| (1..=steps).min_by(|a, b| losses[a - 1].total_cmp(&losses[b - 1])).unwrap();
    // A run that had forgotten its best would take this step for it.
    let worse = (2..30).find(|&steps| best_of(steps) != steps).unwrap();
    assert!(best_of(30) > worse);

    fs::remove_dir_all(project.path("out")).unwrap();
    for steps in [worse - 1, worse, 30] {
        project.run(&format!("{words} train.max_steps={steps}")).exited(0);
        let kept = [format!("best-loss-step-{:08}", best_of(steps)), format!("step-{steps:08}")];
        assert_eq!(project.checkpoints(), kept);
    }
}

#[test]
fn sha256sum_and_pytorch_accept_a_checkpoint() {
    const LOAD: &str = "
from safetensors.torch import load_file
from twins import Cnn
model = Cnn((1, 8, 8), 10, channels=[16, 32], kernel=3, hidden=[256], dropout=0.2, batch_norm=True)
model.load_state_dict(load_file('model.safetensors'))
assert [count for name, count in model.named_buffers() if 'tracked' in name][0] > 0
moments = [tensor.shape for tensor in load_file('optimizer.safetensors').values()]
assert all(moments.count(parameter.shape) >= 2 for parameter in model.parameters())
";
    let project = Project::new("tests/configs/augmented.toml");
    project.train("train.max_steps=3 checkpoint.every_steps=2");
    for command in [
        Command::new("sha256sum").args(["--strict", "-c", "SHA256SUMS"]),
        pytorch().args(["-c", LOAD]),
    ] {
        let output = command.current_dir(project.path(&checkpoint(2))).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
