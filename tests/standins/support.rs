//! Finds NVIDIA's libraries and builds the stand-ins. Test programs include this by `#[path]`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .find(|folder| folder.join("tests/standins").is_dir())
        .expect("the package lies in the repository")
}

/// The `site-packages/nvidia` that PyTorch's wheels bring, with `cu13`, `cudnn` and `nccl` in it.
pub fn nvidia_folder() -> PathBuf {
    const ADVICE: &str = "NVIDIA's libraries come with the Python tools: run `./x test`, \
                          or set TRAINER_TEST_PYTHON to a Python with requirements/pytorch.txt";
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let find = || {
        let python = std::env::var_os("TRAINER_TEST_PYTHON")
            .map_or_else(|| repository().join("target/tools/python/bin/python"), PathBuf::from);
        let output = Command::new(python)
            .args(["-c", "import sysconfig as s; print(s.get_path('platlib'))"])
            .env_remove("LD_PRELOAD")
            .output()
            .expect(ADVICE);
        let folder = Path::new(String::from_utf8_lossy(&output.stdout).trim()).join("nvidia");
        assert!(folder.join("cu13").is_dir(), "{ADVICE}");
        folder
    };
    FOLDER.get_or_init(find).clone()
}

const PARTS: [&str; 3] = ["cu13", "cudnn", "nccl"];

/// The `VIRTUAL_ENV` that has the real libraries. The driver is not among them.
pub fn real_environment() -> PathBuf {
    nvidia_folder().ancestors().nth(4).expect("it is lib/python/site-packages/nvidia").into()
}

/// What the C++ compiler needs to find the real headers.
pub fn header_flags() -> Vec<OsString> {
    let folders = PARTS.map(|part| nvidia_folder().join(part).join("include"));
    let folders = [repository().join("tests/standins/toolkit")].into_iter().chain(folders);
    folders.flat_map(|folder| ["-isystem".into(), folder.into()]).collect()
}

/// Brings the stand-ins up to date, and gives their folder.
pub fn build(sanitize: bool, flags: &[&str]) -> PathBuf {
    let name = if sanitize { "standins-sanitized" } else { "standins" };
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let output = Command::new(repository().join("tests/standins/build"))
        .arg(nvidia_folder())
        .arg(&folder)
        .args(sanitize.then_some("--sanitize"))
        .args(flags)
        .output()
        .expect("tests/standins/build starts");
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{stdout}{stderr}");
    folder
}

/// The environment in which a program finds the stand-ins.
pub fn standins(sanitize: bool) -> Vec<(&'static str, PathBuf)> {
    static FOLDERS: [OnceLock<PathBuf>; 2] = [OnceLock::new(), OnceLock::new()];
    let folder = FOLDERS[usize::from(sanitize)].get_or_init(|| build(sanitize, &[]));
    let mut environment = vec![
        ("LD_LIBRARY_PATH", folder.clone()),
        ("TRAINER_CUDA_LIBRARIES", folder.clone()),
        ("XDG_CACHE_HOME", folder.join("cache")),
    ];
    if sanitize {
        let runtime = Command::new("c++").arg("-print-file-name=libasan.so").output().unwrap();
        environment.push(("LD_PRELOAD", String::from_utf8_lossy(&runtime.stdout).trim().into()));
        environment.push(("ASAN_OPTIONS", "detect_leaks=0".into()));
    }
    environment
}
