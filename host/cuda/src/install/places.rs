//! Where libraries are looked for: the Python environment, then the toolkit, then the system.

use std::collections::HashSet;
use std::env::{split_paths, var_os};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use trainer_base::{Limits, process};

/// Folders, as in `PATH`, that take the place of all others.
const OVERRIDE: &str = "TRAINER_CUDA_LIBRARIES";

/// The folders of one install.
pub(super) struct Place(Vec<PathBuf>);

impl Place {
    pub fn files(&self, name: &str) -> Vec<PathBuf> {
        // A link that leads nowhere is a broken install, and not an absent one.
        let paths = self.0.iter().map(|folder| folder.join(name));
        paths.filter(|path| path.symlink_metadata().is_ok()).collect()
    }
}

/// In order of preference. No folder comes twice.
pub(super) fn all(limits: &Limits) -> Vec<Place> {
    let places = match paths_in(OVERRIDE) {
        given if given.is_empty() => [python(limits), toolkits(), vec![system(limits)]].concat(),
        given => vec![given],
    };
    let mut seen = HashSet::new();
    let mut is_new = |folder: &PathBuf| folder.canonicalize().is_ok_and(|it| seen.insert(it));
    places.into_iter().map(|it| Place(it.into_iter().filter(&mut is_new).collect())).collect()
}

/// An empty entry would stand for the working directory, which is no place to take code from.
fn paths_in(variable: &str) -> Vec<PathBuf> {
    let value = var_os(variable).unwrap_or_default();
    split_paths(&value).filter_map(|path| std::path::absolute(path).ok()).collect()
}

/// The entries of a folder whose names start so, in order.
pub(super) fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    let named = all.filter(|entry| entry.file_name().as_bytes().starts_with(prefix.as_bytes()));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn python(limits: &Limits) -> Vec<Vec<PathBuf>> {
    let wheels = |packages: PathBuf| -> Vec<_> {
        entries(&packages.join("nvidia"), "").iter().map(|it| it.join("lib")).collect()
    };
    let mut places = Vec::new();
    for prefix in ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().flat_map(paths_in) {
        let lib = prefix.join("lib");
        places.extend(entries(&lib, "python").iter().map(|it| wheels(it.join("site-packages"))));
        // Where conda's own packages put them.
        places.push(vec![lib]);
    }
    // A container's Python, or one that `pip install --user` serves, is not activated.
    let search_path = ask("python3", &["-c", "import sys; print(*sys.path, sep='\\n')"], limits);
    places.extend(search_path.into_iter().filter(|it| it.is_absolute()).map(wheels));
    places
}

fn toolkits() -> Vec<Vec<PathBuf>> {
    let toolkit = |root: PathBuf| vec![root.join("lib64"), root.join("lib")];
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().flat_map(paths_in).map(toolkit);
    named.chain([paths_in("LD_LIBRARY_PATH"), toolkit("/usr/local/cuda".into())]).collect()
}

/// The folders in the loader's cache, whose lines end in `=> PATH`.
fn system(limits: &Limits) -> Vec<PathBuf> {
    let folder =
        |line: &PathBuf| Some(Path::new(line.to_str()?.split_once(" => ")?.1).parent()?.into());
    let mut folders: Vec<_> =
        ask("/sbin/ldconfig", &["-p"], limits).iter().filter_map(folder).collect();
    folders.dedup();
    folders
}

/// The lines that a program prints: none if it is not there.
fn ask(program: &str, arguments: &[&str], limits: &Limits) -> Vec<PathBuf> {
    let output = process::output(Command::new(program).args(arguments), (limits.io, "limits.io"));
    let printed = output.map(|output| output.stdout).unwrap_or_default();
    printed.split(|&byte| byte == b'\n').map(|line| OsStr::from_bytes(line).into()).collect()
}
