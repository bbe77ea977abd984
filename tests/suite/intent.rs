//! Settings that would train or evaluate something else than their author means are caught before
//! the first step, and those with one sensible reading work.

use crate::support::{Project, assert_has, number};

const SCALED: &str = "data.eval.transforms.0";

#[test]
fn each_likely_mistake_is_refused_with_its_cause() {
    let project = Project::digits();
    for (words, parts) in [
        (
            "data.eval.transforms=[]",
            &["data.eval", "training has `normalize`", "evaluation has none"][..],
        ),
        (&format!("{SCALED}.mean=3.5"), &["mean [3.5]", "own_transforms = true"]),
        (
            "optimizer.ema_decay=0.9999",
            &["optimizer.ema_decay", "% the initial weights", "set ema_decay = 0.9"],
        ),
        ("checkpoint.best=['acuracy']", &["checkpoint.best", "did you mean `accuracy`"]),
        ("checkpoint.best=['f1','auc']", &["`auc`", "the metrics are loss, accuracy"]),
        ("scheduler={plugin='plateau',metric='acuracy'} --dry-run", &["scheduler", "`acuracy`"]),
        (
            "scheduler={plugin='plateau'} train.eval_every_epochs=0",
            &["`plateau` depends on evaluations"],
        ),
        ("loss.ignore_index=77", &["loss.ignore_index", "no class 77", "0 to 9"]),
        ("data.train.own_transforms=true", &["only the evaluation set"]),
    ] {
        project.run(words).exited(2).saying(parts);
        assert!(!project.path("out").exists(), "{words}");
    }
    project.train(&format!("{SCALED}.mean=3.5 data.eval.own_transforms=true train.epochs=1"));
    project
        .train("checkpoint.best=['f1'] scheduler={plugin='plateau',metric='top_1'} train.epochs=1");
}

#[test]
fn a_warning_at_the_start_reaches_the_log_and_the_report() {
    let project = Project::digits();
    let flipped =
        "data.eval.transforms=[{plugin='flip'}] data.train.transforms=[] data.train.shape=[1,8,8]";
    let run = project.train(&format!("{flipped} train.max_steps=2 --ranks 2"));
    let warned = |it: &&&serde_json::Value| {
        it["message"].as_str().unwrap().contains("a transform is random")
    };
    assert_eq!(run.events("warning").iter().filter(warned).count(), 1, "{}", run.stderr);
    assert_has(project.read("out/report.html"), &["a transform is random"]);
    let meant =
        project.train(&format!("{flipped} train.max_steps=2 data.eval.own_transforms=true"));
    assert!(!meant.stderr.contains("a transform is random"));
}

#[test]
fn metrics_ignore_the_label_that_the_loss_ignores() {
    let project = Project::digits();
    let run = project.train("loss.ignore_index=3 train.epochs=2");
    let eval = &run.summary["eval"];
    assert!((number(&eval["accuracy"]) - number(&eval["top_1"])).abs() < 1e-6, "{eval}");
    let confusion = *run.events("confusion").last().unwrap();
    let row = confusion["classes"].as_array().unwrap().iter().position(|it| it == "3");
    assert!(
        row.is_none_or(|row| confusion["counts"][row].as_array().unwrap().iter().all(|it| it == 0))
    );
}

#[test]
fn a_regression_loss_reads_integer_labels_as_regression_targets() {
    let project = Project::digits();
    let words = "loss={plugin='mse'} metrics=[] train.max_steps=5";
    let told = project.train(&format!("{words} data.train.task=regression")).result();
    assert_eq!(project.train(words).result(), told);
}

