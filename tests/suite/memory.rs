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
fn logits_that_nothing_reads_are_not_planned_for() {
    const LOGITS: f64 = 4.0 * 8.0 * 512.0 * 30_000.0;
    let words = "model={plugin='gpt',layers=1,heads=2,width=16} metrics=[] \
                 data={train={plugin='synthetic',tokens=true,shape=[512],classes=30000,length=8}} \
                 train={batch=8,micro_batch=8,max_steps=1,recompute=false}";
    let project = Project::new("tests/configs/augmented.toml");
    let run = project.train(&format!("{words} limits.plan_memory={LOGITS}B"));
    assert!(planned(&run) < LOGITS, "{}", run.stdout);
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

/// With buffers and clipping, whole-tensor optimizers, a moving average, groups that thaw, a tied weight,
/// a loss in sandbox form, and both precisions.
pub fn assert_sharding_changes_no_bit(project: &Project, cnn: &str, ranks: &[usize]) {
    let muon = "optimizer.groups=[{parameters=['*.mlp.*.weight'],kind='muon'},{parameters=['*.0.*'],frozen_until=\"2\\u0020steps\"}]";
    for words in [
        format!("{cnn} optimizer.ema_decay=0.5"),
        format!("{cnn} optimizer.kind=adafactor loss={{plugin='focal'}}"),
        format!("{cnn} train.precision=bf16"),
        format!("{GPT} model.layers=2 {muon}"),
        format!("{GPT} model.layers=2 {muon} train.precision=bf16 train.recompute=true"),
    ] {
        let whole = project.train(&words);
        let norms = |run: &Ended| {
            Vec::from_iter(run.events("step").iter().map(|it| it["gradient_norm"].clone()))
        };
        for ranks in ranks {
            let sharded = project.train(&format!("{words} train.shard=true --ranks {ranks}"));
            assert_has(&sharded.stdout, &["with sharding"]);
            assert_eq!(
                (sharded.result(), norms(&sharded)),
                (whole.result(), norms(&whole)),
                "{ranks} ranks: {words}"
            );
        }
    }
}

#[test]
fn sharding_changes_no_bit_at_any_number_of_ranks() {
    // The sixth step is short.
    assert_sharding_changes_no_bit(
        &Project::new("tests/configs/augmented.toml"),
        "train.max_steps=7",
        &[2, 3, 5],
    );
}

#[test]
fn sharding_changes_no_bit_with_several_gradient_sums_a_watching_sampler_or_more_ranks_than_tensors()
 {
    for (config, words) in
        [("workshop", "--ranks 3"), ("endless", "train.max_steps=12 model.hidden=[] --ranks 4")]
    {
        let project = Project::new(&format!("tests/configs/{config}.toml"));
        assert_eq!(
            project.train(&format!("{words} train.shard=true")).result(),
            project.train(words).result()
        );
    }
}

#[test]
fn sharding_saves_memory_and_may_change_on_a_resume_with_the_ranks() {
    for precision in ["f32", "bf16"] {
        let project = Project::new("tests/configs/endless.toml");
        let wide =
            format!("model.hidden=[601,600,600,600] train.max_steps=8 train.precision={precision}");
        let whole = project.train(&format!("{wide} --ranks 2"));
        assert!(!whole.stdout.contains("sharding"), "{}", whole.stdout);
        let first = project.train(&format!("{wide} train.shard=true train.max_steps=2 --ranks 4"));
        assert!(planned(&first) < planned(&whole));
        project.run(&format!("{wide} train.max_steps=4 --ranks 3")).exited(0);
        let last = project.run(&format!("{wide} train.shard=true --ranks 2")).exited(0);
        assert_eq!(
            (last.events("resumed").len(), &last.result()["hash"]),
            (2, &whole.result()["hash"])
        );
    }
}

#[test]
fn a_sharded_rank_holds_and_sends_two_bytes_of_each_weight_that_is_not_its_own() {
    let layers = ["512"; 8].join(",");
    let count = |precision: &str| -> serde_json::Value {
        let asked = Project::digits().ask(&format!(
            "gpu-plan --json --ranks 8 model={{plugin='mlp',hidden=[{layers}]}} \
             data={{train={{plugin='synthetic',shape=[512],classes=2}}}} \
             train={{batch=8,micro_batch=1,max_steps=1,shard=true,precision='{precision}'}}"
        ));
        serde_json::from_str(&asked.exited(0).stdout).unwrap()
    };
    let (wide, narrow, weights) = (count("f32"), count("bf16"), 8.0 * 512.0 * 512.0);
    let saved = |pointer| {
        let [wide, narrow] = [&wide, &narrow].map(|it| number(it.pointer(pointer).unwrap()));
        (wide - narrow) / weights
    };
    // It has an eighth of the masters, and sends 9 / 8 × 7 / 8 of the weights.
    for (pointer, bytes) in [
        ("/memory/weights", 2.0),
        ("/memory/optimizer", -4.0 / 8.0),
        ("/rank/bytes_sent", 2.0 * 63.0 / 64.0),
    ] {
        assert!((saved(pointer) - bytes).abs() < 0.02, "{pointer}: {}", saved(pointer));
    }
}

#[test]
fn a_model_that_no_machine_holds_is_refused_with_its_parts() {
    let layers = ["40000"; 400].join(",");
    let run = Project::digits().run(&format!("model.hidden=[{layers}] --ranks 2")).exited(2);
    run.saying(&["this machine has", "weights and optimizer", "gradients", "model.trainable"]);
}
