//! Checks that ignored targets and padding add nothing to a loss's totals or a metric's figures.

use trainer_base::{Fault, FaultKind};
use trainer_core::{Batch, Description, Field, Key, Named, find};

use super::report::CheckResult;
use super::targets::{Targets, ignoring, target_of};
use crate::batches::{is_label, padded, resized, rewrite, select};
use crate::failure::{Failure, require, unless_refused};

const MORE_PADDING: usize = 3;
/// What a model might give at a place that is only padding. It is a probability too.
const STRAY: f64 = 0.75;

/// A batch's totals or figures.
pub type Measure<'a> = &'a mut dyn FnMut(&Batch) -> Result<Named<f64>, Fault>;

/// Within what float32 sums lose in another order.
pub fn is_near(one: f64, other: f64) -> bool {
    one == other || one.is_nan() && other.is_nan() || (one - other).abs() <= 1e-4 * one.abs() + 1e-5
}

/// The first value that differs, with both of its versions.
pub fn difference<'a>(
    one: &'a Named<f64>,
    other: &Named<f64>,
    is_watched: impl Fn(&String) -> bool,
) -> Option<(&'a str, f64, f64)> {
    let watched = one.iter().filter(|(name, _)| is_watched(name));
    let mut pairs =
        watched.map(|(name, it)| (&**name, *it, find(other, name).map_or(f64::NAN, |it| *it)));
    pairs.find(|&(_, one, other)| !is_near(one, other))
}

/// The names of the values that change with the targets. Others may well count every sample.
pub fn target_dependent(
    batch: &Batch,
    targets: Targets,
    measure: Measure,
) -> Result<Vec<String>, Fault> {
    let (plain, mut names) = (measure(batch)?, Vec::new());
    for nth in 0..3 {
        let other = measure(&targets.redrawn(batch, Key(0).at(nth)))?;
        while let Some((name, ..)) = difference(&plain, &other, |name| !names.contains(name)) {
            names.push(name.to_owned());
        }
    }
    Ok(names)
}

/// Gives the batches with ignored targets that were tried. `label` marks those, if it is not the usual.
pub fn ignored(
    (batch, targets): (&Batch, Targets),
    label: Option<i64>,
    watched: &[String],
    measure: Measure,
) -> Result<Vec<Batch>, Failure> {
    if watched.is_empty() {
        return Err(Failure::Skip("nothing that it gives depends on `target`"));
    }
    let (mark, places) = (label.unwrap_or(Field::NO_CLASS), target_of(batch).len() / batch.size);
    let is_kept = |row: &usize| row % 3 != 1;
    let by_rows = ignoring(batch, label, |place| !is_kept(&(place / places)));
    let kept = select(batch, &Vec::from_iter((0..batch.size).filter(is_kept)));
    let mut pairs = vec![(kept, by_rows, "without them")];
    if places > 1 {
        let some = ignoring(batch, label, |place| place % 2 == 1);
        let mut other = some.clone();
        rewrite(other.tensor_mut("output")?, |element, was| match targets.place_of(element) % 2 {
            1 => Key(0).uniform(element as u64).into(),
            _ => was,
        });
        pairs.push((other, some, "with other scores there"));
    }

    let case = format!("with some targets of {mark}");
    for (plain, changed, how) in &pairs {
        let found = measure(changed).map_err(|fault| {
            // A refusal that names the label is meant, and no run goes wrong in silence by it.
            match fault.kind == FaultKind::PluginError && fault.message.contains(&mark.to_string())
            {
                true => Failure::Skip("it refuses ignored targets, by name"),
                false => Failure::from(fault).when(&case),
            }
        })?;
        if let Some((name, found, wanted)) =
            difference(&found, &measure(plain)?, |it| watched.contains(it))
        {
            return Err(Failure::Wrong(format!(
                "{case}, `{name}` is {found:.6}, and {how} {wanted:.6}"
            )));
        }
    }
    Ok(pairs.into_iter().map(|(_, changed, _)| changed).collect())
}

/// The batch with more padding in its labels, and in `output` where that runs along them.
pub fn with_more_padding(batch: &Batch, data: &Description) -> Option<Batch> {
    let (output, target) = (batch.tensor("output").ok()?, batch.tensor("target").ok());
    let labels = padded(batch, data, MORE_PADDING, |field| is_label(&field.name));
    let (old, new) = (target.map(|it| &it.shape), labels.tensor("target").ok().map(|it| &it.shape));
    let mut shape = output.shape.clone();
    if batch.tensor("output.lengths").is_ok() && shape.len() > 1 {
        shape[1] += MORE_PADDING;
    } else if let Some((old, new)) = old.zip(new).filter(|(old, new)| old != new) {
        match [shape.starts_with(old), shape.len() == old.len() + 1 && shape.ends_with(&old[1..])] {
            [true, false] => shape[..old.len()].copy_from_slice(new),
            [false, true] => shape[2..].copy_from_slice(&new[1..]),
            [false, false] => {}
            [true, true] => return None,
        }
    }
    let follows = shape != output.shape;
    let inputs = padded(&labels, data, MORE_PADDING, |field| follows && !is_label(&field.name));
    Some(inputs.with("output", resized(output, &shape, STRAY)))
        .filter(|it| it.types() != batch.types())
}

pub fn padding(batch: &Batch, more: Option<&Batch>, measure: Measure) -> CheckResult {
    let more = more.ok_or(Failure::Skip("nothing that it reads is padded"))?;
    let plain = measure(batch)?;
    let found =
        unless_refused(measure(more)).map_err(|it| Failure::from(it).when("with more padding"))?;
    let found = found.ok_or(Failure::Skip("it refuses more padding than the model has had"))?;
    let change = difference(&plain, &found, |_| true);
    let (name, plain, found) = change.unwrap_or_default();
    require!(change.is_none(), "`{name}` is {plain:.6}, and with more padding {found:.6}");
    Ok("more padding changes nothing".into())
}
