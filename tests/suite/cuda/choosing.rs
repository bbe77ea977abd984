//! Without what a run needs, `auto` says why it uses the CPU, and `cuda` refuses.

use crate::support::Project;

const SHORT: &str = "train.max_steps=2";

fn standins() -> Project {
    Project::digits().on_standins()
}

fn nccl(version: &str) -> Project {
    standins().with("STANDIN_NCCL_VERSION", version)
}

fn sharing(project: Project) -> Project {
    project.with("STANDIN_DEVICES", "1").with("NCCL_MULTI_RANK_GPU_ENABLE", "1")
}

#[test]
#[ignore = "slow tier"]
fn a_missing_or_unusable_driver_or_library_is_named() {
    let cases = [
        (standins().without_driver(), 1, "libcuda.so.1: file too short"),
        (standins().with("STANDIN_DEVICES", "0"), 1, "CUDA_ERROR_NO_DEVICE"),
        (standins().with("STANDIN_DEVICES", "1"), 2, "2 ranks need one GPU each"),
        (standins().with("STANDIN_DRIVER_VERSION", "11080"), 1, "12 or later is needed"),
        (standins().with("STANDIN_DRIVER_VERSION", "12040"), 1, "the driver only for 12"),
        (standins().without("libnvrtc.so.13"), 1, "libnvrtc.so.13 (or .12) is not found"),
        (standins().without("libcublas.so.13"), 1, "libcublas.so.13 (or .12) is not found"),
        (standins().without("libnccl.so.2"), 2, "libnccl.so.2 is not found"),
        (
            standins().without("libcublasLt.so.13"),
            1,
            "libcublasLt.so.13 is missing from its folder",
        ),
        (standins().without("libnvrtc-builtins.so.13.0"), 1, "BUILTIN_OPERATION_FAILURE"),
        (nccl("21803"), 2, "2.19 or later is needed"),
        (nccl("22501"), 2, "NCCL 2.25 is known to hang in ncclCommAbort"),
        (nccl("22602"), 2, "NCCL 2.26 is known to hang at random"),
        (sharing(nccl("22809")), 2, "needs NCCL 2.30, and this is 2.28.9"),
    ];
    for (project, ranks, why) in cases {
        project.run(&format!("--ranks {ranks}")).exited(2).saying(&["--device cuda", why]);
        assert!(!project.path("out").exists());

        let run = project.train(&format!("--device auto --ranks {ranks} {SHORT}"));
        let said = run.stdout + &run.stderr;
        let lines: Vec<_> = said.lines().filter(|line| line.contains(why)).collect();
        assert!(lines.len() == 1 && lines[0].starts_with("running on the CPU, since"), "{said}");
    }
}

#[test]
#[ignore = "slow tier"]
fn auto_takes_a_gpu_and_one_rank_needs_neither_nccl_nor_cudnn() {
    let project = standins().without("libnccl.so.2").without("libcudnn.so.9");
    let run = project.train(&format!("--device auto {SHORT}"));
    assert!((run.stdout + &run.stderr).contains("cuda (Stand-in GPU, without cuDNN), 1 rank"));
    assert!(project.counted("products") > 0);
}

#[test]
#[ignore = "slow tier"]
fn nccl_2_26_works_on_one_rank_and_2_27_on_two() {
    nccl("22602").train(SHORT);
    nccl("22703").train(&format!("--ranks 2 {SHORT}"));
}

#[test]
#[ignore = "slow tier"]
fn ranks_share_a_gpu_if_nccl_is_told_to_allow_it() {
    let project = sharing(nccl("23000"));
    project.train(&format!("--ranks 2 {SHORT}"));
    assert_eq!(project.counted("communicators"), 2);
}
