//! What happens when cuDNN does not support a convolution, or a CUDA graph cannot be captured.

use super::small_cnn;
use crate::support::assert_has;

const LOWERED: &str = "uses our own kernels and cuBLAS: cuDNN supports no deterministic engine";

#[test]
#[ignore = "slow tier"]
fn an_unsupported_convolution_falls_back_to_im2col_and_is_logged_once() {
    let project = small_cnn().with("STANDIN_CUDNN_STATUS", "3000");
    let run = project.train("--ranks 3");
    let first = "conv2d of [28, 1, 8, 8], kernel [3, 3], stride [1, 1], padding [1, 1], 4 filters";
    assert_eq!(run.stdout.matches(&format!("{first} {LOWERED}")).count(), 1, "{}", run.stdout);
    assert_eq!(project.counted("convolutions"), 0);
    assert_eq!(run.result(), small_cnn().without("libcudnn.so.9").train("").result());
    assert_has(project.ask("eval out --device cuda").exited(0).stderr, &[LOWERED]);
}

#[test]
#[ignore = "slow tier"]
fn any_other_cudnn_error_is_a_fault() {
    for (status, name) in [
        ("2000", "CUDNN_STATUS_BAD_PARAM"),
        ("3008", "CUDNN_STATUS_NOT_SUPPORTED_RUNTIME_PREREQUISITE_MISSING"),
        ("3009", "CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE"),
        ("4000", "CUDNN_STATUS_INTERNAL_ERROR"),
        ("3999", "CUDNN_UNKNOWN_STATUS"),
    ] {
        let project = small_cnn().with("STANDIN_CUDNN_STATUS", status);
        let run = project.run("").exited(3).saying(&[name, "conv2d of [28, 1, 8, 8]"]);
        assert!(run.events("step").is_empty());
    }
}

#[test]
#[ignore = "slow tier"]
fn ranks_that_get_different_cudnn_algorithms_end_the_run() {
    let project = small_cnn().with("STANDIN_CUDNN_STATUS", "3000");
    let project = project.with("STANDIN_CUDNN_STATUS_DEVICE", "1");
    let why = ["our own kernels and cuBLAS", "engine 3", "results would depend on the rank"];
    project.run("--ranks 2 train.max_steps=50").exited(3).saying(&why);
}

#[test]
#[ignore = "slow tier"]
fn a_plan_that_cannot_be_captured_is_launched_kernel_by_kernel() {
    let project = small_cnn().with("STANDIN_REFUSES_CAPTURE", "1");
    let run = project.train("--ranks 2");
    assert_has(&run.stdout, &["launching kernel by kernel", "cublasLtMatmul failed"]);
    assert!(run.events("fault").is_empty(), "{}", run.stderr);
    assert_eq!(run.result(), small_cnn().train("").result());
}
