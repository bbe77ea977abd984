//! Images, each with a mask that gives the class of every pixel.

mod legend;
mod pairs;
mod stored;
#[cfg(test)]
mod tests;

use legend::Legend;
use trainer_data::labels::trained;
use trainer_data::pictures::{self, Channels, with_input};
use trainer_data::shelf::{Known, Shelf};
use trainer_data::splits::AllSplits;
use trainer_data::text::Encoding;
use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The folder that holds the images' folder and the masks'.
    #[schemars(example = &"train")]
    path: String,
    /// The images' folder, within `path`. By default, `images`, `JPEGImages` or `imgs`.
    images: Option<String>,
    /// The masks' folder, within `path`. By default, `masks`, `SegmentationClass`,
    /// `annotations/trimaps`, `annotations` or `labels`.
    masks: Option<String>,
    /// A file within `path`, each line of which starts with the name of an image to take. By
    /// default, all are taken.
    list: Option<String>,
    /// What ends an image's stem and not its mask's, such as `"_leftImg8bit"`.
    image_suffix: Option<String>,
    /// What ends a mask's stem and not its image's. By default, nothing, `_mask`, `_seg`,
    /// `_segmentation`, `_label` or `_gt`.
    mask_suffix: Option<String>,
    /// The names of the classes. By default, the training set's, or else numbers.
    classes: Option<Vec<String>>,
    /// Each class's value in a mask. By default, its index; or 0 and 255, if masks have no other.
    values: Option<Vec<u16>>,
    /// In place of `values`: each class's red, green and blue.
    colors: Option<Vec<[u8; 3]>>,
    /// In place of `values`, for two classes in masks with soft edges: the least value of the second.
    threshold: Option<u16>,
    /// Values whose pixels are ignored. By default, 255, unless that is a class.
    ignore: Option<OneOrMany<u16>>,
    /// Ignores pixels whose value or colour belongs to no class. Otherwise they are an error.
    #[serde(default)]
    ignore_others: bool,
    /// The channels that images are given: 1 or 3. By default, the training set's, or else 3.
    channels: Option<usize>,
    #[serde(default)]
    encoding: Encoding,
    #[serde(default)]
    all_splits: AllSplits,
}

#[derive(Serialize, Deserialize)]
struct ImageMasks {
    images: Shelf,
    channels: Channels,
    /// In the images' order. Prediction has none.
    masks: Option<(Shelf, Legend)>,
}

fn write_shelf(files: &[Known], writer: &mut index::Writer) -> Result<Shelf> {
    Shelf::of(files.iter().map(|file| (file, ())), writer)
}

impl Dataset for ImageMasks {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        let (mut channels, mut writer) =
            (Channels::new(config.channels, role)?, index::Writer::default());
        let (images, masks) = if role.mode == Mode::Predict {
            (pictures::all_at(&pairs::images_to_predict(&config))?, None)
        } else {
            let (images, masks): (_, Vec<_>) = pairs::find(&config, role)?.into_iter().unzip();
            let known = trained(role, "target").map(|target| &target.classes[..]);
            let legend = Legend::new(&config, known, &masks)?;
            (images, Some((write_shelf(&masks, &mut writer)?, legend)))
        };
        images.iter().zip(0..).for_each(|(file, nth)| channels.fit_file(role, nth, file));
        let images = write_shelf(&images, &mut writer)?;
        writer.finish_with(&Self { images, channels, masks })
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let target = self.masks.as_ref().map(|(_, legend)| {
            Field::varying("target", DType::Int64, &[None; 2]).of_classes(legend.classes.clone())
        });
        let fields = [self.channels.field()].into_iter().chain(target).collect();
        Ok(Description { length: self.images.length(), fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input", "target"].map(String::from))
    }

    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        let (image, ()) = self.images.get(index)?;
        let sample = with_input(Sample::default(), fields, || self.channels.load(&image))?;
        let is_wanted = fields.iter().any(|field| field == "target");
        let Some((masks, legend)) = self.masks.as_ref().filter(|_| is_wanted) else {
            return Ok(sample);
        };
        let (file, ()) = masks.get(index)?;
        let mask = legend.read(&file)?;
        if let Ok(input) = sample.tensor("input") {
            let [own, wanted] =
                [&mask.shape[..], &input.shape[1..]].map(|it| format!("{}×{}", it[1], it[0]));
            ensure!(
                own == wanted,
                "{} is {own}, and its image is {wanted} when upright",
                file.path
            );
        }
        Ok(sample.with("target", mask))
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(self.images.get::<()>(index)?.0.path)
    }
}

dataset!(ImageMasks);
