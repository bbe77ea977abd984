//! `model.weights` from files that `torch.save` wrote. The cases are in
//! tests/reference/checkpoints.py.

use std::fs;

use serde_json::Value;

use crate::weights::{configure, follow_advice, loaded, project, read, refused};

const MODEL: &str =
    "plugin = 'cnn'\nchannels = [3, 4]\nkernel = 3\nhidden = [6]\nbatch_norm = true";

#[test]
#[ignore = "slow tier"]
fn each_torch_file_loads_pytorchs_values_or_says_why_not_and_none_is_executed() {
    let mut project = project();
    project.edit("trainer.toml", "plugin = \"mlp\"\nhidden = [32, 16]", MODEL);
    let cases: Vec<Value> = serde_json::from_str(&project.python("checkpoints")).unwrap();
    assert!(cases.len() > 50);
    for case in cases {
        let file = case["file"].as_str().unwrap();
        println!("{case}");
        let key = case["key"].as_str().map(|key| format!(", key = {key:?}")).unwrap_or_default();
        let setting = format!("weights = {{ path = {file:?}{key} }}");
        if case["advised"] == true {
            configure(&project, &format!("weights = {file:?}"));
            follow_advice(&project, &refused(&project, "", &[&setting]));
        } else {
            configure(&project, &setting);
        }
        match case["error"].as_array() {
            Some(parts) => {
                let parts: Vec<_> = parts.iter().map(|part| part.as_str().unwrap()).collect();
                refused(&project, "", &parts).saying(&[file]);
            }
            None => assert!(loaded(&project, "") == read(&project, &format!("{file}.expected"))),
        }
    }
    assert!(!project.path("executed").exists());

    fs::copy(project.path("plain.pt"), project.path("plain.stalls")).unwrap();
    project.preload("stall_reads");
    let run = project.run("--overwrite model.weights=plain.stalls limits.io=1s");
    run.exited(2).saying(&["plain.stalls", "limits.io"]);
}
