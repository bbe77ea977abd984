//! Files that no exporter made: sound ones train, and others get a message that says what is wrong.

use crate::support::Project;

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

#[test]
fn each_trains_or_is_refused_by_name() {
    let project = Project::digits();
    project.python("exported.handmade");
    let using = |name: &str, keys: &str| {
        format!("train.max_steps=5 model={{plugin='onnx',path='{name}.onnx'{keys}}}")
    };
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
