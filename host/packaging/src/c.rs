//! C projects: bindings generated for their kinds, and any clang that has a WASI library.

use std::path::{Path, PathBuf};
use std::{env, fs};

use trainer_base::limits::Size;
use trainer_core::{Error, Result};
use wit_bindgen_core::Files;
use wit_bindgen_core::wit_parser::{Resolve, SourceMap};

use crate::carried;
use crate::carried::{SDK, Tree, WORLD, at};
use crate::tools::{c_compiler, succeeded};

/// Debug information gives a crash its files and lines, and zig would turn `assert` off.
const FLAGS: &str = "-O2 -g -msimd128 -mexec-model=reactor -Wall -UNDEBUG -fno-sanitize=undefined \
                     -fdebug-compilation-dir=.";

pub fn sdk(contract: &Tree) -> Result<Tree> {
    let bindings =
        bindings(contract).map_err(|why| Error::new(why).at("generating the bindings"))?;
    Ok([carried::tree("plugin-sdk/c", ""), bindings].concat())
}

/// `contract.h`, `contract.c`, and the object file that tells the host their types.
fn bindings(contract: &Tree) -> Result<Tree, String> {
    let mut sources = SourceMap::new();
    for (path, text) in contract {
        sources.push(Path::new(path), String::from_utf8_lossy(text));
    }
    let (mut resolve, mut files) = (Resolve::default(), Files::default());
    let group = sources.parse().map_err(|(_, error)| error.to_string())?;
    let package = resolve.push_group(group).map_err(|error| error.to_string())?;
    let generated = resolve.select_world(&[package], Some(WORLD)).and_then(|world| {
        wit_bindgen_c::Opts::default().build().generate(&mut resolve, world, &mut files)
    });
    generated.map_err(|error| format!("{error:#}"))?;
    Ok(files.iter().map(|(name, contents)| (name.into(), contents.into())).collect())
}

pub fn build(folder: &Path, stack: Size, into: &Path) -> Result<()> {
    let mut command = c_compiler(folder)?.command(folder);
    command.args(FLAGS.split(' ')).args(["-I", SDK]);
    command.arg(format!("-Wl,-z,stack-size={}", stack.0));
    command.args(env::var("CFLAGS").unwrap_or_default().split_whitespace());
    for part in ["src", SDK] {
        command.args(inputs(folder, part)?);
    }
    let status = command.arg("-o").arg(into).status();
    succeeded("the C compiler", status.map_err(|error| Error::from(error).at("the C compiler"))?)
}

/// The sources and objects in one folder of the project, by their paths from its top.
fn inputs(project: &Path, part: &str) -> Result<Vec<PathBuf>> {
    let folder = project.join(part);
    let mut paths = Vec::new();
    for entry in fs::read_dir(&folder).map_err(at(&folder))? {
        let name = entry.map_err(at(&folder))?.file_name();
        let text = name.to_string_lossy();
        if !text.starts_with('.') && (text.ends_with(".c") || text.ends_with(".o")) {
            paths.push(Path::new(part).join(name));
        }
    }
    paths.sort();
    Ok(paths)
}
