//! Checks how samples are joined into a micro-batch: what pads their targets, and whose each one is.

use trainer_base::Fault;
use trainer_core::{Description, Field, Mode, Sample};
use trainer_executor::LossRunner;
use trainer_loader::Pipeline;

use super::loss::Runner;
use super::masking;
use super::probe::silence;
use super::report::CheckResult;
use crate::batches::{numbers, resized, unstack};
use crate::failure::{Failure, require};
use crate::harness::{Harness, spread};
use crate::network::Network;

/// A `target` may be padded with a class only if the config's loss goes by its lengths.
pub fn padding(harness: &Harness, data: &Description) -> CheckResult {
    let is_padded = |it: &&Field| it.shape.contains(&None) && !it.classes.is_empty();
    let target = data.field("target").ok().filter(is_padded);
    let Field { padding, classes, .. } = target.ok_or(Failure::Skip("no class is padded"))?;
    if !(0.0..classes.len() as f64).contains(padding) {
        return Ok(format!("`target` is padded with {padding}, which is no class"));
    }
    let _quiet = silence();
    let open = || -> Result<_, Fault> {
        let mut set = harness.data(Mode::Train)?;
        let (fields, data) = (harness.batches(&mut set, &[4])?.remove(0), set.description());
        let batch = Network::open(harness, &set, &fields)?.run(Mode::Train, &fields)?;
        let inner = LossRunner::open(&harness.bind("loss"), data, harness.limits())?;
        let loss = Runner { inner, learned: Vec::new() };
        Ok((masking::with_more_padding(&batch, data), batch, loss))
    };
    let (more, batch, mut loss) =
        open().map_err(|_| Failure::Skip("the config's model and loss do not take its samples"))?;
    let case = format!("`target` is padded with class {padding}, which the loss counts");
    masking::padding(&batch, more.as_ref(), &mut |it| loss.totals(it))
        .map_err(|failure| failure.when(case))
}

/// `set` ends with a transform that collates, or that works on micro-batches.
pub fn rows(harness: &Harness, set: &mut Pipeline) -> Result<(), Failure> {
    let indices = spread(set.description().length, &[8]).concat();
    let batch = set.load(&harness.load(&indices))?;
    let joined = unstack(&batch);
    let described = set.description().field("target").ok().filter(|it| !it.classes.is_empty());
    if let (Some(Field { padding, .. }), Ok(all)) = (described, batch.tensor("target"))
        && all.shape.len() == 2
        && batch.tensor("target.lengths").is_ok()
        && batch.tensor("target.present").is_err()
    {
        let own = joined.iter().filter_map(|it| it.tensor("target").ok());
        let wanted = own.flat_map(|it| numbers(&resized(it, &all.shape[1..], *padding)));
        let odd = wanted.zip(numbers(all)).find(|(wanted, found)| wanted != found);
        let (_, found) = odd.unwrap_or_default();
        require!(
            odd.is_none(),
            "it pads `target` with {found}, and describes its padding as {padding}"
        );
    }

    let mut alone = Vec::new();
    for &index in &indices {
        // It may well need several samples.
        let Ok(lone) = set.load(&harness.load(&[index])) else { return Ok(()) };
        alone.extend(unstack(&lone).into_iter().take(1));
    }
    let share =
        |name, one: &Sample, other: &Sample| one.tensor(name).ok() == other.tensor(name).ok();
    for (row, (made, own)) in joined.iter().zip(&alone).enumerate() {
        let mut sources = alone.iter().filter(|it| share("input", made, it)).peekable();
        let is_strayed = sources.peek().is_some()
            && !share("input", made, own)
            && share("target", made, own)
            && !sources.any(|it| share("target", made, it));
        require!(
            !is_strayed,
            "row {row} has the `input` of one sample, and the `target` of another"
        );
    }
    Ok(())
}
