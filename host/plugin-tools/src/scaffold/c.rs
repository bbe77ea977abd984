//! C projects: bindings generated for their kinds, and any clang that has a WASI library.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use trainer_core::{Error, Result, bail};
use wit_bindgen_core::Files;
use wit_bindgen_core::wit_parser::{Resolve, SourceMap};

use crate::scaffold::carried;
use crate::scaffold::carried::{SDK, Tree, WORLD, at};
use crate::scaffold::tools::{Tool, succeeded};

/// Debug information gives a crash its files and lines, and zig would turn `assert` off.
const FLAGS: &str = "-O2 -g -msimd128 -mexec-model=reactor -Wall -UNDEBUG -fno-sanitize=undefined \
                     -fdebug-compilation-dir=. -Wl,-z,stack-size=1048576";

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

pub fn build(folder: &Path, into: &Path) -> Result<()> {
    let mut command = compiler(folder)?.command(folder);
    command.args(FLAGS.split(' ')).args(["-I", SDK]);
    command.args(env::var("CFLAGS").unwrap_or_default().split_whitespace());
    for part in ["src", SDK] {
        command.args(inputs(folder, part)?);
    }
    let status = command.arg("-o").arg(into).status();
    succeeded("the C compiler", status.map_err(|error| Error::from(error).at("the C compiler"))?)
}

fn compiler(folder: &Path) -> Result<Tool> {
    let works = |tool: &Tool| tool.ask(folder, &["--version"]).is_some();
    if let Some(sdk) = env::var_os("WASI_SDK_PATH").filter(|path| !path.is_empty()) {
        let clang = std::path::absolute(Path::new(&sdk).join("bin/clang"))?;
        // With the stack first, as zig has it, an overflow traps.
        let flags = ["--target=wasm32-wasip1", "-Wl,--stack-first"].map(OsStr::new);
        let tool = Tool::new([clang.as_os_str()].iter().chain(&flags));
        if !works(&tool) {
            bail!("WASI_SDK_PATH is set, but {} does not run", clang.display());
        }
        return Ok(tool);
    }
    let zigs: [&[&str]; 2] = [&["zig"], &["python3", "-m", "ziglang"]];
    let mut zigs =
        zigs.iter().map(|zig| Tool::new(zig.iter().chain(&["cc", "-target", "wasm32-wasi"])));
    zigs.find(works).ok_or_else(|| {
        Error::new(
            "no C compiler for WebAssembly was found. Run `python3 -m pip install ziglang`, or \
             set WASI_SDK_PATH to a wasi-sdk",
        )
    })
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
