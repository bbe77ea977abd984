//! The confusion matrix, for a `target` with one class per sample or per pixel.

use trainer_control::Confusion;
use trainer_core::{Batch, Description};

pub const OUTPUT: &str = "output";
const TARGET: &str = "target";

/// The classes, if the samples are of that sort.
pub fn classes(data: &Description) -> Option<&[String]> {
    let target = data.field(TARGET).ok().filter(|it| matches!(it.shape.len(), 0 | 2))?;
    Some(&target.classes[..]).filter(|classes| classes.len() > 1)
}

/// `None` unless the output has a score for each class in dimension 1.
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
