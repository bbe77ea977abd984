//! The library of planted mistakes: each is found, and the same plugin without it passes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde::Deserialize;

use super::{assert_conforms, failures, scaffold, usual_table};
use crate::support::{Project, assert_has, repository, test_plugin};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Planted {
    kind: String,
    mistake: String,
    pub found_by: Option<String>,
    table: Option<String>,
    #[serde(default)]
    set: String,
}

/// By language.
pub fn library() -> BTreeMap<String, Vec<Planted>> {
    toml::from_str(include_str!("../../plugins/planted/mistakes.toml")).unwrap()
}

fn try_each(project: &Project, language: &str) {
    let mut sound = BTreeSet::new();
    for Planted { kind, mistake, found_by, table, set } in &library()[language] {
        let words = format!("plugins/planted.wasm --kind {kind} {set}");
        if sound.insert(words.clone()) {
            assert_conforms(project, &words);
        }
        let table = table.as_deref().unwrap_or(usual_table(kind));
        let failed = failures(project, &format!("{words} {table}.mistake={mistake}"));
        let first = failed.first().and_then(|it| it["check"].as_str());
        assert_eq!(first, found_by.as_deref(), "{kind} {mistake}: {failed:#?}");
    }
}

#[test]
fn mistakes_in_rust_are_found() {
    let project = Project::empty();
    project.write("plugins/planted.wasm", test_plugin("planted"));
    try_each(&project, "rust");
}

#[test]
#[ignore = "slow tier"]
fn mistakes_in_python_and_c_are_found() {
    for (language, from, to) in
        [("python", "planted.py", "plugin.py"), ("c", "planted.c", "src/plugin.c")]
    {
        let project = scaffold("loss", "planted", language);
        project.write(to, fs::read(repository().join("tests/guests").join(from)).unwrap());
        let kinds = BTreeSet::from_iter(library()[language].iter().map(|it| it.kind.clone()));
        project.edit("plugin.toml", r#"["loss"]"#, &format!("{:?}", Vec::from_iter(kinds)));
        fs::remove_file(project.path("trainer.toml")).unwrap();
        project.write("rust/generated.wasm", test_plugin("planted"));
        project.ask("plugin build").exited(0);
        try_each(&project, language);
    }
}

#[test]
fn the_manual_counts_them() {
    let all = Vec::from_iter(library().into_values().flatten());
    let found = all.iter().filter(|it| it.found_by.is_some()).count();
    let manual = fs::read_to_string(repository().join("docs/plugins.md")).unwrap();
    assert_has(manual, &[&format!("{} planted mistakes", all.len()), &format!("all {found} that")]);
}
