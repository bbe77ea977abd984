//! Plugins and data that misbehave: what is reported, what is survived, and with which result.

mod arithmetic;
mod bad_samples;
mod contract;
mod memory;
mod not_finite;
mod replay;
mod retries;
mod slow_work;
mod stalled_reads;
mod status;

use std::fs;

use serde_json::Value;

use crate::support::{Answer, Ended, Project, assert_has, number};

const ENDLESS: &str = "train.epochs=1000000000";

fn restless() -> Project {
    Project::new("tests/configs/restless.toml")
}

/// Makes the plugin of `table` do as `settings` say; they are its keys, without the table's name.
fn acting(table: &str, settings: &str) -> String {
    settings.split_whitespace().map(|setting| format!(" {table}.{setting} ")).collect()
}

/// Runs afresh on two ranks, expects exit 3 with a checkpoint of the last step, and gives the run.
#[track_caller]
fn fail(project: &Project, words: &str) -> Ended {
    let run = project.run(&format!("--overwrite --ranks 2 {words}")).exited(3).saying(&[]);
    let (steps, saved) = (&run.summary["steps"], run.events("checkpoint"));
    assert!(saved.iter().any(|saved| saved["step"] == *steps), "{words}: {saved:?}");
    assert!(run.summary["status"] == "failed" && !project.path("out/model.safetensors").exists());
    run.assert_every_rank_computed();
    run
}

/// The fault that ended a run.
#[track_caller]
fn fatal(run: &Ended) -> &Value {
    run.events("fault").into_iter().find(|fault| fault["ends_run"] == true).unwrap()
}

/// The report of that fault, and whatever was written after it.
#[track_caller]
fn last_words(run: &Ended) -> &str {
    &run.stderr[run.stderr.find("error: ").unwrap()..]
}

fn each(run: &Ended, event: &str, key: &str) -> Vec<f64> {
    run.events(event).iter().map(|event| number(&event[key])).collect()
}

/// The micro-batches that a plugin with `tells` has logged: each sample's index and feature.
fn seen(run: &Ended) -> Vec<Vec<(u64, f64)>> {
    let micro_batch = |(_, list)| {
        let values: Vec<f64> = serde_json::from_str(list).unwrap();
        values.chunks(2).map(|row| (row[0] as u64, row[1])).collect()
    };
    run.stdout.lines().filter_map(|line| line.split_once(": saw ")).map(micro_batch).collect()
}

/// A variable of the final weights.
fn variable(project: &Project, name: &str) -> Vec<f64> {
    let bytes = fs::read(project.path("out/model.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let tensor = file.tensor(name).unwrap();
    tensor.data().as_chunks().0.iter().map(|&it| f32::from_le_bytes(it).into()).collect()
}

/// Runs the command that a fault's report offers.
#[track_caller]
fn reproduce(project: &Project, fault: &Value) -> Answer {
    let mut notes = fault["notes"].as_array().unwrap().iter().filter_map(Value::as_str);
    let command = notes.find_map(|note| note.strip_prefix("Reproduce: trainer "));
    project.ask(command.unwrap_or_else(|| panic!("no command in {fault}")))
}
