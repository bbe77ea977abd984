//! The manual's tables of keys are made from the code. `./x docs` writes them.

use std::collections::BTreeMap;
use std::{env, fs};

use serde_json::{Value, json};

use crate::support::{Project, assert_has, repository};

const PAGES: [&str; 8] = [
    "config",
    "datasets",
    "experiments",
    "fit",
    "moving-averages",
    "standard-plugins",
    "text",
    "transforms",
];
const BEGIN: &str = "<!-- keys: ";
const END: &str = "<!-- end -->";

/// By what a block of the manual calls them: `mlp model`, `[train]`, `[]` or `plugin table`.
fn all_tables() -> BTreeMap<String, Vec<Value>> {
    let (project, mut tables) = (Project::empty(), BTreeMap::<_, Vec<_>>::new());
    let keys = project.ask("keys --json").exited(0).json();
    for mut key in keys["config"].as_array().unwrap().iter().cloned() {
        let name = key["name"].as_str().unwrap().to_owned();
        let (table, name) = name.rsplit_once('.').unwrap_or(("", &name));
        key["name"] = name.into();
        tables.entry(format!("[{table}]")).or_default().push(key);
    }
    tables.insert("plugin table".into(), keys["plugin_table"].as_array().unwrap().clone());
    for plugin in project.ask("plugin list --json").exited(0).json().as_array().unwrap() {
        let name = plugin["name"].as_str().unwrap();
        let facts = project.ask(&format!("plugin inspect {name} --json")).exited(0).json();
        for (kind, keys) in facts["keys"].as_object().unwrap() {
            tables.insert(format!("{name} {kind}"), keys.as_array().unwrap().clone());
        }
    }
    tables.retain(|_, keys| !keys.is_empty());
    tables
}

fn markdown(keys: &[Value]) -> String {
    let row = |key: &Value| {
        let [name, sort, meaning] = ["name", "type", "meaning"].map(|it| key[it].as_str().unwrap());
        assert!(!meaning.is_empty(), "`{name}` has no doc comment");
        let unset = if key["required"] == true { "required" } else { "" };
        let default = key["default"].as_str().map_or(unset.into(), |value| format!("`{value}`"));
        let cells =
            [&format!("`{name}`"), sort, &default, meaning].map(|it| it.replace('|', "\\|"));
        format!("| {} |\n", cells.join(" | "))
    };
    let rows: String = keys.iter().map(row).collect();
    format!("| Key | Type | Default | Meaning |\n|---|---|---|---|\n{rows}")
}

#[test]
fn the_manual_has_every_key_as_the_code_has_it() {
    let mut tables = all_tables();
    for page in PAGES {
        let path = repository().join(format!("docs/{page}.md"));
        let text = fs::read_to_string(&path).unwrap();
        let mut parts = text.split(BEGIN);
        let mut made = parts.next().unwrap().to_owned();
        for part in parts {
            let (title, rest) = part.split_once(" -->\n").unwrap();
            // `mixup,cutmix transform` is one table for two plugins.
            let (names, kind) = title.split_at(title.find(' ').unwrap_or(title.len()));
            let mut take = |name| tables.remove(&format!("{name}{kind}")).expect(title);
            let alike: Vec<_> = names.split(',').map(|name| markdown(&take(name))).collect();
            assert!(alike.iter().all(|table| *table == alike[0]), "{title}: their keys differ");
            made += &format!(
                "{BEGIN}{title} -->\n{}{END}{}",
                alike[0],
                rest.split_once(END).unwrap().1
            );
        }
        if env::var_os("TRAINER_WRITE_DOCS").is_some() {
            fs::write(path, made).unwrap();
        } else {
            assert!(made == text, "docs/{page}.md is not as the code has it; run `./x docs`");
        }
    }
    assert!(tables.is_empty(), "the manual lacks {:?}", tables.keys());
}

#[test]
fn inspect_and_list_say_what_a_file_is() {
    let project = Project::digits();
    let facts = project.ask("plugin inspect mlp --json").exited(0).json();
    let hidden = &facts["keys"]["model"][0];
    assert_eq!(
        [&hidden["name"], &hidden["type"], &hidden["default"]],
        ["hidden", "[integer]", "[128]"]
    );
    assert_eq!((&facts["kinds"], &facts["contract"]), (&json!(["model"]), &json!("0.1.0")));
    let hash = facts["sha256"].as_str().unwrap();
    project.train("train.epochs=1");
    assert_has(project.read("out/config.toml"), &[hash]);
    let said = project.ask("plugin inspect mlp").exited(0).stdout;
    assert_has(said, &[hash, "trainer:plugin/host@0.1.0", hidden["meaning"].as_str().unwrap()]);

    project.write("plugins/mlp.wasm", crate::support::test_plugin("spy"));
    let listed = project.ask("plugin list --plugins plugins --json").exited(0).json();
    let named: Vec<_> =
        listed.as_array().unwrap().iter().filter(|it| it["name"] == "mlp").collect();
    assert_eq!(named.len(), 1);
    assert_eq!(named[0]["kinds"], json!(["sampler", "model", "loss", "metric"]));
    assert_eq!(named[0]["path"], "plugins/mlp.wasm");
}
