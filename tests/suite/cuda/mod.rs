//! `--device cuda`, against the stand-ins for NVIDIA's libraries. They show logic, not hardware.

mod choosing;
mod doctor;
mod fallbacks;
mod first_use;
mod installs;
mod memory;
#[path = "../../standins/support.rs"]
#[expect(dead_code, reason = "only the engine's tests read the headers")]
mod nvidia;
mod real_cudnn;
mod training;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use crate::support::Project;

/// A small convolutional net with batch norm, for two steps of nine micro-batches.
fn small_cnn() -> Project {
    let project = Project::new("tests/configs/augmented.toml").on_standins();
    project.edit("trainer.toml", "[16, 32]", "[4, 8]");
    project.edit("trainer.toml", "[256]", "[24]");
    project.edit("trainer.toml", "epochs = 2", "max_steps = 2");
    project
}

impl Project {
    pub fn on_standins(mut self) -> Self {
        self.device = "cuda";
        self.environment.extend(nvidia::standins(false));
        for (variable, folder) in [("STANDIN_FAULTS", "faults"), ("STANDIN_TRACE", "trace")] {
            fs::create_dir(self.path(folder)).unwrap();
            self.environment.push((variable, self.path(folder)));
        }
        self
    }

    pub fn on_real_gpus(mut self) -> Self {
        self.device = "cuda";
        self.environment.push(("VIRTUAL_ENV", nvidia::real_environment()));
        self.with("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    }

    pub fn with(mut self, variable: &'static str, value: &str) -> Self {
        self.environment.push((variable, value.into()));
        self
    }

    /// Links those of the stand-ins that start with one of `prefixes` into a folder.
    fn install(&self, folder: &str, prefixes: &[&str]) -> PathBuf {
        let (folder, all) = (self.path(folder), &nvidia::standins(false)[0].1);
        fs::create_dir_all(&folder).unwrap();
        for entry in fs::read_dir(all).unwrap().map(Result::unwrap) {
            if prefixes.iter().any(|it| entry.file_name().to_string_lossy().starts_with(it)) {
                symlink(entry.path(), folder.join(entry.file_name())).unwrap();
            }
        }
        folder
    }

    /// Takes a file of the stand-ins away, such as `libcudnn.so.9`.
    fn without(mut self, file: &str) -> Self {
        if !self.path("own").exists() {
            let own = self.install("own", &["lib"]);
            let variables = ["LD_LIBRARY_PATH", "TRAINER_CUDA_LIBRARIES"];
            self.environment.extend(variables.map(|name| (name, own.clone())));
        }
        fs::remove_file(self.path("own").join(file)).unwrap();
        self
    }

    /// An empty file keeps the machine's own driver from being found.
    fn without_driver(self) -> Self {
        let project = self.without("libcuda.so.1");
        project.write("own/libcuda.so.1", "");
        project
    }

    /// What the stand-ins have counted under a name, in all processes.
    pub fn counted(&self, name: &str) -> u64 {
        let files = fs::read_dir(self.path("trace")).unwrap();
        let text: String =
            files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()).collect();
        let counts =
            text.lines().filter_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
        counts.reduce(|sum, count| sum + count).expect("it is a name that is counted")
    }
}
