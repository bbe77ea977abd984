//! An untrained copy of a trained module may be meant to follow it or to stay fixed, and the config
//! must say which.

use serde_json::Value as Json;
use trainer_sdk::prelude::*;

use crate::file::{Capture, UntrainedCopy};

/// BYOL's and DINO's.
const USUAL_DECAY: f64 = 0.996;

/// `averages` is `model.moving_averages`, which the host has checked.
pub fn check(capture: &Capture, averages: &[Json], fixed: &[String]) -> Result<()> {
    for module in fixed {
        ensure!(
            capture.variables.iter().any(|it| is_within(&it.name, module)),
            key = "fixed_copies",
            "the model has no `{module}`"
        );
    }
    let moving = averages.iter().filter_map(|it| it["copy"].as_str());
    let settled: Vec<&str> = moving.chain(fixed.iter().map(String::as_str)).collect();
    let left: Vec<(String, String)> =
        capture.copies.iter().flat_map(|it| unsettled(it, &settled)).collect();
    let Some((first, original)) = left.first() else { return Ok(()) };

    let entries = left.iter().map(|(copy, of)| {
        let (copy, of) = (Json::from(copy.as_str()), Json::from(of.as_str()));
        format!("{{ of = {of}, copy = {copy}, decay = {USUAL_DECAY} }}")
    });
    let entries = Vec::from_iter(entries).join(", ");
    let to_move = if averages.is_empty() {
        format!("write under [model]: moving_averages = [{entries}]")
    } else {
        format!("add to `moving_averages`: {entries}")
    };
    let to_fix: Json = fixed.iter().chain(left.iter().map(|it| &it.0)).cloned().collect();
    bail!(
        "`{first}` is an untrained copy of `{original}`, and nothing would move it. For a moving \
         average, such as a target network, {to_move}. For a fixed teacher or reference, write \
         under [model]: fixed_copies = {to_fix}"
    )
}

/// The copy with its original, or single parameters if the config names the others.
fn unsettled(found: &UntrainedCopy, settled: &[&str]) -> Vec<(String, String)> {
    let UntrainedCopy { copy, of, parameters } = found;
    let mut left = Vec::new();
    for parameter in parameters {
        let name = format!("{copy}.{parameter}");
        if !settled.iter().any(|module| is_within(&name, module)) {
            left.push((name, format!("{of}.{parameter}")));
        }
    }
    if left.len() == parameters.len() { vec![(copy.clone(), of.clone())] } else { left }
}

fn is_within(name: &str, module: &str) -> bool {
    let rest = name.strip_prefix(module.trim_end_matches('.'));
    rest.is_some_and(|it| it.is_empty() || it.starts_with('.'))
}
