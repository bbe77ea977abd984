//! A table's rows as a model takes them.

use trainer_sdk::host::attributes::{self, ColumnEncoding, ColumnStatistics, FieldAttributes};
use trainer_sdk::prelude::*;

use super::{Settings, Vocabularies, statistics};

const CATEGORIES: &str = "categories";

/// A dataset whose `input` has what [`Cells`](super::Cells) has read of each feature.
pub trait Tabular: Dataset {
    fn settings(config: &Self::Config) -> Settings;

    fn categories(&self) -> &Vocabularies;
}

pub struct Encoded<D> {
    table: D,
    features: Vec<ColumnStatistics>,
    /// By feature: the place that each of this set's categories has among the training set's.
    places: Vec<Vec<usize>>,
    label: Option<ColumnEncoding>,
}

/// The table sees the training set's columns as they are in its file.
fn unencoded(role: &Role) -> Role {
    let (mut role, features) =
        (role.clone(), attributes::of_field("input").statistics.unwrap_or_default());
    if let Some(input) = role
        .training
        .as_mut()
        .and_then(|it| it.field_mut("input").ok())
        .filter(|_| !features.is_empty())
    {
        input.shape = vec![Some(features.len())];
        input.columns = features.into_iter().map(|it| it.name).collect();
    }
    role
}

impl<D: Tabular> Dataset for Encoded<D> {
    type Config = D::Config;

    fn build_index(config: D::Config, role: &Role) -> Result<()> {
        D::build_index(config, &unencoded(role))
    }

    fn open(config: D::Config, role: &Role) -> Result<Self> {
        let (settings, table) = (D::settings(&config), D::open(config, &unencoded(role))?);
        let [features, label] =
            match ["input", "target"].map(|name| attributes::of_field(name).statistics) {
                [None, _] if role.training.is_none() => {
                    statistics::take(&table, table.categories(), &settings)?
                }
                given => given.map(Option::unwrap_or_default),
            };
        for (name, columns) in
            [("input", &features), ("target", &label)].into_iter().filter(|(_, it)| !it.is_empty())
        {
            let statistics = Some(columns.clone());
            attributes::set_field(
                name,
                &FieldAttributes { statistics, held_out: Vec::new(), ..attributes::of_field(name) },
            )?;
        }
        let places = features.iter().enumerate().map(|(nth, column)| {
            match (&column.encoding, table.categories().get(nth)) {
                (
                    ColumnEncoding::OneHot(known) | ColumnEncoding::Embedded(known),
                    Some(Some(own)),
                ) => own
                    .iter()
                    .map(|value| known.binary_search(value).unwrap_or(known.len()))
                    .collect(),
                _ => Vec::new(),
            }
        });
        Ok(Self {
            places: places.collect(),
            table,
            features,
            label: label.into_iter().next().map(|it| it.encoding),
        })
    }

    fn describe(&self) -> Result<Description> {
        let mut data = self.table.describe()?;
        if self.features.is_empty() {
            return Ok(data);
        }
        let (mut columns, mut classes, mut embedded) = (Vec::new(), Vec::new(), Vec::new());
        for ColumnStatistics { name, encoding } in &self.features {
            let each = |values: &[String]| {
                Vec::from_iter(
                    values
                        .iter()
                        .map(|value| format!("{name}={value}"))
                        .chain([format!("{name} unseen")]),
                )
            };
            match encoding {
                ColumnEncoding::Number { marks_gaps, .. } => {
                    columns.extend(
                        [name.clone()]
                            .into_iter()
                            .chain(marks_gaps.then(|| format!("{name} missing"))),
                    );
                }
                ColumnEncoding::OneHot(values) => columns.extend(each(values)),
                ColumnEncoding::Embedded(values) => {
                    classes.extend(each(values));
                    embedded.push(name.clone());
                }
            }
        }
        let input = Field::tensor("input", DType::Float32, &[columns.len()]);
        *data.field_mut("input")? = Field { columns, ..input };
        if !embedded.is_empty() {
            attributes::set_field(
                CATEGORIES,
                &FieldAttributes { must_be_read: true, ..Default::default() },
            )?;
            let field = Field::tensor(CATEGORIES, DType::Int64, &[embedded.len()]);
            data.fields.push(Field { classes, columns: embedded, ..field });
        }
        Ok(data)
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.encode(self.table.get(index)?)
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        match fields.iter().any(|it| it == CATEGORIES) {
            true => self.get(index),
            false => self.encode(self.table.peek(index, fields)?),
        }
    }

    fn name(&self, index: u64) -> Result<String> {
        self.table.name(index)
    }
}

impl<D> Encoded<D> {
    fn encode(&self, mut sample: Sample) -> Result<Sample> {
        if let (&Some(ColumnEncoding::Number { mean, std, .. }), Ok(target)) =
            (&self.label, sample.tensor_mut("target"))
        {
            target
                .make_float()
                .iter_mut()
                .for_each(|it| *it = ((f64::from(*it) - mean) / std) as f32);
        }
        let Some(cells) = sample.tensor("input").ok().filter(|_| !self.features.is_empty()) else {
            return Ok(sample);
        };
        let (mut input, mut categories, mut first_class) = (Vec::new(), Vec::new(), 0);
        for ((column, places), &cell) in
            self.features.iter().zip(&self.places).zip(cells.values::<f32>()?)
        {
            match column.encoding {
                ColumnEncoding::Number { mean, std, fill, marks_gaps } => {
                    let value = fill.filter(|_| cell.is_nan()).unwrap_or(cell.into());
                    input.push(((value - mean) / std) as f32);
                    input.extend(marks_gaps.then(|| f32::from(cell.is_nan())));
                }
                ColumnEncoding::OneHot(ref known) => {
                    input.extend(
                        (0..=known.len()).map(|place| f32::from(place == places[cell as usize])),
                    );
                }
                ColumnEncoding::Embedded(ref known) => {
                    categories.push((first_class + places[cell as usize]) as i64);
                    first_class += known.len() + 1;
                }
            }
        }
        sample.set("input", Tensor::vector(input));
        Ok(if categories.is_empty() {
            sample
        } else {
            sample.with(CATEGORIES, Tensor::vector(categories))
        })
    }
}
