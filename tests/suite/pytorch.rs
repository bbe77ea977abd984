//! Whole runs beside PyTorch: it follows each step, loads the weights, and evaluates them alike.

use serde_json::Value;

use crate::support::{Project, number, pytorch, repository};

const CNN: &str = "model={plugin='cnn',channels=[4,6],kernel=3,hidden=[16],batch_norm=true}";

/// Labels a digit 1 if it is odd, and leaves the nines without a class.
fn odd_or_even(digits: &str) -> String {
    let relabel = |line: &str| {
        let (pixels, digit) = line.rsplit_once(',').unwrap();
        match digit.parse::<i32>() {
            Ok(digit) => format!("{pixels},{}\n", if digit == 9 { -100 } else { digit % 2 }),
            Err(_) => format!("{line}\n"),
        }
    };
    digits.lines().map(relabel).collect()
}

#[test]
fn twenty_steps_follow_pytorch_and_it_loads_the_result() {
    let regression = "data.train.task=regression data.eval.task=regression metrics=[]";
    let variants = [
        "".to_owned(),
        "optimizer.momentum=0.9 optimizer.weight_decay=0.01 model.batch_norm=true".into(),
        format!("{CNN} optimizer.momentum=0.9 optimizer.nesterov=true scheduler.plugin=cosine"),
        "optimizer={kind='adam',lr=0.01,weight_decay=0.01,clip_norm=0.5} loss={plugin='focal',gamma=1.5}".into(),
        "optimizer={kind='adamw',lr=0.01} scheduler={plugin='multi-step',milestones=[8,16]} loss.smoothing=0.1 \
         loss.ignore_index=3 loss.weights=[1.0,2.0,0.5,1.0,1.0,3.0,1.0,1.0,0.2,1.0]"
            .into(),
        "data.train.transforms=[{plugin='normalize',mean=4.9,std=6.0},{plugin='soften'}] \
         loss.smoothing=0.1 loss.weights=[1.0,2.0,0.5,1.0,1.0,3.0,1.0,1.0,0.2,1.0]"
            .into(),
        "optimizer={kind='adafactor',weight_decay=0.1,clip_norm=0.5} scheduler.plugin=cosine".into(),
        format!("{CNN} model.batch_norm=false optimizer={{kind='adafactor',lr=0.02,beta2_decay=-0.6,eps=[1e-6,0.2],d=1.5}}"),
        // Batch norm's statistics move all the same.
        "model.batch_norm=true model.trainable=['layers.1.weight','layers.2.*'] optimizer.momentum=0.9".into(),
        format!("{regression} loss.plugin=mse optimizer.lr=0.01"),
        format!("{regression} loss.plugin=l1 scheduler.plugin=linear"),
        format!("{regression} loss={{plugin='huber',delta=2.0}} scheduler={{plugin='step',every=6,gamma=0.5}}"),
        "data.train.path=odd/train.csv data.eval.path=odd/eval.csv model.outputs=1 metrics=[] optimizer.lr=0.5 \
         loss={plugin='binary-cross-entropy',pos_weight=1.5} scheduler={plugin='one-cycle',pct_start=0.33}"
            .into(),
        format!(
            "{regression} data.train.path=odd/train.csv data.eval.path=odd/eval.csv model.outputs=1 \
             loss={{plugin='binary-cross-entropy',pos_weight=[0.7]}}"
        ),
        "optimizer.lr=0.3 train.eval_every_steps=1 train.eval_every_epochs=0 \
         scheduler={plugin='plateau',metric='accuracy',threshold=0.4,patience=1,cooldown=2,factor=0.5,min_lr=0.05}"
            .into(),
    ];
    let project = Project::new("tests/configs/twin.toml");
    for set in ["train", "eval"] {
        project.write(
            &format!("odd/{set}.csv"),
            odd_or_even(&project.read(&format!("digits/{set}.csv"))),
        );
    }
    let mut twin = pytorch();
    twin.arg(repository().join("tests/reference/twin.py"));

    let mut runs = Vec::new();
    for (nth, variant) in variants.iter().enumerate() {
        let mut train = |name: &str, words: &str| {
            let (run, kept) = (
                project.train(&format!("{variant} {words}")),
                project.path(&format!("{name}{nth}")),
            );
            std::fs::rename(project.path("out"), &kept).unwrap();
            twin.arg(kept);
            run
        };
        train("start", "train.max_steps=0");
        runs.push(train("end", "--ranks 3"));
    }
    let output = twin.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let twins: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(twins.len(), runs.len());
    for ((run, twin), variant) in runs.iter().zip(&twins).zip(&variants) {
        let agree = |ours: &Value, theirs: &Value, tolerance: f64| {
            for (key, theirs) in theirs.as_object().unwrap() {
                let (ours, theirs) = (number(&ours[key]), number(theirs));
                assert!(
                    (ours - theirs).abs() <= tolerance * theirs,
                    "{key}: {ours}, {theirs} in {variant:?}"
                );
            }
        };
        assert_eq!(run.result()["steps"].as_array().unwrap().len(), 20);
        for (ours, theirs) in run.events("step").into_iter().zip(twin["steps"].as_array().unwrap())
        {
            agree(ours, theirs, 1e-4);
        }
        agree(&run.summary["eval"], &twin["eval"], 1e-5);
        assert!(
            number(&twin["moved"]) > 0.02 && number(&twin["apart"]) < 1e-4,
            "{variant:?}: {twin}"
        );
    }
}

/// Muon magnifies its rounding to bfloat16, so the two part sooner than other optimizers do.
#[test]
fn muon_trains_the_matrices_and_adamw_the_rest_as_in_pytorch() {
    let project = Project::new("tests/configs/twin.toml");
    project.edit("trainer.toml", "[32, 16]", "[24, 40]");
    project.train("train.max_steps=0");
    project.keep_run("start");
    let settings = ["", ",nesterov=false,momentum=0.8,ns_steps=3,adjust_lr_fn='match_rms_adamw'"];
    for (nth, own) in settings.iter().enumerate() {
        let group =
            format!("{{parameters=['*.weight'],kind='muon',lr=0.01,weight_decay=0.1{own}}}");
        project.train(&format!("optimizer={{kind='adamw',groups=[{group}]}} train.max_steps=5"));
        project.keep_run(&format!("run-{nth}"));
    }
    let found: Value =
        serde_json::from_str(&project.python("twin start run-0 start run-1")).unwrap();
    for twin in found.as_array().unwrap() {
        assert!(number(&twin["apart"]) < 0.03 * number(&twin["moved"]), "{twin}");
    }
}
