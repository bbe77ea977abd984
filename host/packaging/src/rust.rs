//! Rust projects: the SDK as a workspace of its own inside the project, and plain Cargo.

use std::path::{Path, PathBuf};
use std::{env, fs};

use toml::{Table, Value};
use trainer_base::limits::Size;
use trainer_core::{Result, bail};

use crate::cargo::{Metadata, output_of, randomness_features};
use crate::carried;
use crate::carried::{Tree, at};
use crate::tools::Tool;

const BARE: &str = "wasm32-unknown-unknown";
const WASI: &str = "wasm32-wasip1";
/// The crates in the SDK's folder, each `trainer-` and that.
const CRATES: [&str; 4] = ["core", "data", "text", "vision"];

pub fn sdk() -> Result<Tree> {
    let parts = CRATES.into_iter().chain(["src"]);
    let mut files = Vec::from_iter(
        parts.flat_map(|it| carried::tree(&format!("plugin-sdk/{it}"), &format!("{it}/"))),
    );
    files.push(("README.md".into(), carried::file("plugin-sdk/README.md").into()));
    files.push(("Cargo.toml".into(), manifest()?.to_string().into()));
    Ok(files)
}

/// The SDK's manifest, as the root of a workspace that has what it inherits from ours.
fn manifest() -> Result<Table> {
    let mut workspace = carried::file("Cargo.toml").parse::<Table>()?["workspace"].clone();
    workspace["members"] = CRATES.to_vec().into();
    if let Value::Table(dependencies) = &mut workspace["dependencies"] {
        dependencies.retain(|_, dependency| {
            let Some(path) = dependency.get_mut("path") else { return true };
            let within = path.as_str().and_then(|it| it.strip_prefix("plugin-sdk"));
            within.map(|it| format!(".{it}")).map(|it| *path = it.into()).is_some()
        });
    }
    let mut manifest: Table = carried::file("plugin-sdk/Cargo.toml").parse()?;
    manifest.insert("workspace".into(), workspace);
    Ok(manifest)
}

/// Gives the package's version.
pub fn build(folder: &Path, stack: Size, has_wasi: bool, into: &Path) -> Result<Option<String>> {
    let target = if has_wasi { WASI } else { BARE };
    let (cargo, rustc) =
        (Tool::new(["cargo"]), Tool::new([env::var_os("RUSTC").unwrap_or("rustc".into())]));
    let libraries = rustc.ask(folder, &["--print", "target-libdir", "--target", target]);
    let (Some(_), Some(libraries)) = (cargo.ask(folder, &["--version"]), libraries) else {
        bail!(
            "Rust's cargo and rustc were not found. Install rustup from https://rustup.rs, then run \
             `rustup default stable && rustup target add {target}`"
        );
    };
    let sources = Path::new(&libraries).ancestors().nth(2).unwrap_or(folder).join("src/rust");
    let mut command = cargo.command(folder);
    command.args(["build", "--release", "--lib", "--target", target]);
    match Path::new(&libraries).is_dir() {
        true => {}
        // conda-forge has no library for WASI, only its source.
        false if has_wasi && sources.join("library").is_dir() => {
            command.env("RUSTC_BOOTSTRAP", "1").arg("-Zbuild-std=std,panic_abort");
        }
        false => bail!(
            "Rust has no {target} target. Run `rustup target add {target}`; or, if Rust is from \
             conda-forge, `conda install -c conda-forge {}`",
            if has_wasi { "rust-src".into() } else { format!("rust-std-{target}") }
        ),
    }

    let metadata = Metadata::of(&cargo, folder, target)?;
    let about = rustc.ask(folder, &["-vV"]).unwrap_or_default();
    let commit =
        about.lines().find_map(|line| line.strip_prefix("commit-hash: ")).unwrap_or_default();
    let renamed = metadata.renamed_folders((&sources, commit));
    let mut flags = vec![
        "-Ctarget-feature=+simd128".to_owned(),
        r#"--cfg=getrandom_backend="custom""#.into(),
        format!("-Clink-args=-z stack-size={}", stack.0),
    ];
    if has_wasi {
        let compiler = metadata.write_c_compiler(folder)?;
        command
            .env("CC_wasm32_wasip1", &compiler)
            .env("CARGO_TARGET_WASM32_WASIP1_LINKER", &compiler);
        flags.extend(["-Clinker-flavor=gcc", "-Clink-self-contained=no"].map(String::from));
    }
    flags.extend(
        renamed.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())),
    );
    flags.extend(users_flags());
    // Either would replace all flags of any config.
    command.env_remove("CARGO_ENCODED_RUSTFLAGS").env_remove("RUSTFLAGS");
    command.arg("--config").arg(format!("target.{target}.rustflags={}", Value::from(flags)));
    command.args(randomness_features(&cargo, folder, target)?);

    let messages = output_of(command.args(["--message-format", "json-render-diagnostics"]));
    let messages = messages.map_err(|mut error| {
        if !has_wasi {
            error.message += ". If a crate holds C, or needs an operating system, set `wasi = true` in plugin.toml";
        }
        error
    })?;
    let Some(built) = last_wasm(&messages) else {
        bail!("cargo made no .wasm file; Cargo.toml needs `crate-type = [\"cdylib\"]` under [lib]");
    };
    fs::copy(&built, into).map_err(at(&built)).map(|_| metadata.version(folder))
}

/// As Cargo would read them.
fn users_flags() -> Vec<String> {
    let encoded = env::var("CARGO_ENCODED_RUSTFLAGS").map(|it| (it, '\x1f'));
    let (flags, separator) = encoded.unwrap_or((env::var("RUSTFLAGS").unwrap_or_default(), ' '));
    flags.split(separator).map(str::trim).filter(|it| !it.is_empty()).map(String::from).collect()
}

/// Cargo says where it put things, which is not always under `target`.
fn last_wasm(messages: &str) -> Option<PathBuf> {
    messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        let mut files = message["filenames"].as_array()?.iter().filter_map(|it| it.as_str());
        files.find(|file| file.ends_with(".wasm")).map(PathBuf::from)
    })
}
