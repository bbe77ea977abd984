//! Training follows the CPU's to rounding, and has the same bits at any number of ranks.

use crate::support::{Ended, Project, number};

/// Adam would make a whole step out of a gradient that is only rounding.
const SHORT: &str = "optimizer={kind='sgd',lr=0.05,momentum=0.9,clip_norm=1.0} train.epochs=1 \
                     model.channels=[4,8] model.hidden=[24]";

fn augmented() -> Project {
    Project::new("tests/configs/augmented.toml")
}

fn train(project: &Project, words: &str) -> Ended {
    let run = project.train(&format!("{SHORT} {words}"));
    assert!(run.events("fault").is_empty() && !run.stderr.contains("stand-in "), "{}", run.stderr);
    run
}

#[track_caller]
fn assert_follows(run: &Ended, cpu: &Ended, tolerance: f64) {
    let [found, expected] = [run, cpu].map(|run| {
        let steps = run.events("step").into_iter();
        let metrics = steps.flat_map(|step| [&step["loss"], &step["gradient_norm"]]);
        metrics.chain([&run.summary["eval"]["loss"]]).map(number).collect::<Vec<_>>()
    });
    let is_close = |(found, expected): (&f64, &f64)| (found / expected - 1.0).abs() < tolerance;
    assert!(
        found.len() == 13 && found.iter().zip(&expected).all(is_close),
        "{found:?}\n{expected:?}"
    );
}

fn assert_same_at_any_ranks(project: &Project, words: &str, tolerance: f64) {
    let first = train(project, words);
    assert_follows(&first, &train(project, &format!("{words} --device cpu")), tolerance);
    for ranks in [2, 3] {
        assert_eq!(train(project, &format!("{words} --ranks {ranks}")).result(), first.result());
    }
}

#[test]
#[ignore = "slow tier"]
fn parameter_groups_and_ema_match_the_cpu_at_any_rank_count() {
    let groups = "optimizer.ema_decay=0.6 optimizer.groups=[{parameters=['convs.*'],lr=0.2,frozen_until=2},\
                  {parameters=['layers.0.weight'],weight_decay=2.0}]";
    assert_same_at_any_ranks(&augmented().on_standins(), groups, 1e-3);
}

#[test]
#[ignore = "slow tier"]
fn training_with_cudnn_matches_the_cpu_at_any_rank_count() {
    let project = augmented().on_standins();
    assert_same_at_any_ranks(&project, "", 1e-3);
    for used in ["convolutions", "graph_launches", "sends", "all_gathers", "overlaps"] {
        assert!(project.counted(used) > 0, "{used}");
    }
    for unused in ["nondeterministic_convolutions", "all_reduces", "tf32_products", "bf16_products"]
    {
        assert_eq!(project.counted(unused), 0, "{unused}");
    }
}

#[test]
#[ignore = "slow tier"]
fn im2col_with_a_sandbox_loss_matches_the_cpu_at_any_rank_count() {
    let project = augmented().on_standins().without("libcudnn.so.9");
    assert_same_at_any_ranks(&project, "loss={plugin='focal'}", 1e-3);
    assert_eq!(project.counted("convolutions"), 0);
}

#[test]
#[ignore = "slow tier"]
fn tf32_and_bf16_stay_close_to_the_cpu_at_any_rank_count() {
    for (precision, counted) in [("tf32", "tf32_products"), ("bf16", "bf16_convolutions")] {
        let project = augmented().on_standins();
        assert_same_at_any_ranks(&project, &format!("train.precision={precision}"), 0.1);
        assert!(project.counted(counted) > 0, "{counted}");
    }
}

#[test]
#[ignore = "slow tier"]
fn muon_and_adafactor_match_the_cpu_at_any_rank_count() {
    let groups = "optimizer={kind='adafactor',clip_norm=1.0,groups=[{parameters=['layers.*.weight'],kind='muon',frozen_until=2}]} \
                  model.batch_norm=false";
    assert_same_at_any_ranks(&augmented().on_standins(), groups, 1e-2);
}

#[test]
#[ignore = "slow tier"]
fn frozen_tensors_are_held_as_they_are_stored() {
    crate::shards::assert_stored_types_change_no_bit(&crate::weights::project().on_standins());
}

#[test]
#[ignore = "slow tier"]
fn recomputing_changes_no_bit() {
    let cnn = "model.channels=[8,8,8] model.hidden=[24] train.max_steps=2";
    crate::memory::assert_recomputing_changes_no_bit(&augmented().on_standins(), cnn);
}

#[test]
#[ignore = "slow tier"]
fn sharding_changes_no_bit() {
    let cnn = "model.channels=[8,8] model.hidden=[24] train.max_steps=2";
    crate::memory::assert_sharding_changes_no_bit(&augmented().on_standins(), cnn, &[3]);
}

#[test]
#[ignore = "needs a GPU"]
fn training_on_real_gpus_matches_the_cpu_at_any_rank_count() {
    let project = augmented().on_real_gpus();
    for (precision, tolerance) in [("f32", 1e-3), ("tf32", 0.1), ("bf16", 0.1)] {
        assert_same_at_any_ranks(&project, &format!("train.precision={precision}"), tolerance);
    }
}

#[test]
#[ignore = "slow tier"]
fn an_inexact_run_leaves_the_order_to_nccl() {
    let project = augmented().on_standins();
    let run = train(&project, "train.exact=false --ranks 3");
    assert_follows(&run, &train(&project, "--device cpu"), 1e-3);
    assert!(project.counted("all_reduces") > 0 && project.counted("sends") == 0);
}

#[test]
#[ignore = "slow tier"]
fn idle_ranks_change_no_bit() {
    let project = Project::digits().on_standins();
    let hash = |ranks| {
        let words = format!("train.max_steps=3 train.batch=8 train.micro_batch=4 --ranks {ranks}");
        project.train(&words).summary["weights_sha256"].as_str().unwrap().to_owned()
    };
    assert_eq!(hash(4), hash(1));
}

#[test]
#[ignore = "slow tier"]
fn kernels_are_compiled_once() {
    let mut project = Project::digits().on_standins();
    project.environment.push(("XDG_CACHE_HOME", project.path("cache")));
    project.train("train.max_steps=1");
    let first = project.counted("compilations");
    project.train("train.max_steps=1");
    // Each run tries NVRTC on an empty kernel.
    assert!(first > 5 && project.counted("compilations") == first + 1);
}
