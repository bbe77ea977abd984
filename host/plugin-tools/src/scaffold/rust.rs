//! Rust projects: the SDK as a workspace of its own inside the project, and plain Cargo.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{env, fs};

use toml::{Table, Value};
use trainer_core::{Error, Result, bail, ensure};

use crate::scaffold::carried;
use crate::scaffold::carried::{Tree, at};
use crate::scaffold::tools::{Tool, succeeded};

const TARGET: &str = "wasm32-unknown-unknown";

pub fn sdk() -> Result<Tree> {
    let mut files = carried::tree("plugin-sdk/src", "src/");
    files.extend(carried::tree("plugin-sdk/core", "core/"));
    files.push(("README.md".into(), carried::file("plugin-sdk/README.md").into()));
    files.push(("Cargo.toml".into(), manifest()?.to_string().into()));
    Ok(files)
}

/// The SDK's manifest, as the root of a workspace that has what it inherits from ours.
fn manifest() -> Result<Table> {
    let mut workspace = carried::file("Cargo.toml").parse::<Table>()?["workspace"].clone();
    workspace["members"] = vec!["core"].into();
    if let Value::Table(dependencies) = &mut workspace["dependencies"] {
        dependencies.retain(|name, it| name == "trainer-core" || it.get("path").is_none());
        dependencies["trainer-core"]["path"] = "core".into();
    }
    let mut manifest: Table = carried::file("plugin-sdk/Cargo.toml").parse()?;
    manifest.insert("workspace".into(), workspace);
    Ok(manifest)
}

pub fn build(folder: &Path, into: &Path) -> Result<()> {
    let (cargo, rustc) =
        (Tool::new(["cargo"]), Tool::new([env::var_os("RUSTC").unwrap_or("rustc".into())]));
    let libraries = rustc.ask(folder, &["--print", "target-libdir", "--target", TARGET]);
    let (Some(_), Some(libraries)) = (cargo.ask(folder, &["--version"]), libraries) else {
        bail!(
            "Rust's cargo and rustc were not found. Install rustup from https://rustup.rs, then run \
             `rustup default stable && rustup target add {TARGET}`"
        );
    };
    ensure!(
        Path::new(&libraries).is_dir(),
        "Rust has no {TARGET} target. Run `rustup target add {TARGET}`; or, if Rust is from \
         conda-forge, `conda install -c conda-forge rust-std-{TARGET}`"
    );

    let mut command = cargo.command(folder);
    command.args(["build", "--release", "--lib", "--target", TARGET]);
    command.args(["--message-format", "json-render-diagnostics"]).stderr(Stdio::inherit());
    command.arg("--config").arg(format!("target.{TARGET}.rustflags=['-Ctarget-feature=+simd128']"));
    let output = command.output().map_err(|error| Error::from(error).at("cargo"))?;
    succeeded("cargo", output.status)?;
    let Some(built) = last_wasm(&String::from_utf8_lossy(&output.stdout)) else {
        bail!("cargo made no .wasm file; Cargo.toml needs `crate-type = [\"cdylib\"]` under [lib]");
    };
    fs::copy(&built, into).map(drop).map_err(at(&built))
}

/// Cargo says where it put things, which is not always under `target`.
fn last_wasm(messages: &str) -> Option<PathBuf> {
    messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let mut files = message["filenames"].as_array()?.iter().filter_map(|it| it.as_str());
        files.find(|file| file.ends_with(".wasm")).map(PathBuf::from)
    })
}
