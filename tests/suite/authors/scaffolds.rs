//! Every scaffold builds, passes its unit test and its checks, and trains, as it is.

use std::fs;
use std::process::Command;

use super::{
    assert_conforms, assert_learns, failures, run_tool, scaffold, scaffold_in, take_cargos_folder,
    with_compilers,
};
use crate::support::{Project, assert_has, repository};

const KINDS: [&str; 8] =
    ["dataset", "transform", "sampler", "model", "loss", "graph-loss", "metric", "scheduler"];

fn build_check_and_train(project: &Project) {
    assert_has(project.ask("plugin build").exited(0).stdout, &["Built plugins/my-plugin.wasm"]);
    assert_conforms(project, "plugins/my-plugin.wasm");
    assert_learns(project);
}

#[test]
#[ignore = "slow tier"]
fn every_rust_scaffold_builds_passes_its_checks_and_trains() {
    let (project, _taken) = (with_compilers(), take_cargos_folder());
    for kind in KINDS {
        scaffold_in(&project, kind, "my-plugin", "rust");
        assert_has(run_tool(&project, "cargo test"), &["test result: ok. "]);
        build_check_and_train(&project);
        if kind == "loss" {
            follow_the_manual(&project);
        }
    }
}

/// The loss of docs/plugins.md, with its mistake and then without.
fn follow_the_manual(project: &Project) {
    let manual = fs::read_to_string(repository().join("docs/plugins.md")).unwrap();
    let block = |language: &str| {
        let (_, rest) = manual.split_once(&format!("```{language}\n")).unwrap();
        rest.split_once("```").unwrap().0
    };
    project.write("src/lib.rs", block("rust"));
    project.ask("plugin build").exited(0);
    let failed = failures(project, "plugins/my-plugin.wasm");
    assert!(failed.len() == 1 && failed[0]["check"] == "gradient", "{failed:?}");
    assert_has(&manual, &[failed[0]["message"].as_str().unwrap()]);

    let line =
        |sign| block("diff").lines().find_map(|line| line.strip_prefix(sign)).unwrap().trim();
    project.edit("src/lib.rs", line('-'), line('+'));
    build_check_and_train(project);

    let built = fs::read(project.path("plugins/my-plugin.wasm")).unwrap();
    project.write("src/lib.rs", "not Rust");
    assert_has(project.ask("plugin build").exited(2).stderr, &["src/lib.rs:1", "did not build"]);
    assert!(fs::read(project.path("plugins/my-plugin.wasm")).unwrap() == built);
}

#[test]
#[ignore = "slow tier"]
fn every_python_scaffold_builds_passes_its_checks_and_trains() {
    for kind in KINDS {
        let project = scaffold(kind, "my-plugin", "python");
        assert_has(run_tool(&project, "python3 -m unittest"), &["\nOK"]);
        build_check_and_train(&project);
    }
}

#[test]
#[ignore = "slow tier"]
fn every_c_scaffold_builds_passes_its_checks_and_trains() {
    for kind in KINDS.into_iter().filter(|&kind| kind != "graph-loss") {
        let project = scaffold(kind, "my-plugin", "c");
        assert_has(run_tool(&project, "make test"), &["test.c"]);
        build_check_and_train(&project);
    }
}

#[test]
#[ignore = "slow tier"]
fn a_missing_tool_is_named_with_the_command_that_installs_it() {
    for (language, command) in [
        ("rust", "rustup target add wasm32-unknown-unknown"),
        ("python", "pip install 'componentize-py=="),
        ("c", "pip install ziglang"),
    ] {
        let mut project = scaffold("loss", "mine", language);
        project.environment.extend([("PATH", project.path("none")), ("WASI_SDK_PATH", "".into())]);
        assert_has(project.ask("plugin build").exited(2).stderr, &["found", command]);
    }

    // A Rust whose libraries are elsewhere has no target.
    let mut project = scaffold("loss", "mine", "rust");
    project.write("rustc", "#!/bin/sh\necho /nowhere/lib\n");
    Command::new("chmod").arg("+x").arg(project.path("rustc")).status().unwrap();
    project.environment.push(("RUSTC", project.path("rustc")));
    let said = project.ask("plugin build").exited(2).stderr;
    assert_has(
        said,
        &["no wasm32-unknown-unknown target", "`rustup target add wasm32-unknown-unknown`"],
    );
}

#[test]
#[ignore = "slow tier"]
fn nothing_is_overwritten_and_mistakes_are_named() {
    let project = Project::empty();
    project.write("taken/notes.txt", "mine");
    for (words, cause) in [
        ("new loss taken", "taken exists"),
        ("new loss taken/notes.txt", "cannot name a plugin"),
        ("new loss a\"b", "cannot name a plugin"),
        ("new loss mlp", "needs the standard plugin `mlp`"),
        ("new graph-loss mine --lang c", "start from `loss`"),
        ("new losss mine", "similar value exists: 'loss'"),
        ("build", "no plugin.toml"),
    ] {
        assert_has(project.ask(&format!("plugin {words}")).exited(2).stderr, &[cause]);
    }
    assert_eq!(fs::read_dir(project.path("taken")).unwrap().count(), 1);
    assert!(!project.path("mine").exists());

    project.write("plugin.toml", "name = \"mine\"\nlangauge = \"c\"\n");
    let said = project.ask("plugin build").exited(2).stderr;
    assert_has(said, &["plugin.toml:2", "did you mean `language`?"]);
}

#[test]
#[ignore = "slow tier"]
fn a_build_restores_the_sdk_and_drops_what_an_older_one_left() {
    let mut project = scaffold("loss", "mine", "c");
    project.environment.push(("WASI_SDK_PATH", project.path("none")));
    let header = project.read("trainer_sdk/trainer.h");
    project.write("trainer_sdk/trainer.h", "older");
    project.write("trainer_sdk/retired.c", "older");
    project.write("trainer_sdk/files.txt", "trainer.h\nretired.c\n");
    assert_has(project.ask("plugin build src").exited(2).stderr, &["WASI_SDK_PATH"]);
    assert!(project.read("trainer_sdk/trainer.h") == header && header.contains("tr_floats"));
    assert!(!project.path("trainer_sdk/retired.c").exists());
}
