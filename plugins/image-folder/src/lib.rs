//! Images in a folder for each class, or else all in one folder and without classes.

use std::collections::{HashMap, HashSet};

use trainer_data::Maskable;
use trainer_data::folders::{children, has_extension, walk};
use trainer_data::labels::{MAX_CLASSES, composed, trained};
use trainer_data::pictures::{Channels, EXTENSIONS, is_image, with_input};
use trainer_data::shelf::{Known, Shelf, ShelfWriter, Tally};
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
}

impl Scan {
    /// Gives whether the file is an image. A name without a known extension is no proof against.
    fn add(&mut self, path: String, found: Metadata, class: i64) -> Result<bool> {
        let start = || files::read_at(&path, 0, found.size.min(12) as usize);
        if !has_extension(&path, &EXTENSIONS) && !is_image(&start()?) {
            self.others.add(&path);
            return Ok(false);
        }
        if !self.earlier.contains(&path) {
            self.shelf.push(&mut self.writer, &Known::new(path, found), &class)?;
        }
        Ok(true)
    }

    fn add_class(&mut self, folder: &str, class: i64) -> Result<()> {
        let mut has_any = false;
        walk(folder, &mut |path, found| self.add(path, found, class).map(|it| has_any |= it))?;
        if !has_any {
            host::warn(format!("{folder} has no image, and is a class all the same"));
        }
        Ok(())
    }
}

impl Dataset for ImageFolder {
    type Config = Config;

    fn build_index(Config { path, channels }: Config, role: &Role) -> Result<()> {
        ensure!(
            files::stat(&path)?.is_folder,
            key = "path",
            "{path} is a file; give the folder that holds the classes"
        );
        let (channels, mut scan) = (Channels::new(channels, role)?, Scan::default());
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
        for (name, folder) in &folders {
            match numbers.get(name) {
                Some(&class) => scan.add_class(folder, class)?,
                None if role.mode == Mode::Predict => scan.add_class(folder, Field::NO_CLASS)?,
                None if is_rescan => {
                    host::warn(format!("{folder} is left out: a run cannot gain a class"))
                }
                None => bail!("{folder}: the training set has no class `{name}`"),
            }
        }
        for (name, found) in loose {
            let file = files::join(&path, &name);
            if classes.is_empty() {
                scan.add(file, found, Field::NO_CLASS).map(drop)?
            } else {
                scan.others.add(&file)
            }
        }

        scan.others
            .warn("are left out, as they are not JPEG, PNG, WebP or BMP in a class's folder");
        let shelf = scan.shelf.finish(&mut scan.writer)?;
        ensure!(shelf.length() > 0, key = "path", "{path} has no JPEG, PNG, WebP or BMP image");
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
