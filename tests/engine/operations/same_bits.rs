//! The number of threads never shows in a result.

use trainer_core::Form;

use crate::check::{assert_same_bits, each_case};
use crate::support::{ADAMW, Case, Harness, Net, one_term, read};

/// The gradient buffer of the third step, and the state after it. The fixtures' own numbers add up
/// exactly in any order; once AdamW has moved them, they round.
fn train(case: &Case, threads: usize) -> Vec<f32> {
    let (model, batch) = case.graph.model();
    let mut harness = Harness::new(&model, &one_term(Form::Graph), ADAMW, threads);
    let plan = harness.training_plan(&model, &Net::projection(&model));
    for _ in 0..2 {
        assert!(harness.step(&[(&plan, &batch)], 0.01).0.applied);
    }
    let grads = harness.grads(&plan, &batch);
    assert!(harness.update(&grads, 0.01).0.applied);
    [grads, harness.state()].concat()
}

#[test]
fn training_gives_the_same_bits_on_one_two_and_three_threads() {
    each_case(read("sizeable"), |case| {
        let alone = train(case, 1);
        for threads in [2, 3] {
            assert_same_bits(&train(case, threads), &alone);
        }
    });
}
