//! `--device cuda`, against the stand-ins for NVIDIA's libraries. They show logic, not hardware.

mod choosing;
mod doctor;
#[path = "../../standins/support.rs"]
#[expect(dead_code, reason = "only the engine's tests read the headers")]
mod nvidia;
mod training;

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::Project;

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
        let libraries = nvidia::real_libraries().into();
        self.environment.extend([("LD_LIBRARY_PATH", libraries)]);
        self.with("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    }

    fn with(mut self, variable: &'static str, value: &str) -> Self {
        self.environment.push((variable, value.into()));
        self
    }

    /// Hides a stand-in, such as `libcudnn`. An empty file keeps the machine's own from being found.
    fn without(mut self, library: &str) -> Self {
        let folder = self.path(&format!("without-{library}"));
        fs::create_dir(&folder).unwrap();
        let (_, all) = self.environment.iter().rfind(|it| it.0 == "LD_LIBRARY_PATH").unwrap();
        for entry in fs::read_dir(all).unwrap().map(Result::unwrap) {
            let place = folder.join(entry.file_name());
            match entry.file_name().to_string_lossy().starts_with(&format!("{library}.")) {
                true => fs::write(place, "").unwrap(),
                false => symlink(entry.path(), place).unwrap(),
            }
        }
        self.environment.push(("LD_LIBRARY_PATH", folder));
        self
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
