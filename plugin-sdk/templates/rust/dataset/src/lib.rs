//! Labelled points in the plane, from a file with lines such as `0.31 -1.20 inside`.

use std::collections::{BTreeMap, HashMap};
use std::io::BufRead;

use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// A text file with `x y label` on each line.
    #[schemars(example = &"points.txt")]
    path: String,
}

/// Bytes of the index for each point: its coordinates, its label's first line, and its own line.
const RECORD: u64 = 24;

#[derive(Default, Serialize, Deserialize)]
struct Summary {
    length: u64,
    /// The line on which each label first appears. It stands for the label until all are known.
    labels: BTreeMap<String, u64>,
}

struct Points {
    path: String,
    length: u64,
    classes: Vec<String>,
    class_by_first_line: HashMap<u64, i64>,
}

impl Dataset for Points {
    type Config = Config;

    // This runs once a machine and `open` once a loader thread, so the file is parsed here.
    fn build_index(Config { path }: Config, _role: &Role) -> Result<()> {
        let (mut writer, mut summary) = (index::Writer::default(), Summary::default());
        for (line, text) in (1..).zip(File::open(&path)?.lines()) {
            let here = |error: Error| error.at(format_args!("{path}:{line}"));
            let text = text.map_err(|error| here(error.into()))?;
            if text.trim().is_empty() {
                continue;
            }
            let (point, label) = parse(&text).map_err(here)?;
            writer.append_f32s(&point)?;
            writer.append_u64(*summary.labels.entry(label.into()).or_insert(line))?;
            writer.append_u64(line)?;
            summary.length += 1;
        }
        writer.finish_with(&summary)
    }

    fn open(Config { path }: Config, role: &Role) -> Result<Self> {
        let Summary { length, labels } = index::summary()?;
        let classes = match &role.training {
            Some(training) => training.classes("target")?.to_vec(),
            None => labels.keys().cloned().collect(),
        };
        let mut class_by_first_line = HashMap::new();
        for (label, line) in labels {
            let Some(class) = classes.iter().position(|class| *class == label) else {
                bail!("{path}:{line}: the training set has no label `{label}`");
            };
            class_by_first_line.insert(line, class as i64);
        }
        Ok(Self { path, length, classes, class_by_first_line })
    }

    fn describe(&self) -> Result<Description> {
        let input = Field::tensor("input", DType::Float32, &[2]);
        let target = Field::class("target", self.classes.clone());
        Ok(Description { length: self.length, fields: vec![input, target] })
    }

    fn get(&self, nth: u64) -> Result<Sample> {
        ensure!(nth < self.length, "{} has only {} points", self.path, self.length);
        let point = index::read_f32s(nth * RECORD, 2)?;
        let class = self.class_by_first_line[&index::read_u64(nth * RECORD + 8)?];
        let sample = Sample::default().with("input", Tensor::vector(point));
        Ok(sample.with("target", Tensor::scalar(class)))
    }

    fn name(&self, nth: u64) -> Result<String> {
        Ok(format!("{}:{}", self.path, index::read_u64(nth * RECORD + 16)?))
    }
}

fn parse(text: &str) -> Result<([f32; 2], &str)> {
    let [x, y, label] = text.split_whitespace().collect::<Vec<_>>()[..] else {
        bail!("expected `x y label`, found `{text}`");
    };
    let number = |word: &str| match word.parse::<f32>() {
        Ok(number) if number.is_finite() => Ok(number),
        _ => bail!("`{word}` is not a finite number"),
    };
    Ok(([number(x)?, number(y)?], label))
}

dataset!(Points);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{evaluation, json, open_dataset, put_file, training};

    use super::*;

    fn open(text: &str, role: &Role) -> Result<Points> {
        put_file("points.txt", text);
        open_dataset(&json!({ "path": "points.txt" }), role)
    }

    #[test]
    fn each_line_is_a_sample() -> Result<()> {
        let points = open("3 4 outside\n\n0.5 -1 inside\n", &training())?;
        assert_eq!(points.describe()?.classes("target")?, ["inside", "outside"]);
        let sample = points.get(1)?;
        assert_eq!(sample.tensor("input")?.values::<f32>()?, [0.5, -1.0]);
        assert_eq!(sample.tensor("target")?.values::<i64>()?, [0]);
        assert_eq!(points.name(1)?, "points.txt:3");
        Ok(())
    }

    #[test]
    fn other_sets_have_the_classes_of_the_training_set() -> Result<()> {
        let role = evaluation(open("0 0 inside\n3 4 outside\n", &training())?.describe()?);
        let sample = open("5 5 outside\n", &role)?.get(0)?;
        assert_eq!(sample.tensor("target")?.values::<i64>()?, [1]);
        Ok(())
    }

    #[test]
    fn a_bad_line_is_named() {
        let error = open("0 0 inside\n0 zero inside\n", &training()).err().unwrap();
        assert_eq!(error.message, "points.txt:2: `zero` is not a finite number");
    }
}
