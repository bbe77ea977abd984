//! A starting config for a folder of images: a small convolutional net, or a pretrained ResNet.

use std::fs;
use std::path::{Path, PathBuf};

use trainer_base::ConfigError;
use trainer_base::output::print_line;

use super::{Datasets, HEAD, data_tables, quoted_path, training_tables};
use crate::args::InitArgs;

const MODEL: &str = r#"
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

const RESNET: &str = r#"
[model]
plugin = "resnet"
depth = 18
weights = { path = "hf:timm/resnet18.a1_in1k", ignore = ["fc.*"] }    # the head is for your classes
"#;

/// With the mean and deviation of ImageNet, which that ResNet was trained with.
const RESNET_TRANSFORMS: [&str; 2] = [
    r#"transforms = [
    { plugin = "random-resized-crop", size = [224, 224], scale = [0.35, 1.0] },
    { plugin = "flip" },
    { plugin = "normalize", mean = [123.675, 116.28, 103.53], std = [58.395, 57.12, 57.375] },
]
"#,
    r#"transforms = [
    { plugin = "resize", size = 236 },
    { plugin = "crop", size = [224, 224], center = true },
    { plugin = "normalize", mean = [123.675, 116.28, 103.53], std = [58.395, 57.12, 57.375] },
]
"#,
];

pub fn config(data: &Path, args: &InitArgs) -> Result<String, ConfigError> {
    if [&args.label, &args.task, &args.encoding].iter().any(|flag| flag.is_some())
        || args.ignore.len() + args.keep.len() + args.text.len() > 0
    {
        let why = "flags other than --eval and --pretrained are for a table; an image's class is \
                   its folder";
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

    let description = Datasets::new()?.describe(&train, eval.as_deref())?;
    let classes = description.field("target").map_or(0, |target| target.classes.len());
    if classes < 2 {
        return Err(ConfigError::new(
            place,
            "it needs a folder of images for each of two or more classes",
        ));
    }
    print_line(format_args!("Found {} images of {classes} classes.", description.length));
    let (model, transforms, training) = match args.pretrained {
        true => (RESNET, RESNET_TRANSFORMS, training_tables("cross-entropy", 0.0005, [5, 32])),
        false => {
            print_line(
                "For photographs, --pretrained starts from a ResNet that was trained on ImageNet.",
            );
            (MODEL, [TRANSFORMS; 2], training_tables("cross-entropy", 0.003, [10, 64]))
        }
    };
    let data = data_tables(&train, eval.as_deref(), transforms, description.length);
    Ok(format!("{HEAD}{model}\n{data}{training}"))
}
