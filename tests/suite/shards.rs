//! `model.weights` in several files, and frozen tensors in the types that they are stored in.

use std::fs;

use safetensors::Dtype;

use crate::support::Project;
use crate::weights::{loaded, read, refused};

const GPT: &str = "model={plugin='gpt',layers=2,heads=2,width=32,dropout=0.1} metrics=[] sampler.plugin=shuffle \
                   data={train={plugin='synthetic',tokens=true,shape=[12],classes=50,length=64}} \
                   train={batch=14,micro_batch=2,max_steps=4}";

impl Project {
    /// Saves what a run has ended with in two shards of that type, and their values in `TYPE.wide`.
    pub fn shard(&self, dtype: &str) {
        self.python(&format!("shard_weights out/model.safetensors {dtype}"));
    }
}

#[test]
fn shards_are_read_through_their_index_or_their_folder() {
    let project = crate::weights::project();
    project.train("");
    project.shard("bfloat16");
    let index = "bfloat16/model.safetensors.index.json";
    for path in ["bfloat16", index] {
        assert!(
            loaded(&project, &format!("model.weights={path}")) == read(&project, "bfloat16.wide")
        );
    }

    let (words, intact) = (format!("model.weights={index}"), project.read(index));
    for (from, to, parts) in [
        ("\"model-2", "\"../model-2", ["../model-2", "not beside it"]),
        ("\"model-2", "\"model-3", ["model-3.safetensors", "no such file"]),
        ("\"layers.0.bias", "\"layers.9.bias", ["`layers.9.bias` is not in", "damaged"]),
        ("}}", "}", ["damaged", "line 1"]),
    ] {
        project.write(index, intact.replace(from, to));
        refused(&project, &words, &parts);
    }
    project.write(index, intact);
    fs::copy(
        project.path("bfloat16/model-1.safetensors"),
        project.path("bfloat16/model-2.safetensors"),
    )
    .unwrap();
    refused(&project, &words, &["model-2.safetensors", "in another file too"]);
}

#[test]
fn a_safetensors_file_that_starts_with_a_brace_is_no_index() {
    let project = crate::weights::project();
    project.train("");
    let bytes = fs::read(project.path("out/model.safetensors")).unwrap();
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let mut header: serde_json::Value = serde_json::from_slice(header).unwrap();
    header["__metadata__"] = serde_json::json!({"weight_map": "none"});
    let (expected, length) = (read(&project, "out/model.safetensors"), 0x1000 + usize::from(b'{'));
    let header = format!("{:length$}", header.to_string());
    project.write("brace", [&length.to_le_bytes(), header.as_bytes(), data].concat());
    assert!(loaded(&project, "model.weights=brace") == expected);
}

/// The embedding is looked up, and is the last layer's weight too.
pub fn assert_stored_types_change_no_bit(project: &Project) {
    project.train(GPT);
    for (dtype, stored) in [("bfloat16", Dtype::BF16), ("float16", Dtype::F16)] {
        project.shard(dtype);
        for precision in ["f32", "bf16"] {
            let words = format!("{GPT} model.trainable=['*.0.*.bias'] train.precision={precision}");
            let wide = project.train(&format!("{words} model.weights={dtype}.wide"));
            let narrow = project.train(&format!("{words} model.weights={dtype} --ranks 2"));
            assert_eq!(narrow.result(), wide.result(), "{dtype} in {precision}");
            assert!(read(project, "out/frozen.safetensors").values().all(|it| it.dtype == stored));
        }
    }
}

#[test]
fn frozen_tensors_are_held_as_they_are_stored() {
    assert_stored_types_change_no_bit(&crate::weights::project());
}
