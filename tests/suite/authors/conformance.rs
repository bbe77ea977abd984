//! Each check of `plugin check` has a plugin that fails it.

use std::collections::BTreeSet;

use super::{assert_conforms, failures, planted, usual_table};
use crate::support::{Project, assert_has, test_plugin};

/// A kind, its flaw, the checks that fail, and some of what the first one says.
const FLAWS: &[(&str, &str, &str, &str)] = &[
    ("loss", "unopenable", "opens", "the door is stuck"),
    ("model", "trusting", "config", "with `size = 0`, model plugin \"flawed\" crashed"),
    ("dataset", "misdescribed", "samples", "is float32 [3], and is described as float32 [2]"),
    ("dataset", "peeks-otherwise", "samples", "`peek` and `get` differ"),
    ("dataset", "stacks-otherwise", "samples", "`stacks` and `get` differ"),
    ("dataset", "crashes", "samples", "the floor gave way"),
    ("dataset", "counts", "fresh order", "in a fresh instance"),
    ("dataset", "caches", "memory", "keeps growing"),
    ("sampler", "unrestorable", "state", "the state is too short"),
    ("loss", "far-gradient", "gradient", "finite differences give"),
    ("dataset", "remembers", "memory", "keeps growing"),
    ("transform", "misdescribed", "samples", "described as uint8"),
    ("transform", "two-minded", "samples", "`map_batch` and `map_samples` differ in `input`"),
    ("transform", "graph-differs", "samples", "its graph gives another `input`"),
    ("transform", "counts", "fresh order", "in a fresh instance"),
    ("transform", "leaks", "memory", "keeps growing"),
    ("transform", "hoards", "memory", "limits.plugin_memory"),
    ("transform", "spins", "time", "limits.plugin_call"),
    ("sampler", "out-of-range", "indices", "index 67, and the dataset has 67"),
    ("sampler", "repeats", "indices", "gave 1 twice in epoch 2"),
    ("sampler", "forgets", "state", "a restore in a fresh instance"),
    ("sampler", "counts", "order", "`index` at 67"),
    ("sampler", "leaks", "memory", "keeps growing"),
    ("model", "elastic", "graph", "`bias`"),
    ("model", "not-finite", "graph", "`output` has a NaN"),
    ("model", "unreached", "parameters", "spare.weight"),
    ("model", "counts", "alone fresh order", "in a micro-batch of 1"),
    ("loss", "no-count", "totals", "`count`"),
    ("loss", "not-finite", "totals", "`loss` is NaN"),
    ("loss", "half-gradient", "gradient", "finite differences give"),
    ("loss", "near-gradient", "gradient", "finite differences give"),
    ("loss", "no-gradient", "gradient", "a gradient of 0.00e0"),
    ("loss", "mean", "sums", "in three parts"),
    ("loss", "counts", "shuffle fresh order", "in another order"),
    ("metric", "not-finite", "records", "`sum` is inf"),
    ("metric", "neighbourly", "order", "in pieces"),
    ("metric", "counts", "fresh order", "`records`"),
    ("scheduler", "not-finite", "rates", "for step 360 of 360 it gave the learning rates [inf]"),
    ("scheduler", "negative", "rates", "[-0.1]"),
    ("scheduler", "forgets", "state", "`decide` for step 10"),
    ("scheduler", "save-counts", "order", "with saves between calls"),
    ("scheduler", "leaks", "memory", "keeps growing"),
];

fn with_test_plugins() -> Project {
    let project = Project::empty();
    for name in ["flawed", "forged"] {
        project.write(&format!("{name}.wasm"), test_plugin(name));
    }
    project
}

fn flawed(kind: &str, flaw: &str) -> String {
    let limit = match flaw {
        "spins" => "limits.plugin_call=200ms",
        "hoards" => "limits.plugin_memory=64MiB",
        _ => "",
    };
    format!("flawed.wasm --kind {kind} {}.flaw={flaw} {limit}", usual_table(kind))
}

