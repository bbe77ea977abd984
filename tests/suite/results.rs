//! `trainer eval`, `predict` and `export`.

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::support::{Project, assert_has, number};

const AUGMENTED: &str = "tests/configs/augmented.toml";

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn csv_rows(text: &str) -> Vec<Vec<String>> {
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes());
    reader.deserialize().map(Result::unwrap).collect()
}

/// The evaluation set's labels, and its lines without them.
fn unlabelled_digits(project: &Project) -> (Vec<String>, Vec<String>) {
    let rows = csv_rows(&project.read("digits/eval.csv"));
    let label = rows[0].iter().position(|name| name == "digit").unwrap();
    rows.into_iter().map(|mut row| (row.remove(label), row.join(","))).unzip()
}

fn without(project: &Project, table: &str, next: &str) {
    let config = project.read("trainer.toml");
    project.edit(
        "trainer.toml",
        &config[config.find(table).unwrap()..config.find(next).unwrap()],
        "",
    );
}

#[test]
fn eval_repeats_the_last_evaluation_bit_for_bit_without_the_training_data() {
    let project = Project::new(AUGMENTED);
    let run = project.train("--ranks 2 optimizer.ema_decay=0.5");
    let mut expected = run.summary["eval"].clone();
    expected["step"] = run.summary["steps"].clone();
    fs::remove_file(project.path("digits/train.csv")).unwrap();
    for compute in ["", "--ranks 3 --threads 2 loader.threads=2"] {
        assert_eq!(project.ask(&format!("eval out --json {compute}")).exited(0).json(), expected);
    }
    fs::rename(project.path("digits/eval.csv"), project.path("moved.csv")).unwrap();
    assert_eq!(project.ask("eval out --json --input moved.csv").exited(0).json(), expected);
    assert_has(project.ask("eval out --input moved.csv").stdout, &["samples", "359", "top_3"]);
    assert_has(project.ask("eval out").exited(2).stderr, &["eval.csv", "no such file"]);
}

#[test]
fn the_best_or_any_other_checkpoint_can_be_chosen() {
    let project = Project::digits();
    let words = "scheduler={plugin='step',gamma=30,every='2epochs'} train.epochs=4";
    let run = project.train(&format!("{words} checkpoint.best=['loss'] checkpoint.every_steps=23"));
    let loss = |event: &&Value| number(&event["loss"]);
    let best = run.events("eval").into_iter().min_by(|a, b| loss(a).total_cmp(&loss(b))).unwrap();
    assert!(best["step"] != run.summary["steps"]);
    let evaluated = |which: &str| project.ask(&format!("eval out --json --checkpoint {which}"));
    for which in ["best", "best-loss", &best["step"].to_string()] {
        let metrics = evaluated(which).exited(0).json();
        assert_eq!([&metrics["step"], &metrics["loss"]], [&best["step"], &best["loss"]]);
    }
    evaluated("out/checkpoints/step-00000069").exited(0);
    evaluated("other/checkpoints/step-00000069").exited(2);
    assert_has(evaluated("best-f1").exited(2).stderr, &["there is best-loss-step-"]);

    project.write("out/model.safetensors", "cut short");
    project.write("out/checkpoints/step-00000092/model.safetensors", "cut short");
    let fallen_back = evaluated("last").exited(0);
    assert_has(&fallen_back.stderr, &["model.safetensors is changed", "step-00000092 are damaged"]);
    assert_eq!(fallen_back.json()["loss"], run.events("eval")[2]["loss"]);
}

