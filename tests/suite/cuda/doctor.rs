//! The doctor finds what there is, leaves no operation out, and can fail.

use serde::Serialize;
use serde_json::json;
use trainer_core::op::{Binary, Compare, Distribution, Op, Pool, Reduce, Unary};

use crate::support::{Project, assert_has};

const CHECK: &str = "doctor --device cuda --seed 1";

fn standins() -> Project {
    Project::digits().on_standins()
}

fn verdicts<'a>(report: &'a str, verdict: &str) -> Vec<&'a str> {
    let lines = report.lines().filter_map(|line| line.trim_start().strip_prefix(verdict));
    lines.filter_map(|rest| rest.trim_start().split("  ").next()).collect()
}

fn every_operation_and_function() -> Vec<String> {
    fn each(op: &str, functions: &[impl Serialize]) -> Vec<String> {
        functions.iter().map(|it| format!("{op} {}", json!(it).as_str().unwrap())).collect()
    }
    // Serde lists the variants when it meets an unknown one.
    let message = serde_json::from_value::<Op>(json!({ "op": "?" })).unwrap_err().to_string();
    let names = message.split_once("expected one of").unwrap().1.split('`').skip(1).step_by(2);
    let functions = [
        each("unary", Unary::ALL),
        each("binary", Binary::ALL),
        each("compare", Compare::ALL),
        each("reduce", Reduce::ALL),
        each("pool2d", Pool::ALL),
        each("random", Distribution::ALL),
    ];
    names.map(str::to_owned).chain(functions.concat()).collect()
}

fn assert_all_is_well(project: &Project) {
    let report = project.ask(CHECK).exited(0).stdout;
    let (passed, others) = (
        verdicts(&report, "ok "),
        [
            "sgd",
            "adamw",
            "linear, bf16",
            "attention, causal, bf16",
            "conv2d, large, tf32",
            "linear, large, bf16",
            "copy bandwidth",
            "time of log_softmax",
            "conv2d, without cuDNN",
            "a known answer",
            "a known all-reduce",
        ],
    );
    for name in every_operation_and_function().iter().map(String::as_str).chain(others) {
        let is_it = |line: &&str| {
            line.strip_prefix(name)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', ',']))
        };
        assert!(passed.iter().any(is_it), "{name}: {report}");
    }
    for name in ["training in f32, twice", "training in bf16, against the CPU"] {
        assert!(passed.contains(&name), "{name}: {report}");
    }
    assert!(report.ends_with(" 0 failed, 0 skipped\n"), "{report}");
}

#[test]
#[ignore = "slow tier"]
fn the_doctor_checks_every_operation_and_finds_a_slightly_wrong_matmul() {
    assert_all_is_well(&standins().with("STANDIN_DEVICES", "3"));

    let sloppy = standins().with("STANDIN_ROUNDS_TO_TF32", "1").with("STANDIN_DEVICES", "1");
    let report = sloppy.without("libcudnn.so.9").ask(CHECK).exited(3).stdout;
    let failed = verdicts(&report, "FAILED");
    assert_eq!(failed[..4], ["matmul", "linear", "conv2d", "conv2d, irregular"]);
    assert_eq!(failed.last(), Some(&"training in f32"));
    assert_eq!(verdicts(&report, "skipped"), ["a known all-reduce and training on 2 ranks"]);
    assert!(verdicts(&report, "ok ").contains(&"time of linear"), "{report}");
}

#[test]
#[ignore = "slow tier"]
fn a_hang_or_a_lost_context_costs_one_check() {
    let project = standins().with("STANDIN_HANGS", "average_pool_gradient");
    project.write("faults/sticky.0", "");
    let words = format!("{CHECK} --only operations --timeout 20s");
    let report = project.ask(&words).exited(3).stdout;
    assert_eq!(
        verdicts(&report, "FAILED"),
        ["unary neg", "pool2d average", "pool3d average"],
        "{report}"
    );
    assert_has(&report, &["CUDA_ERROR_ILLEGAL_ADDRESS", "no answer within 20s", " 0 skipped"]);
    assert_eq!(verdicts(&report, "ok ").last(), Some(&"a known answer through NCCL"));
}

#[test]
#[ignore = "needs a GPU"]
fn the_doctor_passes_on_real_gpus() {
    assert_all_is_well(&Project::digits().on_real_gpus());
}

#[test]
#[ignore = "slow tier"]
fn the_doctor_lists_the_driver_libraries_and_gpus() {
    let report = standins().without("libnccl.so.2").ask("doctor").exited(0).stdout;
    assert_has(
        report,
        &["GPU 3 ", "compute capability 9.0", "libnccl.so.2 is not found", "use the GPUs"],
    );

    let project = standins().without_driver();
    assert!(project.ask("doctor").exited(0).stdout.contains("use the CPU, since"));
    assert!(project.ask(CHECK).exited(2).stderr.contains("libcuda.so.1: file too short"));
}
