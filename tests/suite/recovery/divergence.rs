//! One bit flipped in one rank's weights.

use super::*;

#[test]
fn a_bit_flip_is_found_by_default_and_its_rank_of_three_is_named() {
    let faults = survive(&["0 8 flip"], 1, "--ranks 3");
    assert_fault(&faults[0], "divergence", 0, &["All ranks roll back to step"]);
}

#[test]
fn a_bit_flip_reaches_no_checkpoint_and_no_final_weights() {
    let saving = "train.max_steps=20 checkpoint.every_steps=5 checkpoint.keep=9";
    let saved = |project: &Project| {
        [5, 10, 15, 20].map(|step| project.read(&format!("{}/SHA256SUMS", checkpoint(step))))
    };
    let undisturbed = Project::new(ENDLESS);
    let calm = undisturbed.train(saving);
    assert!(saved(&undisturbed).iter().all(|sums| !sums.is_empty()));

    // Rank 0 is the one whose copy is saved.
    for (strike, ranks) in [("0 11 flip", 2), ("1 11 flip", 2), ("2 11 flip", 3)] {
        let project = with_rank_faults(ENDLESS, &[strike]);
        let run = project.train(&format!("--ranks {ranks} {saving}"));
        let [fault] = run.events("fault")[..] else { panic!("{}", run.stderr) };
        // Of two, either may be the wrong one.
        let odd = (ranks == 3).then_some(2);
        assert!(fault["kind"] == "divergence" && fault["rank"].as_u64() == odd, "{fault}");
        assert_eq!(run.events("rolled_back").len(), 1);
        run.assert_same_bits(&calm);
        assert_eq!(saved(&project), saved(&undisturbed));
    }
}

#[test]
fn weights_that_overflow_are_not_saved() {
    // No vector is trained, so that in bf16 only a master weight overflows.
    let words = "optimizer={kind='sgd',lr=1e39} model.trainable=['*.weight'] train.max_steps=1";
    for more in ["", "train.precision=bf16", "train.precision=bf16 train.shard=true"] {
        let project = Project::new(ENDLESS);
        let run = project.run(&format!("{words} {more} --ranks 3")).exited(3);
        assert_has(&run.stderr, &["the weights have overflowed"]);
        assert!(!project.path("out/model.safetensors").exists());
    }
}
