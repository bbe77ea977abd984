//! Who gets in, and what is said of those who do not.

use super::*;
use crate::support::test_plugin;

#[test]
#[ignore = "slow tier"]
fn a_startup_timeout_lists_arrived_and_missing_machines_and_the_address() {
    let job = Job::new(ENDLESS);
    let (second, address) = (job.start(1, ""), format!("{}:{PORT}", job.host));
    wait_for("a first call", || {
        job.machines[1].read("stdout").contains("waiting for the coordinator").then_some(())
    });
    let node_states =
        ["within 5s (limits.startup)", "machine 1 (", "Missing: machine 2.", &address];
    let failed = job.start(0, "limits.startup=5s").end().exited(3).saying(&node_states);
    assert!(failed.events("step").is_empty());
    second.end().exited(3).saying(&node_states);

    let alone = job.start(1, "limits.startup=1s").end().exited(3);
    alone
        .saying(&[&format!("the coordinator at {address} has not answered"), "Connection refused"]);
}

#[test]
fn min_nodes_starts_without_late_machines_and_a_finished_run_exits_on_all() {
    let job = Job::new(ENDLESS).with("train.max_steps=10");
    let second = job.start(1, "");
    wait_for("a first call", || {
        job.machines[1].read("stdout").contains("waiting for").then_some(())
    });
    let run = job.start(0, "limits.startup=5s --min-nodes 2").end().exited(0);
    second.end().exited(0);
    assert_has(&run.stderr, &["starts with the machines that it has", "Missing: machine 2"]);

    let [again, ..] = [0, 1, 2].map(|node| job.start(node, "")).map(|it| it.end().exited(0));
    assert_has(&again.stdout, &["finished already"]);
}

#[test]
fn a_machine_that_differs_is_refused_with_the_difference() {
    let mut job = Job::new("examples/digits.toml").with("loss.plugin=focal");
    job.machines[1].environment.push(("TRAINER_SECRET", "the secret of another job".into()));
    job.machines[2].preload("other_rounding");
    let program = [fs::read(&job.first().program).unwrap(), vec![0]].concat();
    let other = Project::digits();
    other.write("trainer", program);
    let (first, fourth) = (job.start(0, ""), &job.machines[3]);
    let refused =
        |node, words, why: &[&str]| _ = job.start(node, words).end().exited(2).saying(why);

    refused(1, "", &["has a different secret"]);
    refused(2, "", &["the CPU's arithmetic is"]);
    refused(3, "optimizer.lr=0.5", &["optimizer.lr is 0.5, and on the coordinator 0.01"]);
    fourth.write("plugins/focal.wasm", test_plugin("flawed"));
    refused(3, "", &["loss.sha256 is"]);
    fs::remove_file(fourth.path("plugins/focal.wasm")).unwrap();
    fourth.edit("digits/eval.csv", "\n0,0,", "\n0,1,");
    refused(3, "", &["data.eval is 359 samples (index "]);

    // Through a shell, since a file that this process has just written may still be open in a child.
    let script = format!(
        "cp {0} {0}.2 && chmod +x {0}.2 && exec {0}.2 \"$@\"",
        other.path("trainer").display()
    );
    let place = format!("--nodes 3 --node-rank 3 --coordinator {}:{PORT} {}", job.host, job.words);
    fourth
        .start_under(&["sh", "-c", &script], &place)
        .end()
        .exited(2)
        .saying(&["the binary is 0."]);

    let stopped = stop(first);
    let faults = stopped.events("fault");
    assert!(faults.len() == 5 && faults.iter().all(|it| it["kind"] == "mismatch"), "{faults:?}");
    assert!(stopped.events("node_joined").is_empty());
}

#[test]
#[ignore = "slow tier"]
fn a_machine_with_other_gpu_libraries_is_refused() {
    let mut job = Job::new(ENDLESS).on_standins();
    job.machines[1].environment.push(("STANDIN_CUDNN_VERSION", "91002".into()));
    job.machines[2].environment.push(("STANDIN_NCCL_VERSION", "22809".into()));
    let first = job.start(0, "");
    for (node, why) in [(1, "cuDNN is 9.10.2"), (2, "NCCL is 2.28.9")] {
        let why = format!("the version of {why}, and on the coordinator");
        job.start(node, "").end().exited(2).saying(&[&why]);
    }
    stop(first);
}

#[test]
fn files_that_are_read_in_place_are_compared_and_named() {
    let job = Job::new(ENDLESS).with(
        "data.train={plugin='tokens',path='ids',dtype='uint8',context=4,vocabulary=9} \
        data.eval={plugin='tokens',path='ids',dtype='uint8',context=4,vocabulary=9}",
    );
    job.first().write("ids", [1; 200]);
    job.machines[1].write("ids", [2; 200]);
    let first = job.start(0, "");
    job.start(1, "").end().exited(2).saying(&["ids, which data.train reads, differs"]);
    stop(first);

    let job = Job::new(ENDLESS).with("sampler={plugin='weighted',path='weights.txt'}");
    job.first().write("weights.txt", "1\n2\n".repeat(140));
    job.machines[1].write("weights.txt", "2\n1\n".repeat(140));
    let first = job.start(0, "");
    job.start(1, "").end().exited(2).saying(&["weights.txt, which sampler reads, differs"]);
    stop(first);
}

