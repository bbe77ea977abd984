//! Convolutions: through cuDNN if it has a deterministic way, and else as matmuls of patches.

use trainer_core::{DType, MAX_ELEMENTS, Result, ensure};
use trainer_graph::{Axis, Convolution, Precision, View, Windows};

use super::{Compiler, launch};
use crate::api::int;
use crate::blas::Matrices;
use crate::conv_pass::{Extents, IMAGES, OUTPUT, Pass, WEIGHT};
use crate::cudnn::{Algorithm, ConvolutionCall};
use crate::modules::Family;
use crate::operation::Call;
use crate::slice::Slice;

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
        pass: Pass,
        conv: Convolution,
        to: Slice,
        from: &[Slice],
    ) -> Result<()> {
        let mut tensors = [to; 3];
        pass.roles()[1..].iter().zip(from).for_each(|(&role, &at)| tensors[role] = at);
        match (self.target.choose)(pass, &conv)? {
            Some(algorithm) => self.through_cudnn(algorithm, pass, &conv, tensors)?,
            None => self.through_patches(pass, &conv, tensors)?,
        }
        let rows = Extents::new(&conv).windows;
        from.get(2).map_or(Ok(()), |&bias| self.add_bias(to, bias, rows, conv.filters))
    }

    /// cuDNN wants the weight channels-last as well, and all three tensors of one type.
    fn through_cudnn(
        &mut self,
        algorithm: Algorithm,
        pass: Pass,
        conv: &Convolution,
        ours: [Slice; 3],
    ) -> Result<()> {
        let (Extents { taps, counts, .. }, [made, inputs @ ..]) =
            (Extents::new(conv), pass.roles());
        let depth = conv.windows.channels / conv.groups;
        // Reads a weight as [filter, outer, inner] that lies as [filter, inner, outer].
        let view = |role, [outer, inner]: [usize; 2]| match role {
            WEIGHT => View::new(
                0,
                [
                    Axis::new(conv.filters, outer * inner),
                    Axis::new(outer, 1),
                    Axis::new(inner, outer),
                ],
            ),
            _ => View::whole(counts[role]),
        };
        let is_narrow = self.target.precision == Precision::Bf16;
        // What lies in the state or the gradient buffer may not be aligned.
        let is_usable = |role: usize| !is_narrow && role != WEIGHT && ours[role].is_aligned_to(64);
        let mut theirs = ours;
        for role in [IMAGES, WEIGHT, OUTPUT].into_iter().filter(|&role| !is_usable(role)) {
            theirs[role] = self.scratch(
                counts[role] * if is_narrow { size_of::<u16>() } else { size_of::<f32>() },
            );
        }

        for role in inputs.into_iter().filter(|&role| !is_usable(role)) {
            let view = view(role, [taps, depth]);
            match is_narrow {
                true => self.along("read_view_to_bf16", theirs[role], ours[role], &view)?,
                false => self.read_view(theirs[role], ours[role], &view, DType::Float32)?,
            }
        }
        let workspace = self.scratch(algorithm.workspace);
        let (conv, precision) = (*conv, self.target.precision);
        let call = ConvolutionCall { pass, conv, precision, algorithm, tensors: theirs, workspace };
        self.push(Call::Convolution(call))?;
        let view = view(made, [depth, taps]);
        match is_narrow {
            _ if is_usable(made) => Ok(()),
            true => self.along("read_view_from_bf16", ours[made], theirs[made], &view),
            false => self.read_view(ours[made], theirs[made], &view, DType::Float32),
        }
    }

    fn through_patches(
        &mut self,
        pass: Pass,
        conv: &Convolution,
        tensors: [Slice; 3],
    ) -> Result<()> {
        let (Extents { windows, taps, counts }, groups) = (Extents::new(conv), conv.groups);
        let (width, filters) = (conv.windows.channels * taps, conv.filters / groups);
        let (depth, count) = (width / groups, windows.saturating_mul(width));
        ensure!(
            count <= MAX_ELEMENTS,
            "without cuDNN it has more than {MAX_ELEMENTS} elements; lower train.micro_batch"
        );
        let (patches, geometry) = (
            self.scratch(count * size_of::<f32>()),
            windows_argument(&conv.windows, conv.dilation)?,
        );
        if pass != Pass::InputGradient {
            let launch =
                launch(Family::Windows, "images_to_patches", count, patches, &[tensors[IMAGES]]);
            self.push(Call::Launch(launch.value(geometry)))?;
        }

        // One matmul per group. The patches stand in for the images.
        let mut matrices = [
            (patches, width, depth),
            (tensors[WEIGHT], depth, filters * depth),
            (tensors[OUTPUT], conv.filters, filters),
        ]
        .map(|(at, row_step, batch_step)| Matrices {
            at,
            is_transposed: false,
            row_step,
            batch_step,
        });
        let [made, left, right] = pass.roles();
        for role in [left, right] {
            matrices[role].at = self.factor(matrices[role].at)?;
        }
        let sizes = match pass {
            Pass::Forward => [groups, windows, depth, filters],
            Pass::InputGradient => [groups, windows, filters, depth],
            Pass::WeightGradient => [groups, filters, windows, depth],
        };
        matrices[WEIGHT].is_transposed = pass == Pass::Forward;
        matrices[OUTPUT].is_transposed = pass == Pass::WeightGradient;
        self.gemm(sizes, [matrices[left], matrices[right], matrices[made]])?;

        if pass == Pass::InputGradient {
            let launch = launch(
                Family::Windows,
                "patches_to_images",
                counts[IMAGES],
                tensors[IMAGES],
                &[patches],
            );
            self.push(Call::Launch(launch.value(geometry)))?;
        }
        Ok(())
    }
}