#[test]
fn each_flaw_fails_its_own_checks_and_no_other() {
    let project = with_test_plugins();
    assert_conforms(&project, "flawed.wasm");
    assert_conforms(&project, &flawed("loss", "coupled"));
    assert_conforms(&project, &flawed("transform", "ragged"));
    for (kind, flaw, checks, says) in FLAWS {
        let failed = failures(&project, &flawed(kind, flaw));
        let names: Vec<_> = failed.iter().map(|it| it["check"].as_str().unwrap()).collect();
        assert_eq!(names.join(" "), *checks, "{kind} {flaw}: {failed:#?}");
        assert_has(failed[0]["message"].as_str().unwrap(), &[says]);
        assert!(failed.iter().all(|it| it["kind"] == *kind && it["advice"].is_string()));
    }
}

#[test]
fn every_check_has_a_plugin_that_fails_it() {
    let report = with_test_plugins().ask("plugin check --json flawed.wasm").json();
    let checks = report["checks"].as_array().unwrap().iter();
    let run: BTreeSet<_> = checks.map(|it| it["check"].as_str().unwrap()).collect();
    let of_flaws = FLAWS.iter().flat_map(|(_, _, checks, _)| checks.split(' '));
    let planted = Vec::from_iter(planted::library().into_values().flatten());
    let of_planted = planted.iter().filter_map(|it| it.found_by.as_deref());
    // The next test fails these three.
    assert_eq!(run, of_flaws.chain(of_planted).chain(["contract", "imports", "keys"]).collect());
}

#[test]
fn some_mistakes_show_only_in_a_config() {
    let project = Project::digits();
    let failed = failures(
        &project,
        "plugins/flawed.wasm --kind scheduler scheduler={plugin='flawed',flaw='fades'}",
    );
    assert_has(&failed[0]["message"], &["no learning rate is above 0 after step 23"]);

    let rows = (0..60).map(|nth| format!("{nth},{}\n", [0, 1, -100][nth % 3]));
    project.write("gaps.csv", format!("x,y\n{}", String::from_iter(rows)));
    let data = "data={train={plugin='csv',path='gaps.csv',label='y',task='regression',keep=['x']}} metrics=[]";
    assert_conforms(
        &project,
        &format!("binary-cross-entropy {data} loss={{plugin='binary-cross-entropy'}}"),
    );
    let failed = failures(&project, &format!("mse {data} loss={{plugin='mse'}}"));
    assert_has(&failed[0]["message"], &["with every target ignored"]);
}

#[test]
fn a_loss_is_tried_on_the_few_samples_that_have_a_target() {
    let project = Project::digits();
    let rows = (0..400)
        .map(|nth| format!("{},{}\n", nth % 7, if nth % 50 == 9 { nth / 50 % 2 } else { -100 }));
    project.write("few.csv", format!("x,y\n{}", String::from_iter(rows)));
    let data = "data={train={plugin='csv',path='few.csv',label='y'}} loss.ignore_index=-100";
    let said = project.ask(&format!("plugin check cross-entropy {data}")).exited(0).stdout;
    assert_has(said, &["ok      gradient", "ok      ignored"]);
}

/// The same file, with one text for another of its length.
pub fn patched(wasm: &[u8], from: &str, to: &str) -> Vec<u8> {
    let mut wasm = wasm.to_vec();
    let places: Vec<_> =
        (0..wasm.len()).filter(|&at| wasm[at..].starts_with(from.as_bytes())).collect();
    assert!(!places.is_empty());
    places.iter().for_each(|&at| wasm[at..][..from.len()].copy_from_slice(to.as_bytes()));
    wasm
}