#[test]
fn predictions_come_in_order_with_class_names_and_need_no_labels_or_metric() {
    let project = Project::digits();
    without(&project, "[[metrics]]", "[optimizer]");
    let accuracy = number(&project.train("train.epochs=2").summary["eval"]["accuracy"]);
    let (labels, lines) = unlabelled_digits(&project);
    project.write("new.csv", lines.join("\n"));

    let rows = csv_rows(&project.ask("predict out --input new.csv --ranks 3").exited(0).stdout);
    assert_eq!(rows[0], ["sample", "class", "index", "probability"]);
    assert!(
        rows.iter()
            .zip(1..)
            .skip(1)
            .all(|(row, line)| row[0].ends_with(&format!("new.csv:{line}")))
    );
    let right = rows.iter().zip(&labels).filter(|(row, label)| row[1] == **label).count();
    assert_eq!((rows.len(), right as f64 / 359.0), (360, accuracy));

    project.ask("predict out --input new.csv --raw --out new.jsonl").exited(0);
    for (record, row) in json_lines(&project.read("new.jsonl")).iter().zip(&rows[1..]) {
        let scores = record["output"].as_array().unwrap().iter().map(|it| number(it).exp());
        let share = scores.clone().fold(0.0, f64::max) / scores.sum::<f64>();
        assert!(record["class"] == row[1] && (share - number(&record["probability"])).abs() < 1e-5);
    }
    let again = project.ask("predict out --out new.jsonl").exited(2);
    assert_has(again.stderr, &["--out new.jsonl", "--overwrite"]);
    project.ask("predict out --out new.jsonl --overwrite").exited(0);
    assert_eq!(json_lines(&project.read("new.jsonl"))[0]["target"]["class"], labels[1]);

    project.write("narrow.csv", "a,b\n1,2\n");
    assert_has(
        project.ask("predict out --input narrow.csv").exited(2).stderr,
        &["--input narrow.csv"],
    );
    assert_has(
        project.ask("predict out --input nw.csv").exited(2).stderr,
        &["--input nw.csv", "`new.csv`?"],
    );
}

#[test]
fn text_cannot_become_a_formula_and_a_regression_output_is_a_number() {
    let project = Project::digits();
    let classes = ["=cmd|' /C calc'!A0", "+1+1", "@SUM(A1)", "-2-3", "-1", "a,\"b\"\nc", "plain"];
    let rows = (0..70).map(|nth| {
        let features: Vec<_> = (0..7).map(|at| u8::from(at == nth % 7).to_string()).collect();
        format!(
            "{},\"{}\",{}\n",
            features.join(","),
            classes[nth % 7].replace('"', "\"\""),
            -((nth % 7) as f32) - 0.5
        )
    });
    project.write("table.csv", format!("a,b,c,d,e,f,g,kind,amount\n{}", rows.collect::<String>()));
    let data = |label, other| {
        let table = format!("{{plugin='csv',path='table.csv',label='{label}',ignore=['{other}']}}");
        format!("data={{train={table}}} train.epochs=100")
    };
    project.train(&format!("{} data.train.task=classification", data("kind", "amount")));
    let predicted = csv_rows(&project.ask("predict out --input table.csv").exited(0).stdout);
    for (nth, (row, class)) in predicted[1..].iter().zip(classes).enumerate() {
        assert_eq!(row[1], format!("{}{class}", if nth < 4 { "'" } else { "" }));
    }
    let exact = project.ask("predict out --input table.csv --format jsonl").exited(0).stdout;
    assert_eq!(json_lines(&exact)[0]["class"], classes[0]);

    project.train(&format!("{} loss.plugin=mse metrics=[]", data("amount", "kind")));
    let predicted = csv_rows(&project.ask("predict out --input table.csv").exited(0).stdout);
    assert_eq!(predicted[0], ["sample", "output"]);
    assert!((predicted[4][1].parse::<f64>().unwrap() + 3.5).abs() < 0.2, "{predicted:?}");
}

#[test]
fn a_run_without_an_evaluation_set_applies_no_augmentation_unasked() {
    let project = Project::new(AUGMENTED);
    let expected = project.train("train.epochs=1").summary["eval"]["loss"].clone();
    without(&project, "[data.eval]", "[loss]");
    project.train("train.epochs=1");
    assert_has(project.ask("eval out").exited(2).stderr, &["no [data.eval]", "--input"]);
    let words = "eval out --json --input digits/eval.csv";
    assert_has(
        project.ask(words).exited(2).stderr,
        &["\"crop\" is random", "data.eval.transforms"],
    );
    let steady = "data.eval.transforms=[{plugin='normalize',mean=4.9,std=6.0}]";
    assert_eq!(project.ask(&format!("{words} {steady}")).exited(0).json()["loss"], expected);
}

#[test]
fn a_bad_sample_keeps_its_row_and_too_many_end_it_with_nothing_written() {
    let project = Project::unruly();
    project.train("");
    let whole = json_lines(&project.ask("predict out --format jsonl").exited(0).stdout);
    let spinning =
        "data.eval.does=spin data.eval.at=105 limits.plugin_call=300ms limits.prefetch=1B";
    let answer = project.ask(&format!("predict out --format jsonl --ranks 2 {spinning}")).exited(0);
    assert_has(&answer.stderr, &["dataset plugin \"unruly\" did not return", "sample 105"]);
    let mut rows = json_lines(&answer.stdout);
    assert!(rows[105]["error"].is_string() && rows[105]["sample"] == whole[105]["sample"]);
    rows[105] = whole[105].clone();
    assert!(rows == whole && rows.len() == 280);

    let failing = "data.eval.does=panic data.eval.at=105";
    let metrics = project.ask(&format!("eval out --json {failing}")).exited(0).json();
    assert_eq!([&metrics["samples"], &metrics["skipped"]], [279, 1]);
    let ended = project.ask(&format!("predict out --out rows.csv {failing} data.eval.span=2"));
    assert_has(ended.exited(3).stderr, &["sample 106", "limits.bad_samples"]);
    assert!(!project.path("rows.csv").exists());
}

