//! Backbones, from `[batch, channels, height, width]` to feature maps.

use trainer_sdk::graph::Window;
use trainer_sdk::prelude::*;

/// Refuses an `input` that is not `[channels, height, width]`.
pub fn check_input(data: &Description) -> Result<()> {
    let is_image = matches!(data.field("input")?.shape[..], [Some(_), _, _]);
    ensure!(
        is_image,
        "`input` is not [channels, height, width]; datasets of tables and arrays take a `shape`"
    );
    Ok(())
}

/// Refuses config key `key` unless it has sizes, all above 0.
pub fn check_sizes(key: &str, sizes: &[usize]) -> Result<()> {
    ensure!(!sizes.is_empty() && !sizes.contains(&0), key = key, "it must be at least 1");
    Ok(())
}

/// A 3×3 convolution `<prefix>convs.<nth>`, batch norm `<prefix>norms.<nth>`, and ReLU.
pub fn stage<'g>(
    x: Value<'g>,
    prefix: &str,
    nth: usize,
    channels: usize,
    stride: usize,
) -> Result<Value<'g>> {
    let x = nn::bare_conv2d(x, &format!("{prefix}convs.{nth}"), channels, 3, stride)?;
    nn::batch_norm(x, &format!("{prefix}norms.{nth}"))?.relu()
}

/// A ResNet without its head, with torchvision's and timm's names. A config gives its depth.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "usize")]
pub struct ResNet(usize);

impl Default for ResNet {
    fn default() -> Self {
        Self(18)
    }
}

impl TryFrom<usize> for ResNet {
    type Error = &'static str;

    fn try_from(depth: usize) -> Result<Self, Self::Error> {
        match depth {
            18 | 34 | 50 | 101 | 152 => Ok(Self(depth)),
            _ => Err("the depth is 18, 34, 50, 101 or 152"),
        }
    }
}

/// A norm, by its input and its name.
pub type Norm<'a> = &'a dyn for<'g> Fn(Value<'g>, &str) -> Result<Value<'g>>;

impl ResNet {
    pub const FIFTY: Self = Self(50);
    /// The stem, and then the four layers.
    pub const STAGES: usize = 5;

    pub fn features<'g>(self, x: Value<'g>, prefix: &str) -> Result<Value<'g>> {
        self.stochastic_features(x, prefix, 0.0)
    }

    /// With stochastic depth, whose probability rises from 0 in the first block to `drop_path`.
    pub fn stochastic_features<'g>(
        self,
        x: Value<'g>,
        prefix: &str,
        drop_path: f32,
    ) -> Result<Value<'g>> {
        (0..Self::STAGES)
            .try_fold(x, |x, stage| self.stage(x, (prefix, stage), &nn::batch_norm, drop_path))
    }

    /// One of the [`STAGES`](Self::STAGES).
    pub fn stage<'g>(
        self,
        x: Value<'g>,
        (prefix, stage): (&str, usize),
        norm: Norm,
        drop_path: f32,
    ) -> Result<Value<'g>> {
        let Some(layer) = stage.checked_sub(1) else {
            let x = nn::bare_conv2d(x, &format!("{prefix}conv1"), 64, 7, 2)?;
            let window = Window { size: [3; 2], stride: [2; 2], padding: [1; 2] };
            // ReLU commutes with max pooling, and has fewer values to visit after it.
            return norm(x, &format!("{prefix}bn1"))?.max_pool2d(window)?.relu();
        };
        let blocks = self.blocks();
        let (before, last) =
            (blocks[..layer].iter().sum::<usize>(), blocks.iter().sum::<usize>() - 1);
        (0..blocks[layer]).try_fold(x, |x, block| {
            let stride = if layer > 0 && block == 0 { 2 } else { 1 };
            let (name, depth) = (format!("{prefix}layer{stage}.{block}"), before + block);
            self.block(
                x,
                &name,
                (64 << layer, stride),
                norm,
                drop_path * depth as f32 / last as f32,
            )
        })
    }

    /// For each layer.
    fn blocks(self) -> [usize; 4] {
        match self.0 {
            18 => [2; 4],
            34 | 50 => [3, 4, 6, 3],
            101 => [3, 4, 23, 3],
            _ => [3, 8, 36, 3],
        }
    }

    fn block<'g>(
        self,
        x: Value<'g>,
        name: &str,
        (width, stride): (usize, usize),
        norm: Norm,
        drop_path: f32,
    ) -> Result<Value<'g>> {
        // Each convolution's channels, kernel and stride.
        let convolutions: &[_] = if self.0 >= 50 {
            &[(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        } else {
            &[(width, 3, stride), (width, 3, 1)]
        };
        let mut y = x;
        for (&(channels, kernel, stride), nth) in convolutions.iter().zip(1..) {
            y = if nth > 1 { y.relu()? } else { y };
            y = nn::bare_conv2d(y, &format!("{name}.conv{nth}"), channels, kernel, stride)?;
            y = norm(y, &format!("{name}.bn{nth}"))?;
        }
        let mut shortcut = x;
        if stride > 1 || x.size(1)? != y.size(1)? {
            shortcut = nn::bare_conv2d(x, &format!("{name}.downsample.0"), y.size(1)?, 1, stride)?;
            shortcut = norm(shortcut, &format!("{name}.downsample.1"))?;
        }
        (nn::drop_path(y, drop_path)? + shortcut)?.relu()
    }
}
