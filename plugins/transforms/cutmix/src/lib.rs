//! Pastes into each image a patch of the one before it, and mixes their targets by area.

use trainer_sdk::mixing::{Config, Mixer, with_partners};
use trainer_sdk::prelude::*;

struct CutMix(Mixer);

impl Transform for CutMix {
    type Config = Config;
    const STAGE: Stage = Stage::Batch;

    fn open(config: Config, data: &mut Description) -> Result<Self> {
        let mixer = Mixer::new(config, data)?;
        let field = data.field(&mixer.config.field)?;
        ensure!(
            field.shape.len() >= 2,
            "`{}` has no height and width; the csv dataset takes them as `shape`",
            field.name
        );
        Ok(Self(mixer))
    }

    fn map_batch(&self, batch: &mut Batch, key: Key) -> Result<()> {
        let (mut random, images) = (key.stream(), batch.tensor_mut(&self.0.config.field)?);
        let [samples, .., height @ (1..), width @ (1..)] = images.shape[..] else {
            bail!("shape {:?} is not that of a batch of images", images.shape);
        };
        // The patch may hang over an edge, so lambda is recomputed from what is left.
        let half = (1.0 - self.0.draw(&mut random)).sqrt() / 2.0;
        let [rows, columns] = [height, width].map(|side| {
            let (middle, reach) =
                (random.below(side as u64) as usize, (half * side as f32) as usize);
            middle.saturating_sub(reach)..side.min(middle + reach)
        });
        with_elements!(&mut images.elements, pixels => {
            for (at, (own, partner)) in with_partners(pixels, samples).enumerate() {
                if rows.contains(&(at / width % height)) && columns.contains(&(at % width)) {
                    *own = partner;
                }
            }
        });
        let pasted = (rows.len() * columns.len()) as f32 / (height * width) as f32;
        self.0.mix_targets(batch, 1.0 - pasted)
    }
}

transform!(CutMix);

#[cfg(test)]
mod tests {
    use trainer_sdk::testing::classification_data;

    use super::*;

    #[test]
    fn targets_are_mixed_by_pixel_area() -> Result<()> {
        let cutmix = CutMix::open(Config::default(), &mut classification_data(&[2, 5, 7], 3))?;
        let mut mixed = 0;
        for key in (0..100).map(Key) {
            let pixels = (0..3u8).flat_map(|class| [class; 70]).collect();
            let mut batch = Batch { size: 3, ..Batch::default() }
                .with("input", Tensor::new([3, 2, 5, 7], pixels)?)
                .with("target", Tensor::vector(vec![0i64, 1, 2]));
            cutmix.map_batch(&mut batch, key)?;
            let (pixels, targets) =
                (batch.tensor("input")?.values::<u8>()?, batch.tensor("target")?.values::<f32>()?);
            for (at, &share) in targets.iter().enumerate() {
                let own = pixels[at / 3 * 70..][..70].iter().filter(|&&it| it as usize == at % 3);
                assert!((own.count() as f32 / 70.0 - share).abs() < 1e-6, "{key:?}");
            }
            mixed += usize::from(targets[0] < 1.0);
        }
        assert!(mixed > 50);
        Ok(())
    }
}
