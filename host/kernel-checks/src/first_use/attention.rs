//! Checks of attention. The CPU works out the first and the last head of keys, with the heads that
//! share them.

use trainer_core::{Result, Tensor};
use trainer_cuda::Cuda;
use trainer_graph::ElementType::Float32;
use trainer_graph::{
    Attention, Axis, Buffer, Chain, Dropout, Instruction, Kernel, Mask, Strides, View,
};

use super::Sample;
use crate::Failure;
use crate::standalone::{Noise, Standalone};

pub(super) fn with_first_stream(attention: Attention) -> Attention {
    Attention { dropout: attention.dropout.map(|it| Dropout { stream: 0, ..it }), ..attention }
}

/// The forward pass that goes with a call, which is the call itself unless that is the gradient.
fn forward_of(call: &Instruction, it: Attention) -> Instruction {
    let (inputs, mask) = call.inputs.split_at(call.inputs.len() - usize::from(it.mask.is_some()));
    let outputs = inputs.get(3..5).unwrap_or(&call.outputs);
    Instruction::new(Kernel::Attention(it), &[&inputs[..3], mask].concat(), outputs)
}

/// One head of keys of a tensor, with the heads that share it.
fn part(
    sizes: [usize; 4],
    strides: Strides,
    column_stride: usize,
    [batch, head]: [usize; 2],
) -> View {
    let axes = [(sizes[1], strides.head), (sizes[2], strides.row), (sizes[3], column_stride)];
    View::new(
        strides.at(batch, head * sizes[1], 0),
        axes.map(|(size, stride)| Axis::new(size, stride)),
    )
}

fn dense([_, _, rows, columns]: [usize; 4]) -> Strides {
    Strides { offset: 0, batch: 0, head: rows * columns, row: columns }
}

/// The tasks to run, and what they should give. Dropout is off, unless the GPU `draws_alike`.
pub(super) fn trial(
    call: &Instruction,
    attention: Attention,
    draws_alike: bool,
    noise: &dyn Fn(&Buffer) -> Noise,
) -> Result<(Vec<Instruction>, Vec<Sample>)> {
    let it = Attention { dropout: attention.dropout.filter(|_| draws_alike), ..attention };
    let is_forward = matches!(call.kernel, Kernel::Attention(_));
    let mut tasks = vec![forward_of(call, it)];
    tasks.extend(
        (!is_forward)
            .then(|| Instruction { kernel: Kernel::AttentionGradient(it), ..call.clone() }),
    );

    let mut one = Attention { batch: 1, heads: it.heads / it.key_heads, key_heads: 1, ..it };
    let (shapes, scores) = (one.shapes(), [1, one.heads, it.queries, it.keys]);
    (one.strides, one.gradient_strides) =
        (shapes.map(dense), [0, 1, 2].map(|nth| dense(shapes[nth])));
    one.mask = it.mask.map(|mask| Mask { strides: dense(scores), key_stride: 1, ..mask });
    // Only the first heads draw the same numbers when they stand alone.
    let heads = [[0, 0], [it.batch - 1, it.key_heads - 1]]
        .into_iter()
        .take(if it.dropout.is_some() { 1 } else { 2 });
    let mut samples = Vec::new();
    for head in heads {
        let mut cpu = Standalone::default();
        let mut take = |buffer, view: View| {
            let noise = noise(buffer);
            cpu.input(Tensor::vector(view.places().map(|at| noise.at(at)).collect()))
        };
        let tensor = |nth: usize| part(shapes[nth], it.strides[nth], 1, head);
        let mut inputs = Vec::from_iter((0..3).map(|nth| take(&call.inputs[nth], tensor(nth))));
        if !is_forward {
            // The CPU needs neither result of the forward pass.
            inputs.extend([take(&call.inputs[5], tensor(3)); 3]);
        }
        inputs.extend(
            it.mask.zip(call.inputs.last()).map(|(mask, buffer)| {
                take(buffer, part(scores, mask.strides, mask.key_stride, head))
            }),
        );
        let made = if is_forward { 3..4 } else { 0..3 };
        let outputs = Vec::from_iter(
            made.clone().map(|nth| cpu.buffer(Float32, shapes[nth].iter().product())),
        );
        cpu.push(
            if is_forward { Kernel::Attention(one) } else { Kernel::AttentionGradient(one) },
            &inputs,
            &outputs,
        );
        outputs.into_iter().for_each(|output| cpu.fetch(output));

        let expected = cpu.run_on_cpu()?;
        let scale = expected.iter().fold(0.0, |most, it| it.abs().max(most));
        let places = made.enumerate().flat_map(|(output, nth)| {
            let strides = if is_forward { it.strides[nth] } else { it.gradient_strides[nth] };
            part(shapes[nth], strides, 1, head)
                .places()
                .map(move |at| (output.min(call.outputs.len() - 1), at))
        });
        samples.extend(places.zip(expected).map(|((output, at), expected)| Sample {
            output,
            at,
            expected,
            scale,
        }));
    }
    Ok((tasks, samples))
}

/// cuDNN draws numbers of its own. With queries of zeros and values of ones, an output is the share of
/// its keys that were kept, over the share that should be. It must be the same in a second run.
pub(super) fn check_dropout(
    gpu: &mut Cuda,
    (mut tasks, call): (Standalone, &Instruction),
    it: Attention,
) -> Result<(), Failure> {
    let (mut forward, shapes) = (forward_of(call, it), it.shapes());
    for (nth, number) in [(0, 0f32), (2, 1.0)] {
        let (number, buffer) = (tasks.input(Tensor::vector(vec![number])), forward.inputs[nth]);
        forward.inputs[nth] = tasks.buffer_like(&buffer, buffer.count);
        tasks.push(
            Kernel::Chain(Chain::copy(View::new(0, [Axis::new(buffer.count, 0)]))),
            &[number],
            &forward.inputs[nth..=nth],
        );
    }
    let rows = shapes[3].iter().product::<usize>() / it.value_width;
    let firsts = tasks.buffer(Float32, rows);
    tasks.tasks.push(forward.clone());
    tasks.push(
        Kernel::Chain(Chain::copy(View::new(0, [Axis::new(rows, it.value_width)]))),
        &forward.outputs[..1],
        &[firsts],
    );
    tasks.fetch(firsts);

    let (shares, again) = (tasks.run(gpu)?, tasks.run(gpu)?);
    let (probability, count) =
        (it.dropout.map_or(0.0, |it| f64::from(it.probability.get())), rows as f64);
    let mean = shares.iter().map(|&it| f64::from(it)).sum::<f64>() / count;
    // Five deviations, if each query saw one key, and bfloat16's rounding.
    let allowed = 5.0 * (probability / (1.0 - probability) / count).sqrt() + 0.01;
    let drops_some = count * probability < 20.0 || shares.iter().any(|&it| it != shares[0]);
    match (shares == again, (mean - 1.0).abs() <= allowed && drops_some) {
        (true, true) => Ok(()),
        (false, _) => {
            Err(Failure::Mismatch("cuDNN's dropout differs from one run to the next".into()))
        }
        _ => {
            let kept = mean * (1.0 - probability);
            Err(Failure::Mismatch(format!(
                "cuDNN's dropout of {probability:.2} keeps {kept:.3} of the weights, or drops none"
            )))
        }
    }
}
