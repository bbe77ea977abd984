//! Works out how a table is encoded, from the rows that are trained on.

use std::collections::BTreeSet;

use trainer_sdk::host::attributes::{self, ColumnEncoding, ColumnStatistics};
use trainer_sdk::prelude::*;

use super::cells::places;
use super::settings::Typical;
use super::{Missing, Settings, Vocabularies};

/// The cells that are held to find medians. A larger table gives evenly spaced rows.
const HELD_CELLS: u64 = 1 << 26;
/// A network reaches a target of this size without help.
const USUAL_TARGETS: std::ops::RangeInclusive<f64> = 0.01..=100.0;

#[derive(Clone, Default)]
struct Seen {
    count: f64,
    mean: f64,
    squared_deviations: f64,
    has_gaps: bool,
    held: Vec<f32>,
    categories: BTreeSet<u32>,
}

impl Seen {
    fn add(&mut self, value: f32, is_held: bool) {
        self.has_gaps |= value.is_nan();
        if !value.is_nan() {
            let deviation = f64::from(value) - self.mean;
            self.count += 1.0;
            self.mean += deviation / self.count;
            self.squared_deviations += deviation * (f64::from(value) - self.mean);
            self.held.extend(is_held.then_some(value));
        }
    }

    fn std(&self) -> f64 {
        (self.squared_deviations / self.count.max(1.0)).sqrt()
    }

    fn median(&mut self) -> f64 {
        host::progress();
        let Some(last) = self.held.len().checked_sub(1) else { return self.mean };
        let [lower, upper] = [last / 2, last.div_ceil(2)]
            .map(|nth| *self.held.select_nth_unstable_by(nth, f32::total_cmp).1);
        f64::from(lower).midpoint(upper.into())
    }

    fn as_number(&mut self, is_scaled: bool, missing: Option<Missing>) -> ColumnEncoding {
        let fill = missing.map(|missing| match missing {
            Missing::Typical(Typical::Mean) => self.mean,
            Missing::Typical(Typical::Median) => self.median(),
            Missing::Value(value) => value.into(),
        });
        let std =
            Some(self.std()).filter(|&it| is_scaled && (it as f32).is_normal()).unwrap_or(1.0);
        ColumnEncoding::Number {
            mean: if is_scaled { self.mean } else { 0.0 },
            std,
            fill,
            marks_gaps: self.has_gaps,
        }
    }
}

/// Those of `input` and of `target`. Either is empty if it stays as it is.
pub fn take(
    dataset: &impl Dataset,
    vocabularies: &Vocabularies,
    settings: &Settings,
) -> Result<[Vec<ColumnStatistics>; 2]> {
    let data = dataset.describe()?;
    let is_quantity =
        data.field("target").is_ok_and(|it| it.classes.is_empty() && it.shape == [Some(1)]);
    ensure!(
        is_quantity || settings.scales_label != Some(true),
        key = "scale_label",
        "the label is not one number to regress on"
    );
    let names = settings.encoding_key().map_or(&[][..], |_| &data.fields[0].columns);
    let sees_label = is_quantity && settings.scales_label != Some(false);
    let wanted = Vec::from_iter((!names.is_empty()).then(|| "input".to_owned()));
    if names.is_empty() && !sees_label {
        return Ok(Default::default());
    }

    let (mut columns, mut label) = (vec![Seen::default(); names.len()], Seen::default());
    let (held_out, stride) = (
        attributes::of_field("input").held_out,
        (data.length * names.len() as u64).div_ceil(HELD_CELLS),
    );
    let wants_medians = matches!(settings.missing, Some(Missing::Typical(Typical::Median)));
    for (nth, index) in
        (0u64..).zip((0..data.length).filter(|it| held_out.binary_search(it).is_err()))
    {
        host::progress();
        let row = dataset.peek(index, &wanted)?;
        let cells = if names.is_empty() { &[] } else { row.tensor("input")?.values::<f32>()? };
        for (place, (seen, &cell)) in columns.iter_mut().zip(cells).enumerate() {
            match vocabularies.get(place) {
                Some(Some(_)) => _ = seen.categories.insert(cell as u32),
                _ => seen.add(cell, wants_medians && nth.is_multiple_of(stride)),
            }
        }
        if sees_label {
            label.add(row.tensor("target")?.values::<f32>()?[0], false);
        }
    }

    let embedded =
        BTreeSet::from_iter(settings.embedded.iter().map(String::as_str).filter_map(places(names)));
    let of_features = names.iter().zip(columns).enumerate().map(|(place, (name, mut seen))| {
        let encoding = match vocabularies.get(place) {
            Some(Some(all)) => {
                let mut values =
                    Vec::from_iter(seen.categories.iter().map(|&it| all[it as usize].clone()));
                values.sort_unstable();
                if embedded.contains(&place) {
                    ColumnEncoding::Embedded(values)
                } else {
                    ColumnEncoding::OneHot(values)
                }
            }
            _ => seen.as_number(settings.standardizes, settings.missing),
        };
        ColumnStatistics { name: name.clone(), encoding }
    });
    let size = label.mean.abs() + label.std();
    let is_scaled = settings.scales_label.unwrap_or(size > 0.0 && !USUAL_TARGETS.contains(&size));
    let of_label = is_scaled
        .then(|| ColumnStatistics { name: "target".into(), encoding: label.as_number(true, None) });
    Ok([of_features.collect(), Vec::from_iter(of_label)])
}
