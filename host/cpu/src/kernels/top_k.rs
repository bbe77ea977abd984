//! The indices of the largest or smallest values of each row.

use trainer_core::Result;
use trainer_graph::Ranking;

use crate::aligned::Aligned;
use crate::dispatcher::{Disjoint, Dispatcher, task_len};

/// The least key comes first. It ends in the index, so no two are equal, and any sort is stable.
fn key(value: f32, index: usize, largest: bool) -> u64 {
    // Adding zero makes -0 into 0.
    let bits = (value + 0.0).to_bits();
    let rising = match (value.is_nan(), value < 0.0) {
        (true, _) => u32::MAX,
        (_, true) => !bits,
        (_, false) => bits | 1 << 31,
    };
    u64::from(if largest { !rising } else { rising }) << 32 | index as u64
}

pub(super) fn top_k(
    dispatcher: &Dispatcher,
    scratch: &mut Aligned,
    Ranking { rows, length, count, largest }: Ranking,
    x: &[f32],
    output: &mut [i64],
) -> Result<()> {
    let (each, output) = (task_len(1, length), Disjoint::new(output));
    dispatcher.with_scratch(rows.div_ceil(each), (scratch, 2 * length), &|task, _, scratch| {
        let keys: &mut [u64] = bytemuck::cast_slice_mut(scratch);
        for row in task * each..rows.min((task + 1) * each) {
            for (index, (own, &value)) in keys.iter_mut().zip(&x[row * length..]).enumerate() {
                *own = key(value, index, largest);
            }
            if count < length {
                keys.select_nth_unstable(count);
            }
            keys[..count].sort_unstable();
            // SAFETY: each row belongs to one task.
            let indices = unsafe { output.part(row * count..(row + 1) * count) };
            indices.iter_mut().zip(&*keys).for_each(|(index, &key)| *index = (key as u32).into());
        }
    })
}

#[test]
fn keys_order_floats_as_pytorch_sorts_them() {
    let rising = [f32::NEG_INFINITY, -1.0, -1e-45, 0.0, -0.0, 0.0, 2.0, f32::INFINITY, -f32::NAN];
    let keys = |largest| Vec::from_iter((0..9).map(|at| key(rising[at], at, largest)));
    assert!(keys(false).is_sorted());
    let mut falling = keys(true);
    falling.sort_unstable();
    assert!(falling.into_iter().map(|key| key as u32).eq([8, 7, 6, 3, 4, 5, 2, 1, 0]));
}
