//! `trainer plugin inspect` and `list`: what plugins say of themselves.

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use serde_json::{Map, Value as Json, json};
use trainer_base::output::{print_json, print_line, print_table};
use trainer_base::{ConfigError, Limits};
use trainer_config::schema::Keys;
use trainer_sandbox::Manifest;
use trainer_setup::catalog::Catalog;
use trainer_setup::sandbox;

use crate::plugin_file::PluginFile;

pub fn inspect(file: &Path, as_json: bool) -> Result<(), ConfigError> {
    let (file, sandbox) =
        (PluginFile::find(file)?, sandbox(Limits::default(), &Default::default())?);
    let refuse = |why: String| ConfigError::new(file.origin(), why);
    let plugin = sandbox.admit(&file.name, &file.wasm).map_err(|why| refuse(why.to_string()))?;
    let manifest = &plugin.manifest;
    let mut tables = Vec::new();
    for &kind in &manifest.kinds {
        let schema = plugin.schema(kind).map_err(|fault| refuse(fault.message.clone()))?;
        tables.push((kind, Keys::parse(&schema).map_err(refuse)?));
    }

    if as_json {
        let keys = tables.iter().map(|(kind, keys)| (kind.to_string(), json!(keys.all)));
        let mut all = facts(&file, manifest);
        all["keys"] = keys.collect::<Map<_, _>>().into();
        print_json(&all);
        return Ok(());
    }
    let size = ByteSize(file.wasm.len() as u64);
    let heads = [
        ("plugin", format!("{} ({}, {size})", file.name, file.origin())),
        ("version", file.version().unwrap_or("none given".into())),
        ("kinds", kinds(manifest)),
        ("contract", manifest.contract.clone()),
        ("sha256", file.sha256()),
    ];
    let imports = manifest.imports.iter().enumerate();
    let imports = imports.map(|(nth, it)| (if nth == 0 { "imports" } else { "" }, it.clone()));
    print_table("", heads.into_iter().chain(imports).map(|(head, text)| [head.into(), text]));
    for (kind, keys) in tables {
        if keys.all.is_empty() {
            print_line(format_args!("\nAs a {kind}, it has no keys."));
        } else {
            print_line(format_args!("\nAs a {kind}:"));
            keys.print("  ");
        }
    }
    Ok(())
}

/// A file that cannot be loaded is listed with the reason, and hides no other.
pub fn list(folders: &[PathBuf], as_json: bool) -> Result<(), ConfigError> {
    let limits = Limits::default();
    let (catalog, sandbox) =
        (Catalog::new(folders, limits.io)?, sandbox(limits, &Default::default())?);
    let mut rows = vec![["NAME", "KINDS", "CONTRACT", "SHA256", "FROM"].map(String::from)];
    let mut objects = Vec::new();
    for name in catalog.names() {
        let file = PluginFile::read(&catalog, name).map_err(|error| error.to_string());
        let surveyed = file.and_then(|file| match sandbox.survey(&file.wasm) {
            Ok(manifest) => Ok((file, manifest)),
            Err(why) => Err(format!("{}: {why}", file.origin())),
        });
        match surveyed {
            Ok((file, manifest)) => {
                let (contract, hash) = (manifest.contract.clone(), file.sha256()[..12].into());
                rows.push([name.into(), kinds(&manifest), contract, hash, file.origin()]);
                objects.push(facts(&file, &manifest));
            }
            Err(why) => {
                objects.push(json!({ "name": name, "error": why }));
                rows.push([name.into(), "-".into(), "-".into(), "-".into(), why]);
            }
        }
    }
    if as_json {
        print_json(&objects)
    } else {
        print_table("", rows)
    }
    Ok(())
}

fn kinds(manifest: &Manifest) -> String {
    manifest.kinds.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

fn facts(file: &PluginFile, Manifest { kinds, contract, imports }: &Manifest) -> Json {
    json!({
        "name": file.name,
        "version": file.version(),
        "path": file.path.as_ref().map(|path| path.to_string_lossy()),
        "bytes": file.wasm.len(),
        "sha256": file.sha256(),
        "kinds": kinds,
        "contract": contract,
        "imports": imports,
    })
}
