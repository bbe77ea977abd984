//! The rules by which buffers change once the parameters have.

use trainer_graph::{BufferRule, Layout, Momentum, UpdateStage};

use crate::dispatcher::{Dispatcher, TASK};

pub(super) fn statistics_are_finite(layout: &Layout, grads: &[f32]) -> bool {
    layout.updates().iter().all(|update| {
        let BufferRule::Average { offset, .. } = update.rule else { return true };
        let len = layout.slots()[update.slot].range().len();
        grads[offset..=offset + len].iter().all(|sum| sum.is_finite())
    })
}

pub(crate) fn update(
    dispatcher: &Dispatcher,
    (layout, stage): (&Layout, UpdateStage),
    state: &mut [f32],
    (grads, rates): (&[f32], &[f64]),
) {
    for update in layout.updates_at(stage) {
        let own = layout.slots()[update.slot].range();
        match update.rule {
            BufferRule::Count => state[own].iter_mut().for_each(|count| *count += 1.0),
            BufferRule::Average { offset, momentum } => {
                let weight = grads[offset + own.len()];
                if weight > 0.0 {
                    approach(dispatcher, &mut state[own], &grads[offset..], weight, momentum);
                }
            }
            BufferRule::Follow { slot, momentum } => {
                let [buffer, target] = state
                    .get_disjoint_mut([own, layout.slots()[slot].range()])
                    .expect("a checked graph has no buffer that follows itself");
                let momentum = match momentum {
                    Momentum::Constant(momentum) => momentum,
                    Momentum::Rate(at) => rates[at] as f32,
                };
                approach(dispatcher, buffer, target, 1.0, momentum);
            }
        }
    }
}

/// Moves a buffer toward `sums / weight`.
fn approach(
    dispatcher: &Dispatcher,
    buffer: &mut [f32],
    grads: &[f32],
    weight: f32,
    momentum: f32,
) {
    dispatcher.chunks(buffer, TASK, &|start, values| {
        for (value, sum) in values.iter_mut().zip(&grads[start..]) {
            *value += momentum * (sum / weight - *value);
        }
    });
}
