//! The defaults that follow from a GPU's memory, and the count of a step that they rest on.

use serde_json::Value;

use super::small_cnn;
use crate::support::{Ended, Project, assert_has, number};

const WIDE: &str = "model={plugin='cnn',channels=[24],kernel=3,hidden=[]} \
                    data={train={plugin='synthetic',shape=[1,48,48],length=64}} \
                    train={batch=64,max_steps=1}";

fn with_gpu_memory(project: Project, mebibytes: u64) -> Project {
    project.with("STANDIN_MEMORY", &(mebibytes << 20).to_string())
}

#[track_caller]
fn micro_batch(run: &Ended) -> f64 {
    assert!(run.events("fault").is_empty(), "{}", run.stderr);
    number(&run.events("started").last().unwrap()["hyperparameters"]["train.micro_batch"])
}

#[test]
#[ignore = "slow tier"]
fn the_default_micro_batch_is_halved_until_it_fits_and_a_resume_keeps_it() {
    let project = Project::digits().on_standins();
    project.edit("trainer.toml", "plugin = \"cosine\"\nwarmup = \"1 epochs\"", "");
    assert_eq!(micro_batch(&project.train(WIDE)), 32.0);
    project.keep_run("roomy");

    let project = with_gpu_memory(project, 80);
    let run = project.train(WIDE);
    assert_eq!(micro_batch(&run), 16.0);
    assert_has(&run.stdout, &["train.micro_batch is 16, since 32 would not fit"]);
    assert_eq!(project.train(&format!("{WIDE} --ranks 3")).result(), run.result());
    let project = with_gpu_memory(project, 60);
    let forced = project.run(&format!("{WIDE} train.micro_batch=64 --overwrite --dry-run"));
    forced.exited(3).saying(&["out of GPU memory"]);

    let project = with_gpu_memory(project, 4096);
    for (steps, device) in [(2, "cuda"), (3, "cpu")] {
        let run =
            project.run(&format!("{WIDE} train.max_steps={steps} --device {device}")).exited(0);
        assert_eq!((micro_batch(&run), run.events("resumed").len()), (16.0, steps - 1));
    }
    let other = project.run(&format!("{WIDE} train.micro_batch=32")).exited(2);
    other.saying(&["train.micro_batch was 16, and is now 32"]);
}

#[test]
#[ignore = "slow tier"]
fn the_memory_limit_follows_from_the_gpu_unless_it_is_given() {
    let (project, words) =
        (with_gpu_memory(small_cnn(), 48), format!("{WIDE} train.micro_batch=64"));
    let limit = format!("the limit is {}", 33 << 20);
    project.run(&words).exited(2).saying(&[&limit, "limits.plan_memory"]);
    let given = with_gpu_memory(project, 4096).run(&format!("{words} limits.plan_memory=2MiB"));
    given.exited(2).saying(&["the limit is 2097152"]);
}

#[test]
#[ignore = "slow tier"]
fn a_model_that_cannot_fit_is_refused_with_its_parts() {
    let project = with_gpu_memory(Project::digits().on_standins(), 64);
    let parts = ["one sample at a time needs", "gradients", "Stand-in GPU has room for 44.0 MiB"];
    project.run("model.hidden=[2000,1000]").exited(2).saying(&parts);
}

#[test]
#[ignore = "slow tier"]
fn gpus_shard_a_model_only_where_one_could_not_hold_it() {
    let words = format!(
        "model.hidden={} train.batch=8 train.max_steps=1 data.eval.length=8 --ranks 4",
        format!("{:?}", [560; 24]).replace(' ', "")
    );
    let project = Project::new("tests/configs/endless.toml").on_standins();
    project.edit("trainer.toml", "micro_batch = 4", "");
    let roomy = project.train(&format!("{words} train.micro_batch=1"));
    assert!(!roomy.stdout.contains("sharding"), "{}", roomy.stdout);
    let project = with_gpu_memory(project, 192);
    let tight = project.train(&words);
    assert_has(&tight.stdout, &["with sharding"]);
    assert_eq!(tight.result(), roomy.result());
    project
        .run(&format!("--overwrite {words} train.shard=false"))
        .exited(2)
        .saying(&["train.shard"]);
}

fn count(project: &Project, words: &str) -> Value {
    project.ask(&format!("gpu-plan --json {words}")).exited(0).json()
}

