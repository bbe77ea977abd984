//! docs/from-pytorch.md, followed as it is written.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use crate::support::{Project, assert_has, number, pytorch, repository};

#[test]
#[ignore = "slow tier"]
fn every_command_of_the_guide_works() {
    let (project, python) = (Project::digits(), pytorch());

    let guide = fs::read_to_string(repository().join("docs/from-pytorch.md")).unwrap();
    let mut commands = String::new();
    for block in guide.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", lines) => commands += lines,
            (_, file) => project.write(&file.lines().next().unwrap()["# ".len()..], file),
        }
    }
    assert_has(
        &commands,
        &["torchrun", "fit.py", "trainer --ranks 2", "trainer predict", "check.py"],
    );

    let programs = [Path::new(python.get_program()), &project.program];
    let inherited = env::var_os("PATH").unwrap();
    let folders =
        programs.iter().map(|it| it.parent().unwrap().into()).chain(env::split_paths(&inherited));
    let output = Command::new("timeout")
        .args(["600", "bash", "-ec", &commands])
        .current_dir(project.path(""))
        .envs(project.environment.iter().cloned())
        .env("PATH", env::join_paths(folders).unwrap())
        .env("PYTHONPATH", repository().join("python"))
        .envs([
            ("OMP_NUM_THREADS", "1"),
            ("GLOO_SOCKET_IFNAME", "lo"),
            ("CUDA_VISIBLE_DEVICES", ""),
        ])
        .output()
        .unwrap();
    let [said, complaints] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{said}{complaints}");

    for table in guide.split("\n\n").filter(|it| it.starts_with("[data.")) {
        assert_has(&said, &[table]);
    }
    let accuracy = |run: &str| {
        let summary = project.read(&format!("runs/{run}/summary.json"));
        number(&serde_json::from_str::<serde_json::Value>(&summary).unwrap()["eval"]["accuracy"])
    };
    assert!(["fit", "net", "more"].into_iter().all(|run| accuracy(run) > 0.93), "{said}");
    assert_has(&said, &[&format!("PyTorch agrees, with accuracy {:.4}", accuracy("net"))]);
}
