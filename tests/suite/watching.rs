//! The terminal, TensorBoard, the report, advice and the trace.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Project, assert_has, number, stop, wait_for};

const ENDLESS: &str = "train.epochs=1000000000";

/// What the terminal was sent, by a run in a window of that many columns.
fn on_terminal(project: &Project, columns: usize, environment: &str) -> String {
    let program = project.program.display();
    project.python(&format!("terminal {columns} {environment} {program} --device cpu --overwrite"))
}

#[test]
fn a_pipe_gets_plain_lines_and_a_terminal_what_fits_its_window() {
    let project = Project::digits();
    let piped = project.train("").stdout;
    assert_has(&piped, &["17226 parameters", "memory planned per rank: ", "activations"]);
    let last = piped.lines().rfind(|line| line.starts_with("epoch")).unwrap();
    assert_has(last, &["epoch 20, step 460/460, loss ", ", lr ", " samples/s, 00:00:00 left"]);
    assert!(!piped.contains(['\x1b', '\r']));

    let coloured = on_terminal(&project, 120, "NO_COLOR=");
    assert_has(
        &coloured,
        &["\x1b[36m", "epoch 20  step 460/460  loss", "left", "last eval:  loss"],
    );
    let narrow = on_terminal(&project, 24, "NO_COLOR=1");
    assert!(
        !narrow.contains("\x1b[36m")
            && narrow.contains(&format!("{:24}loss", "epoch 1  step 1/460"))
    );
    assert_has(&narrow, &["epoch 20  step 460/460", " samples/s", "last eval:"]);
}

#[test]
fn a_dry_run_takes_the_first_step_and_writes_nothing() {
    let mut project = Project::digits();
    fs::create_dir(project.path("temporary")).unwrap();
    project.environment.push(("TMPDIR", project.path("temporary")));
    let dry = project.run("--dry-run --ranks 2").exited(0);
    assert!(!project.path("out").exists() && !dry.stdout.contains("step 2/"));
    assert_eq!(fs::read_dir(project.path("temporary")).unwrap().count(), 0);
    project
        .run("--dry-run data.train.transforms.0.scale=3e38 data.eval.transforms.0.scale=3e38")
        .exited(3)
        .saying(&["not finite"]);
    project.run("--dry-run model.hiden=[3]").exited(2).saying(&["`hidden`"]);

    let real = project.train("");
    let [loss, rate] = ["loss", "lr"].map(|key| number(&real.events("step")[0][key]));
    assert_has(
        &dry.stdout,
        &[&format!("step 1/460, loss {loss:.4}, lr {rate:.2e}"), "dry run passed"],
    );
    project.run("--dry-run seed=2").exited(2).saying(&["another run"]);
    let beside = project.run("--dry-run --overwrite seed=2").exited(0);
    assert!(beside.summary == real.summary && beside.events == real.events);
}

#[test]
fn tensorboard_reads_the_curves_weights_images_and_settings_across_a_resume() {
    let project = Project::new("tests/configs/augmented.toml");
    project.train("--ranks 2 train.epochs=1");
    let run = project.run("--ranks 2").exited(0);
    let board: Value = serde_json::from_str(&project.python("boards out/tensorboard")).unwrap();
    for (tag, event, key) in [("train/loss", "step", "loss"), ("eval/top_3", "eval", "top_3")] {
        let point = |it: &Value| (number(&it["step"]) as u64, number(&it[key]) as f32);
        let mut expected: Vec<_> = run.events(event).into_iter().map(point).collect();
        expected.dedup();
        let mut read: Vec<(u64, f32)> =
            serde_json::from_value(board["scalars"][tag].clone()).unwrap();
        read.dedup();
        assert_eq!(read, expected);
    }

    let file = fs::read(project.path("out/model.safetensors")).unwrap();
    let weights = safetensors::SafeTensors::deserialize(&file).unwrap();
    let (name, tensor) = weights.iter().find(|(_, tensor)| tensor.shape().len() == 4).unwrap();
    let values = tensor.data().as_chunks().0.iter().map(|&it| f64::from(f32::from_le_bytes(it)));
    let histograms = board["histograms"][format!("weights/{name}")].as_array().unwrap();
    let last = histograms.last().unwrap();
    assert!(histograms[0]["step"] == 0 && last["step"] == 12 && last["count"] == values.len());
    assert_eq!(number(&last["max"]), values.fold(f64::MIN, f64::max));

    assert_eq!(board["images"]["samples/input"][0]["step"], 1);
    let settings = &board["hyperparameters"];
    assert_eq!(
        [&settings["optimizer.lr"], &settings["model.plugin"]],
        [&json!(0.005), &json!("cnn")]
    );
}