#[test]
fn a_file_that_differs_after_joining_ends_the_run_once_both_copies_are_read() {
    let words = "data.train.path=extra data.train.peek=probe data.train.at=100 data.train.span=28";
    let job = Job::new(ENDLESS).with(words);
    let [first, second] = [0, 1].map(|node| {
        job.machines[node].write("extra/probe", "alike");
        job.start(node, "")
    });
    wait_for("the second machine", || {
        job.machines[1].read("stdout").contains("has joined").then_some(())
    });
    job.machines[1].write("extra/probe", "other");
    job.machines[2].write("extra/probe", "alike");
    let third = job.start(2, "");
    first
        .end()
        .exited(3)
        .saying(&["extra/probe, which data.train reads, differs from what another rank read"]);
    [second, third].into_iter().for_each(|it| _ = it.end().exited(3));
}

#[test]
fn a_sample_that_is_not_finite_is_found_on_any_machine() {
    let words =
        "data.train.does=spoil data.train.at=26 sampler.plugin=sequential train.max_steps=12";
    let job = Job::new(ENDLESS).with(words);
    let [run, ..] = [0, 1, 2].map(|node| job.start(node, "")).map(|it| it.end().exited(0));
    assert_eq!(run.summary["skipped_samples"], serde_json::json!(["item-26"]));
    assert_eq!(run.result(), job.first().train(words).result());
}

#[test]
fn a_machine_with_the_same_node_rank_replaces_the_first() {
    let job = Job::new(ENDLESS);
    let [first, second, third] = job.begin();
    let place = format!("--nodes 3 --node-rank 2 --coordinator {}:{PORT} --ranks 2", job.host);
    let fourth = job.machines[3].start(&place);
    third.end().exited(3).saying(&["has joined as machine 2"]);
    job.await_ranks(7);
    job.stop_and_compare(first, [second, fourth], 1);
}

#[test]
fn flags_and_variables_that_make_no_job_are_refused() {
    let secret = ("TRAINER_SECRET", SECRET);
    let two = "--nodes 2 --node-rank 1 --coordinator localhost:1";
    for (variables, words, says) in [
        (&[][..], two, "needs a secret"),
        (&[("TRAINER_SECRET", "short")], two, "fewer than 16 bytes"),
        (&[], &format!("{two} --secret-file absent"), "--secret-file absent: no such file"),
        (&[secret], "--nodes 2", "--node-rank"),
        (&[secret], "--nodes 2 --node-rank 1", "--coordinator"),
        (&[secret], "--nodes 2 --node-rank 1 --coordinator node1", "HOST:PORT"),
        (&[secret], &format!("{two} --min-nodes 3"), "the job starts with 2"),
        (&[secret], &format!("{two} data.train.rescan=true"), "data.train.rescan"),
        (
            &[
                secret,
                ("WORLD_SIZE", "16"),
                ("RANK", "1"),
                ("PET_NNODES", "2"),
                ("PET_NODE_RANK", "1"),
            ],
            "--min-nodes 3",
            "starts with 2",
        ),
        (&[secret, ("WORLD_SIZE", "two"), ("RANK", "0")], "", "WORLD_SIZE: \"two\""),
    ] {
        let mut project = Project::new(ENDLESS);
        project.environment.extend(variables.iter().map(|&(name, value)| (name, value.into())));
        project.run(words).exited(2).saying(&[says]);
    }
}

#[test]
fn a_launchers_variables_say_where_the_coordinator_is() {
    let slurm = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_STEP_TASKS_PER_NODE=9(x2),2 SLURM_NODEID=2 SLURM_LOCALID=1";
    let mpi = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1";
    for (variables, address) in [
        // As Kubeflow's two operators set them.
        ("WORLD_SIZE=2 RANK=1 MASTER_ADDR=127.9.0.1 MASTER_PORT=23456", "127.9.0.1:23457"),
        (
            "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=127.9.0.2 PET_MASTER_PORT=29500",
            "127.9.0.2:29501",
        ),
        (
            "JOB_COMPLETION_INDEX=1 TRAINER_NODES=2 TRAINER_COORDINATOR=127.9.0.3:21001",
            "127.9.0.3:21001",
        ),
        (&format!("{slurm} SLURM_STEP_NODELIST=127.9.[4-5].[7,9],127.9.0.1"), "127.9.4.7:2"),
        (
            &format!(
                "{slurm} PMI_SIZE=4 PMI_RANK=3 SLURM_STEP_NODELIST=127.9.0.7 SLURM_JOB_NODELIST=127.9.0.8"
            ),
            "127.9.0.7:2",
        ),
        // The step is that of mpirun's helpers, which leaves out the first host.
        (
            &format!("{slurm} {mpi} SLURM_STEP_NODELIST=127.9.0.7 SLURM_JOB_NODELIST=127.9.0.8"),
            "127.9.0.8:2",
        ),
        (&format!("{slurm} SLURM_STEP_NODELIST=127.9.0.5,127.9.[4-5].1"), "127.9.0.5:2"),
    ] {
        let mut project = Project::new(ENDLESS);
        project.environment.push(("TRAINER_SECRET", SECRET.into()));
        let wrapper: Vec<_> = ["env"].into_iter().chain(variables.split(' ')).collect();
        let ended = project.start_under(&wrapper, "limits.startup=100ms").end();
        ended.exited(3).saying(&[&format!("the coordinator at {address}")]);
    }
}
