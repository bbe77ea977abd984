//! What a plugin can and cannot reach.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::support::{Project, test_plugin};

fn peeking(file: &str) -> String {
    format!(
        "--overwrite --ranks 2 limits.bad_samples=0 \
         data.train.path=granted data.train.at=105 data.train.peek={file}"
    )
}

#[test]
fn a_plugin_reads_only_what_its_table_grants() {
    let project = Project::unruly();
    project.write("granted/open.txt", "the open file");
    project.write("private.txt", "the private file");
    symlink("../private.txt", project.path("granted/link.txt")).unwrap();
    assert!(project.run(&peeking("open.txt")).exited(0).stdout.contains("peeked at the open file"));

    let absolute = project.path("private.txt");
    for way_out in ["../private.txt", "../absent.txt", "link.txt", absolute.to_str().unwrap()] {
        let run = project.run(&peeking(way_out)).exited(3);
        assert_eq!(run.events("fault")[0]["kind"], "plugin_error");
        run.saying(&["outside the plugin's `path`", "`read`"]);
    }
    project.run(&peeking("absent.txt")).exited(3).saying(&["absent.txt", "No such file"]);
    let granted = project.run(&(peeking("link.txt") + " data.train.read=['private.txt']"));
    assert!(granted.exited(0).stdout.contains("peeked at the private file"));
}

#[test]
fn an_onnx_file_brings_its_data_file_and_no_other() {
    let project = Project::unruly();
    let others = ["net.onnx.data2", "other.onnx.data", "notes.txt.data", "folder.onnx.data/file"];
    let granted = ["net.onnx", "link.onnx", "folder.onnx", "notes.txt", "granted/open.txt"];
    for name in others.iter().chain(&granted).chain(&["net.onnx.data", "private.txt"]) {
        project.write(name, format!("what {name} holds"));
    }
    symlink("private.txt", project.path("link.onnx.data")).unwrap();
    let read = format!(" data.train.read={granted:?}").replace(", ", ",");
    let peek = |name: &str| project.run(&(peeking(&format!("../{name}")) + &read));
    assert!(peek("net.onnx.data").exited(0).stdout.contains("what net.onnx.data holds"));
    for name in others.iter().chain(&["link.onnx.data"]) {
        peek(name).exited(3).saying(&["outside the plugin's `path`"]);
    }
}

#[test]
fn a_pipe_in_place_of_a_file_hangs_nothing() {
    let project = Project::digits();
    for pipe in ["pipe.csv", "plugins/pipe.wasm"] {
        mkfifoat(CWD, project.path(pipe), Mode::RWXU).unwrap();
    }
    project.run("data.train.path=pipe.csv").exited(2).saying(&["pipe.csv"]);
    project.run("model.plugin=pipe limits.io=1s").exited(2).saying(&["pipe.wasm", "limits.io"]);
}

#[test]
fn control_characters_in_a_plugins_messages_are_escaped() {
    let run = Project::unruly().train("data.train.does=shout data.train.at=105");
    assert!(run.stderr.contains(r"\u{1b}[2Jloud\nerror: forged"), "{}", run.stderr);
    assert!(!run.stderr.contains('\u{1b}'));
}

#[test]
fn a_component_trains_as_its_core_module_does() {
    let project = Project::new("tests/configs/workshop.toml");
    let as_module = project.train("train.epochs=1").result();
    let mut encoder =
        wit_component::ComponentEncoder::default().module(&test_plugin("workshop")).unwrap();
    project.write("plugins/workshop.wasm", encoder.encode().unwrap());
    assert_eq!(project.train("train.epochs=1").result(), as_module);
}

#[test]
fn the_compile_cache_is_reused_repaired_and_trusted_only_when_private() {
    let mut project = Project::unruly();
    project.environment.push(("XDG_CACHE_HOME", project.path("cache")));
    project.train("");
    let folder = project.path("cache/trainer/compiled");
    let entry = fs::read_dir(&folder).unwrap().next().unwrap().unwrap().path();
    let (whole, written) =
        (fs::read(&entry).unwrap(), entry.metadata().unwrap().modified().unwrap());
    project.train("");
    assert_eq!(entry.metadata().unwrap().modified().unwrap(), written);

    let mut damaged = whole.clone();
    damaged[whole.len() / 4] ^= 1;
    fs::write(&entry, damaged).unwrap();
    project.train("");
    assert!(fs::read(&entry).unwrap() == whole);

    // An entry that is cut short, and a whole one that others could have written.
    fs::write(&entry, &whole[..10]).unwrap();
    project.train("");
    assert!(fs::read(&entry).unwrap() == whole);
    fs::set_permissions(&entry, fs::Permissions::from_mode(0o666)).unwrap();
    project.train("");
    assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o077, 0);

    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    assert!(project.train("").stderr.contains("others can write to"));
}