#[test]
fn a_rank_that_is_stuck_is_not_waited_for() {
    let mut project = Project::unruly();
    project.train("");
    project.preload("stick_thread");
    let stalled = project.ask("eval out --ranks 2 limits.stall=1s");
    assert_has(stalled.exited(3).stderr, &["waiting for a rank", "limits.stall"]);
    // Nor once the other rank has ended the command.
    let failing = "data.eval.does=panic data.eval.at=1 data.eval.span=2 limits.stall=1h";
    let failed = project.ask(&format!("eval out --ranks 2 {failing}"));
    assert_has(failed.exited(3).stderr, &["sample 2", "limits.bad_samples"]);
}

#[test]
fn one_module_is_exported_under_its_own_names() {
    let project = Project::digits();
    project.train("train.epochs=1");
    project.ask("export out --prefix layers.1 --out part.safetensors").exited(0);
    let [whole, part] = ["out/model", "part"]
        .map(|it| fs::read(project.path(&format!("{it}.safetensors"))).unwrap());
    let [whole, part] = [&whole, &part].map(|file| SafeTensors::deserialize(file).unwrap());
    assert_eq!(part.len(), 2);
    for name in ["weight", "bias"] {
        assert_eq!(part.tensor(name).unwrap(), whole.tensor(&format!("layers.1.{name}")).unwrap());
    }
    assert_has(project.ask("export out --out part.safetensors").exited(2).stderr, &["--overwrite"]);
    assert_has(project.ask("export out --prefix lay --out none").exited(2).stderr, &["layers.2"]);
}

#[test]
fn a_damaged_or_later_description_is_named() {
    let project = Project::digits();
    project.train("train.epochs=1");
    for (text, cause) in [("{".into(), "damaged"), (json!({"format": 2}).to_string(), "format 2")] {
        project.write("out/description.json", text);
        assert_has(project.ask("predict out").exited(2).stderr, &["description.json", cause]);
    }
}

#[test]
fn an_output_that_is_not_finite_is_no_prediction() {
    let project = Project::digits();
    project.train("train.epochs=1");
    let (_, mut lines) = unlabelled_digits(&project);
    lines[3] = ["3e38"; 64].join(",");
    project.write("new.csv", lines.join("\n"));
    let huge = "data.eval.transforms.0.std=0.001";
    let answer =
        project.ask(&format!("predict out --input new.csv --format jsonl {huge}")).exited(0);
    assert_has(&answer.stderr, &["`output` is not finite", "new.csv:4"]);
    let failed = json_lines(&answer.stdout).into_iter().map(|row| row["error"].is_string());
    assert!(failed.eq((0..359).map(|nth| nth == 2)));
}

#[test]
fn all_of_another_text_is_evaluated_and_padding_is_told_apart() {
    let project = Project::digits();
    project.write("a.txt", "0123456789".repeat(80) + "\n");
    let data = |part| format!("{{plugin='text',path='a.txt',context=16,part={part}}}");
    let model = "model={plugin='gpt',layers=1,heads=1,width=8} metrics=[] train.epochs=2";
    let run = project.train(&format!(
        "{model} data.train={} data.eval={}",
        data("[0,0.9]"),
        data("[0.9,1]")
    ));
    let whole = project.ask("eval out --json --input a.txt").exited(0).json();
    assert!(number(&run.summary["eval"]["samples"]) < 6.0 && whole["samples"] == 50, "{whole}");

    project.write("b.txt", "01234567890123456789012");
    let rows =
        json_lines(&project.ask("predict out --input b.txt --format jsonl").exited(0).stdout);
    assert_eq!([&rows[0]["input.lengths"], &rows[1]["input.lengths"]], [16, 7]);
}

#[test]
fn retrieval_names_matches_that_do_not_exist() {
    let words = "metrics=[{plugin='retrieval',positive='output.postive'}] train.epochs=1";
    Project::digits().run(words).exited(2).saying(&["`output.postive` is neither an output"]);
}