#[test]
fn the_head_of_an_earlier_run_is_not_taken_for_other_classes() {
    let project = Project::digits();
    project.train("train.max_steps=5");
    project.keep_run("first");
    let rows: String = (0..10)
        .map(|it| {
            format!(
                "{}{}\n",
                "0,".repeat(64),
                ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"][it]
            )
        })
        .collect();
    let header: String = (0..64).map(|it| format!("p{it},")).collect();
    project.write("letters.csv", format!("{header}digit\n{rows}"));
    let letters = "data.train.path=letters.csv data.eval.path=letters.csv train.max_steps=0";
    for file in ["first/model.safetensors", "first/checkpoints/step-00000005/model.safetensors"] {
        let refused = project.run(&format!("{letters} model.weights={file}")).exited(2);
        let said = refused.saying(&["its class 0 was `0`, and in this run it is `a`"]).stderr;
        let advised = said.lines().filter_map(|line| line.trim().strip_prefix("weights = "));
        let heads = advised.map(|table| {
            project.train(&format!("{letters} model.weights={}", table.replace(' ', "")));
            project.tensors("out/model.safetensors") == project.tensors(file)
        });
        assert_eq!(Vec::from_iter(heads), [false, true]);
        std::fs::remove_dir_all(project.path("out")).unwrap();
    }
    let partly = "model.weights={path='first/model.safetensors',ignore=['layers.0.*']}";
    project.run(&format!("{letters} {partly}")).exited(2).saying(&["its class 0 was `0`"]);

    project.train(letters);
    project.ask("export out --out letters.safetensors").exited(0);
    let exported = "model.weights=letters.safetensors";
    project.train(&format!("{letters} {exported}"));
    assert_eq!(project.tensors("out/model.safetensors"), project.tensors("letters.safetensors"));
    project.run(&format!("--overwrite {exported}")).exited(2).saying(&["its class 0 was `a`"]);
}

#[test]
fn a_negative_label_that_the_loss_ignores_is_no_class() {
    let project = Project::digits();
    let train = |label: &str, words: &str| {
        for set in ["train", "eval"] {
            let rows =
                project.read(&format!("digits/{set}.csv")).replace(",9\n", &format!(",{label}\n"));
            project.write(&format!("{set}.csv"), rows);
        }
        project
            .train(&format!(
                "data.train.path=train.csv data.eval.path=eval.csv train.epochs=1 {words}"
            ))
            .result()
    };
    let unlabelled = train("-100", "");
    assert_eq!(train("-1", "loss.ignore_index=-1"), unlabelled);
    assert_ne!(train("-1", ""), unlabelled);
}

#[test]
fn a_run_may_gain_a_key_that_says_what_it_assumed() {
    let project = Project::digits();
    let words = "scheduler={plugin='constant'} train.max_steps=";
    project.train(&format!("{words}3"));
    let resumed = project.run(&format!("{words}6 data.train.encoding=windows-1252")).exited(0);
    assert_eq!(resumed.events("resumed").len(), 1);
    let changed = project.run(&format!("{words}9 data.train.encoding=gbk"));
    changed.exited(2).saying(&["data.train.encoding was"]);
}

#[test]
fn any_plugins_classes_are_matched_by_name() {
    let (project, words) = (Project::new("tests/configs/endless.toml"), "train.max_steps=20");
    let alike = project.train(words).result();
    let turned = project.train(&format!("{words} data.eval.classes=['odd','even']"));
    assert_eq!(turned.result(), alike);
    let classes = |train, eval, more| {
        project
            .train(&format!("{words} data.train.classes={train} data.eval.classes={eval} {more}"))
            .result()
    };
    assert_eq!(classes("['0','1']", "['1','0']", ""), alike);
    assert_eq!(
        classes("['even','odd']", "['pair','impair']", "data.eval.class_order=by-number"),
        alike
    );
    let turned = classes("['1','0']", "['1','0']", "");
    assert_eq!(classes("['1','0']", "['0','1']", "data.eval.class_order=by-name"), turned);
    assert_ne!(classes("['1','0']", "['0','1']", ""), turned);
    let other = project.run(&format!("--overwrite {words} data.eval.classes=['odd','prime']"));
    other.exited(2).saying(&["data.eval", "the class `prime`"]);
}
