//! What a plugin's author does, with nothing but the binary and a compiler.

mod calls;
mod conformance;
mod fixtures;
mod guests;
mod hostile;
mod init;
mod planted;
mod reference;
mod scaffolds;
mod shipping;
mod speech;
mod standard;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use serde_json::Value;

use crate::support::{Project, repository};

/// On it, Rust has that Wasm target, and Python has componentize-py and Zig.
fn path_for(target: &str) -> PathBuf {
    let mut script = Command::new(repository().join("scripts/wasm-cargo"));
    let with_rust = script.arg("--print-path").env("TRAINER_WASM_TARGET", target).output().unwrap();
    assert!(with_rust.status.success(), "{}", String::from_utf8_lossy(&with_rust.stderr));
    let python =
        env::var_os("TRAINER_TEST_PYTHON").expect("`./x test` sets up Python for this test");
    let python = Path::new(&python).parent().unwrap().display();
    format!("{python}:{}", String::from_utf8(with_rust.stdout).unwrap().trim()).into()
}

/// An empty folder, where the compilers are found.
fn with_compilers() -> Project {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| path_for("wasm32-unknown-unknown"));
    let mut project = Project::empty();
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).join("authors");
    project.environment.extend([("PATH", PATH.clone()), ("CARGO_TARGET_DIR", target)]);
    project
}

/// Rust projects share Cargo's folder, where each would undo another's build.
fn take_cargos_folder() -> MutexGuard<'static, ()> {
    static FOLDER: Mutex<()> = Mutex::new(());
    FOLDER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A new plugin's project, named `name`, as the test's own folder.
fn scaffold(kind: &str, name: &str, language: &str) -> Project {
    let project = with_compilers();
    scaffold_in(&project, kind, name, language);
    project
}

/// Over whatever is there, but for a copy of the SDK, whose files Cargo would take for new ones.
fn scaffold_in(project: &Project, kind: &str, name: &str, language: &str) {
    project.ask(&format!("plugin new {kind} {name} --lang {language}")).exited(0);
    for entry in fs::read_dir(project.path(name)).unwrap().map(Result::unwrap) {
        let place = project.path("").join(entry.file_name());
        if entry.file_name() != "trainer_sdk" || !place.exists() {
            _ = fs::remove_dir_all(&place);
            fs::rename(entry.path(), place).unwrap();
        }
    }
    fs::remove_dir_all(project.path(name)).unwrap();
}

/// Runs another program in the folder, and gives what it said.
#[track_caller]
fn run_tool(project: &Project, words: &str) -> String {
    let mut words = words.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).current_dir(project.path("")).envs(project.environment.iter().cloned());
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{said}");
    said
}

/// Where `plugin check` puts a plugin of that kind, if it has no config.
fn usual_table(kind: &str) -> &str {
    match kind {
        "dataset" => "data.train",
        "transform" => "data.train.transforms.0",
        "metric" => "metrics.0",
        other => other,
    }
}

/// Runs `plugin check`, and gives the checks that failed. The exit status must agree with them.
#[track_caller]
fn failures(project: &Project, words: &str) -> Vec<Value> {
    let answer = project.ask(&format!("plugin check --json {words}"));
    let report = answer.json();
    let checks = report["checks"].as_array().unwrap();
    let failed: Vec<_> = checks.iter().filter(|it| it["status"] == "failed").cloned().collect();
    assert_eq!(report["passed"], failed.is_empty());
    if failed.is_empty() {
        assert!(
            checks.iter().any(|it| it["check"] == "time" && it["status"] == "passed"),
            "{report}"
        );
    }
    answer.exited(if failed.is_empty() { 0 } else { 3 });
    failed
}

#[track_caller]
pub fn assert_conforms(project: &Project, words: &str) {
    let failed = failures(project, words);
    assert!(failed.is_empty(), "{words}: {failed:#?}");
}

/// The project's own config learns its data.
#[track_caller]
fn assert_learns(project: &Project) -> Value {
    let run = project.train("--ranks 2 train.micro_batch=2");
    let losses: Vec<_> =
        run.events("step").iter().map(|step| step["loss"].as_f64().unwrap()).collect();
    assert!(losses[losses.len() - 2] < losses[0] / 3.0, "{losses:?}");
    run.result()
}

/// A BMP file, of blue, green and red bytes from the bottom row up. The width is a multiple of 4.
fn bitmap(width: u32, height: u32, pixels: Vec<u8>) -> Vec<u8> {
    let fields =
        [54 + 3 * width * height, 0, 54, 40, width, height, 24 << 16 | 1, 0, 0, 0, 0, 0, 0];
    [b"BM".to_vec(), fields.map(u32::to_le_bytes).concat(), pixels].concat()
}
