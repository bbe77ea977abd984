//! Runs that memory is short for.

use crate::support::{Ended, Project, assert_has, number};

const GPT: &str = "model={plugin='gpt',layers=8,heads=2,width=32,dropout=0.1} metrics=[] \
                   data={train={plugin='synthetic',tokens=true,shape=[48],classes=50,length=64}} \
                   train={batch=28,micro_batch=4,max_steps=3}";

fn planned(run: &Ended) -> f64 {
    number(&run.events("started")[0]["memory_planned"])
}

/// With batch norm, dropout and convolutions, and with attention.
pub fn assert_recomputing_changes_no_bit(project: &Project, cnn: &str) {
    for model in [cnn, GPT] {
        for precision in ["f32", "bf16"] {
            let words = format!("{model} train.precision={precision} --ranks 2");
            let [kept, recomputed] =
                [false, true].map(|it| project.train(&format!("{words} train.recompute={it}")));
            assert_eq!(recomputed.result(), kept.result(), "{words}");
            assert!(planned(&recomputed) < planned(&kept), "{words}");
        }
    }
}

#[test]
fn recomputing_saves_memory_and_changes_no_bit() {
    let cnn = "model.channels=[16,32,32] train.max_steps=4";
    assert_recomputing_changes_no_bit(&Project::new("tests/configs/augmented.toml"), cnn);
}

#[test]
fn activations_are_recomputed_only_where_they_would_not_fit_and_that_may_change_on_a_resume() {
    let project = Project::new("tests/configs/augmented.toml");
    let roomy = project.train(GPT);
    assert!(!roomy.stdout.contains("recomputed"), "{}", roomy.stdout);

    let tight = format!("{GPT} limits.plan_memory=1500KiB");
    let refused = project.run(&format!("--overwrite {tight} train.recompute=false"));
    refused.exited(2).saying(&["working memory", "limits.plan_memory"]);
    assert_has(
        project.train(&format!("{tight} train.max_steps=2")).stdout,
        &["recomputed activations"],
    );
    let resumed = project.run(&format!("{GPT} train.recompute=false")).exited(0);
    assert_eq!(resumed.events("resumed").len(), 1);
    assert_eq!(resumed.result()["hash"], roomy.result()["hash"]);

    project.run("train.recompute=sometimes").exited(2).saying(&["train.recompute", "\"auto\""]);
}

#[test]
fn a_model_that_no_machine_holds_is_refused_with_its_parts() {
    let layers = ["40000"; 400].join(",");
    let run = Project::digits().run(&format!("model.hidden=[{layers}] --ranks 2")).exited(2);
    run.saying(&["this machine has", "weights and optimizer", "gradients", "model.trainable"]);
}
