//! Bad input ends in exit 2 and one message, with the place and the nearest right name.

use crate::support::{Project, test_plugin};

#[track_caller]
fn refused(project: &Project, words: &str, parts: &[&str]) {
    project.run(words).exited(2).saying(parts);
    assert!(!project.path("out").exists(), "a refused run leaves no folder");
}

#[test]
fn a_mistake_in_the_file_is_shown_at_its_line() {
    for (from, to, parts) in [
        ("epochs = 20", "epoch = 20", &["did you mean `epochs`?"][..]),
        ("[optimizer]", "[optimiser]", &["did you mean `optimizer`?"]),
        ("hidden =", "hiden =", &["model.hiden", "did you mean `hidden`?"]),
        ("transforms =", "transform =", &["did you mean `transforms`?"]),
        ("plugin = \"mlp\"", "plugn = \"mlp\"", &["did you mean `plugin`?"]),
        ("std = 6.0", "sdt = 6.0", &["data.train.transforms.0.sdt", "did you mean `std`?"]),
        ("\"adamw\"", "\"adamm\"", &["optimizer.kind", "did you mean `adam"]),
        ("\"cross-entropy\"", "\"cross_entropy\"", &["did you mean `cross-entropy`?"]),
        ("\"mlp\"", "\"csv\"", &["is a dataset plugin, and a model is needed"]),
        ("digits/train.csv", "digits/trian.csv", &["no such file", "did you mean `train.csv`?"]),
        ("\"digit\"", "\"digits\"", &["data.train.label", "did you mean `digit`?"]),
        ("batch = 64", "batch = \"64\"", &["train.batch", "string"]),
        ("batch = 64", "batch = 0", &["train.batch", "must be 1 to"]),
        ("lr = 0.01", "lr = -0.01", &["optimizer.lr", "0 or more"]),
        ("lr = 0.01", "momentum = 0.9", &["optimizer.momentum", "sgd and muon only"]),
        ("\"mlp\"", "“mlp”", &["plugin = “mlp”"]),
    ] {
        let project = Project::digits();
        let line =
            1 + project.read("trainer.toml").lines().position(|line| line.contains(from)).unwrap();
        project.edit("trainer.toml", from, to);
        refused(&project, "", &[parts, &[&format!("trainer.toml:{line}:")]].concat());
    }
}

#[test]
fn a_mistake_on_the_command_line_is_shown_there() {
    let project = Project::digits();
    refused(&project, "train.batch_size=8", &["--set train.batch_size", "did you mean `batch`?"]);
    refused(&project, "model.dropout=1.5", &["--set model.dropout", "not in [0, 1)"]);
    refused(&project, "model.hidden=[1,", &["--set model.hidden"]);
    refused(&project, "limits.io=30", &["--set limits.io", "\"10s\""]);
    refused(&project, "seed.inner=1", &["--set seed.inner"]);
    refused(&project, "--config trainr.toml", &["did you mean `trainer.toml`?"]);
    refused(&project, "--plugins nowhere", &["--plugins nowhere"]);
    refused(&project, "--ranks 0", &["--ranks"]);
}

#[test]
fn a_file_that_is_no_plugin_is_named() {
    let project = Project::digits();
    let whole = test_plugin("unruly");
    for (contents, cause) in [
        (&b"#!/bin/sh"[..], "is not WebAssembly"),
        (b"", "is not WebAssembly"),
        (&whole[..whole.len() / 50], "not a valid WebAssembly plugin"),
        (b"\0asm\x01\0\0\0", "exports no plugin interface"),
    ] {
        project.write("plugins/mine.wasm", contents);
        refused(&project, "model.plugin=mine", &["plugins/mine.wasm", cause]);
    }
    refused(&project, "model.sha256=abc", &["model.sha256", "has the hash"]);
}

#[test]
fn data_and_models_that_cannot_work_are_found_before_training() {
    let project = Project::digits();
    refused(&project, "loss.plugin=mse data.train.task=classification", &["loss", "regression"]);
    refused(&project, "model.outputs=3 loss.plugin=focal", &["loss plugin \"focal\""]);
    refused(&project, "metrics=[{plugin='workshop'}]", &["metrics.0", "`spelt`"]);
    refused(&project, "model={plugin='cnn'}", &["model plugin \"cnn\""]);
    refused(&project, "model.hidden=[2000000000]", &["elements"]);
    refused(&project, "limits.plan_memory=1KiB", &["limits.plan_memory"]);
    refused(&project, "limits.graph_nodes=3", &["limits.graph_nodes"]);
    refused(&project, "limits.index_size=1KiB", &["limits.index_size"]);
    refused(&project, "limits.plugin_result=2KiB", &["limits.plugin_result"]);

    let header = project.read("digits/train.csv").lines().next().unwrap().to_owned();
    project.write("digits/train.csv", &header);
    refused(&project, "", &["data.train", "train.csv"]);
}
