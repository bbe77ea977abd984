//! Layers with PyTorch's variable names, layouts and initial values, so that `load_state_dict`
//! takes the weights. Input sizes are inferred. A name used twice shares its weights.

pub use super::recurrent::{Recurrence, length_mask, lstm};
use super::{Convolution, Init, Value};
use crate::{DType, Description, Result, bail, ensure};

const NORM_EPSILON: f32 = 1e-5;
const BATCH_NORM_MOMENTUM: f32 = 0.1;

/// `nn.Linear` on the last axis, with `<name>.weight` and `<name>.bias`.
pub fn linear<'g>(x: Value<'g>, name: &str, outputs: usize) -> Result<Value<'g>> {
    let (weight, bias) = weight_and_bias(x, name, &[outputs, x.size(-1)?], outputs)?;
    x.linear(weight, Some(bias))
}

/// `nn.Conv2d` with a kernel of `[height, width]`, and `<name>.weight` and `<name>.bias`.
pub fn conv2d<'g>(
    x: Value<'g>,
    name: &str,
    channels: usize,
    kernel: [usize; 2],
    how: Convolution,
) -> Result<Value<'g>> {
    ensure!(how.groups > 0, "{name}: a convolution needs at least one group");
    let shape = [channels, x.size(1)? / how.groups, kernel[0], kernel[1]];
    let (weight, bias) = weight_and_bias(x, name, &shape, channels)?;
    x.conv2d(weight, Some(bias), how)
}

/// `nn.ConvTranspose2d` with a kernel of `[height, width]`, and `<name>.weight` and `<name>.bias`.
pub fn conv_transpose2d<'g>(
    x: Value<'g>,
    name: &str,
    channels: usize,
    kernel: [usize; 2],
    how: Convolution,
    output_padding: [usize; 2],
) -> Result<Value<'g>> {
    ensure!(how.groups > 0, "{name}: a convolution needs at least one group");
    let shape = [x.size(1)?, channels / how.groups, kernel[0], kernel[1]];
    let (weight, bias) = weight_and_bias(x, name, &shape, channels)?;
    x.conv_transpose2d(weight, Some(bias), how, output_padding)
}

/// A square `nn.Conv2d` without a bias, to go before a batch norm. It is padded by half its
/// kernel, and `<name>.weight` starts as torchvision's ResNet has it.
pub fn bare_conv2d<'g>(
    x: Value<'g>,
    name: &str,
    channels: usize,
    kernel: usize,
    stride: usize,
) -> Result<Value<'g>> {
    let deviation = (2.0 / product(&[channels, kernel, kernel]).max(1) as f32).sqrt();
    let shape = [channels, x.size(1)?, kernel, kernel];
    let weight =
        x.graph.parameter(&format!("{name}.weight"), &shape, Init::Normal((0.0, deviation)))?;
    x.conv2d(weight, None, Convolution { stride: [stride; 2], ..Convolution::padded(kernel / 2) })
}

/// `nn.Embedding`: a row of `<name>.weight` for each int64 index.
pub fn embedding<'g>(
    indices: Value<'g>,
    name: &str,
    rows: usize,
    width: usize,
) -> Result<Value<'g>> {
    let init = Init::Normal((0.0, 1.0));
    indices.graph.parameter(&format!("{name}.weight"), &[rows, width], init)?.take(0, indices)
}

/// `nn.BatchNorm1d` or `nn.BatchNorm2d` on `[n, c, ..]`. Training uses the micro-batch's own
/// statistics and updates the running ones, which the other modes use.
pub fn batch_norm<'g>(x: Value<'g>, name: &str) -> Result<Value<'g>> {
    let (graph, channels) = (x.graph, [x.size(1)?]);
    let [weight, bias, mean, variance, steps] =
        ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
            .map(|part| format!("{name}.{part}"));
    let weight = graph.parameter(&weight, &channels, Init::Constant(1.0))?;
    let bias = graph.parameter(&bias, &channels, Init::Constant(0.0))?;
    let running = [
        graph.buffer(&mean, &channels, Init::Constant(0.0))?,
        graph.buffer(&variance, &channels, Init::Constant(1.0))?,
    ];
    graph.buffer(&steps, &[], Init::Count)?;
    if !graph.is_training() {
        return x.batch_norm(weight, bias, Some(running), NORM_EPSILON);
    }

    track_statistics(x, [&mean, &variance], BATCH_NORM_MOMENTUM)?;
    graph.update_count(&steps)?;
    x.batch_norm(weight, bias, None, NORM_EPSILON)
}

