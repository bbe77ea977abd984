//! `data.eval.holdout`: a seeded fraction of the training set, split off to evaluate on.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use trainer_base::ConfigError;
use trainer_config::PluginTable;
use trainer_core::attributes::ColumnStatistics;
use trainer_core::{Description, Key};
use trainer_loader::{Pipeline, Source, Subset};

use crate::labels::by_class;
use crate::resolve::Resolved;

const KEY: &str = "data.eval.holdout";
/// Each is listed, in every rank.
const MOST_SCATTERED: u64 = 1 << 24;

type Statistics = BTreeMap<String, Vec<ColumnStatistics>>;

pub(crate) struct Split {
    pub trained: Subset,
    pub held_out: Subset,
    /// Whether the dataset has taken statistics, which were of both sides.
    has_statistics: bool,
}

pub(crate) fn statistics_of(pipeline: &Pipeline) -> Statistics {
    let all = pipeline
        .raw_attributes()
        .iter()
        .filter_map(|(name, it)| Some((name.clone(), it.statistics.clone()?)));
    all.filter(|(_, columns)| !columns.is_empty()).collect()
}

impl Split {
    /// Of the training side alone.
    pub fn statistics(
        &self,
        resolved: &Resolved,
        whole: &Source,
    ) -> Result<Statistics, ConfigError> {
        if !self.has_statistics {
            return Ok(Statistics::new());
        }
        let mut source = whole.clone();
        let held_out = (0..self.held_out.length).map(|number| self.held_out.index(number));
        source.dataset.fields.entry("input".into()).or_default().held_out = held_out.collect();
        Pipeline::of_dataset(&source)
            .map(|it| statistics_of(&it))
            .map_err(|fault| resolved.refuse("data.train", &fault))
    }
}

pub(crate) fn split(resolved: &Resolved, whole: &Source, share: f64) -> Result<Split, ConfigError> {
    let refuse = |fault| resolved.refuse("data.train", &fault);
    let dataset = Pipeline::of_dataset(whole).map_err(refuse)?;
    let (data, key) = (dataset.description(), Key(resolved.config.seed).named(KEY));
    let (length, count) = (data.length, (share * data.length as f64).round() as u64);
    let overlap =
        dataset.raw_attributes().values().map(|it| it.overlap.min(length)).max().unwrap_or(0);
    if count == 0 || count.saturating_add(overlap) >= length {
        let why =
            format!("it would take {count} of the {length} samples, and each side needs some");
        return Err(resolved.source.refuse(KEY, why));
    } else if overlap == 0 && count > MOST_SCATTERED {
        let why = format!("it would take {count} samples, and the limit is {MOST_SCATTERED}");
        return Err(resolved.source.refuse(KEY, why));
    }

    let held_out: Vec<Range<u64>> = if overlap > 0 {
        // One stretch, so that few samples are lost beside it.
        let first = key.stream().below(length - count - overlap + 1);
        let first = if first > overlap { first } else { 0 };
        std::iter::once(first..first + count).collect()
    } else {
        let mut indices = match data.classes("target") {
            Ok(_) => stratified(&by_class(whole, length).map_err(refuse)?, [count, length], key),
            Err(_) => (0..count).map(|nth| key.permute(length, nth)).collect(),
        };
        indices.sort_unstable();
        indices.into_iter().map(|index| index..index + 1).collect()
    };
    let starts = [0].into_iter().chain(held_out.iter().map(|it| it.end + overlap));
    let ends = held_out.iter().map(|it| it.start.saturating_sub(overlap)).chain([length]);
    let trained = Subset::of(starts.zip(ends).map(|(start, end)| start..end));
    Ok(Split {
        trained,
        held_out: Subset::of(held_out),
        has_statistics: !statistics_of(&dataset).is_empty(),
    })
}

/// `count` of `length` samples, divided among the classes by largest remainder.
fn stratified(classes: &BTreeMap<i64, Vec<u64>>, [count, length]: [u64; 2], key: Key) -> Vec<u64> {
    let exact = |members: &Vec<u64>| members.len() as u64 * count;
    let mut classes = Vec::from_iter(classes);
    classes.sort_by_key(|(_, members)| Reverse(exact(members) % length));
    let left_over = count - classes.iter().map(|(_, members)| exact(members) / length).sum::<u64>();
    let drawn = classes.into_iter().zip(0..).flat_map(|((&class, members), place)| {
        let quota = exact(members) / length + u64::from(place < left_over);
        (0..quota).map(move |nth| {
            members[key.at(class as u64).permute(members.len() as u64, nth) as usize]
        })
    });
    drawn.collect()
}

/// The places of the training transforms that draw nothing at random.
pub(crate) fn deterministic_transforms(resolved: &Resolved, train: &Source) -> Vec<usize> {
    let is_deterministic = |&(nth, table): &(usize, &PluginTable)| {
        // Trying would miss one that seldom applies.
        let is_seldom = table
            .options
            .get("probability")
            .and_then(|it| it.as_float())
            .is_some_and(|it| 0.0 < it && it < 1.0);
        !is_seldom
            && !Source { transforms: train.transforms[..=nth].into(), ..train.clone() }
                .ends_at_random()
    };
    let tables = resolved.config.data.train.transforms.iter().enumerate();
    tables.filter(is_deterministic).map(|(nth, _)| nth).collect()
}

/// For a holdout that has taken the deterministic transforms.
pub(crate) fn check_sizes(
    resolved: &Resolved,
    train: &Description,
    eval: &Description,
) -> Result<(), ConfigError> {
    let pairs =
        train.fields.iter().filter_map(|field| Some((field, eval.field(&field.name).ok()?)));
    let Some((trained, own)) = pairs.into_iter().find(|(trained, own)| trained.shape != own.shape)
    else {
        return Ok(());
    };
    let [was, now] = [trained, own].map(|field| {
        Vec::from_iter(
            field.shape.iter().map(|size| size.map_or("any".into(), |it| it.to_string())),
        )
        .join(", ")
    });
    let why = format!(
        "without the random training transforms, `{}` is [{now}], and in training it is [{was}]",
        own.name
    );
    let advice = "List the holdout's own `transforms` under [data.eval]: such as `resize`, a \
                  `crop` with center = true, and `normalize`.";
    Err(resolved.source.refuse(KEY, why).with_lines([advice.to_owned()]))
}
