//! Tests of every convolution method against plain loops.

use trainer_core::{Key, Random};
use trainer_graph::Windows;

use super::*;
use crate::testing::{assert_close, numbers, on_every_cpu};

fn any_convolution(random: &mut Random) -> Convolution {
    let mut from = |low: u64, high: u64| (low + random.below(high - low + 1)) as usize;
    let [size, stride, dilation, padding, slack] = [(1, 4), (1, 4), (1, 3), (0, 4), (0, 6)]
        .map(|(low, high)| [from(low, high), from(low, high)]);
    let reach = |axis: usize| (size[axis] - 1) * dilation[axis] + 1;
    let image =
        [0, 1].map(|axis| reach(axis).saturating_sub(2 * padding[axis]).max(1) + slack[axis]);
    let output =
        [0, 1].map(|axis| (image[axis] + 2 * padding[axis] - reach(axis)) / stride[axis] + 1);
    let (batch, groups) = (from(1, 3), from(1, 3));
    let channels = groups * from(1, 18);
    let windows = Windows { batch, channels, image, output, size, stride, padding };
    Convolution {
        windows,
        filters: groups * from(1, 18),
        dilation,
        groups,
        channels_last_weight: false,
    }
}

/// Batch, height, width, channels, filters, taps and padding: each scheme, with many tiles and
/// with few, in one round and in several, and with more channels than one block sums.
const TILED: [[usize; 7]; 7] = [
    [3, 11, 15, 32, 48, 3, 1],
    [2, 6, 6, 64, 128, 3, 1],
    [9, 5, 8, 272, 32, 3, 0],
    [3, 9, 7, 64, 64, 5, 2],
    [3, 6, 9, 48, 32, 3, 2],
    [4, 42, 45, 16, 16, 3, 1],
    [2, 40, 41, 32, 16, 5, 3],
];

fn tiled([batch, height, width, channels, filters, taps, padding]: [usize; 7]) -> Convolution {
    let (image, size, stride, padding) = ([height, width], [taps; 2], [1; 2], [padding; 2]);
    let output = image.map(|side| side + 2 * padding[0] + 1 - taps);
    let windows = Windows { batch, channels, image, output, size, stride, padding };
    let conv =
        Convolution { windows, filters, dilation: [1; 2], groups: 1, channels_last_weight: false };
    assert!(Winograd::choose(&conv).is_some(), "{conv:?}");
    conv
}

/// Calls `visit` for each product in the convolution, with its input, weight and output.
fn for_each_product(conv: &Convolution, mut visit: impl FnMut(usize, usize, usize)) {
    let Windows { batch, channels, image, output, size, stride, padding } = conv.windows;
    let (own, taps) = (channels / conv.groups, size[0] * size[1]);
    for result in 0..batch * output[0] * output[1] * conv.filters {
        let (pixel, filter) = (result / conv.filters, result % conv.filters);
        let window = [pixel / output[1] % output[0], pixel % output[1]];
        for weight in 0..own * taps {
            let tap = [weight % taps / size[1], weight % size[1]];
            let [y, x] = [0, 1].map(|axis| {
                (window[axis] * stride[axis] + tap[axis] * conv.dilation[axis])
                    .wrapping_sub(padding[axis])
            });
            if y < image[0] && x < image[1] {
                let channel = filter / (conv.filters / conv.groups) * own + weight / taps;
                let at = (pixel / (output[0] * output[1]) * image[0] + y) * image[1] + x;
                visit(at * channels + channel, filter * own * taps + weight, result);
            }
        }
    }
}

#[test]
fn all_three_kernels_match_plain_loops() {
    let mut random = Key(3).stream();
    let mut cases: Vec<_> = (0..120).map(|_| any_convolution(&mut random)).collect();
    for nth in 0..30 {
        let (conv, groups) = (cases[nth], 2 + 3 * nth);
        let windows = Windows { channels: groups, ..conv.windows };
        cases.push(Convolution { windows, filters: groups, groups, ..conv });
    }
    cases.extend(TILED.map(tiled));
    for conv in cases {
        let Windows { batch, channels, image, output, size, .. } = conv.windows;
        let [x, w, g, bias] = [
            batch * image[0] * image[1] * channels,
            conv.filters * channels / conv.groups * size[0] * size[1],
            batch * output[0] * output[1] * conv.filters,
            conv.filters,
        ]
        .map(|len| numbers(&mut random, len));

        let mut y = bias.repeat(g.len() / conv.filters);
        let (mut dx, mut dw) = (vec![0.0; x.len()], vec![0.0; w.len()]);
        for_each_product(&conv, |input, weight, result| {
            y[result] += x[input] * w[weight];
            dx[input] += g[result] * w[weight];
            dw[weight] += g[result] * x[input];
        });

        let found = on_every_cpu(|dispatcher| {
            let workspace = &mut Workspace::new(dispatcher).unwrap();
            let [mut y, mut dx, mut dw] = [&g, &x, &w].map(|like| vec![f32::NAN; like.len()]);
            Convolver { dispatcher, workspace, conv }.forward(&x, &w, Some(&bias), &mut y).unwrap();
            Convolver { dispatcher, workspace, conv }.input_gradient(&g, &w, &mut dx).unwrap();
            Convolver { dispatcher, workspace, conv }.weight_gradient(&g, &x, &mut dw).unwrap();
            [y, dx, dw].concat()
        });
        assert_close(&found, &[y, dx, dw].concat(), &conv);
    }
}