#[test]
#[ignore = "slow tier"]
fn large_models_fit_an_h100_with_no_setting() {
    for (config, words, micro_batch) in [
        ("bench/resnet50.toml", "", 256),
        ("bench/resnet50.toml", "train={batch=256,max_steps=1}", 32),
        ("bench/gpt2.toml", "", 16),
        // 64 would give the logits more elements than a tensor may have.
        ("bench/gpt2.toml", "train={batch=512,max_steps=1}", 32),
    ] {
        let count = count(&Project::new(config), words);
        assert_eq!(count["micro_batch"], micro_batch, "{config} {words}");
        assert!(number(&count["memory_bytes"]) < 78e9, "{count}");
    }
}

#[test]
#[ignore = "slow tier"]
fn the_count_is_of_the_launches_that_a_step_makes() {
    let one_step = "train={batch=29,max_steps=1,precision='bf16'} data={train={plugin='synthetic',shape=[1,8,8]}}";
    let project = small_cnn();
    let counted = || ["kernel_launches", "products", "convolutions"].map(|it| project.counted(it));
    // The first run also checks its kernels.
    project.train(one_step);
    let before = counted();
    project.train(one_step);
    let launched = [0, 1, 2].map(|nth| counted()[nth] - before[nth]);

    let (count, mut listed) = (count(&project, one_step), [0; 3]);
    for (kernel, totals) in count["kernels"].as_object().unwrap() {
        let nth = ["cuBLAS", "cuDNN"].iter().position(|it| kernel.starts_with(it));
        if !kernel.starts_with("mem") {
            listed[nth.map_or(0, |nth| nth + 1)] += totals["launches"].as_u64().unwrap();
        }
    }
    assert_eq!(listed, launched);
    assert!(listed.iter().all(|&count| count > 0));
}

#[test]
#[ignore = "slow tier"]
fn bytes_and_operations_are_those_of_the_operands() {
    let layer = "model={plugin='mlp',hidden=[]} data={train={plugin='synthetic',shape=[1000],classes=50}} \
                 train={batch=32,max_steps=1,precision='bf16'}";
    let count = count(&Project::digits(), layer);
    let (inputs, weights, outputs) = (32 * 1000, 50 * 1000, 32 * 50);
    // Forward, and the weight's gradient: bf16 operands, and a float32 gradient.
    let matmuls = &count["kernels"]["cuBLAS matmul, bf16"];
    assert_eq!(matmuls["bytes_read"], 2 * (inputs + weights + 50) + 2 * (outputs + inputs));
    assert_eq!(matmuls["bytes_written"], 2 * outputs + 4 * weights);
    assert_eq!(matmuls["flops"], 2 * 2 * 32 * weights);
    assert!((number(&matmuls["floor_ms"]) * 3e9 / number(&matmuls["bytes"]) - 1.0).abs() < 1e-9);
    assert_eq!(
        count["memory"]["weights"],
        4 * 64 + 2 * 50_016,
        "the bias, and the padded bf16 copy"
    );
}

#[test]
#[ignore = "slow tier"]
fn a_larger_micro_batch_is_suggested_where_the_ranks_allow_it() {
    let project = small_cnn();
    let said =
        |words: &str| project.train(&format!("train={{batch=250,max_steps=1}} {words}")).stdout;
    assert_has(said(""), &["times as fast with `micro_batch = 250`"]);
    assert_has(said("--ranks 2"), &["`micro_batch = 125`"]);
    for words in ["train.micro_batch=32", "train.batch=32", "--device cpu"] {
        assert!(!said(words).contains("times as fast"), "{words}");
    }
}

#[test]
fn images_cross_the_bus_as_bytes() {
    let project = Project::new("tests/configs/twin.toml");
    project.python("byte_images");
    let normalize = "{plugin='normalize',mean=100.0,std=60.0}";
    // A transform that has no graph keeps those before it in the loader.
    let [on_device, in_loader] = [
        normalize.to_owned(),
        format!("{normalize},{{plugin='flip',probability=0.0}}"),
    ]
    .map(|all| {
        format!("data={{train={{plugin='npy',path='images.npz',transforms=[{all}]}}}} metrics=[]")
    });
    let [bytes, floats] = [&on_device, &in_loader]
        .map(|words| number(&count(&project, words)["kernels"]["memcpy"]["bytes"]));
    // Each copy is counted as a read and a write, of 15 images.
    assert_eq!(floats - bytes, f64::from(2 * 15 * 3 * 8 * 8 * 3));
    assert_eq!(project.train(&on_device).result(), project.train(&in_loader).result());
}
