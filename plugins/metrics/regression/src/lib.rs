//! `rmse`, `mae` and `r2`, as scikit-learn has them. With several targets, each is the mean of
//! theirs.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;
use trainer_sdk::regression::check_target;

struct Regression;

/// What is not finite is `null`.
type Values = OneOrMany<Option<f32>>;

#[derive(Serialize, Deserialize)]
struct Record {
    prediction: Values,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<Values>,
}

#[derive(Clone, Default)]
struct Sums {
    count: f64,
    absolute_errors: f64,
    squared_errors: f64,
    /// Of the targets, by Welford's method.
    mean: f64,
    squared_deviations: f64,
}

impl Metric for Regression {
    type Config = ();
    type Record = Record;
    type Tally = Vec<Sums>;

    fn open(_config: (), data: &Description) -> Result<Self> {
        let has_classes = !data.field("target")?.classes.is_empty();
        ensure!(!has_classes, "`target` holds classes, and this metric needs a regression target");
        check_target(data, "regression").map(|()| Self)
    }

    fn records(&self, batch: &Batch) -> Result<Vec<Record>> {
        let (output, mut target) = (batch.tensor("output")?, batch.tensor("target").ok().cloned());
        ensure!(
            target.as_ref().is_none_or(|it| it.shape == output.shape),
            "`output` and `target` differ in shape"
        );
        let each = (output.count() / batch.size.max(1)).max(1);
        let values = |row: &[f32]| OneOrMany(row.iter().copied().map(Some).collect());
        let mut targets = target.iter_mut().flat_map(|it| it.make_float().chunks(each));
        let rows = output.values()?.chunks(each);
        Ok(rows
            .map(|row| Record { prediction: values(row), target: targets.next().map(values) })
            .collect())
    }

    fn fold(&self, tally: &mut Vec<Sums>, Record { prediction, target }: Record) -> Result<()> {
        let Some(OneOrMany(targets)) = target else { return Ok(()) };
        tally.resize(targets.len(), Sums::default());
        for (sums, pair) in tally.iter_mut().zip(prediction.0.into_iter().zip(targets)) {
            let [prediction, target] = [pair.0, pair.1].map(|it| it.map_or(f64::NAN, f64::from));
            let (error, deviation) = (prediction - target, target - sums.mean);
            sums.count += 1.0;
            sums.absolute_errors += error.abs();
            sums.squared_errors += error * error;
            sums.mean += deviation / sums.count;
            sums.squared_deviations += deviation * (target - sums.mean);
        }
        Ok(())
    }

    fn finish(&self, tally: Vec<Sums>) -> Result<Vec<Figure>> {
        let mean = |of: fn(&Sums) -> f64| tally.iter().map(of).sum::<f64>() / tally.len() as f64;
        Ok(vec![
            Figure::new(
                "rmse",
                mean(|it| (it.squared_errors / it.count).sqrt()),
                Better::WhenLower,
            ),
            Figure::new("mae", mean(|it| it.absolute_errors / it.count), Better::WhenLower),
            Figure::new("r2", mean(explained), Better::WhenHigher),
        ])
    }
}

/// A constant target is explained wholly, or not at all.
fn explained(sums: &Sums) -> f64 {
    match sums.squared_deviations {
        0.0 => f64::from(sums.squared_errors == 0.0),
        all => 1.0 - sums.squared_errors / all,
    }
}

metric!(Regression);
