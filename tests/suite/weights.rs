//! `model.weights`: what fits is loaded to the bit, and all else is named before training.

use std::collections::BTreeMap;
use std::fs;

use half::{bf16, f16};
use rustix::fs::{CWD, Mode, mkfifoat};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::{Ended, Project, pytorch};

/// Every file gets this name, so that only its contents can tell its format.
const START: &str = "start.safetensors";
const RESULT: &str = "out/model.safetensors";
const BATCH_NORM: &str = "model.batch_norm=true";

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

pub type Tensors = BTreeMap<String, Tensor>;

fn filled(dtype: Dtype, shape: &[usize], value: &[u8]) -> Tensor {
    Tensor { dtype, shape: shape.into(), bytes: value.repeat(shape.iter().product()) }
}

fn ones(shape: &[usize]) -> Tensor {
    filled(Dtype::F32, shape, &1f32.to_le_bytes())
}

pub fn read(project: &Project, name: &str) -> Tensors {
    let bytes = fs::read(project.path(name)).unwrap();
    let views = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let owned = |view: TensorView| Tensor {
        dtype: view.dtype(),
        shape: view.shape().into(),
        bytes: view.data().into(),
    };
    views.into_iter().map(|(name, view)| (name, owned(view))).collect()
}

fn encode(tensors: &Tensors) -> Vec<u8> {
    let views = tensors.iter().map(|(name, Tensor { dtype, shape, bytes })| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

fn renamed(tensors: &Tensors, from: &str, to: &str) -> Tensors {
    let rename = |name: &str| name.strip_prefix(from).map_or(name.into(), |end| [to, end].concat());
    tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}

/// A file with any header at all, and zeros for data.
fn raw(header: &str, data_bytes: usize) -> Vec<u8> {
    let length = (header.len() as u64).to_le_bytes();
    [&length[..], header.as_bytes(), &vec![0; data_bytes][..]].concat()
}

/// Layers of 64, 32, 16 and 10 units, on the digits.
pub fn project() -> Project {
    Project::new("tests/configs/twin.toml")
}

fn trained(project: &Project, words: &str) -> Tensors {
    project.train(words);
    read(project, RESULT)
}

/// Takes no step, so that the result is what the run started from.
fn start(project: &Project, words: &str) -> Ended {
    _ = fs::remove_dir_all(project.path("out"));
    project.run(&format!("train.max_steps=0 {words}"))
}

#[track_caller]
pub fn loaded(project: &Project, words: &str) -> Tensors {
    start(project, words).exited(0);
    read(project, RESULT)
}

#[track_caller]
pub fn refused(project: &Project, words: &str, parts: &[&str]) -> Ended {
    let run = start(project, words).exited(2).saying(parts).saying(&["model.weights"]);
    assert!(!project.path("out").exists(), "a refused run leaves no folder");
    run
}

#[track_caller]
fn refused_file(project: &Project, contents: impl AsRef<[u8]>, parts: &[&str]) -> Ended {
    project.write(START, contents);
    refused(project, &format!("model.weights={START}"), parts).saying(&[START])
}

/// Puts a `weights = …` line under `[model]`, in place of any that is there.
pub fn configure(project: &Project, line: &str) {
    let config = project.read("trainer.toml");
    let others: Vec<_> = config.lines().filter(|line| !line.starts_with("weights =")).collect();
    project.write("trainer.toml", others.join("\n"));
    project.edit("trainer.toml", "[model]", &format!("[model]\n{line}"));
}

#[track_caller]
pub fn follow_advice(project: &Project, run: &Ended) {
    let advice = run.stderr.lines().map(str::trim).find(|line| line.starts_with("weights ="));
    configure(project, advice.expect(&run.stderr));
}

fn python(project: &Project, script: &str) {
    let output = pytorch().args(["-c", script]).current_dir(project.path("")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn every_rank_starts_where_an_earlier_run_ended() {
    let project = project();
    let first = project.train("");
    fs::rename(project.path(RESULT), project.path(START)).unwrap();
    let second = project.train(&format!("model.weights={START} optimizer.lr=0.0 --ranks 2"));
    assert!(first.summary["eval"]["loss"].is_number());
    assert_eq!(first.summary["eval"], second.summary["eval"]);
    assert_eq!(first.summary["weights_sha256"], second.summary["weights_sha256"]);
}

#[test]
fn buffers_counts_and_tensors_longer_than_one_read_come_back_whole() {
    let (project, model) = (project(), format!("{BATCH_NORM} model.hidden=[5000]"));
    let mut weights = trained(&project, &format!("{model} train.max_steps=2"));
    let words = format!("{model} model.weights={START}");
    project.write(START, encode(&weights));
    assert!(loaded(&project, &words) == weights);

    let count = "norms.0.num_batches_tracked";
    let expect_count = |weights: &Tensors, expected: i64| {
        project.write(START, encode(weights));
        assert_eq!(loaded(&project, &words)[count].bytes, expected.to_le_bytes());
    };
    weights.insert(count.into(), filled(Dtype::I32, &[1], &7i32.to_le_bytes()));
    expect_count(&weights, 7);
    weights.remove(count);
    expect_count(&weights, 0);
}

#[test]
fn a_path_starts_from_the_config_or_on_the_command_line_from_the_current_folder() {
    let project = project();
    let weights = trained(&project, "");
    project.write("configs/beside.safetensors", encode(&weights));
    project.write(START, encode(&weights));
    configure(&project, "weights = 'beside.safetensors'");
    project
        .write("configs/run.toml", project.read("trainer.toml").replace("digits/", "../digits/"));
    for words in ["", "model.weights=start.safetensors"] {
        assert!(loaded(&project, &format!("--config configs/run.toml {words}")) == weights);
    }
}

#[test]
fn each_of_pytorchs_float_types_becomes_the_f32_that_it_makes_of_them() {
    let project = project();
    python(
        &project,
        r#"
import torch
from safetensors.torch import save_file
from twins import Mlp

for name in "float16", "bfloat16", "float64":
    torch.manual_seed(0)
    model = Mlp(64, 10, [32, 16], batch_norm=True).double()
    model(torch.randn(8, 64, dtype=torch.float64))
    save_file(model.to(getattr(torch, name)).state_dict(), name)
    save_file(model.float().state_dict(), f"{name}.expected")
"#,
    );
    for (name, dtype) in
        [("float16", Dtype::F16), ("bfloat16", Dtype::BF16), ("float64", Dtype::F64)]
    {
        assert_eq!(read(&project, name)["layers.0.weight"].dtype, dtype);
        let ours = loaded(&project, &format!("{BATCH_NORM} model.weights={name}"));
        assert!(ours == read(&project, &format!("{name}.expected")), "{name}");
    }
}

#[test]
fn the_advised_prefix_fixes_the_names_when_pasted() {
    let project = project();
    let weights = trained(&project, "");
    let wrapped = renamed(&weights, "", "module.");
    for (file, given, advised) in [
        (wrapped.clone(), "", r#"prefixes = { "module." = "" }"#),
        (renamed(&wrapped, "", "_orig_mod."), "", r#"{ "_orig_mod.module." = "" }"#),
        (renamed(&weights, "layers.", ""), "", r#"{ "" = "layers." }"#),
        (renamed(&weights, "layers.", "net."), "", r#"{ "net." = "layers." }"#),
        (renamed(&weights, "layers.2.", "fc."), "", r#"{ "fc." = "layers.2." }"#),
        (renamed(&weights, "", "\"猫\\."), "", r#"{ "\"猫\\." = "" }"#),
        // A rule that is wrong goes, and one that helps stays.
        (wrapped.clone(), "module = ''", r#"{ "module." = "" }"#),
        (weights.clone(), "'layers.' = 'net.'", "safetensors\" }"),
        (
            renamed(&wrapped, "module.layers.2.", "module.fc."),
            "'module.' = ''",
            r#"{ "module." = "", "module.fc." = "layers.2." }"#,
        ),
    ] {
        project.write(START, encode(&file));
        configure(&project, &format!("weights = {{ path = '{START}', prefixes = {{ {given} }} }}"));
        let parts = ["trainer.toml:", "missing from the file: layers.2.bias [10]", advised];
        follow_advice(&project, &refused(&project, "", &parts));
        assert!(loaded(&project, "") == weights, "{advised}");
    }
}

#[test]
fn a_new_head_keeps_its_initial_values_and_is_listed() {
    let project = project();
    let (fresh, mut expected) = (loaded(&project, ""), trained(&project, ""));
    let mut file = expected.clone();
    for (name, shape) in [("layers.2.weight", &[7, 16][..]), ("layers.2.bias", &[7][..])] {
        file.insert(name.into(), ones(shape));
        expected.insert(name.into(), fresh[name].clone());
    }
    // What is not read may hold anything.
    file.insert("mask".into(), filled(Dtype::BOOL, &[3], &[1]));
    project.write(START, encode(&renamed(&file, "", "model.")));
    configure(&project, &format!("weights = '{START}'"));

    let lines = [
        "layers.2.weight) is [7, 16] in the file and [10, 16] in the model",
        "extra in the file: model.mask (renamed mask) [3]",
    ];
    follow_advice(&project, &refused(&project, "", &["6 missing, 7 extra, 0 misshapen"]));
    follow_advice(&project, &refused(&project, "", &lines).saying(&["strict = false"]));
    let run = start(&project, "").exited(0);
    assert!(lines.iter().all(|line| run.stderr.contains(line)), "{}", run.stderr);
    assert!(read(&project, RESULT) == expected);
}

#[test]
fn a_file_of_which_nothing_fits_is_refused_even_when_not_strict() {
    let project = project();
    let words = format!("{BATCH_NORM} model.weights={{path='{START}',strict=false}}");
    let count = ("norms.0.num_batches_tracked".to_owned(), filled(Dtype::I64, &[], &[0; 8]));
    for file in [Tensors::new(), Tensors::from([count, ("layers.0.bias".into(), ones(&[3]))])] {
        project.write(START, encode(&file));
        refused(&project, &words, &["nothing in it fits"]);
    }
}

#[test]
fn long_lists_are_truncated_and_names_are_escaped() {
    let name = |nth| format!("\u{1b}[2J\nerror: {nth}.weight");
    let file: Tensors = (0..5000).map(|nth| (name(nth), ones(&[2]))).collect();
    let run = refused_file(&project(), encode(&file), &["5000 extra", "and 4990 more extra"]);
    assert!(run.stderr.lines().count() < 30 && !run.stderr.contains('\u{1b}'), "{}", run.stderr);
}

#[test]
fn mistakes_in_the_setting_are_named() {
    let project = project();
    let file = Tensors::from([("a.bias".into(), ones(&[2])), ("b.bias".into(), ones(&[2]))]);
    project.write(START, encode(&file));
    for (value, cause) in [
        ("3", "a path in quotes, or a table"),
        ("{strict=false}", "missing field `path`"),
        ("{path='start.safetensors',stirct=false}", "did you mean `strict`?"),
        ("{path='start.safetensors',strict='no'}", "expected a boolean"),
        ("{path='start.safetensors',prefixes='module.'}", "expected a map"),
        ("{path='start.safetensors',prefixes={'a.'='','b.'=''}}", "both `a.bias` and `b.bias`"),
        ("absent.safetensors", "no such file"),
    ] {
        refused(&project, &format!("model.weights={value}"), &[cause]);
    }
}

#[test]
fn a_type_or_value_that_is_no_weight_is_named_with_its_tensor() {
    let project = project();
    let weights = loaded(&project, "");
    let last_is_nan = [ones(&[15]).bytes, f32::NAN.to_le_bytes().to_vec()].concat();
    for (tensor, cause) in [
        (Tensor { bytes: last_is_nan, ..ones(&[16]) }, "holds NaN"),
        (filled(Dtype::F16, &[16], &f16::NAN.to_le_bytes()), "holds NaN"),
        (filled(Dtype::BF16, &[16], &bf16::NAN.to_le_bytes()), "holds NaN"),
        (filled(Dtype::F64, &[16], &1e300f64.to_le_bytes()), "holds 1e300"),
        (filled(Dtype::I8, &[16], &[1]), "is I8"),
        (filled(Dtype::I64, &[16], &[0; 8]), "is I64"),
        (filled(Dtype::F8_E4M3, &[16], &[0]), "is F8_E4M3"),
    ] {
        let mut file = weights.clone();
        file.insert("layers.1.bias".into(), tensor);
        refused_file(&project, encode(&file), &[&format!("`layers.1.bias` {cause}")]);
    }
    let header = r#"{"layers.1.bias":{"dtype":"F3","shape":[16],"data_offsets":[0,6]}}"#;
    project.write(START, raw(header, 6));
    let words = format!("model.weights={{path='{START}',strict=false}}");
    refused(&project, &words, &["`layers.1.bias` is F3"]);
}

#[test]
fn what_python_saves_in_other_formats_is_refused_by_name() {
    let project = project();
    python(
        &project,
        r#"
import gzip, pickle, tarfile, zipfile
from pathlib import Path
import numpy

Path("plain.pkl").write_bytes(pickle.dumps({"bias": [0.0]}))
numpy.save("one.npy", numpy.zeros(3))
numpy.savez("many.npz", bias=numpy.zeros(3))
Path("packed.gz").write_bytes(gzip.compress(b"weights", mtime=0))
with tarfile.open("oldest.pth", "w") as archive:
    archive.add("plain.pkl")
with zipfile.ZipFile("other.zip", "w") as archive:
    archive.writestr("model.safetensors", b"weights")
"#,
    );
    for (name, format, advice) in [
        ("plain.pkl", "a Python pickle", "torch.save a dict"),
        ("oldest.pth", "a tar archive", "torch.load("),
        ("one.npy", "NumPy .npy", "numpy.load("),
        ("many.npz", "NumPy .npz", "numpy.load("),
        ("packed.gz", "a gzip file", "gunzip"),
        ("other.zip", "a zip archive", "Unpack it"),
    ] {
        refused_file(&project, fs::read(project.path(name)).unwrap(), &[format, advice]);
    }
}

#[test]
fn other_files_are_known_by_their_first_bytes() {
    let project = project();
    let files: [(&[u8], &str); 9] = [
        (b"\x89HDF\r\n\x1a\n\0\0\0\0", "an HDF5 file"),
        (b"GGUF\x03\0\0\0\x01\0\0\0\0\0\0\0", "a GGUF file"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>\n<title>Sign in</title>", "an HTML page"),
        (br#"{"meta":{"hidden_size": 768}}"#, "a JSON file"),
        (b"PK\x03\x04", "a zip archive"),
        (b"", "an empty file"),
        (b"Not Found", "it starts with \"Not Found\""),
    ];
    for (contents, format) in files {
        refused_file(&project, contents, &[format, "not safetensors"]);
    }
    refused(&project, "model.weights=digits", &["it is a folder"]);
    mkfifoat(CWD, project.path("pipe"), Mode::RWXU).unwrap();
    refused(&project, "model.weights=pipe", &["it is a pipe"]);
}

#[test]
fn a_header_length_that_spells_another_formats_signature_is_still_read() {
    let project = project();
    let weights = trained(&project, "");
    let file = encode(&weights);
    let (length, rest) = file.split_first_chunk::<8>().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    // A pickle's, and gzip's.
    for length in [0x0280, 0x8b1f] {
        let padded = String::from_utf8(header.into()).unwrap() + &" ".repeat(length - header.len());
        project.write(START, [raw(&padded, 0), data.to_vec()].concat());
        assert!(loaded(&project, &format!("model.weights={START}")) == weights);
    }
}

#[test]
fn a_damaged_safetensors_file_is_refused_with_its_cause() {
    let project = project();
    let whole = encode(&loaded(&project, ""));
    let claiming = |length: u64| [&length.to_le_bytes()[..], &whole[8..]].concat();
    let entry = |name: &str, size: u64, start: u64, end: u64| {
        format!(r#""{name}":{{"dtype":"F32","shape":[{size}],"data_offsets":[{start},{end}]}}"#)
    };
    let after_a = |second: String| raw(&format!("{{{},{second}}}", entry("a", 2, 0, 8)), 16);
    for (contents, cause) in [
        (whole[..5].to_vec(), "not safetensors"),
        (whole[..50].to_vec(), "truncated"),
        (whole[..whole.len() - 1].to_vec(), "truncated"),
        ([&whole[..], &b"\n"[..]].concat(), "and its header says"),
        (claiming(u64::MAX), "header claims 18446744073709551615 bytes"),
        (claiming(99_000_000), "truncated"),
        (claiming(0), "in its header"),
        (raw(r#"{"a":{"dtype":"F32","shape":[-1]}}"#, 0), "in its header"),
        (after_a(entry("a", 2, 8, 16)), "`a` comes twice"),
        (after_a(entry("b", 3, 4, 16)), "`b` overlaps `a`"),
        (after_a(entry("b", 1, 12, 16)), "a gap before `b`"),
        (after_a(entry("b", 3, 8, 16)), "wrong size for `b`"),
        (after_a(entry("b", 2, 16, 8)), "wrong size for `b`"),
        (after_a(entry("b", u64::MAX, 8, u64::MAX)), "wrong size for `b`"),
        (after_a(entry("b", 1 << 50, 8, 8 + (4 << 50))), "truncated"),
        (after_a(entry("b", 2, 8, u64::MAX).replace("F32", "F3")), "truncated"),
    ] {
        refused_file(&project, contents, &[cause]);
    }
}

#[test]
fn a_read_that_stalls_ends_at_the_io_limit() {
    let mut project = project();
    project.write("start.stalls", encode(&loaded(&project, "")));
    project.preload("stall_reads");
    let run = start(&project, "model.weights=start.stalls limits.io=1s");
    run.exited(2).saying(&["start.stalls", "limits.io"]);
}
