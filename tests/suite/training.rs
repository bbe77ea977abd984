//! Runs as a user would start them.

use std::fs;

use crate::support::{Project, number, repository};

#[test]
fn the_digits_example_learns_on_two_ranks() {
    let run = Project::digits().train("--ranks 2");
    assert!(number(&run.result()["eval"]["accuracy"]) >= 0.96, "{}", run.summary);
    assert!(
        run.stdout.contains("global batch 64 in 2 micro-batches of up to 32"),
        "{}",
        run.stdout
    );
    assert!(!run.stdout.contains(['\r', '\u{1b}']), "a pipe gets plain lines");
}

#[test]
fn the_fashion_configs_train_on_idx_files_and_say_how_to_get_them() {
    for config in ["examples/fashion-mlp", "examples/fashion-cnn", "bench/mlp", "bench/cnn"] {
        let project = Project::new(&format!("{config}.toml"));
        let mut paths = "data.train.path=images train.max_steps=2".to_owned();
        if config.starts_with("examples") {
            paths += " data.eval.path=images";
        }
        project.run(&paths).exited(2).saying(&["images: no such file", "dataset-fashion-mnist"]);
        fs::create_dir(project.path("images")).unwrap();
        project.run(&paths).exited(2).saying(&["train-images", "dataset-fashion-mnist"]);

        for split in ["train", "t10k"] {
            let pixels = (0..20 * 28 * 28).map(|at: usize| (at * 7) as u8);
            let header = [0, 0, 8, 3, 0, 0, 0, 20, 0, 0, 0, 28, 0, 0, 0, 28];
            let labels = [0, 0, 8, 1, 0, 0, 0, 20].into_iter().chain((0..20).map(|nth| nth % 10));
            let images: Vec<u8> = header.into_iter().chain(pixels).collect();
            project.write(&format!("images/{split}-images-idx3-ubyte"), images);
            project
                .write(&format!("images/{split}-labels-idx1-ubyte"), labels.collect::<Vec<u8>>());
        }
        assert_eq!(project.train(&paths).summary["steps"], 2, "{config}");
    }
}

#[test]
fn a_users_plugin_replaces_the_standard_one_of_its_name() {
    let project = Project::digits();
    fs::rename(project.path("plugins/unruly.wasm"), project.path("plugins/constant.wasm")).unwrap();
    let run = project.train("scheduler={plugin='constant'} train.max_steps=1");
    assert!(run.stdout.contains("constant.wasm replaces the standard plugin"), "{}", run.stdout);
    assert_eq!(run.events("step")[0]["lr"], 1e-5);
}

#[test]
fn spare_ranks_idle_and_the_start_says_so() {
    let project = Project::digits();
    let alone = project.train("train.epochs=1");
    let crowd = project.train("train.epochs=1 --ranks 4");
    assert!(crowd.stderr.contains("2 ranks will be idle"), "{}", crowd.stderr);
    assert_eq!(crowd.summary["micro_batches"], serde_json::json!([23, 22, 0, 0]));
    assert_eq!(crowd.summary["weights_sha256"], alone.result()["hash"]);
}

#[test]
fn a_config_means_the_same_however_it_was_saved() {
    let project = Project::digits();
    let clean = project.train("train.max_steps=3").result();
    let text = fs::read_to_string(repository().join("examples/digits.toml")).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.into_bytes(), utf16] {
        project.write("trainer.toml", saved);
        assert_eq!(project.train("train.max_steps=3").result(), clean);
    }
    project.write("trainer.toml", [b"\n# caf\xe9\n", text.as_bytes()].concat());
    project.run("").exited(2).saying(&["trainer.toml", "line 2 is not UTF-8"]);
}
