//! Lists the files of the SDKs and templates, for the crate to embed.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

const CARRIED: [&str; 14] = [
    "Cargo.lock",
    "Cargo.toml",
    "plugin-sdk/Cargo.toml",
    "plugin-sdk/README.md",
    "plugin-sdk/c",
    "plugin-sdk/core",
    "plugin-sdk/data",
    "plugin-sdk/python/trainer_sdk",
    "plugin-sdk/src",
    "plugin-sdk/templates",
    "plugin-sdk/text",
    "plugin-sdk/vision",
    "wit",
    "LICENSE",
];

fn main() -> Result<(), Box<dyn Error>> {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..").canonicalize()?;
    let mut files = Vec::new();
    for path in CARRIED.map(|path| root.join(path)) {
        println!("cargo::rerun-if-changed={}", path.display());
        gather(path, &mut files)?;
    }
    files.sort();
    let mut list = String::from("&[\n");
    for file in files {
        writeln!(list, "    ({:?}, include_str!({file:?})),", file.strip_prefix(&root)?)?;
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("files.rs"), list + "]")?)
}

fn gather(path: PathBuf, files: &mut Vec<PathBuf>) -> std::io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if name.starts_with('.') || ["__pycache__", "tests"].contains(&&*name) {
        return Ok(());
    }
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| gather(entry?.path(), files));
    }
    files.push(path);
    Ok(())
}
