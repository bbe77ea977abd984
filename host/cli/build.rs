//! Builds the standard plugins to WebAssembly, and packs them for the binary to carry.

use std::error::Error;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use flate2::Compression;
use flate2::write::DeflateEncoder;

/// Those of examples/gpu-kit.rs.
const KIT: [&str; 15] = [
    "classification",
    "cnn",
    "constant",
    "cosine",
    "cross-entropy",
    "csv",
    "gpt",
    "idx",
    "mlp",
    "normalize",
    "python",
    "resnet",
    "shuffle",
    "synthetic",
    "torch",
];

fn main() -> Result<(), Box<dyn Error>> {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..").canonicalize()?;
    let sdk = ["src", "core", "data", "text", "vision", "Cargo.toml"]
        .map(|it| format!("plugin-sdk/{it}"));
    let others = ["plugins", "wit", "scripts/wasm-cargo", "Cargo.lock"];
    for input in sdk.iter().map(String::as_str).chain(others) {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    println!("cargo::rerun-if-env-changed=TRAINER_WASM_TOOLCHAIN");

    let mut names = Vec::new();
    for kind in fs::read_dir(root.join("plugins"))? {
        for entry in fs::read_dir(kind?.path()).into_iter().flatten() {
            let folder = entry?;
            if folder.path().join("Cargo.toml").exists() {
                names.push(folder.file_name().to_string_lossy().into_owned());
            }
        }
    }
    names.sort();

    // A target folder of its own, since the outer cargo holds the lock on the usual one.
    let target = root.join("target/wasm");
    let status = Command::new(root.join("scripts/wasm-cargo"))
        .current_dir(&root)
        .args(["build", "--locked", "--profile=plugin", "--target=wasm32-unknown-unknown"])
        .arg("--target-dir")
        .arg(&target)
        .args(names.iter().map(|name| format!("--package=plugin-{name}")))
        .status()?;
    if !status.success() {
        return Err("the standard plugins did not build".into());
    }

    let out = PathBuf::from(env::var("OUT_DIR")?);
    let packed = |name: &str| out.join(format!("{name}.wasm.deflated"));
    for name in &names {
        let built = format!("wasm32-unknown-unknown/plugin/plugin_{}.wasm", name.replace('-', "_"));
        let mut deflater = DeflateEncoder::new(Vec::new(), Compression::default());
        let is_own = |file: &str| file.starts_with("plugins/");
        deflater.write_all(&trainer_debug_info::trim(&fs::read(target.join(built))?, is_own)?)?;
        fs::write(packed(name), deflater.finish()?)?;
    }
    let entry = |name: &str| format!("({name:?}, include_bytes!({:?})),\n", packed(name));
    let all: String = names.iter().map(|name| entry(name)).collect();
    fs::write(out.join("standard_plugins.rs"), format!("&[\n{all}]"))?;
    Ok(fs::write(out.join("kit_plugins.rs"), format!("&[\n{}]", KIT.map(entry).concat()))?)
}
