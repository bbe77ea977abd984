//! Memory and logs are bounded, and what grows is named.

use std::fs;

use rustix::process::Pid;
use trainer_base::limits::{LOG_LINES, TEXT_CHARS};

use super::{ENDLESS, acting, assert_has};
use crate::support::{Project, stop, wait_for};

#[test]
fn memory_that_keeps_growing_is_reported_with_its_owner() {
    let mut project = Project::unruly();
    // The slow read paces the leak, so that it is seen long before the plugin's limit.
    project.write("granted/data.crawls", ".");
    project.preload("stall_reads");
    let pace = acting("data.train", "path=granted at=27 every=28 peek=data.crawls");
    let leak = acting("data.train.transforms.0", "does=leak at=27 every=28");
    let running = project.start(&format!("--ranks 2 {ENDLESS} {pace} {leak}"));
    wait_for("a warning", || project.read("stderr").contains("keeps growing").then_some(()));
    let run = stop(running);
    let parts = ["rank 1: its memory keeps growing", "in transform plugin \"unruly\""];
    assert_has(&run.stderr, &parts);
    assert!(!run.stderr.contains("rank 0: its memory"), "{}", run.stderr);
    assert!(!run.events("warning").is_empty() && run.events("fault").is_empty());
}

#[test]
fn a_flood_of_logs_is_cut_short() {
    let project = Project::unruly();
    let calm = project.train("--ranks 2").result();
    for table in ["data.train", "scheduler"] {
        let run =
            project.train(&format!("--ranks 2 loader.threads=1 {table}.does=chatter {table}.at=5"));
        let lines = run.stdout.lines().filter(|line| line.ends_with(": chatter")).count();
        assert!((1..=LOG_LINES).contains(&lines), "{lines} lines");
        assert_has(&run.stdout, &["longlong"]);
        assert!(run.stdout.lines().all(|line| line.len() < 2 * TEXT_CHARS));
        assert_has(&run.stderr, &["plugin \"unruly\" has logged", "the rest are dropped"]);
        assert_eq!(run.result(), calm);
    }
}

/// What a process shares with no other.
fn private_mebibytes(process: Pid) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.as_raw_pid())).unwrap();
    let figure = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    figure.trim_end_matches("kB").trim().parse::<u64>().unwrap() >> 10
}

#[test]
fn a_large_index_is_copied_for_no_thread() {
    // Five million entries take 152 MiB.
    let data = acting("data.train", "length=5000000 indexed=true");
    let [one, sixteen] = [1, 16].map(|threads| {
        let project = Project::unruly();
        let rest = "sampler={plugin='shuffle'} scheduler.rate=0 train.batch=256";
        let running = project.start(&format!("loader.threads={threads} {data} {rest}"));
        let rank = running.next_step()[0];
        let [early, late] = [20, 200].map(|step| {
            let event = format!("\"step\":{step},");
            wait_for(&event, || project.read("out/events.jsonl").contains(&event).then_some(()));
            private_mebibytes(rank)
        });
        assert!(late < early + 24, "from {early} MiB to {late} MiB, with {threads} threads");
        late
    });
    assert!(one < 76 && sixteen < one + 38, "{one} MiB with 1 thread, and {sixteen} MiB with 16");
}
