//! Every standard plugin passes the conformance suite.

use serde_json::Value;

use super::assert_conforms;
use crate::support::Project;
use crate::workloads::Example;

/// By the family of tests/reference/files that has files for them.
const ON_FILES: [(&str, &[&str]); 4] = [
    ("images", &["image-folder", "image-list", "webdataset"]),
    ("masks", &["image-masks", "iou"]),
    ("arrays", &["npy", "tokens"]),
    ("tables", &["jsonl", "parquet"]),
];

type Workload = (fn() -> Example, &'static [&'static str]);
const IN_WORKLOADS: [Workload; 7] = [
    (Example::active_learning, &["active", "idx"]),
    (Example::byol, &["byol"]),
    (Example::detect, &["coco", "detector", "map"]),
    (Example::faster_rcnn, &["faster-rcnn"]),
    (Example::gpt, &["gpt", "text"]),
    (Example::ocr, &["bucket", "crnn", "ctc", "edit-distance"]),
    (Example::video_actions, &["action-detector", "active", "frames", "hungarian", "video-map"]),
];

#[test]
#[ignore = "slow tier"]
fn file_format_plugins_conform_on_files_of_their_formats() {
    for (family, plugins) in ON_FILES {
        let project = Project::digits();
        let cases: Vec<Value> =
            serde_json::from_str(&project.python(&format!("files {family}"))).unwrap();
        let sound = cases.iter().filter(|case| case["error"].is_null());
        let configs = sound.map(|case| case["config"].as_str().unwrap());
        for plugin in plugins {
            let uses_it =
                |path: &&str| project.read(path).contains(&format!("plugin = {plugin:?}"));
            let config = configs.clone().find(uses_it).unwrap_or_else(|| panic!("{plugin}"));
            assert_conforms(&project, &format!("{plugin} --config {config} --plugins plugins"));
        }
    }
}

#[test]
#[ignore = "slow tier"]
fn workload_plugins_conform_in_their_examples() {
    for (example, plugins) in IN_WORKLOADS {
        let Example { project, words } = example();
        for plugin in plugins {
            assert_conforms(&project, &format!("{plugin} --config trainer.toml {words}"));
        }
    }
}

#[test]
#[ignore = "slow tier"]
fn all_other_plugins_conform_on_the_digits_or_synthetic_data() {
    let project = Project::digits();
    std::fs::rename(project.path("trainer.toml"), project.path("digits.toml")).unwrap();
    let prices = project.read("digits.toml").replace("\"cross-entropy\"", "\"mse\"");
    project.write("prices.toml", prices.replace("\"classification\"", "\"regression\""));
    let elsewhere = [&ON_FILES.map(|it| it.1)[..], &IN_WORKLOADS.map(|it| it.1)].concat().concat();
    // `crate::onnx` and tests/package write the files for these. `python` itself has no samples.
    let elsewhere =
        [elsewhere, vec!["bert", "llama", "onnx", "python", "tokenized", "torch"]].concat();
    let listed = project.ask("plugin list --json").exited(0).json();
    let names = listed.as_array().unwrap().iter().map(|plugin| plugin["name"].as_str().unwrap());
    assert!(names.len() > 50);
    for name in names.filter(|name| !elsewhere.contains(name)) {
        let words = match name {
            "binary-cross-entropy" => "data.train.classes=2 model.outputs=1",
            "regression" => "--config prices.toml",
            "csv" => "--config digits.toml",
            _ => "",
        };
        assert_conforms(&project, &format!("{name} {words}"));
    }
}

#[test]
fn a_standard_plugins_backtrace_has_its_function_file_and_line() {
    let words = "data.train={plugin='synthetic',shape=[3,2000,2000],length=64,classes=4} \
                 limits.plugin_memory=16MiB";
    let (project, file) = (Project::digits(), "plugins/datasets/synthetic/src/lib.rs");
    let run = project.run(words).exited(2);
    let (_, rest) = run.stderr.split_once(&format!("at get ({file}:")).expect(&run.stderr);
    let line: usize = rest.split(')').next().unwrap().parse().unwrap();
    let source = std::fs::read_to_string(crate::support::repository().join(file)).unwrap();
    let function = source.lines().take(line).filter(|line| line.contains(" fn ")).last();
    assert!(function.is_some_and(|it| it.contains("fn get(")), "line {line} is in {function:?}");
}
