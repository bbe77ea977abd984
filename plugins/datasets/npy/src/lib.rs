//! Samples along the first dimension of NumPy arrays: in an `.npz` archive, or in `.npy` files.

mod array;
mod store;

use array::Array;
use store::Store;
use trainer_data::Maskable;
use trainer_data::labels::{Label, Labels, Target, Task, classes_up_to, trained};
use trainer_data::shelf::{Shelf, ShelfWriter};
use trainer_sdk::prelude::*;

/// The names that are tried, in any case, when the config gives none.
const INPUTS: [&str; 7] = ["x", "input", "inputs", "images", "features", "data", "arr_0"];
const LABELS: [&str; 6] = ["y", "target", "targets", "labels", "label", "arr_1"];

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// An `.npz`, a folder of `.npy` files, or one such file.
    #[schemars(example = &"train.npz")]
    path: String,
    /// The name of the array of inputs. By default, the only array, or else `x`, `input`, `inputs`,
    /// `images`, `features`, `data` or `arr_0`.
    input: Option<String>,
    /// The name of the array of labels; beside a lone file, another file, which must be under
    /// `read`. By default, `y`, `target`, `targets`, `labels`, `label` or `arr_1`, if there is one.
    label: Option<String>,
    /// Another shape for a sample. By default, it is as saved.
    shape: Option<Vec<usize>>,
    /// Moves the last dimension of a sample to the front.
    #[serde(default)]
    channels_last: bool,
    #[serde(default)]
    task: Task,
}

#[derive(Serialize, Deserialize)]
enum StoredTargets {
    None,
    /// A [`Label`] for each sample, from this offset of the index on.
    Labels(u64, Target),
    Arrays(Array, Field),
}

#[derive(Serialize, Deserialize)]
struct Npy {
    shelf: Shelf,
    input: Array,
    /// Of a sample, as it is given.
    shape: Vec<usize>,
    channels_last: bool,
    answers: StoredTargets,
}

