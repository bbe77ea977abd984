//! Plugins that were built against a released contract keep working, and a newer one is refused.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::net::TcpListener;

use flate2::read::GzDecoder;

use super::conformance::patched;
use super::{assert_conforms, assert_learns, failures};
use crate::support::{Project, assert_has, repository};

/// A fixture's folder, with its plugin as `plugins/old.wasm`.
fn unpacked(name: &str) -> Project {
    let (project, mut wasm) = (Project::empty(), Vec::new());
    let folder = repository().join("tests/fixtures/contract-0.1").join(name);
    for entry in fs::read_dir(&folder).unwrap().map(Result::unwrap) {
        project.write(entry.file_name().to_str().unwrap(), fs::read(entry.path()).unwrap());
    }
    GzDecoder::new(File::open(folder.join("old.wasm.gz")).unwrap()).read_to_end(&mut wasm).unwrap();
    project.write("plugins/old.wasm", wasm);
    project
}

#[test]
fn a_plugin_of_each_kind_from_contract_0_1_passes_and_trains() {
    let kinds =
        ["dataset", "transform", "sampler", "model", "loss", "graph-loss", "metric", "scheduler"];
    for name in kinds.into_iter().chain(["c-loss", "graph-transform"]) {
        let project = unpacked(name);
        let facts = project.ask("plugin inspect plugins/old.wasm --json").json();
        assert_eq!(facts["contract"], "0.1.0");
        assert_eq!(facts["kinds"][0], name.rsplit('-').next().unwrap());
        // That release's example of a metric counts samples whose target is ignored.
        let failed = failures(&project, "plugins/old.wasm");
        let failed = Vec::from_iter(failed.iter().map(|it| it["check"].as_str().unwrap()));
        assert_eq!(failed.concat(), if name == "metric" { "ignored" } else { "" }, "{name}");
        assert_learns(&project);
    }
}

#[test]
fn a_plugin_from_a_newer_contract_is_refused_with_both_versions() {
    let project = unpacked("scheduler");
    let wasm = fs::read(project.path("plugins/old.wasm")).unwrap();
    for newer in ["0.1.1", "0.2.0", "1.0.0"] {
        project.write("plugins/old.wasm", patched(&wasm, "@0.1.0", &format!("@{newer}")));
        let versions = format!("built for contract {newer}, and this trainer has 0.1.0");
        project.run("").exited(2).saying(&[
            "plugins/old.wasm",
            &versions,
            "install a newer trainer",
        ]);
    }
}

#[test]
fn a_plugin_for_wasip2_has_std_within_the_sandbox() {
    let (project, listener) = (unpacked("wasip2"), TcpListener::bind("127.0.0.1:0").unwrap());
    (0..56)
        .for_each(|nth| project.write(&format!("numbers/{nth}"), (nth as f32 / 56.0).to_string()));
    assert_conforms(&project, "plugins/old.wasm");
    assert_learns(&project);

    let port = listener.local_addr().unwrap().port();
    let said = project.train(&format!("data.train.port={port}")).stdout;
    assert_has(&said, &["slept 30 ms", "second 946684800", "0 variables, 0 arguments"]);
    assert_has(&said, &["write: Err(ReadOnlyFilesystem)", "parent: Err(PermissionDenied)"]);
    assert_has(&said, &["tcp: Err(PermissionDenied)", "udp: Err(PermissionDenied)"]);
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}
