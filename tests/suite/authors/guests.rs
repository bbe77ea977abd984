//! The closed WASI, from inside a Python guest.

use std::fs;
use std::io::ErrorKind;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::sync::LazyLock;

use rustix::fs::{CWD, Mode, mkfifoat};

use super::{assert_conforms, scaffold};
use crate::support::{Project, assert_has, repository};

static PRYING: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let project = scaffold("dataset", "prying", "python");
    project.write("plugin.py", fs::read(repository().join("tests/guests/prying.py")).unwrap());
    project.ask("plugin build").exited(0);
    // Compiled once here, and not by each test at the same time.
    project.ask("plugin inspect plugins/prying.wasm").exited(0);
    fs::read(project.path("plugins/prying.wasm")).unwrap()
});

fn prying() -> Project {
    let project = Project::empty();
    project.write("plugins/prying.wasm", &*PRYING);
    project.write("granted/open.txt", "the open file");
    project.write("private.txt", "the private file");
    project.write(
        "trainer.toml",
        r#"model.plugin = "mlp"
           loss.plugin = "mse"
           data.train = { plugin = "prying", path = "granted" }
           optimizer.kind = "adam"
           train = { epochs = 2, batch = 28, micro_batch = 4 }"#,
    );
    project
}

#[test]
#[ignore = "slow tier"]
fn a_python_guest_reads_only_its_granted_paths() {
    let (mut project, listener) = (prying(), TcpListener::bind("127.0.0.1:0").unwrap());
    project.write("granted/deep/large.bin", vec![7; 3_000_001]);
    symlink("../private.txt", project.path("granted/link.txt")).unwrap();
    symlink("..", project.path("granted/up")).unwrap();
    mkfifoat(CWD, project.path("granted/pipe"), Mode::RWXU).unwrap();
    project.environment.push(("TRAINER_TEST_SECRET", "hush".into()));
    let (outside, port) = (project.path("private.txt"), listener.local_addr().unwrap().port());
    let run =
        project.train(&format!("data.train.outside={} data.train.port={port}", outside.display()));

    let (denied, read_only) = ("PermissionError", "OSError: Read-only file system");
    for (titles, outcome) in [
        (&["inside", "by its whole path"][..], "the open file"),
        (&["large"], "3000001"),
        (&["walk"], "['deep/large.bin']"),
        (&["absent"], "FileNotFoundError"),
        (&["dots", "dots to nothing", "absolute", "link", "linked folder", "stat", "root"], denied),
        (&["pipe", "long"], "OSError"),
        (&["overwrite", "append", "create", "mkdir", "unlink", "rename"], read_only),
        (&["tcp", "udp"], denied),
        (&["secret"], "None"),
        (&["input"], "''"),
        (&["year"], "2000"),
    ] {
        titles
            .iter()
            .for_each(|title| assert_has(&run.stdout, &[&format!("\": {title}: {outcome}")]));
    }
    assert!(!run.stdout.contains("private file"));
    assert_has(&run.stderr, &["cannot read ./granted/link.txt: outside the plugin's `path`"]);
    assert_eq!(project.read("granted/open.txt"), "the open file");
    assert_eq!(fs::read_dir(project.path("granted")).unwrap().count(), 5);
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_has(&run.stderr, &[r"warning: dataset plugin ", r"\u{1b}[2Jloud\rerror: forged"]);
    assert!(!run.stderr.contains(['\u{1b}', '\r']));
}

#[test]
#[ignore = "slow tier"]
fn a_python_guests_randomness_depends_on_the_seed_and_not_the_ranks() {
    let project = prying();
    assert_conforms(&project, "plugins/prying.wasm");
    let on_one = project.train("--ranks 1").result();
    assert_eq!(project.train("--ranks 3 loader.threads=2").result(), on_one);

    // With one order and the same initial weights, only the samples can differ.
    let fixed = "sampler.plugin=sequential loss.plugin=spy model.plugin=spy train.epochs=1";
    project.write("plugins/spy.wasm", crate::support::test_plugin("spy"));
    let targets = |seed| {
        let run = project.train(&format!("{fixed} seed={seed}"));
        run.events("step")
            .iter()
            .map(|step| step["mean_target"].as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    let (first, second) = (targets(1), targets(2));
    assert!(first[0] != first[1] && first[0] != second[0], "{first:?} {second:?}");
}

#[test]
#[ignore = "slow tier"]
fn a_python_guests_images_arrive_intact_and_leak_no_memory() {
    let project = prying();
    let ramp = (0..16).rev().flat_map(|row| (0..16).flat_map(move |column| [16 * row + column; 3]));
    project.write("granted/ramp.bmp", super::bitmap(16, 16, ramp.collect()));
    assert_conforms(&project, "plugins/prying.wasm data.train.picture=ramp.bmp");

    project.write("plugins/spy.wasm", crate::support::test_plugin("spy"));
    let table = "{plugin='prying',path='granted',picture='ramp.bmp'}";
    project.train(&format!("data.train={table} data.eval={table} metrics=[{{plugin='spy'}}]"));
    let seen = project.read("out/kept/spy/samples.jsonl");
    let first: serde_json::Value = serde_json::from_str(seen.lines().next().unwrap()).unwrap();
    assert_eq!(first["image"]["values"], serde_json::json!((0..256).collect::<Vec<_>>()));
}

#[test]
#[ignore = "slow tier"]
fn a_python_guests_faults_are_reported_and_survived() {
    let project = prying();
    for (does, kind, says) in [
        (
            "divide",
            "plugin_error",
            &[
                "ZeroDivisionError",
                "at divide (plugin.py:",
                "return top / bottom",
                "at Prying.get (plugin.py:",
            ][..],
        ),
        ("sleep limits.plugin_call=2s", "plugin_timeout", &["did not return within 2s"]),
        (
            "trespass",
            "plugin_error",
            &["PermissionError", "private.txt: outside the plugin's `path`"],
        ),
        ("exit", "plugin_trap", &["it called `exit` of wasi:cli/exit"]),
        ("hoard", "plugin_memory", &["more than 4096 files"]),
    ] {
        let run = project.train(&format!("--ranks 2 data.train.does={does}"));
        assert_eq!(run.events("fault")[0]["kind"], kind, "{}", run.stderr);
        assert_has(&run.stderr, says);
        assert_eq!(run.summary["skipped_samples"][0], "sample 5");
    }
}

#[test]
#[ignore = "slow tier"]
fn a_module_with_native_code_is_refused_at_the_build() {
    let project = scaffold("loss", "mine", "python");
    project.write("plugin.py", format!("import numpy\n{}", project.read("plugin.py")));
    assert_has(
        project.ask("plugin build").exited(2).stderr,
        &["numpy", "plugin.py:1", "did not build"],
    );
}
