//! The result depends on config, plugins, data and seed alone.

use std::collections::HashSet;

use crate::support::Project;

#[test]
fn ranks_and_threads_change_no_bit() {
    let project = Project::new("tests/configs/augmented.toml");
    let first = project.train("--ranks 1 --threads 1");
    assert_eq!(first.events("step")[5]["samples"], 1438 % 250, "the last batch is short");
    for (ranks, threads) in [(1, 2), (2, 1), (2, 2), (3, 1), (3, 2), (4, 1), (4, 2)] {
        let run =
            project.train(&format!("--ranks {ranks} --threads {threads} loader.threads={ranks}"));
        assert_eq!(run.result(), first.result(), "{ranks} ranks of {threads} threads");
    }
    assert_eq!(project.train("--ranks 2 limits.prefetch=1B").result(), first.result());
}

#[test]
fn normalizing_a_micro_batch_at_once_changes_no_bit() {
    let project = Project::new("tests/configs/augmented.toml");
    let result = |last: &str| {
        let normalize = "{plugin='normalize',mean=[4,5,3,6],std=[6,5,7,4]}";
        let transforms = format!("transforms=[{normalize}{last}] ");
        let keys =
            ["data.train", "data.eval"].map(|it| format!("{it}.shape=[4,4,4] {it}.{transforms}"));
        project.train(&format!("train.epochs=1 model.channels=[8] {}", keys.concat())).result()
    };
    // A later transform of samples, which changes none, makes it work on samples too.
    assert_eq!(result(""), result(",{plugin='flip',probability=0}"));
}

#[test]
fn each_source_of_randomness_affects_the_result() {
    let project = Project::new("tests/configs/augmented.toml");
    let hash = |change: &str| {
        project.train(&format!("train.max_steps=2 {change}")).result()["hash"].clone()
    };
    let unchanged = hash("");
    for change in [
        "seed=6",
        "sampler.plugin=sequential",
        "model.dropout=0",
        "data.train.transforms.0.padding=0",
        "data.train.transforms.1.probability=0",
        "train.micro_batch=36",
    ] {
        assert_ne!(hash(change), unchanged, "{change}");
    }
}

#[test]
fn augmentation_differs_from_epoch_to_epoch() {
    let project = Project::new("tests/configs/augmented.toml");
    let repeats = |change: &str| {
        let run = project
            .train(&format!("optimizer.lr=0 sampler.plugin=sequential model.dropout=0 {change}"));
        run.events("step")[0]["loss"] == run.events("step")[6]["loss"]
    };
    assert!(!repeats(""));
    assert!(repeats("data.train.transforms=[] data.eval.transforms=[]"));
}

#[test]
fn samples_are_mixed_alike_at_any_number_of_ranks() {
    let project = Project::new("tests/configs/augmented.toml");
    let result = |transforms: &str, ranks| {
        let words = format!(
            "train.epochs=1 data.train.transforms=[{transforms}] data.eval.transforms=[] --ranks {ranks}"
        );
        project.train(&words).result()
    };
    let (mixup, cutmix) = ("{plugin='mixup',alpha=0.4}", "{plugin='cutmix',probability=0.5}");
    let results = ["", mixup, cutmix, &format!("{mixup},{cutmix}")].map(|transforms| {
        let alone = result(transforms, 1);
        assert_eq!(result(transforms, 3), alone, "{transforms}");
        alone["hash"].to_string()
    });
    assert_eq!(HashSet::from(results).len(), 4);
}

#[test]
fn a_sandbox_loss_changes_no_bit_either() {
    let project = Project::new("tests/configs/augmented.toml");
    let result =
        |ranks| project.train(&format!("loss={{plugin='focal'}} --ranks {ranks}")).result();
    assert_eq!(result(3), result(1));
}
