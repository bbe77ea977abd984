//! Finds NVIDIA's libraries and builds the stand-ins. Test programs include this by `#[path]`.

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

/// Brings the stand-ins up to date, and returns the folder to put in `LD_LIBRARY_PATH`.
pub fn standins(sanitize: bool) -> PathBuf {
    static FOLDERS: [OnceLock<PathBuf>; 2] = [OnceLock::new(), OnceLock::new()];
    let build = || {
        let name = if sanitize { "standins-sanitized" } else { "standins" };
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        let status = Command::new(repository().join("tests/standins/build"))
            .arg(nvidia_folder())
            .arg(&folder)
            .args(sanitize.then_some("--sanitize"))
            .status()
            .expect("tests/standins/build starts");
        assert!(status.success(), "the stand-ins did not build");
        folder
    };
    FOLDERS[usize::from(sanitize)].get_or_init(build).clone()
}
