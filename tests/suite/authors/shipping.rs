//! A plugin leaves its author's machine, and uses the crates that any program does.

use std::fs;

use super::{
    assert_conforms, assert_learns, path_for, run_tool, scaffold, take_cargos_folder,
    with_compilers,
};
use crate::support::{Project, assert_has, repository, test_plugin};

const FILE: &str = "plugins/mine.wasm";

/// A scaffold with that file of tests/guests, and one more dependency.
fn rust_project(kind: &str, guest: &str, dependency: &str) -> Project {
    let mut project = scaffold(kind, "mine", "rust");
    project.write("src/lib.rs", fs::read(repository().join("tests/guests").join(guest)).unwrap());
    project.edit("Cargo.toml", "[dependencies]\n", &format!("[dependencies]\n{dependency}\n"));
    project.environment.push(("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0".into()));
    project
}

/// Builds a project and a fresh clone of it, to the same bytes. Gives the clone.
fn cloned_and_built(project: &Project) -> Project {
    let mut clone = with_compilers();
    clone.environment.clone_from(&project.environment);
    project.ask("plugin build").exited(0);
    for words in ["init", "add .", "-c user.name=a -c user.email=a commit --no-gpg-sign -m a"] {
        run_tool(project, &format!("git {words}"));
    }
    run_tool(&clone, &format!("git clone {} .", project.path("").display()));
    assert_has(
        clone.read(".github/workflows/ci.yml"),
        &["plugin build", "plugin check --all", FILE],
    );
    if clone.path("Cargo.toml").exists() {
        assert_has(run_tool(&clone, "cargo test"), &["test result: ok. 1 passed"]);
    }
    clone.ask("plugin build").exited(0);

    let [first, second] = [project, &clone].map(|it| fs::read(it.path(FILE)).unwrap());
    assert!(first == second, "two folders give two files");
    let text = String::from_utf8_lossy(&first);
    let [home, checkout] = [std::env::home_dir().unwrap(), repository().canonicalize().unwrap()];
    for folder in [project.path("."), home, checkout] {
        let folder = format!("{}/", folder.components().as_path().display());
        assert!(!text.contains(&folder), "it holds {folder}");
    }
    assert_eq!(clone.ask(&format!("plugin inspect {FILE} --json")).json()["version"], "0.1.0");
    clone
}

#[test]
#[ignore = "slow tier"]
fn a_clone_of_a_c_project_builds_the_same_file() {
    let project = cloned_and_built(&scaffold("loss", "mine", "c"));
    let import = |name| format!("__attribute__((import_name(\"{name}\"))) void {name}(void);\n");
    let calls = "__attribute__((constructor)) static void start(void) { first(), second(); }";
    project.write("src/more.c", import("first") + &import("second") + calls);
    assert_has(
        project.ask("plugin build").exited(2).stderr,
        &["would refuse", "`first`", "`second`"],
    );
    assert_conforms(&project, FILE);
}

#[test]
#[ignore = "slow tier"]
fn a_clone_of_a_rust_project_builds_the_same_file_and_rand_follows_the_key() {
    let _taken = take_cargos_folder();
    let project = rust_project("transform", "ordinary.rs", "rand = \"0.9\"");
    project.write("Cargo.toml", project.read("Cargo.toml").replace("# trainer-", "trainer-"));
    let project = cloned_and_built(&project);

    let report = project.ask(&format!("plugin check {FILE}")).exited(0).stdout;
    assert_has(report, &["what it gives changes with its key"]);
    let words = "train.batch=28 train.micro_batch=4 train.epochs=1";
    let on_one = project.train(words).result();
    assert_eq!(project.train(&format!("{words} --ranks 3 loader.threads=2")).result(), on_one);

    stack_overflows_are_cured_as_their_messages_say(&project);
}

fn stack_overflows_are_cured_as_their_messages_say(project: &Project) {
    let call = |words| project.ask(&format!("plugin call {FILE} data.train.transforms.0.{words}"));
    let line = "stack = \"16MiB\"";
    assert_has(call("has_large_array=true").exited(3).stderr, &["stack overflow", line]);
    project.write("plugin.toml", project.read("plugin.toml") + line);
    project.ask("plugin build").exited(0);
    call("has_large_array=true").exited(0);

    assert_has(call("depth=200000").exited(3).stderr, &["stack overflow", "limits.plugin_stack"]);
    call("depth=200000 limits.plugin_stack=64MiB").exited(0);
}

#[test]
#[ignore = "slow tier"]
fn a_crate_that_holds_c_reads_its_database_in_place() {
    let _taken = take_cargos_folder();
    let rusqlite = r#"rusqlite = { version = "0.44", features = ["bundled"] }"#;
    let mut project = rust_project("dataset", "sqlite.rs", rusqlite);
    project.write("plugin.toml", project.read("plugin.toml") + "wasi = true");
    let flags = "--cfg authors_flag".into();
    project.environment.extend([("PATH", path_for("wasm32-wasip1")), ("RUSTFLAGS", flags)]);
    project.ask("plugin build").exited(0);

    project.python("calls database");
    project.write("trainer.toml", project.read("trainer.toml").replace("points.txt", "points.db"));
    assert_conforms(&project, FILE);
    let given = project.ask(&format!("plugin call {FILE} --samples 0,79")).exited(0).json();
    assert_eq!(given["dataset/input"], serde_json::json!([[0.06, -0.09], [1.36, -0.21]]));
    assert_learns(&project);
}

#[test]
fn a_run_outlives_a_rebuild_of_its_plugins() {
    let project = Project::unruly();
    let words = "data.train.does=panic data.train.at=105";
    let run = project.train(words);
    let predicted = project.ask("predict out").exited(0).stdout;
    let rebuilt = [test_plugin("unruly"), b"\0\x02\x01a".to_vec()].concat();
    project.write("plugins/unruly.wasm", &rebuilt);

    assert_eq!(
        project.ask("eval out --json").exited(0).json()["loss"],
        run.summary["eval"]["loss"]
    );
    assert_eq!(project.ask("predict out").exited(0).stdout, predicted);
    assert_has(project.ask("replay out --fault 1").exited(3).stderr, &["the sky is falling"]);

    project.run(words).exited(2).saying(&["--plugins out/plugin-copies"]);
    let again = project.ask(&format!("--plugins out/plugin-copies --out out --device cpu {words}"));
    assert_has(again.exited(0).stdout, &["finished already"]);

    project.write("out/plugin-copies/unruly.wasm", rebuilt);
    assert_has(project.ask("eval out").exited(2).stderr, &["unruly"]);
}
