//! Faults from outside the plugins, and stops: the run ends with the weights of a fault-free one.
//!
//! A fault lands where a shim puts it, or in a run that does not end until the test stops it.

mod checkpoints;
mod clusters;
mod damage;
mod disk;
mod divergence;
mod examples;
mod frozen;
mod giving_up;
mod gpu;
mod growing;
mod identity;
mod killed;
mod machines;
mod replaced_files;
mod resuming;
mod sharded;
mod stopping;
mod stuck;

use std::collections::BTreeMap;
use std::fs;

use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::support::{Ended, Project, Running, assert_has, send, stop, wait_for};

const ENDLESS: &str = "tests/configs/endless.toml";
const WORKSHOP: &str = "tests/configs/workshop.toml";

/// `strikes` are the lines that `tests/shims/strike_ranks.c` describes.
fn with_rank_faults(config: &str, strikes: &[&str]) -> Project {
    let mut project = Project::new(config);
    project.preload("strike_ranks");
    project.write("strikes", strikes.join("\n"));
    project
}

fn with_breakable_files(config: &str) -> Project {
    let mut project = Project::new(config);
    project.preload("break_files");
    project
}

impl Project {
    /// `rule` is what `tests/shims/break_files.c` describes.
    fn break_files(&self, rule: &str) {
        _ = fs::remove_dir(self.path("fired-0"));
        self.write("broken", rule);
    }

    #[track_caller]
    fn restore_files(&self) {
        assert!(self.has_fired(0));
        fs::remove_file(self.path("broken")).unwrap();
    }

    /// Settings that make a dataset read `extra/probe` for the sample `at`.
    fn probe(&self, table: &str, at: u64) -> String {
        self.write("extra/probe", "the probe");
        format!("sampler.plugin=sequential {table}.path=extra {table}.peek=probe {table}.at={at}")
    }

    fn has_fired(&self, strike: usize) -> bool {
        self.path(&format!("fired-{strike}")).exists()
    }

    fn await_firing(&self) {
        wait_for("the fault to fire", || self.has_fired(0).then_some(()));
    }

