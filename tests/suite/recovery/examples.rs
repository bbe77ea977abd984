//! The short form of each example: the same bits on one rank, on three, and with one of those killed.

use super::*;
use crate::workloads::Example;

/// Gives the fault-free run. `nth` is the message of rank 1 that it dies at.
fn same_bits(Example { mut project, words }: Example, nth: usize) -> (Project, Ended) {
    let alone = project.train(&format!("{words} --ranks 1"));
    project.train(&format!("{words} --ranks 3")).assert_same_bits(&alone);
    project.preload("strike_ranks");
    project.write("strikes", format!("1 {nth} kill"));
    let killed = project.train(&format!("{words} --ranks 3"));
    assert_fault(killed.events("fault")[0], "rank_exit", 1, &["SIGKILL"]);
    killed.assert_same_bits(&alone);
    (project, alone)
}

#[test]
#[ignore = "slow tier"]
fn active_learning_gives_the_same_bits_across_ranks_and_a_kill() {
    // The rank dies while the pool is scored.
    let (project, run) = same_bits(Example::active_learning(), 36);
    assert_eq!([run.events("scored").len(), run.events("revised").len()], [2, 3]);
    let list = project.read("out/kept/active/labelled.csv");
    assert_eq!(list.lines().filter(|line| !line.ends_with(',')).count(), 1 + 2 * 20, "{list}");
}

#[test]
#[ignore = "slow tier"]
fn ocr_gives_the_same_bits_across_ranks_and_a_kill() {
    let (project, _) = same_bits(Example::ocr(), 22);
    assert_has(
        project.checkpoints().join(" "),
        &["best-exact_match-step", "best-edit_distance-step"],
    );
}

#[test]
#[ignore = "slow tier"]
fn byol_stops_early_and_its_probe_leaves_the_encoder_alone() {
    let mut example = Example::byol();
    example.words += " train.max_steps=100 train.eval_every_steps=3 scheduler.threshold=0.9";
    let (project, run) = same_bits(example, 18);
    assert_eq!(run.steps(), 12);
    assert!(run.events("step")[11]["lr"].as_f64() < run.events("step")[8]["lr"].as_f64());

    let learnt = project.tensors("out/model.safetensors");
    let mut probe = Example::probe();
    probe
        .project
        .write("byol.safetensors", fs::read(project.path("out/model.safetensors")).unwrap());
    probe.words += " model.weights.path=byol.safetensors";
    let (project, _) = same_bits(probe, 8);
    let (encoder, head): (Vec<_>, Vec<_>) = project
        .tensors("out/model.safetensors")
        .into_iter()
        .partition(|(name, _)| name.starts_with("encoder."));
    assert!(
        encoder.len() == 18
            && head.len() == 7
            && encoder.iter().all(|(name, it)| learnt[name] == *it)
    );
}

#[test]
#[ignore = "slow tier"]
fn finetune_gives_the_same_bits_across_ranks_and_a_kill() {
    same_bits(Example::finetune(), 8);
}

#[test]
#[ignore = "slow tier"]
fn gpt_gives_the_same_bits_across_ranks_and_a_kill() {
    same_bits(Example::gpt(), 8);
}

#[test]
#[ignore = "slow tier"]
fn detect_gives_the_same_bits_across_ranks_and_a_kill() {
    same_bits(Example::detect(), 8);
}

#[test]
#[ignore = "slow tier"]
fn faster_rcnn_gives_the_same_bits_across_ranks_a_kill_and_a_hang_in_evaluation() {
    let example = Example::faster_rcnn();
    let words = format!("{} --ranks 3 loader.threads=1 limits.plugin_call=1s", example.words);
    let (project, calm) = same_bits(example, 8);
    assert!(calm.summary["eval"]["loss_box_reg"].is_f64() && calm.summary["eval"]["map"].is_f64());

    let hang = r#"{ plugin = "unruly", does = "spin", nth = 3 }"#;
    project.edit("trainer.toml", "]\n\n[loss]", &format!("{hang}]\n[loss]"));
    project.write("strikes", "");
    let hung = project.train(&words);
    assert_has(hung.events("fault")[0], &["plugin_timeout", "unruly", "eval/0"]);
    assert_eq!(hung.result(), calm.result());
}