#[test]
fn an_invalid_plugin_file_fails_before_any_call() {
    let (project, forged) = (with_test_plugins(), test_plugin("forged"));
    let calls_javascript = b"\0asm\x01\0\0\0\x01\x04\x01\x60\0\0\x02\x0a\x01\x02js\x03now\0\0";
    let foreign = patched(&test_plugin("flawed"), "trainer:plugin/host", "trainer:plugin/http");
    for (wasm, check, says) in [
        (b"MZ".to_vec(), "contract", "not WebAssembly"),
        (forged[..forged.len() / 2].to_vec(), "contract", "not a valid"),
        (patched(&forged, "@0.1.0", "@0.2.0"), "contract", "built for contract 0.2.0"),
        (calls_javascript.to_vec(), "imports", "`now` from `js`"),
        (foreign, "imports", "trainer:plugin/http"),
        (patched(&forged, r#"{"type": "object""#, r#"{"type"; "object""#), "keys", "not JSON"),
        (patched(&forged, r#""nods""#, r#""read""#), "keys", "the host keeps the key `read`"),
        (forged, "config", "it opens with `no_such_key = 1`"),
    ] {
        project.write("unfit.wasm", wasm);
        let failed = failures(&project, "unfit.wasm");
        assert_eq!(failed[0]["check"], check, "{failed:#?}");
        assert_has(failed[0]["message"].as_str().unwrap(), &[says]);
    }
}

#[test]
fn a_failed_check_says_where_it_failed_and_how_to_fix_it() {
    let project = with_test_plugins();
    let said =
        project.ask(&format!("plugin check {}", flawed("dataset", "crashes"))).exited(3).stdout;
    let parts = ["FAILED  samples", "sample 49", "tests/plugins/flawed/src/lib.rs:", "To fix it, "];
    assert_has(&said, &parts);
    assert_has(&said, &["skipped fresh", "1 failed, 6 skipped"]);
}

#[test]
fn a_plugin_that_cannot_be_checked_exits_2() {
    let project = Project::digits();
    for (words, cause) in [
        ("absent.wasm", "no such file"),
        ("cosin", "did you mean `cosine`?"),
        ("ctc", "pass a --config"),
        ("ctc --config trainer.toml", "no table in it has `plugin = \"ctc\"`"),
        ("mlp --kind loss", "the plugin is not one"),
        ("flip data.train={plugin='synthetic'}", "it leaves no table with flip"),
        ("mlp data.train.label=absent", "the rest of the config fails"),
    ] {
        assert_has(project.ask(&format!("plugin check {words}")).exited(2).stderr, &[cause]);
    }
}

#[test]
fn a_gradient_that_cannot_be_checked_is_skipped_and_not_passed() {
    let said = with_test_plugins().ask(&format!("plugin check {}", flawed("loss", "swamped")));
    assert_has(said.stdout, &["skipped gradient"]);
}

#[test]
fn neither_a_plugin_nor_a_config_that_came_with_it_grants_itself_a_path() {
    let project = with_test_plugins();
    let grasping = patched(
        &patched(&test_plugin("forged"), r#""Read""#, r#""read""#),
        r#""Path": ".""#,
        r#""path": "?""#,
    );
    project.write("grasping.wasm", patched(&grasping, r#""read": ["."]"#, r#""read": ["?"]"#));
    // Either path, if it were granted, would be refused as missing.
    assert_has(
        project.ask("plugin check grasping.wasm").exited(3).stdout,
        &["opens       with {}"],
    );

    project.write("download/flawed.wasm", test_plugin("flawed"));
    project.write(
        "download/trainer.toml",
        r#"model.plugin = "mlp"
           loss = { plugin = "flawed", read = [".."] }
           data.train.plugin = "synthetic"
           optimizer.kind = "sgd"
           train = { epochs = 1, batch = 8 }"#,
    );
    // One that is broken, and is about other plugins, is in nobody's way.
    project.write("trainer.toml", "not TOML");
    let words = "download/flawed.wasm --kind loss";
    assert_has(
        project.ask(&format!("plugin check {words}")).exited(2).stderr,
        &["it grants", "--config"],
    );
    assert_conforms(&project, &format!("{words} --config download/trainer.toml"));
}
