//! A kernel is checked against the CPU before it first runs, and only then.

use super::small_cnn;
use crate::support::{Ended, Project};

const CHECKED: &str = "the GPU's new kernels agree with the CPU";

/// One that no check has seen.
fn new_gpu(project: Project) -> Project {
    let serial = project.path("");
    project.with("STANDIN_SERIAL", serial.to_str().unwrap())
}

#[track_caller]
fn assert_refused(run: Ended, parts: &[&str]) {
    let run = run.exited(3).saying(parts).saying(&["the GPU gets ", "and on the CPU "]);
    assert!(run.events("step").is_empty());
    assert!(run.events("fault").iter().all(|it| it["kind"] == "mismatch"), "{}", run.stderr);
    assert_eq!(
        run.events("rank_started").len(),
        run.summary["micro_batches"].as_array().unwrap().len()
    );
}

#[test]
#[ignore = "slow tier"]
fn a_wrong_kernel_ends_the_run_before_its_first_step() {
    for (wrong, operation) in [
        ("matmul", "matmul of [1, 28, 32] by [1, 32, 24]"),
        ("conv", "conv2d of [28, 1, 8, 8], kernel [3, 3]"),
        ("conv-input-gradient", "conv2d input gradient of [28, 4, 4, 4]"),
        ("conv-weight-gradient", "conv2d weight gradient of [28, 4, 4, 4]"),
        ("chain", "in a trial of "),
        ("max_pool_gradient", "max_pool2d backward of [28, 8, 4, 4]"),
        ("softmax_by_thread", "log_softmax of [28, 10, 1]"),
        ("descend", "adamw"),
        ("move_buffers", "adamw"),
    ] {
        assert_refused(small_cnn().with("STANDIN_WRONG", wrong).run(""), &[operation]);
    }
}

#[test]
#[ignore = "slow tier"]
fn a_matmul_with_too_little_precision_is_found_on_any_rank_every_time() {
    let project = small_cnn().with("STANDIN_ROUNDS_TO_TF32", "1");
    assert_refused(project.run(""), &["in f32 through cuBLAS"]);
    let run = project.run("--ranks 3 --overwrite").exited(3).saying(&["in f32 through cuBLAS"]);
    assert!(run.events("step").is_empty());
    project.train("train.precision=tf32");
}

#[test]
#[ignore = "slow tier"]
fn a_library_is_checked_at_the_plans_own_shape() {
    let project = Project::digits().on_standins().with("STANDIN_WRONG", "matmul");
    let project = project.with("STANDIN_WRONG_FROM", "100000");
    project.train("train.max_steps=1");
    let run = project.run("--overwrite train.max_steps=1 model.hidden=[4001]");
    assert_refused(run, &["matmul of [1, 32, 64] by [1, 64, 4001]"]);
}

#[test]
#[ignore = "slow tier"]
fn attention_is_checked_forward_and_backward() {
    let shapes = "of queries [2, 2, 8, 4], keys [2, 2, 8, 4], causal";
    for (wrong, operation) in
        [("attention_weights", "attention"), ("attention_slopes", "attention backward")]
    {
        let project = Project::new("bench/gpu_kit/small/gpt2.toml").on_standins();
        let run = project.with("STANDIN_WRONG", wrong).run("");
        assert_refused(run, &[&format!("{operation} {shapes}"), "in bf16 through cuBLAS"]);
    }
    let project = Project::new("bench/gpu_kit/small/gpt2.toml").on_standins();
    project.train("model.width=16 train.max_steps=1");
    assert!(project.counted("attentions") > 0 && project.counted("epilogues") > 0);
    let run = project.with("STANDIN_WRONG", "attention").run("--overwrite model.width=16");
    assert_refused(run, &["attention of queries [2, 2, 8, 8]", "in bf16 through cuDNN"]);
}

#[test]
#[ignore = "slow tier"]
fn evaluation_is_checked_as_well() {
    let project = small_cnn().with("STANDIN_WRONG", "pool");
    project.train("--device cpu");
    let answer = project.ask("eval out --device cuda").exited(3);
    assert!(answer.stderr.contains("the GPU gets max_pool2d of [28, "), "{}", answer.stderr);
}

#[test]
#[ignore = "slow tier"]
fn a_check_is_cached_per_gpu_precision_and_set_of_libraries() {
    let project = new_gpu(small_cnn());
    let (first, once) = (project.train(""), project.counted("products"));
    let (second, again) = (project.train(""), project.counted("products") - once);
    assert!(first.stdout.contains(CHECKED) && !second.stdout.contains(CHECKED));
    assert!(again < once, "{again} matmuls after {once}");
    assert_eq!(second.result(), first.result());

    assert!(project.train("train.precision=bf16").stdout.contains(CHECKED));
    let run = project.train("--ranks 2");
    assert!(run.stdout.contains(&format!("rank 1: {CHECKED}")), "{}", run.stdout);
    let project = project.with("STANDIN_CUDNN_VERSION", "91900");
    assert!(project.train("").stdout.contains(CHECKED));
    assert!(project.with("STANDIN_DRIVER_VERSION", "13050").train("").stdout.contains(CHECKED));
}
