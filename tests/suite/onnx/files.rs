//! Files that no exporter made: sound ones train, and others get a message that says what is wrong.

use serde_json::Value;

use super::warnings;
use crate::authors::assert_conforms;
use crate::support::{Project, assert_has, number};

const REFUSED: [(&str, &[&str]); 19] = [
    (
        "unsupported",
        &["Relu with `leak` at `fourth`; Tan at `first`, `second`; org.example.Fused at `third`\n"],
    ),
    ("narrow", &["input `x`", "takes [any, 63], and the data gives [", "`dynamic_shapes`"]),
    ("unbatched", &["no row for each sample", "dynamic_shapes=({0: \"batch\"},)"]),
    ("half", &["`w`", "float16"]),
    ("circular", &["Relu `a`: `y` is read before"]),
    ("data-shaped", &["Reshape `y`: input `a` must follow from shapes"]),
    ("vast", &["ConstantOfShape `y`", "more than 2147483647 elements"]),
    ("overstated", &["`w`", "needs 4294967296 bytes, not 2560"]),
    ("negative", &["`w`", "cannot be a shape"]),
    ("nested", &["damaged"]),
    ("cut", &["cut short"]),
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
fn each_trains_or_is_refused_by_name() {
    let project = handmade();
    for (name, parts) in REFUSED {
        project
            .run(&using(name, ""))
            .exited(2)
            .saying(&[&[&*format!("{name}.onnx")], parts].concat());
    }
    let misspelt = project.run(&using("ports", ",outputs={logits='output'}"));
    misspelt.exited(2).saying(&["its outputs are `z`, `y`, and not `logits`"]);
    let granted = project.run(&using("above", ",read=['.']"));
    granted.exited(2).saying(&["outside the model's folder"]);

    let result = |name, keys| project.train(&using(name, keys)).result();
    let sound = result("sound", "");
    assert_eq!(result("usual", ""), sound);
    assert_eq!(result("other", ",read=['weights.bin']"), sound);
    assert_eq!(result("image", "")["eval"]["accuracy"], sound["eval"]["accuracy"]);
    assert_ne!(result("ports", ",inputs={x='input'},outputs={y='output'}"), sound);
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
