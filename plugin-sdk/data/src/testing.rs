//! For the native unit tests of datasets.

use std::fs;
use std::path::Path;

use trainer_sdk::prelude::*;
use trainer_sdk::testing::{prediction, training};

use crate::pictures::Channels;

/// Writes files below a folder, by their paths within it.
pub fn lay_out(folder: &Path, files: &[(&str, impl AsRef<[u8]>)]) -> Result<()> {
    for (name, contents) in files {
        fs::create_dir_all(folder.join(name).with_file_name(""))?;
        fs::write(folder.join(name), contents)?;
    }
    Ok(())
}

/// The role of images to predict, for a training set that had the classes `cat` and `dog` in `field`.
pub fn predicting_pets(field: &str) -> Result<Role> {
    let classes = Field::class(field, vec!["cat".into(), "dog".into()]);
    let fields = vec![Channels::new(None, &training())?.field(), classes];
    Ok(prediction(Description { length: 1, fields }))
}

/// The name of each sample, without the folder that it starts with.
pub fn names_in(folder: &Path, dataset: &impl Dataset) -> Result<Vec<String>> {
    let prefix = format!("{}/", folder.display());
    (0..dataset.describe()?.length)
        .map(|index| Ok(dataset.name(index)?.replace(&prefix, "")))
        .collect()
}
