//! Which classes a model takes for which, for a `target` of one class a sample or a pixel.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use trainer_base::limits::CONFUSED_CLASSES;
use trainer_checkpoint::Record;
use trainer_control::Confusion;
use trainer_core::{Batch, Description};

pub const OUTPUT: &str = "output";
const TARGET: &str = "target";

/// The classes, if the samples are of that sort.
pub fn classes(data: &Description) -> Option<&[String]> {
    let target = data.field(TARGET).ok().filter(|it| matches!(it.shape.len(), 0 | 2))?;
    Some(&target.classes[..]).filter(|classes| classes.len() > 1)
}

/// `None` unless the output scores those classes, on its second axis.
pub fn count(batch: &Batch, classes: usize) -> Option<Confusion> {
    let (output, target) = (batch.tensor(OUTPUT).ok()?, batch.tensor(TARGET).ok()?);
    let (samples, pixels) = target.shape.split_first()?;
    if output.shape != [&[*samples, classes], pixels].concat() {
        return None;
    }
    let (scores, pixels) = (output.values::<f32>().ok()?, pixels.iter().product::<usize>());
    let mut confusion = Confusion::new();
    for (at, &class) in target.values::<i64>().ok()?.iter().enumerate() {
        let Some(class) = usize::try_from(class).ok().filter(|&it| it < classes) else { continue };
        let score = |class| scores[(at / pixels * classes + class) * pixels + at % pixels];
        let best = (1..classes).fold(0, |best, it| if score(it) > score(best) { it } else { best });
        *confusion.entry([class, best]).or_default() += 1;
    }
    Some(confusion)
}

/// Of the classes that occur most, as the truth or as the guess.
pub fn record(step: u64, confusion: &Confusion, names: &[String]) -> Record {
    let mut seen = BTreeMap::<usize, u64>::new();
    for (pair, count) in confusion {
        pair.iter().for_each(|&class| *seen.entry(class).or_default() += count);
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
    Record::event("confusion")
        .with("step", step)
        .with("classes", shown.iter().map(|&class| names.get(class)).collect::<Vec<_>>())
        .with("counts", counts)
        .with("omitted", seen.len() - shown.len())
}
