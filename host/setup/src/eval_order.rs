//! A loss that couples samples means nothing on batches of one class, which is what an evaluation set
//! that is sorted by class would give it.

use std::collections::BTreeMap;

use trainer_control::{Batching, EvalOrder, couples_samples};
use trainer_core::{DType, Field, Objective};

use crate::datasets::OpenData;
use crate::labels::by_class;

/// The dataset's own order, unless that would give such a loss a batch of one class.
pub fn eval_order(eval: &OpenData, objective: &Objective, batching: Batching) -> EvalOrder {
    let data = eval.pipeline.raw_description();
    let is_class = |it: &Field| it.dtype == Some(DType::Int64) && it.shape.is_empty();
    if !couples_samples(objective) || !data.field("target").is_ok_and(is_class) {
        return EvalOrder::default();
    }
    // Samples that cannot be read are the evaluation's to report.
    let Ok(classes) = by_class(&eval.source, data.length) else { return EvalOrder::default() };
    let mut labels = vec![Field::NO_CLASS; data.length as usize];
    for (&class, members) in &classes {
        members.iter().for_each(|&index| labels[index as usize] = class);
    }
    let batching = batching.as_seen_by(objective);
    let of_one_class = |order: &EvalOrder| {
        let batches = batching.over(data.length).filter(|it| it.end - it.start > 1);
        let of_one = batches.filter(|positions| {
            let mut own = order.indices(positions.clone()).map(|index| labels[index as usize]);
            own.next().is_some_and(|first| first >= 0 && own.all(|other| other == first))
        });
        of_one.count()
    };

    let (mut order, mut left) = (EvalOrder::default(), of_one_class(&EvalOrder::default()));
    // In pairs where there is room, so that a sample meets its own class as well as others.
    for together in [2, 1] {
        if left == 0 {
            break;
        }
        let mixed = interleaved(&classes, together);
        let fewer = of_one_class(&mixed);
        if fewer < left {
            (order, left) = (mixed, fewer);
        }
    }
    if order.0.is_some() {
        tracing::info!("the loss couples samples, so evaluation interleaves the set's classes");
    }
    if left > 0 {
        tracing::warn!(
            "the loss couples samples, and {left} of its evaluation batches hold a single class, \
             so the evaluation's `loss` says little"
        );
    }
    order
}

/// Spreads each class evenly over the whole order, so many samples at a time.
fn interleaved(classes: &BTreeMap<i64, Vec<u64>>, together: usize) -> EvalOrder {
    let groups = classes.values().flat_map(|members| {
        let count = members.len().div_ceil(together) as f64;
        members.chunks(together).enumerate().map(move |(nth, it)| ((nth as f64 + 0.5) / count, it))
    });
    let mut groups = Vec::from_iter(groups);
    groups.sort_by(|one, other| one.0.total_cmp(&other.0));
    EvalOrder(Some(groups.into_iter().flat_map(|(_, group)| group).copied().collect()))
}
