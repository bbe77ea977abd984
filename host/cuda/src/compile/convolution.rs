//! Convolutions: through cuDNN if it has a deterministic way, and else as matmuls of patches.

use trainer_core::{MAX_ELEMENTS, Result, ensure};
use trainer_graph::{Convolution, Instruction, Precision, Windows};

use super::{Compiler, variant};
use crate::api::int;
use crate::blas::{Gemm, Matrices};
use crate::conv_pass::{Extents, IMAGES, OUTPUT, Pass, WEIGHT, flops};
use crate::cost::Cost;
use crate::cudnn::Graph;
use crate::modules::Family;
use crate::operation::Launch;
use crate::slice::Typed;

/// A `Windows` of windows.cu.
pub(super) fn windows_argument(windows: &Windows, dilation: [usize; 2]) -> Result<[i32; 14]> {
    let Windows { batch, channels, image, output, size, stride, padding } = *windows;
    let (pairs, mut words) =
        ([[batch, channels], image, output, size, stride, padding, dilation], [0; 14]);
    for (word, &size) in words.iter_mut().zip(pairs.as_flattened()) {
        *word = int(size)?;
    }
    Ok(words)
}

impl Compiler<'_> {
    pub(super) fn convolution(
        &mut self,
        instruction: &Instruction,
        pass: Pass,
        conv: &Convolution,
        epilogue: &mut Option<&Instruction>,
    ) -> Result<()> {
        ensure!(conv.channels_last_weight, "the plan was made for another device");
        let [from, to] = self.operands(instruction);
        let mut tensors = [to[0]; 3];
        pass.roles()[1..].iter().zip(&from).for_each(|(&role, &at)| tensors[role] = at);
        if !self.through_cudnn(instruction, pass, conv, tensors)? {
            self.through_patches(pass, conv, tensors)?;
        }
        from.get(2).inspect(|&&bias| self.add_bias(to[0], bias, epilogue));
        Ok(())
    }

    /// Says whether cuDNN has a way.
    fn through_cudnn(
        &mut self,
        instruction: &Instruction,
        pass: Pass,
        conv: &Convolution,
        ours: [Typed; 3],
    ) -> Result<bool> {
        // Its good engines want alignment, which what lies in the state or the gradient buffer may lack.
        let (before, [made, inputs @ ..]) = (self.scratch, pass.roles());
        let theirs = ours
            .map(|it| if it.at.has_lanes() { it } else { self.scratch_of(it.element, it.count()) });
        let graph = Graph::convolution(instruction.to_string(), pass, conv, theirs);
        let Some(engine) = (self.target.choose)(&graph)? else {
            self.scratch = before;
            return Ok(false);
        };
        inputs.into_iter().for_each(|role| self.move_whole(ours[role], theirs[role]));
        let precision = match self.target.precision {
            Precision::Bf16 if !ours[made].is_bf16() => Precision::F32,
            other => other,
        };
        let kind = format!("cuDNN {}, {precision}", instruction.kernel.name());
        let cost = Cost::new(
            &kind,
            inputs.iter().map(|&role| ours[role].at.bytes).sum(),
            ours[made].at.bytes,
        );
        self.run_graph(graph, engine, Cost { flops: flops(conv), ..cost });
        self.move_whole(theirs[made], ours[made]);
        Ok(true)
    }

    fn through_patches(
        &mut self,
        pass: Pass,
        conv: &Convolution,
        tensors: [Typed; 3],
    ) -> Result<()> {
        let (Extents { windows, taps, .. }, groups, images) =
            (Extents::new(conv), conv.groups, tensors[IMAGES]);
        let (width, filters) = (conv.windows.channels * taps, conv.filters / groups);
        let (depth, count) = (width / groups, windows.saturating_mul(width));
        ensure!(
            count <= MAX_ELEMENTS,
            "without cuDNN it has more than {MAX_ELEMENTS} elements; lower train.micro_batch"
        );
        let (patches, geometry) = (
            self.scratch_of(images.element, count),
            windows_argument(&conv.windows, conv.dilation)?,
        );
        let launch = |name, to: Typed, from: Typed| {
            let (kernel, lanes) = variant(Family::Windows, name, depth / taps, &[to, from]);
            Launch::over(kernel, to.count() / lanes)
                .on(&[to], &[from])
                .value(geometry)
                .count(depth / taps)
        };
        if pass != Pass::InputGradient {
            self.launch(launch("images_to_patches", patches, images));
        }

        // One matmul per group. The patches stand in for the images.
        let mut matrices = [
            (patches, width, depth),
            (tensors[WEIGHT], depth, filters * depth),
            (tensors[OUTPUT], conv.filters, filters),
        ]
        .map(|(values, row_step, batch_step)| Matrices {
            values,
            is_transposed: false,
            row_step,
            batch_step,
        });
        let sizes = match pass {
            Pass::Forward => [groups, windows, depth, filters],
            Pass::InputGradient => [groups, windows, filters, depth],
            Pass::WeightGradient => [groups, filters, windows, depth],
        };
        matrices[WEIGHT].is_transposed = pass == Pass::Forward;
        matrices[OUTPUT].is_transposed = pass == Pass::WeightGradient;
        let [made, left, right] = pass.roles().map(|role| matrices[role]);
        self.gemm(Gemm::new(sizes, [left, right, made], self.target.precision))?;
        if pass == Pass::InputGradient {
            self.launch(launch("patches_to_images", images, patches));
        }
        Ok(())
    }
}
