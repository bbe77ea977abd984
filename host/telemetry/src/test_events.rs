//! Events for the tests.

use serde_json::{Value, json};

use crate::event::Record;

/// It is stamped 0, unless it has a time.
pub fn event(mut value: Value) -> Record {
    value.as_object_mut().unwrap().entry("time").or_insert(0.into());
    serde_json::from_value(value).unwrap()
}

/// Ten come in a second, with 32 samples each.
pub fn step(step: u64, loss: f64) -> Record {
    let time = step as f64 / 10.0;
    event(json!({"time": time, "event": "step", "step": step, "samples": 32, "loss": loss}))
}

/// One of each kind, with `text` wherever a user or a plugin chooses the words.
pub fn run_with(text: &str) -> Vec<Record> {
    lines_with(text).into_iter().map(event).collect()
}

fn lines_with(text: &str) -> Vec<Value> {
    let rank = json!({"rank": 0, "loading": 1, "compute": 2, "waiting": 1, "memory": 5 << 20});
    let events = [
        json!({"event": "started", "step": 0, "parameters": 1234, "ranks": 1,
            "device": text, "memory_planned": 1 << 20, "hyperparameters": {text: text}}),
        json!({"event": "node_joined", "node": 1, "host": text, "ranks": [1]}),
        json!({"event": "step", "step": 1, "epoch": 1, "loss": 2.5, "lr": 0.5, "group_lr": [0.25],
            "samples": 8, "gradient_norm": 3, text: 4}),
        json!({"event": "eval", "step": 1, "epoch": 1, "samples": 5, "skipped": 0, text: 0.75}),
        json!({"event": "confusion", "step": 1, "classes": [text, "cat"],
            "counts": [[3, 1], [0, 2]], "omitted": 7}),
        json!({"event": "usage", "step": 1, "ranks": [rank],
            "plugins": [{"plugin": text, "kind": text, "seconds": 2}]}),
        json!({"event": "warning", "rank": 0, "message": text}),
        json!({"event": "set_aside", "data": text, "sample": text, "index": 3}),
        json!({"event": "rolled_back", "step": 1}),
        json!({"event": "fault", "number": 1, "kind": "io", "message": text, "plugin": text,
            "plugin_kind": text, "sample": text, "backtrace": [text], "notes": [text],
            "ends_run": true}),
        json!({"event": "ended", "status": "failed", "step": 1}),
    ];
    let stamped = (1..).zip(events).map(|(time, mut value): (u64, _)| {
        value["time"] = time.into();
        value
    });
    stamped.collect()
}

/// That run many times over, each with one value, at any depth, replaced by a wrong one.
pub fn damaged_runs() -> impl Iterator<Item = Vec<Record>> {
    fn pointers(value: &Value, here: String, all: &mut Vec<String>) {
        let keys: Vec<_> = match value {
            Value::Object(map) => map.keys().cloned().collect(),
            Value::Array(list) => (0..list.len()).map(|index| index.to_string()).collect(),
            _ => Vec::new(),
        };
        for key in keys {
            pointers(value.pointer(&format!("/{key}")).unwrap(), format!("{here}/{key}"), all);
        }
        all.extend((here.matches('/').count() > 1).then_some(here));
    }
    let (run, mut all) = (json!(lines_with("name")), Vec::new());
    pointers(&run, String::new(), &mut all);
    let wrong = json!([null, true, "", -1, 0, 5e-324, 1e308, -1e308, u64::MAX, [], [[]], {}]);
    all.into_iter().flat_map(move |pointer| {
        let runs = wrong.as_array().unwrap().iter().map(|value| {
            let mut run = run.clone();
            *run.pointer_mut(&pointer).unwrap() = value.clone();
            let lines = run.as_array().unwrap().iter().map(Value::to_string);
            lines.filter_map(|line| Record::parse(line.as_bytes())).collect()
        });
        runs.collect::<Vec<_>>()
    })
}
