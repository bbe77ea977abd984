//! Faults of GPUs and of NCCL, as the stand-ins play them, and those of ranks that use them.

use super::*;

const TIGHT: &str = "limits.stall=4s limits.silence=3s limits.io=3s";

impl Project {
    /// `fault` is one that `tests/standins/README.md` lists, with its device.
    fn inject(&self, fault: &str) {
        self.write(&format!("faults/{fault}"), "");
    }

    fn has_taken(&self, fault: &str) -> bool {
        self.path(&format!("faults/{fault}.fired")).exists()
    }
}

/// Injects once training is under way, and gives the faults that follow.
#[track_caller]
fn survive_on_gpus(ranks: usize, injected: &[&str], also: impl FnOnce(&Project)) -> Vec<Value> {
    let project = Project::new(ENDLESS).on_standins();
    // This compiles the kernels, which the tight limits leave no time for on a busy machine.
    project.train("train.max_steps=1 --ranks 2");
    let running = project.start(&format!("--overwrite --ranks {ranks} {TIGHT}"));
    project.await_more_steps();
    injected.iter().for_each(|fault| project.inject(fault));
    also(&project);
    wait_for("each fault to fire", || {
        injected.iter().all(|it| project.has_taken(it)).then_some(())
    });
    project.await_recovery(1);
    let stopped = project.stop_and_compare(running, "");
    assert!(!stopped.events("recovered").is_empty());
    stopped.events("fault").into_iter().cloned().collect()
}

#[test]
#[ignore = "slow tier"]
fn gpu_ranks_that_die_freeze_or_stall_are_replaced() {
    for (strike, words, kind) in [
        ("1 8 kill", "--ranks 2", "rank_exit"),
        ("1 8 freeze", "--ranks 3 limits.silence=3s", "rank_silent"),
        ("1 8 stick", "--ranks 3 limits.stall=10s", "rank_stall"),
    ] {
        let faults = survive_in(with_rank_faults(ENDLESS, &[strike]).on_standins(), 1, words);
        assert_fault(&faults[0], kind, 1, &["The rank is replaced."]);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn ranks_that_die_or_freeze_are_replaced_on_real_gpus() {
    for (strike, kind) in [("1 8 kill", "rank_exit"), ("1 8 freeze", "rank_silent")] {
        let faults =
            survive_in(with_rank_faults(ENDLESS, &[strike]).on_real_gpus(), 1, "--ranks 2");
        assert_fault(&faults[0], kind, 1, &["The rank is replaced."]);
    }
}

#[test]
#[ignore = "slow tier"]
fn a_sticky_error_replaces_its_rank() {
    for (ranks, rank) in [(3, 1), (1, 0)] {
        let faults = survive_on_gpus(ranks, &[&format!("sticky.{rank}")], |_| {});
        assert_eq!(faults.len(), 1, "{faults:?}");
        assert_fault(&faults[0], "device", rank, &["CUDA_ERROR_ILLEGAL_ADDRESS"]);
    }
}

#[test]
#[ignore = "slow tier"]
fn a_gpu_that_hangs_is_blamed_and_not_those_that_wait_for_it() {
    let faults = survive_on_gpus(3, &["hang.2"], |_| {});
    assert!(faults.iter().all(|fault| fault["rank"] == 2), "{faults:?}");
    assert_has(&faults[0], &["limits.stall"]);
}

#[test]
#[ignore = "slow tier"]
fn a_replacement_outlasts_a_busy_gpu_and_a_lack_of_memory() {
    let faults = survive_on_gpus(2, &["busy.1", "oom.1"], |it| send(it.process(1), Signal::KILL));
    assert_eq!(faults.len(), 2, "{faults:?}");
    assert_fault(&faults[1], "device", 1, &["out of GPU memory", "train.micro_batch"]);
}

#[test]
#[ignore = "slow tier"]
fn the_numbers_that_a_failing_peer_leaves_are_not_applied() {
    let faults = survive_on_gpus(3, &["nccl-breaks.1"], |_| {});
    assert_eq!(faults.len(), 1, "{faults:?}");
    assert_fault(&faults[0], "device", 1, &["unhandled system error", "NCCL_DEBUG"]);
}

fn kill_and_await_second_fault(project: &Project) {
    send(project.process(1), Signal::KILL);
    project.await_events("fault", 2);
}

#[test]
#[ignore = "slow tier"]
fn an_abort_that_hangs_ends_its_process() {
    let faults = survive_on_gpus(3, &["nccl-abort-hangs.0"], kill_and_await_second_fault);
    assert_fault(&faults[1], "io", 0, &["aborting the NCCL communicator", "limits.io"]);
}

#[test]
#[ignore = "slow tier"]
fn a_communicator_that_delivers_nothing_is_recreated() {
    let faults = survive_on_gpus(2, &["nccl-mute.0"], kill_and_await_second_fault);
    assert_has(&faults[1], &["rank_stall"]);
}

#[test]
#[ignore = "slow tier"]
fn a_micro_batch_that_cannot_fit_ends_the_run() {
    let project = Project::new(ENDLESS).on_standins().with("STANDIN_MEMORY", "1000000");
    let run = project.run("--ranks 2").exited(3);
    assert_has(run.stderr, &["out of GPU memory"]);
}
