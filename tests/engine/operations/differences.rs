//! The backward pass is the derivative of the engine's own forward pass.

use trainer_core::Batch;
use trainer_core::graph::CheckedGraph;
use trainer_graph::LossSource;

use crate::check::each_case;
use crate::support::{Case, Harness, KEY, Net, cotangent, read};

/// The fixtures' inputs are drawn so that no kink lies within this distance.
const STEP: f32 = 1.0 / 256.0;
/// Dividing by the step magnifies float32's rounding to about this.
const TOLERANCE: f64 = 3e-3;

/// Moves each element of each parameter in turn, and watches `sum(y * cotangent)`.
pub fn assert_gradient_matches_differences(model: &CheckedGraph, batch: &Batch) {
    let mut harness = Harness::plain(model);
    let grads = harness.grads(&harness.training_plan(model, &Net::projection(model)), batch);
    let gradient = harness.gradients(&grads).concat();
    let (plan, start) = (harness.plan(model, LossSource::None), harness.state());
    assert_eq!(gradient.len(), start.len(), "every variable must be a parameter");

    let mut moved = |at: usize, by: f32| -> f64 {
        let mut state = start.clone();
        state[at] += by;
        harness.device.set_variables(&state).unwrap();
        let y = harness.output(&plan, batch, KEY);
        let weights = cotangent(&y.shape);
        let pairs = y.values::<f32>().unwrap().iter().zip(weights.values::<f32>().unwrap());
        pairs.map(|(&y, &weight)| f64::from(y) * f64::from(weight)).sum()
    };
    for (at, &slope) in gradient.iter().enumerate() {
        let difference = (moved(at, STEP) - moved(at, -STEP)) / f64::from(2.0 * STEP);
        assert!(
            (difference - f64::from(slope)).abs() <= TOLERANCE * (1.0 + difference.abs()),
            "element {at} has gradient {slope}, but its central difference is {difference}"
        );
    }
}

#[test]
fn every_gradient_matches_central_differences() {
    each_case(Case::differentiable(read("smooth")), |case| {
        let (model, batch) = case.graph.model();
        assert_gradient_matches_differences(&model, &batch);
    });
}
