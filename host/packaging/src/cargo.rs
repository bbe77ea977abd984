//! What Cargo and rustc are told, so that a plugin builds for the sandbox, and to the same bytes
//! in any folder.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde::Deserialize;
use trainer_core::{Error, Result, bail};

use crate::carried::{self, at};
use crate::tools::{Tool, c_compiler, succeeded};

/// What `cargo metadata` says.
#[derive(Deserialize)]
pub struct Metadata {
    packages: Vec<Package>,
    target_directory: PathBuf,
    workspace_root: PathBuf,
}

#[derive(Deserialize)]
struct Package {
    version: String,
    manifest_path: PathBuf,
}

/// Cargo's own errors go to the terminal.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(Stdio::inherit()).output().map_err(|it| Error::from(it).at("cargo"))?;
    succeeded("cargo", output.status).map(|()| String::from_utf8_lossy(&output.stdout).into())
}

impl Metadata {
    pub fn of(cargo: &Tool, folder: &Path, target: &str) -> Result<Self> {
        let words = ["metadata", "--format-version=1", "--filter-platform", target];
        Ok(serde_json::from_str(&output_of(cargo.command(folder).args(words))?)?)
    }

    /// Of the package in that folder.
    pub fn version(&self, folder: &Path) -> Option<String> {
        let own = self.packages.iter().find(|it| it.manifest_path.parent() == Some(folder));
        own.map(|package| package.version.clone())
    }

    /// Each folder that has sources, and what it is called in the plugin. Later ones win.
    pub fn renamed_folders(&self, (rust_sources, commit): (&Path, &str)) -> Vec<(PathBuf, String)> {
        let others =
            self.packages.iter().filter(|it| !it.manifest_path.starts_with(&self.workspace_root));
        let others =
            BTreeSet::from_iter(others.filter_map(|it| it.manifest_path.ancestors().nth(2)));
        let own = [
            (rust_sources.into(), format!("/rustc/{commit}")),
            (self.workspace_root.clone(), String::new()),
            (self.target_directory.clone(), "target".into()),
        ];
        others.into_iter().map(|folder| (folder.into(), "/cargo".into())).chain(own).collect()
    }

    /// Writes a script that both rustc and build scripts can use as their C compiler for WASI.
    pub fn write_c_compiler(&self, folder: &Path) -> Result<PathBuf> {
        // Zig refuses some of what they pass, and has no need of it. And to rustc a library is shared.
        let script = format!(
            r#"#!/bin/sh
for word do
    shift
    case $word in
        --target=* | -nodefaultlibs) ;;
        -Wl,--allow-undefined | -Wl,--no-demangle | -Wl,--no-export-dynamic | -Wl,--stack-first) ;;
        -shared) set -- "$@" -mexec-model=reactor ;;
        *) set -- "$@" "$word" ;;
    esac
done
exec {} -msimd128 -fno-sanitize=undefined "$@"
"#,
            c_compiler(folder)?.line()
        );
        let path = self.target_directory.join("wasi-clang");
        carried::write(&path, script.as_bytes())?;
        fs::set_permissions(&path, Permissions::from_mode(0o755)).map_err(at(&path)).map(|()| path)
    }
}

/// The SDK's features that make the plugin's dependencies draw from the sample's key.
pub fn randomness_features(cargo: &Tool, folder: &Path, target: &str) -> Result<Vec<String>> {
    let words = ["tree", "--edges=normal,no-proc-macro", "--prefix=none", "--format={lib} {f} {p}"];
    let tree = output_of(cargo.command(folder).args(words).args(["--target", target]))?;
    let mut wanted = BTreeSet::new();
    for line in tree.lines() {
        let [library, features, _, version, ..] = Vec::from_iter(line.split(' '))[..] else {
            continue;
        };
        let has = |feature| features.split(',').any(|it| it == feature);
        let keeps_generator =
            has("thread_rng") || version.starts_with("v0.8.") && has("std") && has("std_rng");
        wanted.insert(match (library, version.rsplit_once('.').unwrap_or_default().0) {
            ("getrandom", "v0.2") => "getrandom-0-2",
            ("getrandom", _) => "getrandom",
            ("rand", "v0.9") if keeps_generator => "rand-0-9",
            ("rand", "v0.10") if keeps_generator => "rand-0-10",
            ("rand", _) if keeps_generator => bail!(
                "rand {version} keeps a generator that cannot be made to follow the sample's key. Use \
                 rand 0.9 or 0.10; or turn off its default features, and seed one with `key.bits(0)`"
            ),
            _ => continue,
        });
    }
    Ok(wanted.into_iter().map(|feature| format!("--features=trainer-sdk/{feature}")).collect())
}
