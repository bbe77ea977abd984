//! Images with any number of boxes, from a file of COCO's JSON.

mod annotations;
mod units;

use annotations::Annotations;
use trainer_data::folders::{parent, within};
use trainer_data::labels::trained;
use trainer_data::pictures::{self, Channels, with_input};
use trainer_data::shelf::{Known, Shelf, ShelfWriter};
use trainer_data::text::Encoding;
use trainer_sdk::host::attributes::{self, FieldAttributes};
use trainer_sdk::prelude::*;
use trainer_vision::annotations::{Annotation, Revealed};
use trainer_vision::boxes::{BOXES, CROWDS, LABELS, OBJECT_IDS, TRUTHS};
use units::BoxFormat;

const PADDED_OBJECTS: [usize; 5] = [8, 32, 128, 512, 2048];

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "path": "coco", "annotations": "train.json" }]))]
struct Config {
    /// The folder that holds the annotations and the images.
    #[schemars(example = &"coco")]
    path: String,
    /// The JSON file, in that folder. Without it `path` is the file, and the images must be under
    /// `read`.
    annotations: Option<String>,
    /// The folder that each `file_name` starts from, within that folder. By default, that folder
    /// itself.
    images: Option<String>,
    /// The channels that images are given: 1 or 3. By default, the training set's, or else 3.
    channels: Option<usize>,
    /// What a `bbox` holds: left, top, width and height, as in COCO; two corners; or the centre,
    /// width and height. Without it they are COCO's, and a file that looks otherwise is refused.
    box_format: Option<BoxFormat>,
    /// Whether a `bbox` is in fractions of the image's width and height, and not in pixels.
    relative: Option<bool>,
    /// Makes a class of every category id from 1 to this, in the file or not, as torchvision's
    /// detectors have them: 90 for COCO. By default, the classes are the file's categories.
    last_category_id: Option<usize>,
    /// Pads a micro-batch to 8, 32, 128, 512 or 2,048 objects, and not to its own most. Each number
    /// needs a plan, so this makes fewer.
    #[serde(default)]
    pad_objects: bool,
    #[serde(default)]
    encoding: Encoding,
}

/// What is beside each file of the shelf.
#[derive(Serialize, Deserialize)]
struct Scene {
    id: i64,
    /// Height and width, where the file gives them.
    size: Option<[usize; 2]>,
    objects: Vec<Annotation>,
}

#[derive(Serialize, Deserialize)]
struct Coco {
    shelf: Shelf,
    channels: Channels,
    classes: Vec<String>,
    /// For each class; -1 if this file has no such category.
    category_ids: Vec<i64>,
    #[serde(skip)]
    revealed: Revealed,
}

impl Coco {
    fn new(shelf: Shelf, channels: Channels, classes: Vec<String>, category_ids: Vec<i64>) -> Self {
        Self { shelf, channels, classes, category_ids, revealed: Revealed::default() }
    }

    /// Images without annotations. Their ids count from 0.
    fn index_plain(images: &[Known], channels: Channels, role: &Role) -> Result<()> {
        let (scenes, mut writer) =
            ((0..).map(|id| Scene { id, size: None, objects: vec![] }), index::Writer::default());
        let shelf = Shelf::of(images.iter().zip(scenes), &mut writer)?;
        let classes = trained(role, LABELS).map(|it| it.classes.clone()).unwrap_or_default();
        let category_ids = vec![-1; classes.len()];
        writer.finish_with(&Self::new(shelf, channels, classes, category_ids))
    }
}

impl Dataset for Coco {
    type Config = Config;

