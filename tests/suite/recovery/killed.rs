//! A rank that dies is named and replaced, whenever it dies.

use super::*;

#[test]
fn any_rank_killed_in_training_is_replaced() {
    for (strike, ranks, rank, signal) in [
        ("1 8 kill", 2, 1, "SIGKILL"),
        ("0 8 abort", 3, 0, "SIGABRT"),
        ("0 8 kill", 1, 0, "SIGKILL"),
    ] {
        let faults = survive(&[strike], 1, &format!("--ranks {ranks}"));
        assert_fault(&faults[0], "rank_exit", rank, &[signal, "The rank is replaced."]);
        assert!(faults[0]["step"].is_u64(), "{}", faults[0]);
    }
}

#[test]
#[ignore = "slow tier"]
fn the_survivor_of_a_large_model_takes_a_step_before_and_while_the_replacement_is_filled() {
    let (project, large) = (with_rank_faults(ENDLESS, &["1 8 kill"]), "model.hidden=[2400,2400]");
    let running = project.start(&format!("{large} --ranks 2"));
    project.await_recovery(1);
    let stopped = project.stop_and_compare(running, large);
    // Of every step but these two, and any more that it took to start, rank 1 has three micro-batches.
    assert!(stopped.summary["micro_batches"][1].as_u64() <= Some(3 * (stopped.steps() - 2)));
    let events = stopped.events;
    let names = events.iter().filter_map(|event| event["event"].as_str());
    let names = names.skip_while(|&name| name != "fault");
    let order = names.filter(|name| ["recovered", "rank_joined", "rolled_back"].contains(name));
    assert_eq!(Vec::from_iter(order), ["recovered", "rank_joined"]);
}

#[test]
fn all_ranks_killed_at_once_are_replaced() {
    survive(&["0 11 kill", "1 11 kill", "2 11 kill"], 3, "--ranks 3 checkpoint.every_steps=1000");
}

#[test]
fn a_rank_killed_while_starting_is_restarted() {
    let faults = survive(&["1 0 kill", "1 1 kill"], 2, "--ranks 2");
    faults.iter().for_each(|it| assert_fault(it, "rank_exit", 1, &["The rank is restarted."]));
    survive(&["0 2 kill"], 1, "--ranks 2");
}

#[test]
fn a_rank_killed_during_the_recovery_of_another_is_replaced() {
    // The donor, as it halts, hands its state over and joins; then the replacement.
    for second in ["0 9 kill", "0 10 kill", "0 11 kill", "1 1 kill", "1 2 kill"] {
        survive(&["1 8 kill", second], 2, "--ranks 2");
    }
}

#[test]
fn a_rank_killed_in_evaluation_or_scoring_is_replaced() {
    let calm = Project::new(WORKSHOP).train("");
    for (strike, order) in
        [("1 18 kill", ["fault", "eval", "scored"]), ("0 28 kill", ["eval", "fault", "scored"])]
    {
        let run = with_rank_faults(WORKSHOP, &[strike]).train("--ranks 3");
        let names = run.events.iter().filter_map(|event| event["event"].as_str());
        assert_eq!(names.filter(|name| order.contains(name)).take(3).collect::<Vec<_>>(), order);
        assert!(run.events("fault")[0]["step"].is_null());
        run.assert_same_bits(&calm);
    }
}

#[test]
fn the_report_has_the_signal_the_memory_and_the_current_sample() {
    for table in ["data.train", "data.eval"] {
        let project = with_breakable_files(ENDLESS);
        let words = project.probe(table, 105);
        project.break_files("extra/probe hold");
        let running = project.start(&format!("--ranks 2 loader.threads=2 limits.io=1h {words}"));
        project.await_firing();
        project.await_events("rank_joined", 2);
        send(project.process(1), Signal::KILL);
        let fault = project.await_events("fault", 1).remove(0);
        project.restore_files();
        project.await_recovery(1);
        let stopped = project.stop_and_compare(running, &words);

        let parts = ["SIGKILL", "memory: ", " MiB", "loader 0: ", "loader 1: ", "item-105"];
        assert_fault(&fault, "rank_exit", 1, &parts);
        assert_has(stopped.stderr, &parts);
    }
}

#[test]
fn a_killed_supervisor_leaves_nothing_and_the_same_command_resumes() {
    let (project, words) = (Project::new(ENDLESS), "--ranks 3 checkpoint.every=100ms");
    let running = project.start(words);
    project.await_events("checkpoint", 1);
    // A frozen rank cannot notice that its socket has closed.
    send(project.process(1), Signal::STOP);
    send(running.supervisor(), Signal::KILL);
    // `end` waits for each rank to go.
    assert_eq!(running.end().status, None);

    let running = project.start(words);
    project.await_events("resumed", 1);
    project.await_more_steps();
    let (resumed, calm) = project.finish_beside_calm(&stop(running), "--ranks 2");
    resumed.assert_same_weights(&calm);
}

#[test]
#[ignore = "slow tier"]
fn a_large_state_lies_on_disk_where_it_can_and_restores_a_rank() {
    let words = "model.hidden=[1200000] train.batch=14 train.micro_batch=2";
    for (folder, is_on_disk) in [(env!("CARGO_TARGET_TMPDIR"), true), ("absent", false)] {
        let project = with_rank_faults(ENDLESS, &["1 8 kill"]).with("TMPDIR", folder);
        let running = project.start(&format!("--ranks 2 {words}"));
        project.await_recovery(1);
        let open = std::fs::read_dir(format!("/proc/{}/fd", running.supervisor())).unwrap();
        let mut names = open.filter_map(|it| it.ok()?.path().read_link().ok());
        let is_in_memory = names.any(|it| it.to_string_lossy().contains("memfd:trainer-state"));
        assert_eq!(is_in_memory, !is_on_disk);
        let stopped = project.stop_and_compare(running, words);
        assert!(project.has_fired(0) && stopped.events("fault").len() == 1, "{}", stopped.stderr);
    }
}