    /// The events of one name so far. Only these are parsed, as there may be very many steps.
    fn logged(&self, name: &str) -> Vec<Value> {
        let (log, key) = (self.read("out/events.jsonl"), format!(r#""event":"{name}""#));
        let lines = log.lines().filter(|line| line.contains(&key));
        lines.filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    fn await_events(&self, name: &str, count: usize) -> Vec<Value> {
        wait_for(&format!("{count} of {name}"), || {
            Some(self.logged(name)).filter(|events| events.len() >= count)
        })
    }

    fn await_more_steps(&self) {
        self.await_events("step", self.logged("step").len() + 20);
    }

    /// The rank's latest process.
    fn process(&self, rank: usize) -> Pid {
        let started = self.logged("rank_started").into_iter().rfind(|it| it["rank"] == rank);
        Pid::from_raw(started.unwrap()["pid"].as_i64().unwrap() as i32).unwrap()
    }

    /// Waits for that many faults, and then until the latest process of every rank is at work.
    fn await_recovery(&self, faults: usize) {
        self.await_events("fault", faults);
        wait_for("every rank to join", || {
            let mut has_joined = BTreeMap::new();
            let log = self.read("out/events.jsonl");
            let lines = log.lines().filter(|line| line.contains(r#""rank":"#));
            for event in lines.filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
                let is_in = event["event"] == "rank_joined" || event["kind"] == "divergence";
                if event["event"] != "warning" && event["rank"].is_u64() {
                    has_joined.insert(event["rank"].as_u64(), is_in);
                }
            }
            has_joined.values().all(|&it| it).then_some(())
        });
        self.await_more_steps();
    }

    /// Runs until the supervisor dies in the middle of saving that step.
    fn die_saving(&self, step: u64, words: &str) -> Ended {
        self.break_files(&format!("step-{step:08}.partial/optimizer kill-once"));
        let killed = self.run(words);
        assert!(killed.status.is_none() && self.has_fired(0), "{}", killed.stderr);
        killed
    }

    /// Resumes a stopped run for a few steps. Gives it, and a fault-free one of that length.
    fn finish_beside_calm(&self, stopped: &Ended, words: &str) -> (Ended, Ended) {
        let length = stopped.steps() + 5;
        let words = format!("{words} train.max_steps={length}");
        let resumed = self.run(&words).exited(0);
        let calm = self.train(&words);
        (resumed, calm)
    }

    /// Stops an endless run, and expects it to resume to the bits of a fault-free one. `words` are
    /// those of its settings that change the result.
    #[track_caller]
    fn stop_and_compare(&self, running: Running, words: &str) -> Ended {
        let stopped = stop(running);
        stopped.assert_every_rank_computed();
        let (resumed, calm) = self.finish_beside_calm(&stopped, words);
        assert_eq!(resumed.resumed_at(), Some(stopped.steps()));
        resumed.assert_same_bits(&calm);
        stopped
    }

    fn checkpoints(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("out/checkpoints")).unwrap();
        let mut names: Vec<_> =
            entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

fn checkpoint(step: u64) -> String {
    format!("out/checkpoints/step-{step:08}")
}

/// Runs until `strikes` have caused `faults` faults and the run has recovered, and returns the
/// faults.
#[track_caller]
fn survive(strikes: &[&str], faults: usize, words: &str) -> Vec<Value> {
    survive_in(with_rank_faults(ENDLESS, strikes), faults, words)
}

#[track_caller]
fn survive_in(project: Project, faults: usize, words: &str) -> Vec<Value> {
    let strikes = project.read("strikes");
    let running = project.start(words);
    project.await_recovery(faults);
    let stopped = project.stop_and_compare(running, "");
    assert!((0..strikes.lines().count()).all(|strike| project.has_fired(strike)), "{strikes:?}");
    assert!(!stopped.events("recovered").is_empty(), "{strikes:?}");
    assert_eq!(stopped.events("fault").len(), faults, "{strikes:?}: {}", stopped.stderr);
    stopped.events("fault").into_iter().cloned().collect()
}

#[track_caller]
fn assert_fault(fault: &Value, kind: &str, rank: usize, parts: &[&str]) {
    assert!(fault["kind"] == kind && fault["rank"] == rank, "{fault}");
    assert_has(fault, parts);
}

impl Ended {
    fn steps(&self) -> u64 {
        self.summary["steps"].as_u64().unwrap()
    }

    fn resumed_at(&self) -> Option<u64> {
        self.events("resumed").last()?["step"].as_u64()
    }

    /// Enough where a killed supervisor may have taken the last events with it.
    #[track_caller]
    fn assert_same_weights(&self, calm: &Self) {
        assert!(calm.events("fault").is_empty() && calm.resumed_at().is_none());
        assert!(calm.events("step").iter().all(|step| step["gradient_norm"].as_f64() > Some(0.0)));
        assert_eq!(self.result()["hash"], calm.result()["hash"], "{}", self.stderr);
        assert_eq!(self.summary["eval"], calm.summary["eval"]);
    }

    /// Also compares each step. One may be logged again, and then the last counts.
    #[track_caller]
    fn assert_same_bits(&self, calm: &Self) {
        self.assert_same_weights(calm);
        let [ours, theirs] = [self, calm].map(|run| {
            // A run may be stopped before it is back where it was rolled back from.
            let steps = run
                .events("step")
                .into_iter()
                .filter(|it| it["step"].as_u64() <= Some(run.steps()));
            steps.map(|it| (it["step"].as_u64(), [&it["loss"], &it["lr"]])).collect()
        });
        let (ours, theirs): (BTreeMap<_, _>, BTreeMap<_, _>) = (ours, theirs);
        assert_eq!(ours.len(), theirs.len());
        assert_eq!(ours.iter().zip(&theirs).find(|(ours, theirs)| ours != theirs), None);
    }
}
