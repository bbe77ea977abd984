//! Training in bfloat16, beside PyTorch's autocast.

use crate::support::{Project, number};

fn distance(these: &[f64], those: &[f64]) -> f64 {
    assert_eq!((these.len(), those.len()), (200, 200));
    these.iter().zip(those).map(|(this, that)| (this - that).abs()).sum::<f64>() / 200.0
}

fn follows_autocast(model: &str) -> Project {
    let project = Project::new("tests/configs/autocast.toml");
    let printed = project.python(&format!("autocast {model}"));
    let [float32, autocast]: [Vec<f64>; 2] = serde_json::from_str(&printed).unwrap();
    assert!(float32[199] < 0.7 * float32[0], "it learns too little to tell");
    let losses = |words: &str| {
        Vec::from_iter(project.train(words).events("step").iter().map(|it| number(&it["loss"])))
    };
    let (exact, ours) = (losses(""), losses("train.precision=bf16"));
    let [theirs, in_float32, in_bf16, rounding] = [
        distance(&autocast, &float32),
        distance(&exact, &float32),
        distance(&ours, &autocast),
        distance(&ours, &exact),
    ];
    println!("autocast is {theirs} from float32, and ours {in_bf16} from autocast");
    assert!(in_float32 < theirs / 2.0, "{in_float32} in float32");
    assert!(in_bf16 < 2.0 * theirs && rounding > theirs / 4.0, "{rounding} from our float32");
    project
}

#[test]
#[ignore = "slow tier"]
fn a_cnn_follows_autocast_for_200_steps() {
    follows_autocast("cnn");
}

#[test]
#[ignore = "slow tier"]
fn an_exported_llama_is_fused_and_follows_autocast_for_200_steps() {
    let count = follows_autocast("llama").ask("gpu-plan train.precision=bf16").exited(0).stdout;
    for kernel in ["cuDNN attention", "layer_norm", "cross_entropy"] {
        assert!(count.contains(kernel), "{count}");
    }
    assert!(!count.contains("softmax"), "{count}");
}
