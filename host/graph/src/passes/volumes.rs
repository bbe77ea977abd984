//! Convolution and pooling in three dimensions, by those in two, which every device does well.

use trainer_core::op::{Op as CoreOp, Pool};

use crate::ir::{Id, Ir};

pub(super) fn remain(ir: &Ir) -> bool {
    ir.ids()
        .any(|id| matches!(ir.core(id), Some((CoreOp::Conv3d { .. } | CoreOp::Pool3d { .. }, _))))
}

pub(super) fn rule(ir: &mut Ir, id: Id) -> Option<Id> {
    let (op, inputs) = ir.core(id).map(|(op, inputs)| (op.clone(), inputs.to_vec()))?;
    let result: [usize; 5] = ir[id].shape[..].try_into().ok()?;
    match op {
        CoreOp::Conv3d { stride, padding, dilation, groups } => {
            conv(ir, &inputs, [stride, padding, dilation], groups, result)
        }
        CoreOp::Pool3d { function, size, stride, padding } => {
            pool(ir, function, inputs[0], [size, stride, padding], result)
        }
        _ => None,
    }
}

/// The frames under each tap in time become further channels of one image.
fn conv(
    ir: &mut Ir,
    inputs: &[Id],
    settings: [[usize; 3]; 3],
    groups: usize,
    result: [usize; 5],
) -> Option<Id> {
    let [batch, channels, _, height, width] = ir[inputs[0]].shape[..] else { return None };
    let [filters, each, taps, rows, columns] = ir[inputs[1]].shape[..] else { return None };
    let ([stride, padding, dilation], frames) = (settings.map(|it| it[0]), result[2]);
    let x = ir.permute(inputs[0], &[0, 2, 3, 4, 1])?;
    let x = ir.apply(CoreOp::Pad { axis: 1, before: padding, after: padding, value: 0.0 }, &[x])?;
    let parts = (0..taps).map(|tap| {
        let part = ir.slice(x, 1, tap * dilation, frames, stride as isize)?;
        ir.reshape(part, &[batch, frames, height, width, groups, each])
    });
    let parts = parts.collect::<Option<Vec<_>>>()?;
    let stacked = ir.apply(CoreOp::Concat { axis: 5 }, &parts)?;
    let images = ir.reshape(stacked, &[batch * frames, height, width, taps * channels])?;
    let images = ir.permute(images, &[0, 3, 1, 2])?;

    let weight = ir.permute(inputs[1], &[0, 2, 1, 3, 4])?;
    let weight = ir.reshape(weight, &[filters, taps * each, rows, columns])?;
    let [stride, padding, dilation] = settings.map(|it| [it[1], it[2]]);
    let operands = [&[images, weight], &inputs[2..]].concat();
    let y = ir.apply(CoreOp::Conv2d { stride, padding, dilation, groups }, &operands)?;
    let y = ir.reshape(y, &[batch, frames, filters, result[3], result[4]])?;
    ir.permute(y, &[0, 2, 1, 3, 4])
}

/// Each frame is pooled, and then each pixel over time. The first maximum still wins.
fn pool(
    ir: &mut Ir,
    function: Pool,
    x: Id,
    settings: [[usize; 3]; 3],
    result: [usize; 5],
) -> Option<Id> {
    let [batch, channels, frames, height, width] = ir[x].shape[..] else { return None };
    let pooling = |[size, stride, padding]: [[usize; 2]; 3]| CoreOp::Pool2d {
        function,
        size,
        stride,
        padding,
    };
    let x = ir.permute(x, &[0, 2, 1, 3, 4])?;
    let x = ir.reshape(x, &[batch * frames, channels, height, width])?;
    let x = ir.apply(pooling(settings.map(|it| [it[1], it[2]])), &[x])?;
    let x = ir.reshape(x, &[batch, frames, channels, result[3] * result[4]])?;
    let x = ir.permute(x, &[0, 2, 1, 3])?;
    let [size, stride, padding] = settings.map(|it| it[0]);
    let x = ir.apply(pooling([[size, 1], [stride, 1], [padding, 0]]), &[x])?;
    ir.reshape(x, &result)
}
