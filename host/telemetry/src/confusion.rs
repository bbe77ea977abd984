//! A confusion matrix of bounded size, from an evaluation's counts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use trainer_base::limits::CONFUSED_CLASSES;

use crate::event::Confusion;

/// Of the classes that occur most, as the true or the predicted class.
pub fn confusion_matrix(
    step: u64,
    confusion: &trainer_control::Confusion,
    names: &[String],
) -> Confusion {
    let mut seen = BTreeMap::<usize, u64>::new();
    for (class, count) in confusion.iter().flat_map(|(pair, &count)| pair.map(|it| (it, count))) {
        let sum = seen.entry(class).or_default();
        *sum = sum.saturating_add(count);
    }
    let mut shown: Vec<_> = seen.keys().copied().collect();
    shown.sort_by_key(|class| Reverse(seen[class]));
    shown.truncate(CONFUSED_CLASSES);
    shown.sort_unstable();
    let places: HashMap<_, _> = shown.iter().zip(0..).collect();
    let mut counts = vec![vec![0; shown.len()]; shown.len()];
    for ([truth, guess], &count) in confusion {
        if let Some((&row, &column)) = places.get(truth).zip(places.get(guess)) {
            let row: &mut Vec<_> = &mut counts[row];
            row[column] = count;
        }
    }
    let classes = shown.iter().map(|&class| names.get(class).cloned().unwrap_or_default());
    Confusion {
        step,
        classes: classes.collect(),
        counts,
        omitted: (seen.len() - shown.len()) as u64,
    }
}

#[test]
fn a_class_with_the_largest_count_is_shown() {
    let others = (1..=CONFUSED_CLASSES).map(|class| ([class, class], 1));
    let matrix = confusion_matrix(0, &others.chain([([0, 0], 1 << 63)]).collect(), &[]);
    assert_eq!((matrix.counts[0][0], matrix.omitted), (1 << 63, 1));
}