/// Has two buffers follow the mean and the variance of each channel of `[n, c, ..]`, as a batch
/// norm's running statistics do.
pub fn track_statistics(x: Value<'_>, buffers: [&str; 2], momentum: f32) -> Result<()> {
    track_statistics_of_calls(&[x], buffers, momentum)
}

/// As [`track_statistics`], for a batch norm that is called on each of these in turn.
pub fn track_statistics_of_calls(
    inputs: &[Value<'_>],
    buffers: [&str; 2],
    momentum: f32,
) -> Result<()> {
    let Some((&first, later)) = inputs.split_first() else { return Ok(()) };
    let (mut targets, say) = statistics(first)?;
    let mut moved = momentum;
    // Successive updates equal one update toward a weighted mean of their targets.
    for &x in later {
        moved += momentum * (1.0 - moved);
        let share = f64::from(momentum / moved.max(f32::MIN_POSITIVE));
        for (target, next) in targets.iter_mut().zip(statistics(x)?.0) {
            *target = ((*target * (1.0 - share))? + next * share)?;
        }
    }
    let mut pairs = buffers.into_iter().zip(targets);
    pairs.try_for_each(|(buffer, target)| first.graph.update_average(buffer, target, say, moved))
}

/// Each channel's mean and unbiased variance, and how much they count.
fn statistics(x: Value<'_>) -> Result<([Value<'_>; 2], f32)> {
    let axes: Vec<_> = (0..x.shape().len() as isize).filter(|&axis| axis != 1).collect();
    let values = (x.count() / x.size(1)?.max(1)) as f64;
    // One value has no variance, so such a micro-batch does not update the running statistics.
    let (say, bessel) =
        if values > 1.0 { (x.size(0)? as f32, values / (values - 1.0)) } else { (0.0, 1.0) };
    Ok(([x.mean(&axes)?, (x.variance(&axes)? * bessel)?], say))
}

/// `nn.LayerNorm` on the last axis, with `<name>.weight` and `<name>.bias`.
pub fn layer_norm<'g>(x: Value<'g>, name: &str) -> Result<Value<'g>> {
    let [weight, bias] = [("weight", 1.0), ("bias", 0.0)].map(|(part, start)| {
        x.graph.parameter(&format!("{name}.{part}"), &[x.size(-1)?], Init::Constant(start))
    });
    x.layer_norm(weight?, bias?, NORM_EPSILON)
}

/// `nn.Dropout`: it acts in training only.
pub fn dropout(x: Value<'_>, probability: f32) -> Result<Value<'_>> {
    if x.graph.is_training() && probability != 0.0 { x.dropout(probability) } else { Ok(x) }
}

/// timm's `DropPath`, for stochastic depth: in training it zeroes whole samples of a residual
/// branch.
pub fn drop_path(x: Value<'_>, probability: f32) -> Result<Value<'_>> {
    if !x.graph.is_training() || probability == 0.0 {
        return Ok(x);
    }
    let by_sample = [vec![x.size(0)?], vec![1; x.shape().len() - 1]].concat();
    x * x.graph.full(&by_sample, 1.0)?.dropout(probability)
}

/// The shape of one sample's output: `[outputs]` where the config has that key, or else what
/// fits the field `target`: its shape, after an axis of classes if it has any.
pub fn output_shape(outputs: Option<usize>, data: &Description) -> Result<Vec<usize>> {
    if let Some(outputs) = outputs {
        ensure!(outputs > 0, key = "outputs", "a model needs at least one output");
        return Ok(vec![outputs]);
    }
    let target = data.field("target").ok();
    match target.map(|target| (target.classes.len(), target.dtype, target.fixed_shape())) {
        Some((classes @ 1.., _, Some(shape))) => Ok([vec![classes], shape].concat()),
        Some((0, Some(DType::Float32), Some(shape))) => Ok(shape),
        _ => bail!("set `outputs`: the data has no `target` with classes or a fixed float32 shape"),
    }
}

/// A last [`linear`] layer, from `[batch, features]` to `shape` for each sample.
pub fn head<'g>(x: Value<'g>, name: &str, shape: &[usize]) -> Result<Value<'g>> {
    linear(x, name, product(shape))?.reshape(&[&[x.size(0)?], shape].concat())
}

