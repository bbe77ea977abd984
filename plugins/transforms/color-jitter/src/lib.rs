//! torchvision's `ColorJitter`: brightness, contrast, saturation and hue, in a random order.

use trainer_sdk::config::OneOrMany;
use trainer_sdk::prelude::*;
use trainer_vision::boxes::Move;
use trainer_vision::colour::Level;
use trainer_vision::{FieldTransform, OnFields};
use trainer_vision::{colour, geometry};

#[derive(Deserialize, JsonSchema)]
#[schemars(extend("examples" = [{ "brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.1 }]))]
struct Config {
    /// How far the brightness may change: a number `x` for a factor from `1 - x` to `1 + x`, or
    /// `[min, max]`. By default, it is unchanged.
    brightness: Option<OneOrMany<f32>>,
    /// How far the contrast may change: a number `x` for a factor from `1 - x` to `1 + x`, or
    /// `[min, max]`. By default, it is unchanged.
    contrast: Option<OneOrMany<f32>>,
    /// How far the saturation may change: a number `x` for a factor from `1 - x` to `1 + x`, or
    /// `[min, max]`. By default, it is unchanged.
    saturation: Option<OneOrMany<f32>>,
    /// How far the hue may turn: a number up to 0.5 of the colour wheel, either way, or
    /// `[min, max]`. By default, it is unchanged.
    hue: Option<OneOrMany<f32>>,
}

#[derive(Clone, Copy)]
enum Change {
    Brightness,
    Contrast,
    Saturation,
    Hue,
}

/// Each change that is asked for, with the range of its amount.
struct Jitter(Vec<(Change, [f32; 2])>);

impl FieldTransform for Jitter {
    type Config = Config;
    const BY_FRAME: bool = true;
    const PROBABILITY: Option<f32> = Some(1.0);

    fn open(config: Config, field: &mut Field) -> Result<Self> {
        geometry::check_picture(field)?;
        let mut changes = Vec::new();
        for (key, change, given) in [
            ("brightness", Change::Brightness, config.brightness),
            ("contrast", Change::Contrast, config.contrast),
            ("saturation", Change::Saturation, config.saturation),
            ("hue", Change::Hue, config.hue),
        ] {
            let (neutral, least, most) =
                if key == "hue" { (0.0, -0.5, 0.5) } else { (1.0, 0.0, 100.0) };
            let [low, high] = match given.as_ref().map(|it| &it.0[..]) {
                None => continue,
                Some(&[reach]) => [f32::max(neutral - reach, least), neutral + reach],
                Some(&[low, high]) => [low, high],
                Some(_) => bail!(key = key, "give one number, or a lower and an upper bound"),
            };
            ensure!(
                least <= low && low <= high && high <= most,
                key = key,
                "{low} to {high} is not a range within {least} to {most}"
            );
            changes.push((change, [low, high]));
        }
        ensure!(
            !changes.is_empty(),
            "give at least one of `brightness`, `contrast`, `saturation` and `hue`"
        );
        Ok(Self(changes))
    }

    fn apply(&self, image: &mut Tensor, random: &mut Random) -> Result<Option<Move>> {
        let channels = image.shape[0];
        match image.dtype() {
            DType::Uint8 => self.jitter::<u8>(image.values_mut()?, channels, random),
            _ => self.jitter::<f32>(image.values_mut()?, channels, random),
        }
        Ok(None)
    }
}

impl Jitter {
    fn jitter<T: Level>(&self, pixels: &mut [T], channels: usize, random: &mut Random) {
        let mut changes = self.0.clone();
        random.shuffle(&mut changes);
        for (change, range) in changes {
            let amount = random.between(range);
            match change {
                Change::Brightness => colour::adjust_brightness(pixels, amount),
                Change::Contrast => colour::adjust_contrast(pixels, channels, amount),
                Change::Saturation => colour::adjust_saturation(pixels, channels, amount),
                Change::Hue if channels == 1 => {}
                Change::Hue => turn_hues(pixels, amount),
            }
        }
    }
}

transform!(OnFields<Jitter>);

/// Turns each pixel of three planes around the colour wheel, by a fraction of a full turn.
fn turn_hues<T: Level>(pixels: &mut [T], share: f32) {
    let area = pixels.len() / 3;
    for at in 0..area {
        let [red, green, blue]: [f32; 3] = [0, 1, 2].map(|plane| pixels[plane * area + at].into());
        let brightest = red.max(green).max(blue);
        let spread = brightest - red.min(green).min(blue);
        let sixths = match brightest {
            _ if spread == 0.0 => continue,
            it if it == red => (green - blue) / spread,
            it if it == green => 2.0 + (blue - red) / spread,
            _ => 4.0 + (red - green) / spread,
        };
        for (plane, phase) in [5.0, 3.0, 1.0].into_iter().enumerate() {
            let turned = sixths + 6.0 * share + phase;
            let turned = turned - 6.0 * (turned / 6.0).floor();
            pixels[plane * area + at] =
                T::within(brightest - spread * turned.min(4.0 - turned).clamp(0.0, 1.0) + T::HALF);
        }
    }
}