#[test]
fn the_confusion_matrix_and_the_times_add_up() {
    let project = Project::digits();
    let run = project.train("--ranks 2 train.epochs=2 metrics=[]");
    let counts = &run.events("confusion")[1]["counts"];
    let counts: Vec<Vec<f64>> = serde_json::from_value(counts.clone()).unwrap();
    let right: f64 = (0..10).map(|class| counts[class][class]).sum();
    assert_eq!(
        right / counts.concat().iter().sum::<f64>(),
        number(&run.summary["eval"]["accuracy"])
    );
    let sevens = project.read("digits/eval.csv").lines().filter(|it| it.ends_with(",7")).count();
    assert_eq!(counts[7].iter().sum::<f64>(), sevens as f64);

    let usage = run.events("usage");
    let total = |list: &str, key: &str, is_wanted: &dyn Fn(&Value) -> bool| {
        let entries = usage.iter().flat_map(|it| it[list].as_array().unwrap());
        entries.filter(|it| is_wanted(it)).map(|it| number(&it[key])).sum::<f64>()
    };
    let whole = number(&run.events("ended")[0]["time"]) - number(&run.events("started")[0]["time"]);
    for rank in 0..2 {
        let parts = ["loading", "compute", "waiting"]
            .map(|key| total("ranks", key, &|it| it["rank"] == rank));
        assert!(parts.iter().all(|&part| part > 0.0) && parts.iter().sum::<f64>() < whole);
    }
    for plugin in ["csv", "normalize", "mlp", "cosine"] {
        assert!(total("plugins", "seconds", &|it| it["plugin"] == plugin) > 0.0, "{plugin}");
    }
}

#[test]
fn the_report_follows_the_run_and_keeps_a_plugins_text_as_text() {
    let project = Project::unruly();
    let hostile = "<script>alert(1)<b>";
    fs::rename(
        project.path("plugins/unruly.wasm"),
        project.path(&format!("plugins/{hostile}.wasm")),
    )
    .unwrap();
    project.write("trainer.toml", project.read("trainer.toml").replace("unruly", hostile));
    let running =
        project.start(&format!("--ranks 2 {ENDLESS} data.train.does=panic data.train.at=105"));
    let live = wait_for("a fault in the report", || {
        Some(project.read("out/report.html")).filter(|page| page.contains("crashed"))
    });
    assert_has(&live, &["Running", "&lt;script&gt;alert(1)", "<svg"]);
    stop(running);
    let resumed = project.start(&format!("{ENDLESS} data.train.does=panic data.train.at=105"));
    resumed.next_step();
    stop(resumed);
    let page = project.read("out/report.html");
    assert_has(&page, &["Stopped", "crashed"]);
    assert!(
        ["<script", "src=", "href=\"http", "url(http", "Running"]
            .iter()
            .all(|it| !page.contains(it))
    );
}

#[test]
#[ignore = "slow tier"]
fn a_plugin_that_makes_loading_the_bottleneck_is_named_once() {
    let mut project = Project::unruly();
    project.write("granted/data.crawls", ".");
    project.preload("stall_reads");
    let slow = "data.train.path=granted data.train.every=28 data.train.peek=data.crawls";
    let running = project.start(&format!("{ENDLESS} {slow} loader.threads=1"));
    let advice = "data loading is the bottleneck";
    wait_for("advice", || project.read("stderr").contains(advice).then_some(()));
    let windows = || project.read("out/events.jsonl").matches("\"usage\"").count();
    let before = windows();
    wait_for("two more windows", || (windows() > before + 1).then_some(()));
    let run = stop(running);
    assert_has(&run.stderr, &["dataset plugin \"unruly\" takes", "loader.threads (now 1)"]);
    assert_eq!(run.stderr.matches(advice).count(), 1);
}

#[test]
fn a_trace_has_every_ranks_threads_in_nested_spans_and_stops_at_its_cap() {
    let project = Project::new("tests/configs/augmented.toml");
    let plain = project.train("--ranks 2").result();
    assert!(!project.path("out/trace.json").exists());
    assert_eq!(project.train("--ranks 2 --profile").result(), plain);
    let trace = || serde_json::from_str::<Vec<Value>>(&project.read("out/trace.json")).unwrap();
    let events = trace();
    let named = |name: &'static str| events.iter().filter(move |it| it["name"] == name);
    assert_eq!(named("step").count(), 12);
    assert_eq!(named("updating").count(), 2 * 12);
    let (passes, micro_batches) = (named("backward").count(), 2 * (5 * 9 + 7));
    assert!((2 * 12..micro_batches).contains(&passes), "some are fused, in {passes} passes");
    for process in ["rank 0", "rank 1"] {
        let pid = &named("process_name").find(|it| it["args"]["name"] == process).unwrap()["pid"];
        for name in ["loading", "reducing", "updating", "transform plugin \"flip\""] {
            assert!(named(name).any(|it| it["pid"] == *pid), "{process}: {name}");
        }
    }
    let end = |span: &Value| number(&span["ts"]) + number(&span["dur"]);
    for inner in named("backward") {
        let holds = |it: &Value| {
            it["tid"] == inner["tid"]
                && number(&it["ts"]) <= number(&inner["ts"])
                && end(inner) <= end(it)
        };
        assert!(named("computing").any(holds));
    }

    let capped = project.train("--profile limits.trace_size=20KiB");
    assert_has(capped.stderr, &["limits.trace_size"]);
    assert!(trace().len() > 50 && project.read("out/trace.json").len() <= 20 << 10);
}