/// Saturates, so that an absurd size reaches the graph's own check.
fn product(sizes: &[usize]) -> usize {
    sizes.iter().fold(1, |count, &size| size.saturating_mul(count))
}

fn weight_and_bias<'g>(
    x: Value<'g>,
    name: &str,
    shape: &[usize],
    outputs: usize,
) -> Result<(Value<'g>, Value<'g>)> {
    let init = Init::fan_in(product(&shape[1..]));
    let weight = x.graph.parameter(&format!("{name}.weight"), shape, init.clone())?;
    Ok((weight, x.graph.parameter(&format!("{name}.bias"), &[outputs], init)?))
}

#[cfg(test)]
mod tests {
    use trainer_core::graph::{CheckedGraph, Rule};

    use super::*;
    use crate::graph::{Graph, Window};
    use crate::{Mode, TensorType};

    fn network(mode: Mode, input: [usize; 4]) -> Result<CheckedGraph> {
        let graph = Graph::new(mode, vec![("input".into(), TensorType::float(input))]);
        let x = conv2d(graph.input("input")?, "conv", 6, [3, 3], Convolution::padded(1))?;
        let x = batch_norm(x.max_pool2d(Window::square(2))?, "norm")?;
        graph.output("output", head(dropout(x.flatten()?, 0.5)?, "head", &[2, 5])?)?;
        Ok(graph.finish())
    }

    #[test]
    fn variables_are_pytorchs_in_every_mode() -> Result<()> {
        let train = network(Mode::Train, [8, 3, 4, 4])?;
        let variables: Vec<_> =
            train.variables().map(|v| format!("{} {:?}", v.name, v.shape)).collect();
        assert_eq!(
            variables.join(", "),
            "conv.weight [6, 3, 3, 3], conv.bias [6], norm.weight [6], norm.bias [6], \
             norm.running_mean [6], norm.running_var [6], norm.num_batches_tracked [], \
             head.weight [10, 24], head.bias [10]"
        );
        assert_eq!(train.output_types()[0].1.shape, [8, 2, 5]);
        let evaluate = network(Mode::Evaluate, [1, 3, 4, 4])?;
        assert!(evaluate.variables().eq(train.variables()) && evaluate.graph().updates.is_empty());
        Ok(())
    }

    #[test]
    fn a_transposed_convolution_has_pytorchs_shapes() -> Result<()> {
        let graph = Graph::new(Mode::Train, vec![("x".into(), TensorType::float([2, 4, 5, 3]))]);
        let how = Convolution { stride: [2, 3], groups: 2, ..Convolution::padded(1) };
        let up = |extra| conv_transpose2d(graph.input("x")?, "up", 6, [3, 2], how, extra);
        assert_eq!(up([1, 0])?.shape(), [2, 6, 10, 6]);
        assert!(up([2, 0]).unwrap_err().message.ends_with("less than the stride"));
        assert_eq!(graph.tied("up.weight")?.shape(), [4, 3, 3, 2]);
        Ok(())
    }

    #[test]
    fn one_value_per_channel_does_not_update_running_statistics() -> Result<()> {
        for (input, say) in [([8, 3, 2, 2], 8.0), ([1, 3, 4, 4], 1.0), ([1, 3, 2, 2], 0.0)] {
            let updates = network(Mode::Train, input)?.into_graph().updates;
            assert!(matches!(&updates[1].1, Rule::Average(average) if average.weight == say));
        }
        Ok(())
    }
}
