//! A ResNet with a feature pyramid.

use trainer_sdk::graph::Convolution;
use trainer_sdk::host::attributes::{self, VariableAttributes};
use trainer_sdk::prelude::*;
use trainer_vision::networks::{Norm, ResNet};

use crate::config::Config;

/// Images are padded to a multiple of the last stage's stride, so each level is twice the next.
pub const STRIDE: usize = 32;

/// A map for each level, the finest first.
pub fn pyramid<'g>(config: &Config, images: Value<'g>) -> Result<Vec<Value<'g>>> {
    let (mut x, mut stages) = (images, Vec::new());
    for stage in 0..ResNet::STAGES {
        let norm: Norm = &|x, name| match config.frozen_norm {
            true => frozen_norm(x, name, config.frozen_norm_eps),
            false => nn::batch_norm(x, name),
        };
        let build = || config.depth.stage(x, ("backbone.body.", stage), norm, 0.0);
        let is_trained = stage + config.trained_stages() >= ResNet::STAGES;
        x = if is_trained { build() } else { images.graph().frozen_part(build) }?;
        stages.push(x);
    }

    let (mut levels, mut above) = (Vec::new(), None);
    for (level, &x) in stages[1..].iter().enumerate().rev() {
        let layer = |x: Value<'g>, kind: &str, kernel: usize| {
            let bound = (3.0 / (x.size(1)? * kernel * kernel) as f32).sqrt();
            let former = format!("backbone.fpn.{kind}_blocks.{level}");
            let names = (&*format!("{former}.0"), Some(&*former));
            conv(x, names, [config.channels, kernel], Init::Uniform((-bound, bound)))
        };
        let lateral = layer(x, "inner", 1)?;
        let merged = above.map_or(Ok(lateral), |above| add_doubled(lateral, above))?;
        levels.insert(0, layer(merged, "layer", 3)?);
        above = Some(merged);
    }
    let halved = |x: Value<'g>, axis| x.strided(axis, 0, x.size(axis)?.div_ceil(2), 2);
    levels.push([2, 3].into_iter().try_fold(levels[levels.len() - 1], halved)?);
    Ok(levels)
}

/// Adds `coarse` as nearest-neighbour upsampling would give it.
fn add_doubled<'g>(fine: Value<'g>, coarse: Value<'g>) -> Result<Value<'g>> {
    let shape = coarse.shape();
    let blocks = |side| [shape[0], shape[1], shape[2], side, shape[3], side];
    (fine.reshape(&blocks(2))? + coarse.reshape(&blocks(1)))?.reshape(&fine.shape())
}

/// A convolution that keeps the size, with a bias that starts at 0. torchvision's published weights
/// have some layers under a former name.
pub fn conv<'g>(
    x: Value<'g>,
    (name, former): (&str, Option<&str>),
    [channels, kernel]: [usize; 2],
    init: Init,
) -> Result<Value<'g>> {
    let declare = |part: &str, shape: &[usize], init| {
        let own = format!("{name}.{part}");
        if let Some(former) = former {
            let also_named = vec![format!("{former}.{part}")];
            attributes::set_variable(
                &own,
                &VariableAttributes { also_named, ..Default::default() },
            )?;
        }
        x.graph().parameter(&own, shape, init)
    };
    let weight = declare("weight", &[channels, x.size(1)?, kernel, kernel], init)?;
    let bias = declare("bias", &[channels], Init::Constant(0.0))?;
    x.conv2d(weight, Some(bias), Convolution::padded(kernel / 2))
}

/// `FrozenBatchNorm2d`. It has no counter, and passes over that of a batch norm in a weights file.
fn frozen_norm<'g>(x: Value<'g>, name: &str, epsilon: f32) -> Result<Value<'g>> {
    let channels = [x.size(1)?];
    let [weight, bias, mean, variance] =
        [("weight", 1.0), ("bias", 0.0), ("running_mean", 0.0), ("running_var", 1.0)].map(
            |(part, start)| {
                x.graph().frozen(&format!("{name}.{part}"), &channels, Init::Constant(start))
            },
        );
    let replaces = vec![format!("{name}.num_batches_tracked")];
    let attributes = VariableAttributes { replaces, ..Default::default() };
    attributes::set_variable(&format!("{name}.weight"), &attributes)?;
    x.batch_norm(weight?, bias?, Some([mean?, variance?]), epsilon.max(f32::MIN_POSITIVE))
}
