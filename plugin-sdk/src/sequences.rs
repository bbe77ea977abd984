//! Helpers for losses and metrics that read CTC logits: one for each class at each frame.

use crate::{Batch, Description, Result, bail, ensure};

/// The names of the characters, if `target` is a row of them.
pub fn characters(data: &Description) -> Result<&[String]> {
    let target = data.field("target")?;
    let is_text = target.shape.len() == 1 && !target.classes.is_empty();
    ensure!(is_text, "`target` is not a row of classes; give the dataset a `dictionary`");
    Ok(&target.classes)
}

/// One sample of a micro-batch, without its padding.
pub struct Sequence<'a> {
    /// A logit for each frame and character, and after those for the blank.
    pub scores: &'a [f32],
    /// `None` if there is nothing to compare with.
    pub target: Option<Vec<usize>>,
}

/// `output` is `[batch, frames, characters + 1]`. `output.lengths`, if there is one, is int64 `[batch]`.
pub fn sequences(batch: &Batch, characters: usize) -> Result<Vec<Sequence<'_>>> {
    let (output, scores) = (batch.tensor("output")?, characters + 1);
    let frames = match output.shape[..] {
        [size, frames, last] if (size, last) == (batch.size, scores) => frames,
        _ => bail!(
            "`output` is {:?}, not [batch, frames, {scores}]: the characters, then a blank",
            output.shape
        ),
    };
    let whole = vec![frames as i64; batch.size];
    let lengths = batch.tensor("output.lengths").map_or(Ok(&whole[..]), |it| it.values())?;
    let fits =
        lengths.len() == batch.size && lengths.iter().all(|it| (0..=frames as i64).contains(it));
    ensure!(fits, "`output.lengths` must have a number from 0 to {frames} for each sample");
    let (all, targets) =
        (output.values()?, batch.tensor("target").ok().map(|it| it.values::<i64>()).transpose()?);

    let sequences = lengths.iter().enumerate().map(|(nth, &length)| {
        let target = targets.map(|targets| {
            let each = targets.len() / batch.size;
            targets[nth * each..][..each]
                .iter()
                .filter_map(|&class| class.try_into().ok())
                .collect::<Vec<_>>()
        });
        let is_known = target.iter().flatten().all(|&class| class < characters);
        ensure!(is_known, "`target` has a class beyond the {characters} characters");
        Ok(Sequence { scores: &all[nth * frames * scores..][..length as usize * scores], target })
    });
    sequences.collect()
}
