//! Images in a folder for each class, or else all in one folder and without classes.

use std::collections::{HashMap, HashSet};

use trainer_data::Maskable;
use trainer_data::folders::{children, walk};
use trainer_data::labels::{MAX_CLASSES, composed, trained};
use trainer_data::pictures::{self, Channels, LOOKED_AT, is_image_file, with_input};
use trainer_data::shelf::{Known, Shelf, ShelfWriter, Tally};
use trainer_data::splits::{AllSplits, Splits};
use trainer_sdk::host::files::Metadata;
use trainer_sdk::host::index::Edition;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The folder that holds a folder for each class.
    #[schemars(example = &"train")]
    path: String,
    /// The channels that images are given: 1 or 3. By default, the training set's, or else 3.
    channels: Option<usize>,
    #[serde(default)]
    all_splits: AllSplits,
}

/// Each file of the shelf has its class beside it.
#[derive(Serialize, Deserialize)]
struct ImageFolder {
    shelf: Shelf,
    channels: Channels,
    classes: Vec<String>,
}

#[derive(Default)]
struct Scan {
    writer: index::Writer,
    shelf: ShelfWriter,
    /// The files of the index that a rescan replaces. They keep their places.
    earlier: HashSet<String>,
    others: Tally,
    first: Vec<Known>,
}

impl Scan {
    /// Gives whether the file is an image.
    fn add(&mut self, path: String, found: Metadata, class: i64) -> Result<bool> {
        if !is_image_file(&path, found.size)? {
            self.others.add(&path);
            return Ok(false);
        }
        if !self.earlier.contains(&path) {
            let file = Known::new(path, found);
            if self.shelf.push(&mut self.writer, &file, &class)? < LOOKED_AT {
                self.first.push(file);
            }
        }
        Ok(true)
    }

    /// `see` is shown the path of each file.
    fn add_class(&mut self, folder: &str, class: i64, mut see: impl FnMut(&str)) -> Result<()> {
        let mut has_any = false;
        walk(folder, &mut |path, found| {
            see(&path);
            self.add(path, found, class).map(|it| has_any |= it)
        })?;
        if !has_any {
            host::warn(format!("{folder} has no image, but still counts as a class"));
        }
        Ok(())
    }
}

impl ImageFolder {
    /// Every image at `path`. Those in a folder that is named for a class have that class.
    fn index_to_predict(path: &str, channels: Channels, role: &Role) -> Result<()> {
        let known = trained(role, "target").map_or(&[][..], |target| &target.classes);
        let numbers: HashMap<_, _> = known.iter().zip(0..).collect();
        let class_of = |image: &Known| {
            let inner = image.path.strip_prefix(path)?.trim_start_matches('/');
            numbers.get(&composed(inner.split_once('/')?.0)).copied()
        };
        let (images, mut writer) = (pictures::all_at(path)?, index::Writer::default());
        let classed = images.iter().map(|it| (it, class_of(it).unwrap_or(Field::NO_CLASS)));
        let shelf = Shelf::of(classed, &mut writer)?;
        let has_classes = images.iter().any(|image| class_of(image).is_some());
        let classes = if has_classes { known.to_vec() } else { Vec::new() };
        writer.finish_with(&Self { shelf, channels, classes })
    }
}

impl Dataset for ImageFolder {
    type Config = Config;