    fn build_index(mut config: Config, role: &Role) -> Result<()> {
        let mut channels = Channels::new(config.channels, role)?;
        if let Some(images) = pictures::unlisted(&config.path, config.annotations.as_deref(), role)?
        {
            return Self::index_plain(&images, channels, role);
        }
        if role.mode == Mode::Predict && !files::stat(&config.path)?.is_folder {
            config.annotations = None;
        }
        let (folder, file) = match &config.annotations {
            Some(file) => (&*config.path, within(&config.path, file)),
            None if files::stat(&config.path)?.is_folder => {
                bail!("missing field `annotations`: the JSON file in {}", config.path)
            }
            None => (parent(&config.path), config.path.clone()),
        };
        let images = within(folder, config.images.as_deref().unwrap_or_default());
        let Annotations { scenes, classes, category_ids } =
            Annotations::read(&file, &config, role).map_err(|error| error.at(&file))?;
        let (mut writer, mut shelf) = (index::Writer::default(), ShelfWriter::default());
        for (name, scene) in scenes {
            let found = Known::find_listed(&images, &name);
            let advised =
                |error| Error::config("images", format!("{file}: image {}: {error}", scene.id));
            let found = found.map_err(advised)?;
            channels.fit_file(role, shelf.push(&mut writer, &found, &scene)?, &found);
            host::progress();
        }
        let shelf = shelf.finish(&mut writer)?;
        writer.finish_with(&Self::new(shelf, channels, classes, category_ids))
    }

    fn open(config: Config, _role: &Role) -> Result<Self> {
        if config.pad_objects {
            let padded_lengths = PADDED_OBJECTS.into();
            let attributes = FieldAttributes { padded_lengths, ..FieldAttributes::default() };
            for name in [BOXES, LABELS, CROWDS, OBJECT_IDS, TRUTHS] {
                attributes::set_field(name, &attributes)?;
            }
        }
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let mut fields = vec![self.channels.field()];
        fields.extend(trainer_vision::annotations::fields(&self.classes));
        fields.push(Field::tensor("image_id", DType::Int64, &[]));
        fields.push(Field::tensor("category_ids", DType::Int64, &[self.classes.len()]));
        Ok(Description { length: self.shelf.length(), fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input".into()])
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        let (file, Scene { id, size, objects }) = self.shelf.get(index)?;
        let sample = self
            .revealed
            .sample(index, objects)?
            .with("image_id", Tensor::scalar(id))
            .with("category_ids", Tensor::vector(self.category_ids.clone()));
        with_input(sample, fields, || {
            let image = self.channels.load(&file)?;
            if let Some([height, width]) = size.filter(|size| image.shape[1..] != *size) {
                let (path, upright) =
                    (&file.path, format!("{}×{}", image.shape[2], image.shape[1]));
                bail!("{path} is {upright} when upright, and its boxes are for {width}×{height}");
            }
            Ok(image)
        })
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(self.shelf.get::<Scene>(index)?.0.path)
    }

    fn revise(&mut self, revision: &[u8]) -> Result<()> {
        self.revealed.revise(revision)
    }
}

dataset!(Coco);

#[cfg(test)]
mod tests {
    use trainer_data::testing::{lay_out, names_in, predicting_pets};
    use trainer_sdk::testing::{json, open_dataset};
    use trainer_vision::boxes::{self, FRAME};

    use super::*;

    #[test]
    fn prediction_takes_plain_images_or_annotations() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (root, role) = (folder.path(), predicting_pets(LABELS)?);
        let listed = r#"{"images": [{"id": 7, "file_name": "b.png"}]}"#;
        lay_out(root, &[("new/a.png", ""), ("new/b.png", ""), ("val.json", listed)])?;
        for (path, expected) in [
            ("new", &["new/a.png", "new/b.png"][..]),
            ("new/a.png", &["new/a.png"]),
            ("val.json", &["new/b.png"]),
            ("", &["new/b.png"]),
        ] {
            let table =
                json!({"path": root.join(path), "annotations": "val.json", "images": "new"});
            let set: Coco = open_dataset(&table, &role)?;
            assert_eq!(names_in(root, &set)?, expected);
            assert_eq!(set.describe()?.field(LABELS)?.classes, ["cat", "dog"]);
            assert_eq!(set.peek(0, &[])?.tensor(FRAME)?, &boxes::Move::NONE.to_tensor());
        }
        Ok(())
    }
}
