//! Images named by the lines of a list, each with a class, a regression target, or the text that it
//! shows.

mod dictionary;
mod list;

use dictionary::Dictionary;
use list::Entry;
use trainer_data::Maskable;
use trainer_data::folders::{parent, within};
use trainer_data::labels::{Label, Labels, Target, Task, trained};
use trainer_data::pictures::{self, Channels, with_input};
use trainer_data::shelf::{Known, Shelf, ShelfWriter};
use trainer_data::text::Encoding;
use trainer_sdk::host::index::Edition;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "path": "images", "list": "train.txt" }]))]
struct Config {
    /// The folder that the list's paths start from.
    #[schemars(example = &"images")]
    path: String,
    /// The list, in that folder. Without it `path` is the list, and the images must be under
    /// `read`.
    list: Option<String>,
    /// A file of one character a line, in that folder; labels are then text, and `target` is a row
    /// of classes. By default, the training set's, if it has one.
    dictionary: Option<String>,
    /// The channels that images are given: 1 or 3. By default, the training set's, or else 3.
    channels: Option<usize>,
    #[serde(default)]
    task: Task,
    #[serde(default)]
    encoding: Encoding,
}

/// What is beside each file of the shelf.
#[derive(Serialize, Deserialize)]
enum StoredTarget {
    None,
    Label(Label),
    Text(Vec<i64>),
}

#[derive(Serialize, Deserialize)]
struct ImageList {
    shelf: Shelf,
    channels: Channels,
    target: Option<Target>,
    characters: Option<Vec<String>>,
}

impl Config {
    /// The folder that paths start from, and the list.
    fn places(&self) -> Result<(&str, String)> {
        match &self.list {
            Some(list) => Ok((&self.path, within(&self.path, list))),
            None if files::stat(&self.path)?.is_folder => {
                bail!("missing field `list`: the file in {} that names the images", self.path)
            }
            None => Ok((parent(&self.path), self.path.clone())),
        }
    }

    /// The images to predict: plain ones, or those of a list, whose labels are not read.
    fn into_images(mut self, role: &Role) -> Result<Vec<Known>> {
        if let Some(images) = pictures::unlisted(&self.path, self.list.as_deref(), role)? {
            return Ok(images);
        }
        if !files::stat(&self.path)?.is_folder {
            self.list = None;
        }
        let ((folder, list), mut images) = (self.places()?, Vec::new());
        list::for_each(&list, &self.encoding, folder, |entry| {
            images.push(entry.file);
            Ok(())
        })?;
        ensure!(!images.is_empty(), "{list} names no image");
        Ok(images)
    }

    /// The config's own, or else the training set's.
    fn dictionary(&self, folder: &str, role: &Role) -> Result<Option<Dictionary>> {
        let of_training =
            trained(role, "target").filter(|target| target.shape == [None]).map(|it| &it.classes);
        let Some(path) = &self.dictionary else {
            return Ok(of_training.cloned().map(Dictionary::new));
        };
        let own = Dictionary::read(&within(folder, path), &self.encoding)?;
        ensure!(
            of_training.is_none_or(|it| *it == own.characters),
            key = "dictionary",
            "it differs from the training set's dictionary"
        );
        Ok(Some(own))
    }
}

impl Dataset for ImageList {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        let mut channels = Channels::new(config.channels, role)?;
        if role.mode == Mode::Predict {
            let (images, mut writer) = (config.into_images(role)?, index::Writer::default());
            let shelf =
                Shelf::of(images.iter().map(|image| (image, StoredTarget::None)), &mut writer)?;
            return writer.finish_with(&Self { shelf, channels, target: None, characters: None });
        }
        if Edition::Earlier.size() > 0 {
            Edition::Earlier.summary::<Self>()?.shelf.revisit(|_, _: StoredTarget| Ok(()))?;
        }
        let (folder, list) = config.places()?;
        let (dictionary, mut labels) =
            (config.dictionary(folder, role)?, Labels::new(config.task, role)?);
        let (mut writer, mut shelf, mut is_labelled) =
            (index::Writer::default(), ShelfWriter::default(), None);
        list::for_each(&list, &config.encoding, folder, |Entry { file, label, line }| {
            let is_alike = *is_labelled.get_or_insert(label.is_some()) == label.is_some();
            ensure!(is_alike, "some lines have a label, and some have none");
            let answer = match (label, &dictionary) {
                (None, _) => StoredTarget::None,
                (Some(text), Some(dictionary)) => StoredTarget::Text(dictionary.spell(&text)?),
                (Some(text), None) => StoredTarget::Label(labels.read_plain(&text, line)?),
            };
            channels.fit_file(role, shelf.length(), &file);
            shelf.push(&mut writer, &file, &answer).map(drop)
        })?;

        let Some(is_labelled) = is_labelled else { bail!("{list} names no image") };
        let shelf = shelf.finish(&mut writer)?;
        let target =
            (is_labelled && dictionary.is_none()).then(|| labels.finish(&list, shelf.length()));
        let characters = dictionary.filter(|_| is_labelled).map(|it| it.characters);
        writer.finish_with(&Self { shelf, channels, target: target.transpose()?, characters })
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let text =
            |characters| Field::varying("target", DType::Int64, &[None]).of_classes(characters);
        let target = self.target.as_ref().map(Target::field).or(self.characters.clone().map(text));
        let fields = [self.channels.field()].into_iter().chain(target).collect();
        Ok(Description { length: self.shelf.length(), fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input".into()])
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        let ((file, answer), mut sample) = (self.shelf.get(index)?, Sample::default());
        match (answer, &self.target) {
            (StoredTarget::Label(label), Some(target)) => {
                sample.set("target", target.tensor(label))
            }
            (StoredTarget::Text(characters), _) => sample.set("target", Tensor::vector(characters)),
            _ => {}
        }
        with_input(sample, fields, || self.channels.load(&file))
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(self.shelf.get::<StoredTarget>(index)?.0.path)
    }
}

dataset!(Maskable<ImageList>);

#[cfg(test)]
mod tests {
    use trainer_data::testing::{lay_out, names_in, predicting_pets};
    use trainer_sdk::testing::{json, open_dataset};

    use super::*;

    #[test]
    fn prediction_takes_plain_images_or_a_list() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (root, role) = (folder.path(), predicting_pets("target")?);
        lay_out(
            root,
            &[("new/a.png", ""), ("new/b.png", ""), ("new/own.txt", "b.png owl\na.png")],
        )?;
        lay_out(root, &[("val.txt", "new/b.png cat")])?;
        for (path, expected) in [
            ("new", &["new/a.png", "new/b.png"][..]),
            ("new/a.png", &["new/a.png"]),
            ("new/own.txt", &["new/b.png", "new/a.png"]),
            ("", &["new/b.png"]),
        ] {
            let table =
                json!({"path": root.join(path), "list": "val.txt", "dictionary": "gone.txt"});
            assert_eq!(names_in(root, &open_dataset::<ImageList>(&table, &role)?)?, expected);
        }
        Ok(())
    }
}
