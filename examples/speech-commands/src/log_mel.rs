//! A waveform's log-mel spectrogram, as `[frames, mels]`, with SpecAugment's time mask.

use std::f32::consts::TAU;

use trainer_sdk::host::attributes::{self, FieldAttributes};
use trainer_sdk::prelude::*;

use crate::SAMPLE_RATE;

/// A frame is 32 ms long, and one starts every 10 ms.
const WINDOW: usize = 512;
const HOP: usize = 160;
/// Keeps the logarithm of silence finite.
const FLOOR: f32 = 1e-6;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
pub struct Config {
    /// The number of bands, up to 80.
    mels: usize,
    /// Silences a run of up to this many frames, at random. It is for training.
    time_mask: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { mels: 40, time_mask: 0 }
    }
}

/// The bins of the spectrum that make one band, each with its weight.
type Filter = Vec<(usize, f32)>;

pub struct LogMel {
    hann: [f32; WINDOW],
    filters: Vec<Filter>,
    time_mask: usize,
}

impl Transform for LogMel {
    type Config = Config;

    fn open(Config { mels, time_mask }: Config, data: &mut Description) -> Result<Self> {
        ensure!((1..=80).contains(&mels), key = "mels", "it must be from 1 to 80");
        let input = data.field_mut("input")?;
        ensure!(input.shape.len() == 1, "`input` must be a waveform, with one axis");
        *input = Field::varying("input", DType::Float32, &[None, Some(mels)]);
        // Each shape of micro-batch is planned apart, so there should be few.
        let padded_lengths = (1..=16).map(|nth| 32 * nth).collect();
        attributes::set_field("input", &FieldAttributes { padded_lengths, ..Default::default() })?;

        let hann = std::array::from_fn(|at| 0.5 - 0.5 * (TAU * at as f32 / WINDOW as f32).cos());
        Ok(Self { hann, filters: mel_filters(mels), time_mask })
    }

    fn map_sample(&self, sample: &mut Sample, key: Key) -> Result<()> {
        let waveform = sample.tensor_mut("input")?.make_float();
        let frames = 1 + waveform.len().saturating_sub(WINDOW) / HOP;
        let mut random = key.stream();
        let width = random.below(self.time_mask.min(frames / 2) as u64 + 1) as usize;
        let start = random.below((frames - width) as u64 + 1) as usize;

        let mut bands = Vec::with_capacity(frames * self.filters.len());
        for frame in 0..frames {
            let is_masked = (start..start + width).contains(&frame);
            let power = self.power(if is_masked { &[] } else { &waveform[frame * HOP..] });
            bands.extend(self.filters.iter().map(|filter| {
                (filter.iter().map(|&(bin, weight)| weight * power[bin]).sum::<f32>() + FLOOR).ln()
            }));
        }
        sample.set("input", Tensor::new([frames, self.filters.len()], bands)?);
        Ok(())
    }
}

impl LogMel {
    /// The power spectrum of the first frame. A short one is filled with silence.
    fn power(&self, waveform: &[f32]) -> [f32; WINDOW / 2] {
        let mut frame = std::array::from_fn(|at| waveform.get(at).unwrap_or(&0.0) * self.hann[at]);
        // The first bin also holds Nyquist's frequency. No filter uses either.
        microfft::real::rfft_512(&mut frame).map(|bin| bin.norm_sqr())
    }
}

/// Triangles that are evenly spaced on HTK's mel scale, as torchaudio's are by default.
fn mel_filters(mels: usize) -> Vec<Filter> {
    let nyquist = SAMPLE_RATE as f32 / 2.0;
    let edge =
        |nth: usize| 700.0 * ((1.0 + nyquist / 700.0).powf(nth as f32 / (mels + 1) as f32) - 1.0);
    let triangle = |[low, peak, high]: [f32; 3]| {
        let weights = (0..WINDOW / 2).map(|bin| {
            let hertz = bin as f32 * SAMPLE_RATE as f32 / WINDOW as f32;
            (bin, ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak)))
        });
        weights.filter(|&(_, weight)| weight > 0.0).collect()
    };
    (0..mels).map(|band| triangle([band, band + 1, band + 2].map(edge))).collect()
}

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::classification_data;

    use super::*;

    fn spectrogram(waveform: Vec<f32>) -> Result<Tensor> {
        let transform = LogMel::open(Config::default(), &mut classification_data(&[1], 2))?;
        let mut sample = Sample::default().with("input", Tensor::vector(waveform));
        transform.map_sample(&mut sample, Key(0))?;
        sample.tensor("input").cloned()
    }

    #[test]
    fn a_tone_is_loudest_in_its_own_band() -> Result<()> {
        // 1,000 Hz is 1,000 mels. The bands' peaks are 69.3 mels apart, so the 14th is nearest.
        let tone = (0..SAMPLE_RATE).map(|at| (TAU * (at % 16) as f32 / 16.0).sin());
        let made = spectrogram(tone.collect())?;
        assert_eq!(made.shape, [97, 40]);
        for bands in made.each_row::<f32>()? {
            assert!(bands.iter().all(|&band| band <= bands[13]), "{bands:?}");
        }
        Ok(())
    }

    #[test]
    fn an_empty_clip_is_one_silent_frame() -> Result<()> {
        assert_eq!(spectrogram(Vec::new())?.values::<f32>()?, [FLOOR.ln(); 40]);
        Ok(())
    }
}