impl Dataset for Npy {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        let mut store = Store::open(&config.path)?;
        let (mut writer, mut shelf) = (index::Writer::default(), ShelfWriter::default());
        // The keys may then be left over from another set.
        let is_prediction = role.mode == Mode::Predict;
        let given = config.input.as_deref().filter(|name| !is_prediction || store.has(name));
        let Some(name) = store.choose("input", given, &INPUTS)? else {
            bail!("missing field `input`: one of {}", store.listed())
        };
        let input = Array::index(&mut store, &name, &mut writer, &mut shelf)?;
        ensure!(
            input.encoding.dtype().is_some(),
            key = "input",
            "{} holds text, not numbers",
            input.title
        );
        let shape = config.sample_shape(&input, role)?;
        let label = if is_prediction {
            None
        } else {
            store.choose("label", config.label.as_deref(), &LABELS)?
        };
        let answers = match label.filter(|it| *it != name) {
            Some(name) => {
                let (title, header) = (store.title(&name), store.read(&name)?.header);
                let rows = header.shape.first().copied().unwrap_or(0);
                ensure!(
                    rows == input.length,
                    "{title} has {rows} rows, and {} has {}",
                    input.title,
                    input.length
                );
                if header.shape[1..].iter().all(|&size| size == 1) {
                    copy_labels(&mut store, &name, Labels::new(config.task, role)?, &mut writer)?
                } else {
                    let array = Array::index(&mut store, &name, &mut writer, &mut shelf)?;
                    let field = target_field(&mut store, &name, &array, config.task, role);
                    StoredTargets::Arrays(array, field.map_err(|error| error.at(title))?)
                }
            }
            None => StoredTargets::None,
        };
        let (shelf, channels_last) = (shelf.finish(&mut writer)?, config.channels_last);
        writer.finish_with(&Self { shelf, input, shape, channels_last, answers })
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let dtype = self.input.encoding.dtype().unwrap_or(DType::Float32);
        let mut fields = vec![Field::tensor("input", dtype, &self.shape)];
        match &self.answers {
            StoredTargets::None => {}
            StoredTargets::Labels(_, target) => fields.push(target.field()),
            StoredTargets::Arrays(_, field) => fields.push(field.clone()),
        }
        Ok(Description { length: self.input.length, fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input".into()])
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        ensure!(index < self.input.length, "there are only {} samples", self.input.length);
        let mut sample = Sample::default();
        match &self.answers {
            StoredTargets::None => {}
            StoredTargets::Labels(start, target) => {
                let words = index::read(start + 8 * index, 8)?.as_chunks().0.try_into()?;
                sample.set("target", target.tensor(Label::from_words(words)));
            }
            StoredTargets::Arrays(array, field) => {
                let mut target = array.row(self.shelf, index)?;
                if field.classes.is_empty() {
                    target.make_float();
                } else if let Ok(bytes) = target.values::<u8>() {
                    target = Tensor::new(
                        &*target.shape,
                        bytes.iter().copied().map(i64::from).collect(),
                    )?;
                }
                sample.set("target", target);
            }
        }
        trainer_data::pictures::with_input(sample, fields, || {
            let mut input = self.input.row(self.shelf, index)?;
            if let Some(&channels) = input.shape.last().filter(|_| self.channels_last) {
                with_elements!(&mut input.elements, all => {
                    *all = (0..channels).flat_map(|first| all[first..].iter().step_by(channels)).copied().collect();
                });
            }
            Ok(Tensor { shape: self.shape.clone(), ..input })
        })
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(format!("{}#{index}", self.input.title))
    }
}

dataset!(Maskable<Npy>);

impl Config {
    fn sample_shape(&self, input: &Array, role: &Role) -> Result<Vec<usize>> {
        let mut own = if input.shape.is_empty() { vec![1] } else { input.shape.clone() };
        own.rotate_right(self.channels_last.into());
        let Some(shape) = &self.shape else {
            let trained = trained(role, "input").and_then(Field::fixed_shape);
            let count = |shape: &Vec<usize>| shape.iter().product::<usize>();
            let is_lone = |trained: &Vec<usize>| {
                input.shape.len() < trained.len()
                    && count(trained) as u64 == count(&own) as u64 * input.length
            };
            ensure!(
                role.mode != Mode::Predict
                    || input.length == 1
                    || !trained.as_ref().is_some_and(is_lone),
                "{} looks like one sample; save it with a batch dimension of 1",
                input.title
            );
            return match trained.filter(|trained| *trained != own && count(trained) == count(&own))
            {
                Some(trained) => bail!(
                    "a sample of {} is {own:?}, and the training set's {trained:?}; give both the same `channels_last` and `shape`",
                    input.title
                ),
                None => Ok(own),
            };
        };
        let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
        ensure!(
            count == Some(own.iter().product()),
            key = "shape",
            "a sample of {} is {own:?}, not {shape:?}",
            input.title
        );
        Ok(shape.clone())
    }
}

fn copy_labels(
    store: &mut Store,
    name: &str,
    mut labels: Labels,
    writer: &mut index::Writer,
) -> Result<StoredTargets> {
    let (title, start, mut rows) = (store.title(name), writer.position(), 0);
    store.read(name)?.for_each_piece(|encoding, piece| {
        piece.chunks_exact(encoding.bytes).try_for_each(|element| {
            let label = labels.read_plain(&encoding.text(element), rows);
            let label = label.map_err(|error| error.at(format_args!("{title}#{rows}")))?;
            rows += 1;
            writer.append(label.to_words().as_flattened())
        })
    })?;
    Ok(StoredTargets::Labels(start, labels.finish(&title, rows)?))
}

/// Whole numbers are a class at each position, unless they could be one-hot or many-label rows.
fn target_field(
    store: &mut Store,
    name: &str,
    array: &Array,
    task: Task,
    role: &Role,
) -> Result<Field> {
    ensure!(
        array.encoding.dtype().is_some(),
        "it holds text, and can have only one label a sample"
    );
    let regression = Field::tensor("target", DType::Float32, &array.shape);
    let task = match trained(role, "target") {
        Some(target) if target.classes.is_empty() => Task::Regression,
        Some(_) => Task::Classification,
        None => task,
    };
    if task == Task::Regression || task == Task::Auto && !array.encoding.is_whole() {
        return Ok(regression);
    }
    ensure!(array.encoding.is_whole(), "classes must be saved as whole numbers");
    let mut largest = 0;
    store.read(name)?.for_each_piece(|encoding, piece| {
        largest = encoding.integers(piece).fold(largest, i64::max);
        Ok(())
    })?;
    if task == Task::Auto && array.shape.len() == 1 && largest <= 1 {
        return Ok(regression);
    }
    Ok(Field::tensor("target", DType::Int64, &array.shape)
        .of_classes(classes_up_to(largest, role)?))
}

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::{classification_data, json, open_dataset, prediction, put_file};

    use super::*;

    fn predicted(shape: &str, trained: &[usize]) -> Result<Npy> {
        let header = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}}}");
        let start = [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes()];
        put_file("new.npy", [&start.concat(), &b"abcdef"[..]].concat());
        let table = json!({"path": "new.npy", "input": "x", "label": "old-labels.npy"});
        open_dataset(&table, &prediction(classification_data(trained, 2)))
    }

    #[test]
    fn prediction_takes_a_lone_file_whatever_the_other_keys_name() -> Result<()> {
        let set = predicted("(2, 3)", &[3])?;
        assert_eq!(set.get(1)?, Sample::default().with("input", Tensor::vector(b"def".to_vec())));
        assert_eq!(set.name(1)?, "new.npy#1");
        for (shape, trained) in [("(2, 3)", &[2, 3][..]), ("(6,)", &[6])] {
            assert!(predicted(shape, trained).is_err_and(|it| it.message.contains("one sample")));
        }
        Ok(())
    }
}
