//! A starting config for a folder of images: a small convolutional net.

use std::fs;
use std::path::{Path, PathBuf};

use trainer_base::ConfigError;
use trainer_base::output::print_line;

use super::{HEAD, data_tables, open, quoted_path, training_tables};
use crate::args::InitArgs;

const MODEL: &str = r#"
# For photographs, start from a trained ResNet: `trainer plugin inspect resnet`, and `model.weights`.
[model]
plugin = "cnn"
channels = [16, 32, 64]
kernel = 3
hidden = [128]
batch_norm = true
"#;

const TRANSFORMS: &str = r#"transforms = [
    { plugin = "resize", size = [64, 64] },
    { plugin = "normalize", mean = 127.5, std = 64 },
]
"#;

pub fn config(data: &Path, args: &InitArgs) -> Result<String, ConfigError> {
    if [&args.label, &args.task, &args.encoding].iter().any(|flag| flag.is_some())
        || args.ignore.len() + args.keep.len() > 0
    {
        let why = "flags other than --eval are for a CSV file; an image's class is its folder";
        return Err(ConfigError::new(data.display(), why));
    }
    // A `test` with no folders in it has no labels.
    let has_classes = |part: &PathBuf| {
        fs::read_dir(part).into_iter().flatten().flatten().any(|it| it.path().is_dir())
    };
    let part = |names: &[&str]| names.iter().map(|name| data.join(name)).find(has_classes);
    let (train, eval) = match part(&["train", "Train", "training"]) {
        Some(train) => {
            (train, part(&["eval", "val", "valid", "validation", "test", "Test", "testing"]))
        }
        None => (data.into(), None),
    };
    let lines =
        |path: &Path| Ok(format!("plugin = \"image-folder\"\npath = {}\n", quoted_path(path)?));
    let eval = args.eval.as_deref().or(eval.as_deref()).map(lines).transpose()?;
    let (place, train) = (train.display(), lines(&train)?);

    let description = open(&train, eval.as_deref())?.description().clone();
    let classes = description.field("target").map_or(0, |target| target.classes.len());
    if classes < 2 {
        return Err(ConfigError::new(
            place,
            "it needs a folder of images for each of two or more classes",
        ));
    }
    print_line(format_args!("Found {} images of {classes} classes.", description.length));
    let data = data_tables(&train, eval.as_deref(), [TRANSFORMS; 2]);
    Ok(format!("{HEAD}{MODEL}\n{data}{}", training_tables("cross-entropy", 10)))
}
