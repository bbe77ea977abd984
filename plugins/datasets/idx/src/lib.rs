//! Images and labels from a folder of IDX files, the format of MNIST, plain or gzipped.

mod format;
mod locate;
#[cfg(test)]
mod tests;

use format::IdxFile;
use trainer_data::Maskable;
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
struct Config {
    /// The folder that holds the files.
    #[schemars(example = &"fashion-mnist")]
    path: String,
    /// Picks `<split>-images-idx3-ubyte` and `<split>-labels-idx1-ubyte`, also spelt `.idx3-ubyte`
    /// and `.idx1-ubyte`, with or without `.gz`. By default, `"train"` for training, and else
    /// `"t10k"`.
    split: Option<String>,
    /// The name of the file of images in the folder. By default, it follows from `split`.
    images: Option<String>,
    /// The name of the file of labels in the folder, which `images` needs beside it. By default, it
    /// follows from `split`.
    labels: Option<String>,
}

/// The index holds the labels, the pixels if they came gzipped, and then this.
#[derive(Serialize, Deserialize)]
struct Idx {
    path: String,
    length: u64,
    shape: [usize; 3],
    pixels: Pixels,
    /// `None` if there are no labels.
    classes: Option<Vec<String>>,
}

/// Where the first image starts.
#[derive(Serialize, Deserialize)]
enum Pixels {
    InFile(u64),
    InIndex(u64),
}

impl Dataset for Idx {
    type Config = Config;

    fn build_index(config: Config, role: &Role) -> Result<()> {
        let (path, labels) = locate::images_and_labels(&config, role.mode)?;
        let mut writer = index::Writer::default();
        let images = IdxFile::<3>::open(&path, "images")?;
        let [length, height, width] = images.sizes;
        let classes = labels.map(|labels| copy_labels(&labels, length, role, &mut writer));
        let classes = classes.transpose()?;
        let pixels = match images.offset_in_file()? {
            Some(offset) => Pixels::InFile(offset),
            None => {
                let offset = writer.position();
                images.read_all(|bytes| writer.append(bytes))?;
                Pixels::InIndex(offset)
            }
        };
        let shape = [1, height as usize, width as usize];
        writer.finish_with(&Self { path, length: length.into(), shape, pixels, classes })
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let mut fields = vec![Field::tensor("input", DType::Uint8, &self.shape)];
        fields.extend(self.classes.clone().map(|classes| Field::class("target", classes)));
        Ok(Description { length: self.length, fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        ensure!(index < self.length, "{} has only {} images", self.path, self.length);
        let size: usize = self.shape.iter().product();
        let skipped = index * size as u64;
        let pixels = match self.pixels {
            Pixels::InFile(start) => files::read_at(&self.path, start + skipped, size)?,
            Pixels::InIndex(start) => index::read(start + skipped, size)?,
        };
        let mut sample = Sample::default().with("input", Tensor::new(self.shape, pixels)?);
        if self.classes.is_some() {
            sample.set("target", Tensor::scalar(i64::from(index::read(index, 1)?[0])));
        }
        Ok(sample)
    }

    fn name(&self, index: u64) -> Result<String> {
        let file = self.path.rsplit('/').next().unwrap_or_default();
        Ok(format!("{file}#{index}"))
    }
}

dataset!(Maskable<Idx>);

/// Puts the labels in the index, and gives the names of the classes.
fn copy_labels(
    path: &str,
    images: u32,
    role: &Role,
    writer: &mut index::Writer,
) -> Result<Vec<String>> {
    let file = IdxFile::<1>::open(path, "labels")?;
    let [labels] = file.sizes;
    ensure!(labels == images, "{path} has {labels} labels for {images} images");
    let mut largest = 0;
    file.read_all(|labels| {
        largest = labels.iter().copied().fold(largest, u8::max);
        writer.append(labels)
    })?;
    let trained = role.training.as_ref().and_then(|data| data.field("target").ok());
    match trained.map(|target| &target.classes).filter(|classes| !classes.is_empty()) {
        Some(classes) if usize::from(largest) < classes.len() => Ok(classes.clone()),
        Some(classes) => {
            bail!("{path} has label {largest}, and the training set only {} classes", classes.len())
        }
        None => Ok((0..=largest).map(|class| class.to_string()).collect()),
    }
}
