//! Some of a dataset's samples, numbered from 0: one side of a holdout.

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Subset {
    /// Where each stretch of neighbours starts: its number here, and its index in the dataset.
    stretches: Vec<(u64, u64)>,
    pub length: u64,
}

/// The revision that the standard datasets take.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Mask {
    labelled: Vec<u64>,
    /// Where labels are by object: which one of each of those samples.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    objects: Option<Vec<i64>>,
}

impl Subset {
    /// The ranges are in order.
    pub fn of(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut subset = Self::default();
        for range in ranges.into_iter().filter(|it| !it.is_empty()) {
            subset.stretches.push((subset.length, range.start));
            subset.length += range.end - range.start;
        }
        subset
    }

    /// In the dataset.
    pub fn index(&self, number: u64) -> u64 {
        let (first, index) =
            self.stretches[self.stretches.partition_point(|it| it.0 <= number) - 1];
        index.saturating_add(number - first)
    }

    /// `index` must be among its samples.
    pub(crate) fn number(&self, index: u64) -> u64 {
        let (number, first) =
            self.stretches[self.stretches.partition_point(|it| it.1 <= index) - 1];
        number + index - first
    }

    /// A sampler's revision in the dataset's numbering, if it is of the one form that is known.
    pub(crate) fn revision(&self, revision: &[u8]) -> Option<Vec<u8>> {
        let Mask { labelled, objects } = serde_json::from_slice(revision).ok()?;
        serde_json::to_vec(&Mask {
            labelled: labelled.into_iter().map(|it| self.index(it)).collect(),
            objects,
        })
        .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_by_object_keeps_its_objects_and_gets_the_datasets_indices() {
        let revised = Subset::of([2..4, 9..12]).revision(br#"{"labelled":[3,0],"objects":[1,0]}"#);
        assert_eq!(revised.unwrap(), br#"{"labelled":[10,2],"objects":[1,0]}"#);
    }
}