    fn build_index(Config { path, channels, all_splits }: Config, role: &Role) -> Result<()> {
        let mut channels = Channels::new(channels, role)?;
        if role.mode == Mode::Predict {
            return Self::index_to_predict(&path, channels, role);
        }
        ensure!(
            files::stat(&path)?.is_folder,
            key = "path",
            "{path} is a file; give the folder that holds the classes"
        );
        let mut scan = Scan::default();
        let is_rescan = Edition::Earlier.size() > 0;
        if is_rescan {
            Edition::Earlier.summary::<Self>()?.shelf.revisit(|file, class: i64| {
                scan.shelf.push(&mut scan.writer, &file, &class)?;
                scan.earlier.insert(file.path);
                Ok(())
            })?;
        }

        let (folders, loose): (Vec<_>, Vec<_>) = children(&path)?
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .partition(|(_, found)| found.is_folder);
        let mut folders: Vec<_> = folders
            .into_iter()
            .map(|(name, _)| (composed(&name), files::join(&path, &name)))
            .collect();
        folders.sort();
        let classes = match trained(role, "target") {
            Some(target) if is_rescan || !folders.is_empty() => target.classes.clone(),
            None if is_rescan => Vec::new(),
            _ => folders.iter().map(|(name, _)| name.clone()).collect(),
        };
        ensure!(classes.len() <= MAX_CLASSES, "{path} has over {MAX_CLASSES} classes");
        let numbers: HashMap<_, _> = classes.iter().zip(0..).collect();
        let mut splits = Splits::new(all_splits, role);
        for (name, folder) in &folders {
            match numbers.get(name) {
                Some(&class) => {
                    scan.add_class(folder, class, |file| splits.see_sample(&file[path.len()..]))?
                }
                None if is_rescan => {
                    host::warn(format!("{folder} is skipped: a run cannot gain a class"))
                }
                None => bail!("{folder}: the training set has no class `{name}`"),
            }
        }
        splits.check(&path)?;
        for (name, found) in loose {
            let file = files::join(&path, &name);
            if classes.is_empty() {
                scan.add(file, found, Field::NO_CLASS).map(drop)?
            } else {
                scan.others.add(&file)
            }
        }

        scan.others.warn(
            "are skipped, as they are not JPEG, PNG, WebP, BMP, TIFF or PNM in a class's folder",
        );
        let shelf = scan.shelf.finish(&mut scan.writer)?;
        ensure!(
            shelf.length() > 0,
            key = "path",
            "{path} has no JPEG, PNG, WebP, BMP, TIFF or PNM image"
        );
        scan.first.iter().for_each(|file| channels.fit_file(role, 0, file));
        scan.writer.finish_with(&Self { shelf, channels, classes })
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let mut fields = vec![self.channels.field()];
        fields.extend(
            (!self.classes.is_empty()).then(|| Field::class("target", self.classes.clone())),
        );
        Ok(Description { length: self.shelf.length(), fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input".into()])
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        let ((file, class), mut sample) = (self.shelf.get::<i64>(index)?, Sample::default());
        if !self.classes.is_empty() {
            sample.set("target", Tensor::scalar(class));
        }
        with_input(sample, fields, || self.channels.load(&file))
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(self.shelf.get::<i64>(index)?.0.path)
    }
}

dataset!(Maskable<ImageFolder>);

#[cfg(test)]
mod tests {
    use trainer_data::testing::{lay_out, names_in, predicting_pets};
    use trainer_sdk::testing::{json, open_dataset};

    use super::*;

    #[test]
    fn prediction_takes_images_from_every_subfolder() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (root, role) = (folder.path(), predicting_pets("target")?);
        lay_out(root, &["b.png", "dog/a.jpg", "new/c.png", "notes.txt"].map(|name| (name, "")))?;
        let open = |path| open_dataset::<ImageFolder>(&json!({"path": root.join(path)}), &role);
        let all = open("")?;
        assert_eq!(names_in(root, &all)?, ["b.png", "dog/a.jpg", "new/c.png"]);
        for (class, index) in [Field::NO_CLASS, 1, Field::NO_CLASS].into_iter().zip(0..) {
            assert_eq!(all.peek(index, &[])?.tensor("target")?, &Tensor::scalar(class));
        }
        let one = open("b.png")?;
        assert_eq!(names_in(root, &one)?, ["b.png"]);
        assert!(one.describe()?.field("target").is_err());
        assert!(open("notes.txt").is_err_and(|error| error.message.contains("no JPEG")));
        Ok(())
    }
}
