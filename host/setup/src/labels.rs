//! Reads the class of every sample of a set.

use std::collections::BTreeMap;
use std::ops::Range;

use trainer_base::Fault;
use trainer_control::allowance;
use trainer_core::Field;
use trainer_loader::{Load, Pipeline, Source};
use trainer_sandbox::with_retry;

/// Few, since a dataset may give whole samples for their labels.
const LABELS_AT_ONCE: usize = 64;

/// The samples of each class. One whose label cannot be read has none.
pub(crate) fn by_class(whole: &Source, length: u64) -> Result<BTreeMap<i64, Vec<u64>>, Fault> {
    let mut dataset = Pipeline::restartable(whole.clone());
    let mut labels = |indices: Range<u64>| {
        let load = Load {
            places: indices.map(Some).collect(),
            only: Some(vec!["target".into()]),
            ..Load::default()
        };
        let mut batch = with_retry(drop, || {
            dataset.call(|it| it.load(&load).inspect(|_| _ = it.take_reads()))
        })?;
        Ok::<_, Fault>(
            batch
                .tensor_mut("target")
                .map_or(Vec::new(), |it| it.make_float().iter().map(|&it| it as i64).collect()),
        )
    };
    let (mut classes, mut allowed) =
        (BTreeMap::<_, Vec<_>>::new(), allowance(whole.limits.bad_samples, length));
    for first in (0..length).step_by(LABELS_AT_ONCE) {
        let indices = first..length.min(first + LABELS_AT_ONCE as u64);
        let together = labels(indices.clone()).unwrap_or_default();
        for (nth, index) in indices.enumerate() {
            let own = together.get(nth).map_or_else(
                || labels(index..index + 1).map(|it| it.first().copied()),
                |&it| Ok(Some(it)),
            );
            let own = match own {
                Err(_) if allowed > 0 => {
                    allowed -= 1;
                    None
                }
                other => other?,
            };
            classes.entry(own.unwrap_or(Field::NO_CLASS)).or_default().push(index);
        }
    }
    Ok(classes)
}
