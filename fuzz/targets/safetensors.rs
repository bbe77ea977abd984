//! Starting weights in safetensors: one file, or an index and its two shards.
//!
//! An input is a byte of settings, and then the files with `SEPARATOR` between them.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Value, json};
use trainer_fuzz::safetensors::with_true_lengths;
use trainer_fuzz::{SCRATCH, mutate, weights};

/// The first is the one that the config names.
const NAMES: [&str; 3] = ["weights", "1", "2"];
const SEPARATOR: &[u8] = b"\xfe|\xfe";
const KEEPS_LENGTHS: u8 = 16;

fuzz_target!(init: trainer_fuzz::write_seeds(seeds()), |bytes: &[u8]| {
    load(bytes);
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, most: usize, seed: u32| {
    mutate::with_edges(bytes, length, most, seed)
});

fn load(bytes: &[u8]) -> bool {
    let Some((&bits, mut rest)) = bytes.split_first() else { return false };
    for name in NAMES {
        let end = rest.windows(SEPARATOR.len()).position(|it| it == SEPARATOR);
        let file = &rest[..end.unwrap_or(rest.len())];
        rest = end.map_or(&[], |end| &rest[end + SEPARATOR.len()..]);
        let file = if bits & KEEPS_LENGTHS != 0 { file.to_vec() } else { with_true_lengths(file) };
        trainer_fuzz::write(&SCRATCH.join(name), &file);
    }
    weights::load(&SCRATCH.join(NAMES[0]), bits)
}

/// Each tensor's name, type, bytes an element and shape.
fn file(tensors: &[(&str, &str, usize, &[usize])]) -> Vec<u8> {
    let (mut header, mut end) = (json!({"__metadata__": {"classes": "[\"cat\"]"}}), 0);
    for &(name, dtype, width, shape) in tensors {
        let start = end;
        end += width * shape.iter().product::<usize>();
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
    }
    with_true_lengths(&[&[0; 8], Value::to_string(&header).as_bytes()].concat())
}

fn seeds() -> Vec<Vec<u8>> {
    let index = br#"{"metadata":{"total_size":1},"weight_map":{"a":"1","b":"2","n":"2"}}"#;
    let mut seeds = Vec::new();
    for (float, width) in [("F32", 4), ("F16", 2), ("BF16", 2), ("F64", 8)] {
        for (whole, whole_width) in [("I64", 8), ("U32", 4), ("I16", 2), ("U8", 1), ("BOOL", 1)] {
            let tensors: [(_, _, _, &[_]); 3] = [
                ("a", float, width, &[2, 3, 4]),
                ("b", float, width, &[5]),
                ("n", whole, whole_width, &[]),
            ];
            let sharded =
                [index.to_vec(), file(&tensors[..1]), file(&tensors[1..])].join(SEPARATOR);
            seeds.extend([file(&tensors), sharded].map(|files| [vec![0], files].concat()));
        }
    }
    assert!(seeds.iter().all(|seed| load(seed)), "a seed is refused");
    let misnamed = file(&[("module.a", "F32", 4, &[2, 3, 4]), ("module.tied", "F4", 1, &[2, 1])]);
    seeds.push([vec![0], misnamed].concat());
    seeds
}
