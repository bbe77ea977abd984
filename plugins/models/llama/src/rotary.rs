//! Rotary position embeddings.

use std::f32::consts::TAU;

use trainer_sdk::prelude::*;
use trainer_text::pretrained::ModelConfig;

/// `rope_parameters`, or the older `rope_scaling`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Parameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Parameters {
    /// Llama 3 slows the long waves, keeps the short ones, and blends those between.
    fn of_llama3(&self, frequency: f32) -> f32 {
        let turns = self.original_max_position_embeddings * frequency / TAU;
        let kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor);
        let kept = kept.clamp(0.0, 1.0);
        (1.0 - kept) * frequency / self.factor + kept * frequency
    }
}

/// The angle by which each pair of a head's features turns from one token to the next.
pub struct Rotary(Vec<f32>);

impl Rotary {
    pub fn new(file: &ModelConfig, head_size: usize) -> Result<Self> {
        let given: Parameters =
            file.get(&["rope_scaling", "rope_parameters"], Some(Parameters::default()))?;
        let base = given.rope_theta.map_or_else(|| file.get(&["rope_theta"], Some(1e4)), Ok)?;
        let plain =
            (0..head_size / 2).map(|nth| base.powf(2.0 * nth as f32 / head_size as f32).recip());
        let frequencies: Vec<_> = match given.rope_type.as_deref().or(given.r#type.as_deref()) {
            None | Some("default") => plain.collect(),
            Some("linear") => plain.map(|it| it / given.factor).collect(),
            Some("llama3") => plain.map(|it| given.of_llama3(it)).collect(),
            Some(other) => {
                return Err(file.refuse(format!("the `rope_type` `{other}` is not supported")));
            }
        };
        let are_finite = frequencies.iter().all(|it| it.is_finite());
        are_finite
            .then_some(Self(frequencies))
            .ok_or_else(|| file.refuse("its rotary parameters are incomplete"))
    }

    pub fn at<'g>(
        &self,
        graph: &'g Graph,
        length: usize,
        positions: Option<Value<'g>>,
    ) -> Result<Rotation<'g>> {
        let [cos, sin] = [f32::cos, f32::sin].map(|wave| {
            let row = |position: usize| {
                self.0.iter().chain(&self.0).map(move |it| wave(position as f32 * it))
            };
            let table = graph.constant(Tensor::new(
                [length, 2 * self.0.len()],
                (0..length).flat_map(row).collect(),
            )?)?;
            positions.map_or(Ok(table), |positions| table.take(0, positions)?.unsqueeze(1))
        });
        Ok(Rotation { cos: cos?, sin: sin? })
    }
}

/// For each token of a micro-batch.
#[derive(Clone, Copy)]
pub struct Rotation<'g> {
    cos: Value<'g>,
    sin: Value<'g>,
}

impl<'g> Rotation<'g> {
    /// To `[batch, heads, tokens, size]`.
    pub fn apply(self, x: Value<'g>) -> Result<Value<'g>> {
        let size = x.size(3)?;
        let swapped =
            x.graph().concat(&[(-x.slice(3, size / 2..size)?)?, x.slice(3, 0..size / 2)?], 3)?;
        (x * self.cos)? + swapped * self.sin
    }
}
