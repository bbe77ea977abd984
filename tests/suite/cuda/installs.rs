//! NVIDIA's libraries are found where users have them, taken as one set, and survived when broken.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use super::{nvidia, small_cnn};
use crate::support::{Project, assert_has};

const NAMES: [&str; 4] = ["NVRTC", "cuBLAS", "cuDNN", "NCCL"];
const PACKAGES: &str = "env/lib/python3.12/site-packages";

/// A machine with the driver alone, whatever the tests' own has.
fn bare() -> Project {
    let project = small_cnn();
    let (driver, path) = (project.install("driver", &["libcuda."]), std::env::var("PATH").unwrap());
    project.program_named("python3", "exit 1");
    let path = format!("{}:{path}", project.path("bin").display());
    let unset = ["TRAINER_CUDA_LIBRARIES", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"];
    let project = unset.iter().fold(project, |project, name| project.with(name, ""));
    project.with("LD_LIBRARY_PATH", driver.to_str().unwrap()).with("PATH", &path)
}

impl Project {
    fn program_named(&self, name: &str, script: &str) {
        let name = format!("bin/{name}");
        self.write(&name, format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(self.path(&name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    /// As `pip install torch` lays them out.
    fn install_wheels(&self) {
        let wheels = [
            ("cu13", &["libnvrtc", "libcublas"][..]),
            ("cudnn", &["libcudnn"]),
            ("nccl", &["libnccl"]),
        ];
        for (wheel, prefixes) in wheels {
            self.install(&format!("{PACKAGES}/nvidia/{wheel}/lib"), prefixes);
        }
    }

    fn at(self, variable: &'static str, folder: &str) -> Self {
        let folder = self.path(folder);
        self.with(variable, folder.to_str().unwrap())
    }

    /// The doctor's line for each library.
    fn lines(&self) -> [String; 4] {
        let report = self.ask("doctor").exited(0).stdout;
        NAMES.map(|name| {
            let lines: Vec<_> = report.lines().filter(|line| line.starts_with(name)).collect();
            assert_eq!(lines.len(), 1, "{report}");
            lines[0].to_owned()
        })
    }

    #[track_caller]
    fn assert_found_in(&self, folders: [&str; 4]) {
        for (line, folder) in self.lines().iter().zip(folders) {
            assert_found(line, &self.path(folder));
        }
    }

    fn compile(&self, library: &str, source: &str) {
        self.write("source.c", source);
        let (path, name) = (self.path(library), Path::new(library).file_name().unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Xlinker", "-soname", "-Xlinker"]).arg(name).arg("-o");
        assert!(cc.arg(path).arg(self.path("source.c")).status().unwrap().success());
    }
}

#[track_caller]
fn assert_found(line: &str, folder: &Path) {
    let [_, version, "at", path] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        panic!("{line}")
    };
    assert!(version.split('.').all(|it| it.parse::<u32>().is_ok()), "{line}");
    assert!(Path::new(path).starts_with(folder), "{line}");
}

#[test]
#[ignore = "slow tier"]
fn the_doctor_finds_pytorchs_own_libraries_with_or_without_a_driver() {
    let environment = nvidia::real_environment();
    for project in [bare().with("LD_LIBRARY_PATH", ""), bare()] {
        for line in project.with("VIRTUAL_ENV", environment.to_str().unwrap()).lines() {
            assert_found(&line, &environment);
            assert_has(line, &["/site-packages/nvidia/"]);
        }
    }
}

#[test]
#[ignore = "slow tier"]
fn wheels_are_found_in_a_venv_in_conda_and_through_python_alone() {
    for variable in ["VIRTUAL_ENV", "CONDA_PREFIX"] {
        let project = bare().at(variable, "env");
        project.install_wheels();
        project.assert_found_in([PACKAGES; 4]);
    }
    let project = bare();
    project.install_wheels();
    project.program_named("python3", &format!("echo; echo {}", project.path(PACKAGES).display()));
    project.assert_found_in([PACKAGES; 4]);
    assert_has(project.train("--device auto --ranks 2").stdout, &["cuda (Stand-in GPU), 2 ranks"]);
}

#[test]
#[ignore = "slow tier"]
fn the_environment_comes_first_then_the_toolkit_and_then_the_loaders_path() {
    let project = bare().at("LD_LIBRARY_PATH", "system");
    project.install("system", &["lib"]);
    project.assert_found_in(["system"; 4]);

    let project = project.at("CUDA_HOME", "toolkit");
    project.install("toolkit/lib64", &["libnvrtc", "libcublas"]);
    project.assert_found_in(["toolkit", "toolkit", "system", "system"]);

    let project = project.at("VIRTUAL_ENV", "env");
    project.install_wheels();
    project.assert_found_in([PACKAGES; 4]);

    // Half an install is not made whole from another.
    fs::remove_file(project.path(&format!("{PACKAGES}/nvidia/cu13/lib/libcublasLt.so.13")))
        .unwrap();
    project.assert_found_in(["toolkit", "toolkit", "system", "system"]);
    assert_has(project.train("").stderr, &["ignored", "libcublasLt.so.13 is missing"]);
}

#[test]
#[ignore = "slow tier"]
fn no_part_of_a_library_comes_from_another_install() {
    let project = bare().at("VIRTUAL_ENV", "env");
    project.install_wheels();
    // LD_LIBRARY_PATH outranks a library's own folder, so the loader by itself would take these.
    let aborts = "void abort(void); __attribute__((constructor)) void stop(void) { abort(); }";
    for part in ["libcublasLt.so.13", "libcudnn_cnn.so.9", "libnvrtc-builtins.so.13.0"] {
        project.compile(&format!("driver/{part}"), aborts);
    }
    let run = project.train("");
    assert!(run.events("fault").is_empty() && run.stderr.is_empty(), "{}", run.stderr);

    let project = project.with("STANDIN_CUBLASLT_VERSION", "131211");
    assert_has(project.ask("doctor").stdout, &["and its cuBLASLt 13.12.11"]);
}

#[test]
#[ignore = "slow tier"]
fn a_broken_cudnn_is_named_and_convolutions_fall_back() {
    let cut_short = |file: &str| {
        let project = small_cnn().without(file);
        let whole = fs::read(nvidia::standins(false)[0].1.join(file)).unwrap();
        project.write(&format!("own/{file}"), &whole[..2000]);
        project
    };
    for (project, why) in [
        (small_cnn().without("libcudnn_graph.so.9"), "libcudnn_graph.so.9 is missing"),
        (small_cnn().without("libcudnn_heuristic.so.9"), "libcudnn_heuristic.so.9 is missing"),
        (cut_short("libcudnn.so.9"), "loading it crashes (signal: 7"),
    ] {
        assert_has(&project.lines()[2], &["cannot be used", why]);
        let run = project.train("");
        assert_has(&run.stderr, &["convolutions use im2col and cuBLAS", why]);
        assert!(run.events("fault").is_empty() && project.counted("convolutions") == 0);
    }
}

#[test]
#[ignore = "slow tier"]
fn the_real_cudnn_without_its_parts_is_a_message() {
    let project = Project::empty().at("TRAINER_CUDA_LIBRARIES", "");
    symlink(nvidia::nvidia_folder().join("cudnn/lib/libcudnn.so.9"), project.path("libcudnn.so.9"))
        .unwrap();
    assert_has(&project.lines()[2], &["libcudnn_graph.so.9 is missing from its folder"]);
}

#[test]
#[ignore = "slow tier"]
fn a_slow_load_is_progress_and_an_endless_one_is_named() {
    let project = small_cnn().with("STANDIN_LOAD_SECONDS", "5");
    let run = project.train("limits.io=3s limits.stall=3s");
    assert!(run.events("fault").is_empty(), "{}", run.stderr);

    let project = small_cnn().with("STANDIN_LOAD_SECONDS", "600");
    let why = ["libcublas.so.13 cannot be used", "did not end within 3s (limits.startup)"];
    project.run("limits.startup=3s").exited(2).saying(&why);
}

#[test]
#[ignore = "slow tier"]
fn versions_are_recorded_and_a_resume_says_which_have_changed() {
    let project = small_cnn().with("STANDIN_CUDNN_VERSION", "91002");
    let libraries = project.train("").events("started")[0]["libraries"].clone();
    assert_eq!(libraries["cuDNN"], "9.10.2");
    assert!(libraries["cuBLAS"].is_string() && libraries["NVRTC"].is_string(), "{libraries}");

    let run = project.with("STANDIN_CUDNN_VERSION", "91900").run("train.max_steps=3").exited(0);
    assert_has(run.stderr, &["the run used cuDNN 9.10.2, and continues with 9.19.0"]);
}
