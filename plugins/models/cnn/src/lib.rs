//! Stages of convolution, batch norm, max pooling and ReLU, then dense layers.

use trainer_sdk::graph::{Convolution, Window};
use trainer_sdk::prelude::*;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// The channels of each stage.
    channels: Vec<usize>,
    /// The kernel size. The padding is `kernel / 2`, rounded down.
    kernel: usize,
    /// The kernel size and stride of max pooling; 1 turns pooling off.
    pool: usize,
    /// The widths of the hidden dense layers.
    hidden: Vec<usize>,
    /// The probability of dropping a unit after each hidden dense layer, below 1.
    dropout: f32,
    /// Normalises each convolution over the micro-batch.
    batch_norm: bool,
    /// The number of outputs. By default, a score for each class of `target`, or else `target`'s
    /// shape.
    outputs: Option<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            channels: vec![32, 64],
            kernel: 5,
            pool: 2,
            hidden: vec![1024],
            dropout: 0.0,
            batch_norm: false,
            outputs: None,
        }
    }
}

struct Cnn {
    config: Config,
    output_shape: Vec<usize>,
}

impl Model for Cnn {
    type Config = Config;

    // As torchvision's do, it takes an image's padding for part of the image.
    const DEPENDS_ON: &[Dependence] = &[Dependence::Padding];

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { ref channels, kernel, pool, ref hidden, dropout, outputs, .. } = config;
        ensure!(!channels.contains(&0), key = "channels", "a stage needs at least one channel");
        ensure!(kernel > 0, key = "kernel", "the kernel size must be at least 1");
        ensure!(pool > 0, key = "pool", "the kernel size must be at least 1; 1 turns pooling off");
        ensure!(!hidden.contains(&0), key = "hidden", "a layer needs at least one unit");
        ensure!((0.0..1.0).contains(&dropout), key = "dropout", "{dropout} is not in [0, 1)");
        let Some(shape) = data.field("input")?.fixed_shape() else {
            bail!("`input` varies in size, and dense layers need one size; crop it first");
        };
        ensure!(
            shape.len() == 3,
            "`input` has shape {shape:?}, not [channels, height, width]; \
             the csv dataset takes one as `shape`"
        );
        Ok(Self { config, output_shape: nn::output_shape(outputs, data)? })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let Config { channels, hidden, dropout, .. } = &self.config;
        let mut x = graph.input("input")?.float()?;
        for (n, &channels) in channels.iter().enumerate() {
            x = self.stage(x, n, channels)?;
        }
        x = x.flatten()?;
        for (n, &width) in hidden.iter().enumerate() {
            x = nn::dropout(nn::linear(x, &format!("layers.{n}"), width)?.relu()?, *dropout)?;
        }
        let last = format!("layers.{}", hidden.len());
        graph.output("output", nn::head(x, &last, &self.output_shape)?)
    }
}

impl Cnn {
    fn stage<'g>(&self, x: Value<'g>, n: usize, channels: usize) -> Result<Value<'g>> {
        let Config { kernel, pool, batch_norm, .. } = self.config;
        let padded = Convolution::padded(kernel / 2);
        let mut x = nn::conv2d(x, &format!("convs.{n}"), channels, [kernel; 2], padded)?;
        if batch_norm {
            x = nn::batch_norm(x, &format!("norms.{n}"))?;
        }
        if pool > 1 {
            let (height, width) = (x.size(2)?, x.size(3)?);
            ensure!(
                height.min(width) >= pool,
                key = "pool",
                "after convs.{n} the image is {height}×{width}, too small for MaxPool2d({pool})"
            );
            x = x.max_pool2d(Window::square(pool))?;
        }
        // ReLU commutes with max pooling, and has fewer values to visit after it.
        x.relu()
    }
}

model!(Cnn);
