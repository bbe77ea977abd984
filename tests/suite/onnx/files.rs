//! Files that no exporter made: valid ones train, and others get a message that says what is wrong.

use rustix::process::Signal;
use serde_json::Value;

use super::warnings;
use crate::authors::assert_conforms;
use crate::support::{Project, assert_has, number, send, stop, wait_for};

const REFUSED: [(&str, &[&str]); 20] = [
    ("centring", &["frozen = [\"mean\"]", "accept = [\"mean\"]"]),
    (
        "unsupported",
        &["Relu with `leak` at `fourth`; Tan at `first`, `second`; org.example.Fused at `third`\n"],
    ),
    ("narrow", &["input `x`", "takes [any, 63], and the data gives [", "`dynamic_shapes`"]),
    ("unbatched", &["mixes samples", "dynamic_shapes=({0: \"batch\"},)"]),
    ("quantized", &["`w`", "int8"]),
    ("circular", &["Relu `a`: `y` is read before"]),
    ("data-shaped", &["Reshape `y`: input 1 depends on the data"]),
    ("vast", &["ConstantOfShape `y`", "more than 2147483647 elements"]),
    ("overstated", &["`w`", "needs 4294967296 bytes, not 2560"]),
    ("negative", &["`w`", "is not a valid shape"]),
    ("nested", &["damaged"]),
    ("cut", &["truncated"]),
    ("empty", &["no ONNX graph"]),
    ("archive", &["`torch.save`", "torch.onnx.export("]),
    ("short", &["short.onnx.data ends before"]),
    ("alone", &["alone.onnx.data", "beside the model"]),
    ("other", &["weights.bin", "list it under `read`"]),
    ("above", &["outside the model's folder"]),
    ("absolute", &["outside the model's folder"]),
    ("ports", &["set `inputs` to give `x` a field", "`input`"]),
];

fn handmade() -> Project {
    let project = Project::digits();
    project.python("exported.handmade");
    project
}

fn using(name: &str, keys: &str) -> String {
    format!("train.max_steps=5 model={{plugin='onnx',path='{name}.onnx'{keys}}}")
}

#[test]
fn each_handmade_file_trains_or_is_refused_with_its_cause() {
    let project = handmade();
    for (name, parts) in REFUSED {
        project
            .run(&using(name, ""))
            .exited(2)
            .saying(&[&[&*format!("{name}.onnx")], parts].concat());
    }
    project.run(&using("unbatched", ",accept=['batch']")).exited(2).saying(&["no batch dimension"]);
    let misspelt = project.run(&using("ports", ",outputs={logits='output'}"));
    misspelt.exited(2).saying(&["its outputs are `z`, `y`, and not `logits`"]);
    let granted = project.run(&using("above", ",read=['.']"));
    granted.exited(2).saying(&["outside the model's folder"]);

    let result = |name, keys| project.train(&using(name, keys)).result();
    let sound = result("sound", "");
    for keys in ["", ",frozen=['w']"] {
        assert_eq!(result("half", keys), result("widened", keys));
    }
    assert_eq!(result("usual", ""), sound);
    assert_eq!(result("other", ",read=['weights.bin']"), sound);
    assert_eq!(result("image", "")["eval"]["accuracy"], sound["eval"]["accuracy"]);
    assert_ne!(result("ports", ",inputs={x='input'},outputs={y='output'}"), sound);
}

#[test]
fn a_tensor_of_no_layer_is_trained_only_if_the_config_says_so() {
    let project = handmade();
    let ones = 1f32.to_le_bytes().repeat(64);
    for (key, stays) in [("frozen", true), ("accept", false)] {
        project.train(&using("centring", &format!(",{key}=['mean']")));
        assert_eq!(project.tensors("out/model.safetensors")["mean"] == ones, stays);
    }
}

#[test]
fn a_padded_field_has_a_mask() {
    let project = handmade();
    project.write("rows.jsonl", "{\"x\": [1, 2, 3], \"y\": 0}\n{\"x\": [4], \"y\": 1}\n");
    let data = "{plugin='jsonl',path='rows.jsonl',label='y',transforms=[]}";
    let model = using("masking", ",inputs={x='input.present',mask='input.present'}");
    let spy = "loss={plugin='spy'} metrics=[{plugin='spy',tensors=['output']}] train.max_steps=0";
    project.train(&format!("data.train={data} data.eval={data} {model} {spy}"));
    let seen = project.read("out/kept/spy/samples.jsonl");
    let masks = seen.lines().map(|line| line.parse::<Value>().unwrap()["output"]["values"].clone());
    assert_eq!(Value::from_iter(masks), serde_json::json!([[1.0, 1.0, 1.0], [1.0, 0.0, 0.0]]));
}

#[test]
fn a_file_that_has_changed_is_named_by_eval_and_by_a_new_rank() {
    let project = handmade();
    // A rank reads the file for each new shape, so the survivor would notice too, and end the run.
    let words = using("image", "") + " train.micro_batch=1 train.eval_every_epochs=0";
    let running = project
        .start(&format!("{words} train.max_steps=100000000 train.epochs=10000000 --ranks 2"));
    let ranks = running.next_step();
    std::fs::copy(project.path("sound.onnx"), project.path("image.onnx")).unwrap();
    send(ranks[1], Signal::KILL);
    wait_for("the new rank to be given up", || {
        project.read("stderr").contains("fewer ranks").then_some(())
    });
    assert_has(stop(running).stderr, &["image.onnx has changed since the run first read it"]);
    assert_has(
        project.ask("eval out --device cpu").exited(2).stderr,
        &["image.onnx, which model reads"],
    );
}

#[test]
fn the_plugin_conforms() {
    assert_conforms(&handmade(), &format!("onnx --config trainer.toml {}", using("image", "")));
}

#[test]
fn random_operators_draw_anew_for_each_sample_of_a_fixed_batch() {
    let moments = [
        ("normal", 3.0, 4.0),
        ("uniform", 4.0, 3.0),
        ("shaped_normal", 0.0, 1.0),
        ("shaped_uniform", 0.5, 1.0 / 12.0),
    ];
    let (project, names) = (handmade(), moments.map(|(name, ..)| name).join("','"));
    let words = using("random", ",outputs={y='output'}");
    let run = project.train(&format!("{words} metrics=[{{plugin='spy',tensors=['{names}']}}]"));
    assert_has(warnings(&run), &["random numbers in evaluation too, at `normal`"]);
    let samples = project.read("out/kept/spy/samples.jsonl");
    let samples = Vec::from_iter(samples.lines().map(|line| line.parse::<Value>().unwrap()));
    for (name, mean, variance) in moments {
        assert_ne!(samples[0][name], samples[1][name]);
        let draws = samples.iter().flat_map(|it| it[name]["values"].as_array().unwrap());
        let scores = Vec::from_iter(draws.map(|it| (number(it) - mean) / f64::sqrt(variance)));
        let [first, second] = [1, 2]
            .map(|power| scores.iter().map(|it| it.powi(power)).sum::<f64>() / scores.len() as f64);
        assert!(first.abs() < 0.05 && (second - 1.0).abs() < 0.05, "{name}: {first}, {second}");
    }
}
