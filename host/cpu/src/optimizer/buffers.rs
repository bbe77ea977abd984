//! The rules by which buffers change once the parameters have.

use trainer_graph::{BufferRule, Layout};

use crate::processor::{Processor, TASK};

pub(super) fn statistics_are_finite(layout: &Layout, sums: &[f32]) -> bool {
    layout.updates().iter().all(|update| {
        let BufferRule::Average { offset, .. } = update.rule else { return true };
        let len = layout.slots()[update.slot].range().len();
        sums[offset..=offset + len].iter().all(|sum| sum.is_finite())
    })
}

pub(super) fn update(processor: &Processor, layout: &Layout, state: &mut [f32], sums: &[f32]) {
    for update in layout.updates() {
        let own = layout.slots()[update.slot].range();
        match update.rule {
            BufferRule::Count => state[own].iter_mut().for_each(|count| *count += 1.0),
            BufferRule::Average { offset, momentum } => {
                let weight = sums[offset + own.len()];
                if weight > 0.0 {
                    approach(processor, &mut state[own], &sums[offset..], weight, momentum);
                }
            }
            BufferRule::Follow { slot, momentum } => {
                let [buffer, target] = state
                    .get_disjoint_mut([own, layout.slots()[slot].range()])
                    .expect("a checked graph has no buffer that follows itself");
                approach(processor, buffer, target, 1.0, momentum);
            }
        }
    }
}

/// Moves a buffer toward `sums / weight`.
fn approach(processor: &Processor, buffer: &mut [f32], sums: &[f32], weight: f32, momentum: f32) {
    processor.chunks(buffer, TASK, &|start, values| {
        for (value, sum) in values.iter_mut().zip(&sums[start..]) {
            *value += momentum * (sum / weight - *value);
        }
    });
}
