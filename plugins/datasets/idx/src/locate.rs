//! Finds the two files in the folder.

use trainer_data::folders::found_in;
use trainer_sdk::prelude::*;

use crate::Config;

const SOURCES: &str = "Fashion-MNIST comes with `apt install dataset-fashion-mnist`, \
                       or from https://github.com/zalandoresearch/fashion-mnist";

/// The paths of the images and the labels. Prediction reads no labels.
pub fn images_and_labels(config: &Config, mode: Mode) -> Result<(String, Option<String>)> {
    let is_prediction = mode == Mode::Predict;
    if is_prediction && !files::stat(&config.path)?.is_folder {
        return Ok((config.path.clone(), None));
    }
    let names = files::entries(&config.path).map_err(|error| {
        Error::config("path", format!("{error}; it must be a folder of IDX files. {SOURCES}"))
    })?;
    let usual_split = if mode == Mode::Train { "train" } else { "t10k" };
    let split = config.split.as_deref().unwrap_or(usual_split);
    let folder = Folder { config, split, names };

    if is_prediction {
        return Ok((folder.to_predict()?, None));
    }
    let images = match &config.images {
        Some(name) => folder.named("images", name)?,
        None => folder.standard("images", 3)?,
    };
    let labels = match (&config.labels, &config.images) {
        (Some(name), _) => folder.named("labels", name)?,
        // A standard file's labels could belong to other images.
        (None, Some(_)) => bail!(key = "images", "`images` needs `labels` beside it"),
        (None, None) => folder.standard("labels", 1)?,
    };
    Ok((images, Some(labels)))
}

struct Folder<'a> {
    config: &'a Config,
    split: &'a str,
    names: Vec<String>,
}

impl Folder<'_> {
    /// The keys may be left over from another set.
    fn to_predict(&self) -> Result<String> {
        let Config { path, images, .. } = self.config;
        let named = images.as_ref().and_then(|name| found_in(path, name));
        named.or_else(|| self.standard("images", 3).ok()).ok_or_else(|| {
            Error::config("path", format!("{path} is a folder; give the IDX file of images"))
        })
    }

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
