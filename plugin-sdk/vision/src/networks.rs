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

impl ResNet {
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
        let (mut depth, last) = (0, self.blocks().iter().sum::<usize>() - 1);
        let x = nn::bare_conv2d(x, &format!("{prefix}conv1"), 64, 7, 2)?;
        let x = nn::batch_norm(x, &format!("{prefix}bn1"))?;
        // ReLU commutes with max pooling, and has fewer values to visit after it.
        let mut x =
            x.max_pool2d(Window { size: [3; 2], stride: [2; 2], padding: [1; 2] })?.relu()?;
        for (layer, blocks) in self.blocks().into_iter().enumerate() {
            for block in 0..blocks {
                let stride = if layer > 0 && block == 0 { 2 } else { 1 };
                let name = format!("{prefix}layer{}.{block}", layer + 1);
                x = self.block(
                    x,
                    &name,
                    (64 << layer, stride),
                    drop_path * depth as f32 / last as f32,
                )?;
                depth += 1;
            }
        }
        Ok(x)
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
            y = nn::batch_norm(y, &format!("{name}.bn{nth}"))?;
        }
        let mut shortcut = x;
        if stride > 1 || x.size(1)? != y.size(1)? {
            shortcut = nn::bare_conv2d(x, &format!("{name}.downsample.0"), y.size(1)?, 1, stride)?;
            shortcut = nn::batch_norm(shortcut, &format!("{name}.downsample.1"))?;
        }
        (nn::drop_path(y, drop_path)? + shortcut)?.relu()
    }
}
