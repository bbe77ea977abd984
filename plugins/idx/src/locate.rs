//! Finds the two files in the folder.

use trainer_sdk::prelude::*;

use crate::Config;

const SOURCES: &str = "Fashion-MNIST comes with `apt install dataset-fashion-mnist`, \
                       or from https://github.com/zalandoresearch/fashion-mnist";

/// The paths of the images and the labels. Only prediction can do without labels.
pub fn images_and_labels(config: &Config, mode: Mode) -> Result<(String, Option<String>)> {
    let names = files::entries(&config.path).map_err(|error| {
        Error::config("path", format!("{error}; it must be a folder of IDX files. {SOURCES}"))
    })?;
    let usual_split = if mode == Mode::Train { "train" } else { "t10k" };
    let split = config.split.as_deref().unwrap_or(usual_split);
    let folder = Folder { config, split, names };

    let images = match &config.images {
        Some(name) => folder.named("images", name)?,
        None => folder.standard("images", 3)?,
    };
    let labels = match (&config.labels, &config.images) {
        (Some(name), _) => Some(folder.named("labels", name)?),
        // A standard file's labels could belong to other images.
        (None, Some(_)) if mode == Mode::Predict => None,
        (None, Some(_)) => bail!(key = "images", "`images` needs `labels` beside it"),
        (None, None) if mode == Mode::Predict => folder.standard("labels", 1).ok(),
        (None, None) => Some(folder.standard("labels", 1)?),
    };
    Ok((images, labels))
}

struct Folder<'a> {
    config: &'a Config,
    split: &'a str,
    names: Vec<String>,
}

impl Folder<'_> {
    fn named(&self, key: &str, name: &str) -> Result<String> {
        let path = files::join(&self.config.path, name);
        files::stat(&path).map(|_| path).map_err(|error| Error::config(key, error.message))
    }

    fn standard(&self, contents: &str, axes: u8) -> Result<String> {
        let Self { config: Config { path, split: given_split, .. }, split, names } = self;
        let spellings = [('-', ""), ('.', ""), ('-', ".gz"), ('.', ".gz")]
            .map(|(joint, gz)| format!("{split}-{contents}{joint}idx{axes}-ubyte{gz}"));
        let present = spellings.iter().filter(|name| names.contains(name));
        // Some archives unpack each file into a folder of the same name.
        let is_file = |path: &String| files::stat(path).is_ok_and(|found| !found.is_folder);
        present.map(|name| files::join(path, name)).find(is_file).ok_or_else(|| {
            let key = if given_split.is_some() { "split" } else { "path" };
            Error::config(key, format!("{path} has no file {}[.gz]. {SOURCES}", spellings[0]))
        })
    }
}
