//! Samples from tar shards, in which the files of a sample share a name up to the first dot.
//! Plain shards are read in place; the files of gzipped ones go into the index.

mod classes;
mod parts;
mod scan;

use classes::Classes;
use parts::{Form, Member};
use trainer_data::Maskable;
use trainer_data::labels::{Label, Target, Task};
use trainer_data::pictures::Channels;
use trainer_data::records::Records;
use trainer_data::shelf::Shelf;
use trainer_data::splits::AllSplits;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// A `.tar`, `.tar.gz` or `.tgz`, a folder of them, or a pattern.
    #[schemars(example = &"shards")]
    path: String,
    /// The extension of a sample's input: an image, an array (`npy`), or text (`txt`), which is
    /// given as its bytes. By default, that of any image.
    input: Option<String>,
    /// The extension of a sample's label, which may be an array (`npy`). By default, `"cls"`, or
    /// `"json"` with `label_key`.
    label: Option<String>,
    /// The label's key, if its file is a JSON object.
    label_key: Option<String>,
    /// A JSON list of names, in the folder of the shards. Labels are then places in that list.
    classes: Option<String>,
    /// The extensions of further fields: `NAME.npy` for an array, `NAME.txt` for text.
    #[serde(default)]
    fields: Vec<String>,
    /// The channels that images are given: 1 or 3. By default, the training set's, or else 3.
    channels: Option<usize>,
    #[serde(default)]
    task: Task,
    #[serde(default)]
    all_splits: AllSplits,
}

impl Config {
    fn label(&self) -> String {
        let usual = if self.label_key.is_some() { "json" } else { "cls" };
        bare(self.label.as_deref().unwrap_or(usual))
    }

    fn label_in(&self, file: &str) -> Result<String> {
        let text = file.trim_start_matches('\u{feff}');
        let Some(key) = &self.label_key else {
            let is_object = text.trim_start().starts_with('{');
            ensure!(!is_object, "it is a JSON object; set `label_key` to the key of the label");
            ensure!(!text.trim_start().starts_with('['), "it is a list, and a label is one value");
            return Ok(text.to_owned());
        };
        match &serde_json::from_str::<serde_json::Value>(text)?[key] {
            serde_json::Value::String(word) => Ok(word.clone()),
            serde_json::Value::Number(number) => Ok(number.to_string()),
            _ => bail!("it has no number or text under `{key}`"),
        }
    }
}

fn bare(extension: &str) -> String {
    extension.trim_start_matches('.').to_lowercase()
}

#[derive(Serialize, Deserialize)]
enum StoredTarget {
    Label(Label),
    /// One of the [`Classes`].
    Class(i64),
}

#[derive(Serialize, Deserialize)]
struct Entry {
    shard: u64,
    /// Empty for a plain image, which is a shard of its own.
    key: String,
    members: Vec<Option<Member>>,
    answer: Option<StoredTarget>,
}

#[derive(Serialize, Deserialize)]
struct WebDataset {
    shards: Shelf,
    entries: Records,
    channels: Channels,
    /// One for each member of an entry.
    fields: Vec<(Form, Field)>,
    /// Whether entries have labels.
    is_labelled: bool,
    target: Option<Target>,
    classes: Option<Classes>,
}

impl WebDataset {
    fn tensor(&self, member: &Member, form: Form, field: &Field) -> Result<Tensor> {
        let bytes = member.read(self.shards)?;
        let Some((encoding, shape)) = &member.array else {
            let is_image = form == Form::Image;
            return if is_image { self.channels.decode(&bytes) } else { Ok(Tensor::vector(bytes)) };
        };
        if field.classes.is_empty() {
            let mut tensor = encoding.tensor(shape, bytes)?;
            if field.dtype == Some(DType::Float32) {
                tensor.make_float();
            }
            return Ok(tensor);
        }
        let class_of = |number| self.classes.as_ref().map_or(Ok(number), |it| it.class_of(number));
        Tensor::new(&**shape, encoding.integers(&bytes).map(class_of).collect::<Result<_>>()?)
    }
}

impl Dataset for WebDataset {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        scan::Scan::new(&config, role)?.run()
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let named = self.classes.as_ref().filter(|_| self.is_labelled);
        let named = named.map(|classes| Field::class("target", classes.names.clone()));
        let target = named.or(self.target.as_ref().map(Target::field));
        let fields = self.fields.iter().map(|(_, field)| field.clone()).chain(target);
        Ok(Description { length: self.entries.length, fields: fields.collect() })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        let all: Vec<_> = self.fields.iter().map(|(_, field)| field.name.clone()).collect();
        self.peek(index, &all)
    }

    fn peek(&self, index: u64, wanted: &[String]) -> Result<Sample> {
        let (Entry { members, answer, .. }, mut sample) =
            (self.entries.get(index)?, Sample::default());
        match (answer, &self.target) {
            (Some(StoredTarget::Class(class)), _) => sample.set("target", Tensor::scalar(class)),
            (Some(StoredTarget::Label(label)), Some(target)) => {
                sample.set("target", target.tensor(label))
            }
            _ => {}
        }
        let members = members.iter().flatten().zip(&self.fields);
        for (member, (form, field)) in members.filter(|(_, (_, it))| wanted.contains(&it.name)) {
            if field.dtype.is_some() {
                let tensor = self.tensor(member, *form, field);
                sample.set(&field.name, tensor.map_err(|error| error.at(&field.name))?);
            } else {
                let text = String::from_utf8(member.read(self.shards)?);
                let text = text.map_err(|error| Error::from(error).at(&field.name))?;
                sample.texts.push((field.name.clone(), text));
            }
        }
        Ok(sample)
    }

    fn name(&self, index: u64) -> Result<String> {
        let Entry { shard, key, .. } = self.entries.get(index)?;
        let path = self.shards.get::<()>(shard)?.0.path;
        Ok(if key.is_empty() { path } else { format!("{path}:{key}") })
    }
}

dataset!(Maskable<WebDataset>);

#[cfg(test)]
mod tests {
    use trainer_data::testing::{lay_out, names_in, predicting_pets};
    use trainer_sdk::testing::{json, open_dataset};

    use super::*;

    #[test]
    fn prediction_takes_plain_images_or_shards_with_any_labels() -> Result<()> {
        let (folder, mut shard) = (tempfile::tempdir()?, tar::Builder::new(Vec::new()));
        let (root, role) = (folder.path(), predicting_pets("target")?);
        for name in ["z.png", "z.cls", "y.png"] {
            let mut header = tar::Header::new_gnu();
            header.set_size(3);
            shard.append_data(&mut header, name, &b"owl"[..])?;
        }
        lay_out(root, &[("new/a.png", vec![]), ("0.tar", shard.into_inner()?)])?;
        for (path, expected) in [("new", &["new/a.png"][..]), ("", &["0.tar:z", "0.tar:y"])] {
            let table = json!({"path": root.join(path), "label": "cls"});
            assert_eq!(names_in(root, &open_dataset::<WebDataset>(&table, &role)?)?, expected);
        }
        Ok(())
    }
}
