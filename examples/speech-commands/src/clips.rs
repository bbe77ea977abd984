//! WAV files of any length, in a folder for each class.

use hound::{SampleFormat, WavReader};
use trainer_data::folders::{children, files_at};
use trainer_data::labels::{composed, trained};
use trainer_data::shelf::{Known, Shelf};
use trainer_sdk::prelude::*;

use crate::SAMPLE_RATE;

#[derive(Deserialize, JsonSchema)]
pub struct Config {
    /// The folder that holds a folder for each class.
    #[schemars(example = &"train")]
    path: String,
}

#[derive(Serialize, Deserialize)]
pub struct Clips {
    /// Each file, with its class.
    shelf: Shelf,
    /// There are none in prediction.
    classes: Vec<String>,
}

impl Dataset for Clips {
    type Config = Config;

    fn build_index(Config { path }: Config, role: &Role) -> Result<()> {
        let (mut clips, mut classes) = (Vec::new(), Vec::new());
        let mut add = |folder: &str, class: i64| -> Result<()> {
            for file in files_at(folder, &["wav"])? {
                clips.push((Known::find(&file)?, class));
            }
            Ok(())
        };
        if role.mode == Mode::Predict {
            add(&path, Field::NO_CLASS)?;
        } else {
            let folders = class_folders(&path)?;
            classes = match trained(role, "target") {
                Some(target) => target.classes.clone(),
                None => folders.iter().map(|name| composed(name)).collect(),
            };
            for name in folders {
                let folder = files::join(&path, &name);
                let Some(class) = classes.iter().position(|it| *it == composed(&name)) else {
                    bail!("{folder}: the training set has no class `{name}`");
                };
                add(&folder, class as i64)?;
            }
        }
        let mut writer = index::Writer::default();
        let shelf = Shelf::of(clips.iter().map(|(file, class)| (file, class)), &mut writer)?;
        writer.finish_with(&Self { shelf, classes })
    }

    fn open(_config: Config, _role: &Role) -> Result<Self> {
        index::summary()
    }

    fn describe(&self) -> Result<Description> {
        let mut fields = vec![Field::varying("input", DType::Float32, &[None])];
        if !self.classes.is_empty() {
            fields.push(Field::class("target", self.classes.clone()));
        }
        Ok(Description { length: self.shelf.length(), fields })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        self.peek(index, &["input".into()])
    }

    // A sampler that asks for the classes alone then reads no file.
    fn peek(&self, index: u64, fields: &[String]) -> Result<Sample> {
        let ((file, class), mut sample) = (self.shelf.get::<i64>(index)?, Sample::default());
        if fields.iter().any(|field| field == "input") {
            let waveform = decode(&file.read()?).map_err(|error| error.at(&file.path))?;
            sample.set("input", Tensor::vector(waveform));
        }
        if !self.classes.is_empty() {
            sample.set("target", Tensor::scalar(class));
        }
        Ok(sample)
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(self.shelf.get::<i64>(index)?.0.path)
    }
}

fn class_folders(path: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for child in children(path)? {
        let (name, found) = child?;
        // Google's Speech Commands keeps long recordings of noise beside its classes.
        names.extend((found.is_folder && name != "_background_noise_").then_some(name));
    }
    ensure!(!names.is_empty(), key = "path", "{path} has no folder of a class");
    Ok(names)
}

/// The mean of the channels, from -1 to 1.
fn decode(bytes: &[u8]) -> Result<Vec<f32>> {
    let reader = WavReader::new(bytes)?;
    let spec = reader.spec();
    let rate = spec.sample_rate;
    ensure!(rate == SAMPLE_RATE, "it is sampled at {rate} Hz; resample it to {SAMPLE_RATE}");
    let full_scale = 2f32.powi(i32::from(spec.bits_per_sample) - 1);
    let values: Result<Vec<f32>, _> = match spec.sample_format {
        SampleFormat::Float => reader.into_samples().collect(),
        SampleFormat::Int => {
            reader.into_samples::<i32>().map(|it| it.map(|it| it as f32 / full_scale)).collect()
        }
    };
    let mean = |frame: &[f32]| frame.iter().sum::<f32>() / frame.len() as f32;
    Ok(values?.chunks(spec.channels.into()).map(mean).collect())
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use hound::{WavSpec, WavWriter};

    use super::*;

    fn stereo(sample_rate: u32, values: &[i16]) -> Result<Vec<u8>> {
        let (sample_format, mut file) = (SampleFormat::Int, Cursor::new(Vec::new()));
        let spec = WavSpec { channels: 2, sample_rate, bits_per_sample: 16, sample_format };
        let mut writer = WavWriter::new(&mut file, spec)?;
        values.iter().try_for_each(|&value| writer.write_sample(value))?;
        writer.finalize()?;
        Ok(file.into_inner())
    }

    #[test]
    fn channels_are_scaled_and_averaged() -> Result<()> {
        assert_eq!(decode(&stereo(SAMPLE_RATE, &[16384, 0, -32768, -32768])?)?, [0.25, -1.0]);
        Ok(())
    }

    #[test]
    fn another_sample_rate_is_refused() -> Result<()> {
        let error = decode(&stereo(44_100, &[0, 0])?).unwrap_err();
        assert_eq!(error.message, "it is sampled at 44100 Hz; resample it to 16000");
        Ok(())
    }
}
