//! Files as people save them give what the formats' own libraries read, or a message with the place.
//! The cases are in tests/reference/files.

use std::fs::File;
use std::os::unix::fs::FileExt;

use serde_json::Value;

use crate::support::{Project, number};

fn check(project: &Project, case: &Value) -> Result<(), String> {
    let run = project.run(&format!("--overwrite --config {}", case["config"].as_str().unwrap()));
    let said = run.stdout + &run.stderr;
    let (status, parts) =
        if case["error"].is_null() { (0, &case["log"]) } else { (2, &case["error"]) };
    let says_all =
        parts.as_array().unwrap().iter().all(|part| said.contains(part.as_str().unwrap()));
    if run.status != Some(status) || !says_all {
        return Err(format!(
            "expected status {status} and {parts}, found {:?}: {said}",
            run.status
        ));
    }
    for (name, wanted) in case["figures"].as_object().into_iter().flatten() {
        let found = &run.summary["eval"][name];
        if !found.as_f64().is_some_and(|found| (found - number(wanted)).abs() < 1e-5) {
            return Err(format!("`{name}` is {found}, not {wanted}"));
        }
    }
    let Some(fields) = case["fields"].as_object() else { return Ok(()) };

    let described: Vec<Value> =
        serde_json::from_str(&project.read("out/kept/spy/fields.json")).unwrap();
    let target = described.iter().find(|field| field["name"] == "target");
    if !case["classes"].is_null() && target.map(|it| &it["classes"]) != Some(&case["classes"]) {
        return Err(format!("the target is {target:?}"));
    }
    let seen = project.read("out/kept/spy/samples.jsonl");
    let seen: Vec<Value> = seen.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    if let Some(names) = case["alike"].as_array() {
        let [first, second] = [0, 1].map(|nth| {
            let name = names[nth].as_str().unwrap();
            seen.iter().map(|sample| &sample[name]["values"]).collect::<Vec<_>>()
        });
        if first != second || first.iter().all(|values| *values == first[0]) {
            return Err(format!("{names:?} differ, or every sample had the same draw"));
        }
    }
    for (name, rows) in fields.iter().map(|(name, rows)| (name, rows.as_array().unwrap())) {
        if seen.len() != rows.len() {
            return Err(format!("{} samples for {}", seen.len(), rows.len()));
        }
        for (nth, (found, wanted)) in seen.iter().map(|sample| &sample[name]).zip(rows).enumerate()
        {
            if found["shape"] != wanted["shape"] {
                return Err(format!(
                    "`{name}` of sample {nth} is {}, not {}",
                    found["shape"], wanted["shape"]
                ));
            }
            let [found, wanted] =
                [found, wanted].map(|it| it["values"].as_array().unwrap().iter().map(number));
            let apart = found.zip(wanted).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
            if apart > number(&case["tolerance"]) {
                return Err(format!("`{name}` of sample {nth} is {apart} away"));
            }
        }
    }
    Ok(())
}

fn check_family(family: &str) {
    let project = Project::digits();
    let cases: Vec<Value> =
        serde_json::from_str(&project.python(&format!("files {family}"))).unwrap();
    assert!(cases.len() > 20);
    let failures = cases
        .iter()
        .filter_map(|case| Some(format!("{}: {}", case["name"], check(&project, case).err()?)));
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "slow tier"]
fn image_files_load_as_their_libraries_read_them() {
    check_family("images");
}

#[test]
#[ignore = "slow tier"]
fn mask_files_load_as_their_libraries_read_them() {
    check_family("masks");
}

#[test]
#[ignore = "slow tier"]
fn arrays_and_tokens_load_as_their_libraries_read_them() {
    check_family("arrays");
}

#[test]
#[ignore = "slow tier"]
fn shards_written_from_pytorch_datasets_load_unchanged() {
    check_family("datasets");
}

#[test]
#[ignore = "slow tier"]
fn tables_load_as_their_libraries_read_them() {
    check_family("tables");
}

#[test]
#[ignore = "slow tier"]
fn transforms_follow_torchvision() {
    check_family("transforms");
}

#[test]
fn a_row_past_4_gib_is_read() {
    let (project, rows, width) = (Project::digits(), 5000, 1 << 20);
    let header = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({rows}, {width})}}");
    let start =
        [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes()].concat();
    project.write("vast.npy", &start);
    let file = File::options().write(true).open(project.path("vast.npy")).unwrap();
    file.write_all_at(&[7], start.len() as u64 + rows * width - 1).unwrap();
    project.write("last.txt", "0\n".repeat(rows as usize - 1) + "1");
    project.write(
        "trainer.toml",
        r#"model.plugin = "spy"
           loss.plugin = "spy"
           data.train = { plugin = "npy", path = "vast.npy", transforms = [{ plugin = "copy", to = "target" }] }
           sampler = { plugin = "weighted", path = "last.txt" }
           optimizer.kind = "sgd"
           train = { max_steps = 1, batch = 2 }"#,
    );
    assert_eq!(project.train("").events("step")[0]["mean_target"], 7.0);
}
