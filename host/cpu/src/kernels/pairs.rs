//! Matmuls and convolutions for instructions that multiply two neighbours in depth at once. A
//! pair is as wide as a float, so the float32 kernels move them, on a problem of half the depth.

use trainer_graph::{Convolution, Instruction, Kernel, Lines, Matmul};

use super::conv::is_one_matmul;
use super::is_narrow;
use crate::dispatcher::{Bf16Instructions, Dispatcher, task_len};

/// The kernel on pairs, and the lines along which each of its two factors is paired.
pub(super) fn halved(
    dispatcher: &Dispatcher,
    Instruction { kernel, inputs, .. }: &Instruction,
) -> Option<(Kernel, [Lines; 2])> {
    let instructions = dispatcher.bf16.filter(|_| inputs.iter().take(2).all(is_narrow))?;
    let lines = |outer, length, inner| Lines { outer, length, inner };
    let conv = match *kernel {
        Kernel::Matmul(it @ Matmul { batch, rows, depth, columns, transposed, .. }) => {
            let factor = |other, is_depth_last| match is_depth_last {
                true => lines(batch * other, depth, 1),
                false => lines(batch, depth, other),
            };
            let factors = [factor(rows, !transposed[0]), factor(columns, transposed[1])];
            return Some((Kernel::Matmul(Matmul { depth: depth.div_ceil(2), ..it }), factors));
        }
        Kernel::Conv(conv) | Kernel::ConvInputGradient(conv) | Kernel::ConvWeightGradient(conv) => {
            conv
        }
        _ => return None,
    };
    let (Convolution { windows, filters, .. }, mut half) = (conv, conv);
    let (batch, channels) = (windows.batch, windows.channels);
    let [pixels, outputs, taps] = [windows.image, windows.output, windows.size].map(|[a, b]| a * b);
    let (kernel, factors) = match kernel {
        Kernel::Conv(_) => {
            half.windows.channels = channels.div_ceil(2);
            (
                Kernel::Conv(half),
                [lines(batch * pixels, channels, 1), lines(filters, channels, taps)],
            )
        }
        Kernel::ConvInputGradient(_) => {
            half.filters = filters.div_ceil(2);
            let factors = [lines(batch * outputs, filters, 1), lines(1, filters, channels * taps)];
            (Kernel::ConvInputGradient(half), factors)
        }
        _ => {
            half.windows.batch = batch.div_ceil(2);
            let factors = [lines(1, batch, outputs * filters), lines(1, batch, pixels * channels)];
            (Kernel::ConvWeightGradient(half), factors)
        }
    };
    // Winograd's tiles take no pairs, and save less than those do, unless half of each pair is zero.
    let is_half_zero = batch == 1 && matches!(kernel, Kernel::ConvWeightGradient(_));
    let outruns_winograd = instructions == Bf16Instructions::Amx || !is_half_zero;
    (is_one_matmul(&conv) || conv.groups == 1 && outruns_winograd).then_some((kernel, factors))
}

pub(super) fn count(lines: Lines) -> usize {
    lines.count() * lines.length.div_ceil(2)
}

/// Whether a factor lies in pairs as it is.
pub(super) fn is_paired(lines: Lines) -> bool {
    lines.inner == 1 && lines.length.is_multiple_of(2)
}

/// An odd one out is paired with zero.
pub(super) fn pair(dispatcher: &Dispatcher, lines: Lines, from: &[u16], to: &mut [[u16; 2]]) {
    let (Lines { length, inner, .. }, half) = (lines, lines.length.div_ceil(2));
    dispatcher.vector_chunks(
        to,
        task_len(inner, inner),
        #[inline(always)]
        |start, chunk| {
            for (pairs, nth) in chunk.chunks_exact_mut(inner).zip(start / inner..) {
                let place = nth % half * 2;
                let (first, rest) = from[(nth / half * length + place) * inner..].split_at(inner);
                if place + 1 < length {
                    pairs
                        .iter_mut()
                        .zip(first.iter().zip(rest))
                        .for_each(|(to, (&a, &b))| *to = [a, b]);
                } else {
                    pairs.iter_mut().zip(first).for_each(|(to, &a)| *to = [a, 0]);
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use trainer_core::{Key, Random};
    use trainer_graph::{Buffer, ElementType, Place, Windows};

    use super::*;
    use crate::bf16::{narrow, to_bf16, widen};
    use crate::kernels::{Workspace, run_all};
    use crate::memory::Memory;
    use crate::testing::{assert_close, numbers};

    /// Each with the lengths of its two factors and its result.
    fn kernels(random: &mut Random) -> [(Kernel, [usize; 3]); 4] {
        let [batch, rows, depth, columns, channels, filters] =
            [3, 100, 600, 100, 40, 40].map(|most| 1 + random.below(most) as usize);
        let transposed = [random.chance(0.5), random.chance(0.5)];
        let product = Matmul { batch, rows, depth, columns, transposed, accumulates: false };
        let matrices = [rows * depth, depth * columns, rows * columns].map(|it| batch * it);
        // Widened, the second is done in Winograd's tiles.
        let ([image, output, size, stride], [batch, channels, filters]) = match random.chance(0.7) {
            true => ([[9, 6], [5, 7], [3, 2], [2, 1]], [batch, channels, filters]),
            false => ([[16, 12], [16, 12], [3, 3], [1, 1]], [batch + 1, 32, 48]),
        };
        let windows = Windows { batch, channels, image, output, size, stride, padding: [1, 1] };
        let conv = Convolution {
            windows,
            filters,
            dilation: [1; 2],
            groups: 1,
            channels_last_weight: false,
        };
        let [x, weight, y] =
            [(image, batch * channels), (size, filters * channels), (output, batch * filters)]
                .map(|([height, width], each)| height * width * each);
        [
            (Kernel::Matmul(product), matrices),
            (Kernel::Conv(conv), [x, weight, y]),
            (Kernel::ConvInputGradient(conv), [y, weight, x]),
            (Kernel::ConvWeightGradient(conv), [y, x, weight]),
        ]
    }

    fn run(
        dispatcher: &Dispatcher,
        (kernel, counts): &(Kernel, [usize; 3]),
        (key, result): (Key, ElementType),
    ) -> Vec<f32> {
        const ROOM: usize = 1 << 22;
        let types = [ElementType::BFloat16, ElementType::BFloat16, result];
        let [left, right, result] = [0, 1, 2].map(|nth| Buffer {
            place: Place::Arena(nth * ROOM),
            element: types[nth],
            count: counts[nth],
        });
        let mut memory = Memory { arena: &mut vec![0.0; ROOM], ..Memory::default() };
        for (factor, nth) in [left, right].iter().zip(0..) {
            let values = numbers(&mut key.at(nth).stream(), factor.count);
            memory
                .write(factor)
                .iter_mut()
                .zip(values)
                .for_each(|(to, it): (&mut u16, _)| *to = narrow(it));
        }
        let (task, mut workspace) = (
            Instruction::new(kernel.clone(), &[left, right], &[result]),
            Workspace::new(dispatcher).unwrap(),
        );
        assert_eq!(halved(dispatcher, &task).is_some(), dispatcher.bf16.is_some());
        run_all(dispatcher, &mut workspace, &mut memory, &[task], key).unwrap();
        match is_narrow(&result) {
            true => memory.read(&result).iter().copied().map(widen).collect(),
            false => memory.read(&result).to_vec(),
        }
    }

    /// With the real instructions where the CPU has them. AVX-512's are emulated elsewhere.
    #[test]
    fn pairs_give_what_widened_factors_do_and_a_narrow_result_is_rounded_once() {
        let mut random = Key(4).stream();
        // Its tasks have several bands of rows. An emulator would take minutes over it.
        let tall = |depth| {
            let [rows, columns] = [600, 700];
            let product = Matmul {
                batch: 1,
                rows,
                depth,
                columns,
                transposed: [false, true],
                accumulates: false,
            };
            (Kernel::Matmul(product), [rows * depth, depth * columns, rows * columns])
        };
        let cases = (0..12)
            .flat_map(|_| kernels(&mut random))
            .chain(cfg!(target_arch = "x86_64").then(|| tall(790)));
        for (case, key) in cases.zip((0..).map(Key)) {
            let on = |threads, bf16, result| {
                let dispatcher = Dispatcher::new(threads, &trainer_base::watch::PROGRESS).unwrap();
                run(&Dispatcher { bf16, ..dispatcher }, &case, (key, result))
            };
            let widened = on(2, None, ElementType::Float32);
            let amx = Bf16Instructions::detect().filter(|&it| it == Bf16Instructions::Amx);
            for bf16 in [None, Some(Bf16Instructions::Avx512)].into_iter().chain(amx.map(Some)) {
                let sums = on(3, bf16, ElementType::Float32);
                assert_close(&sums, &widened, &case);
                assert!(sums == on(2, bf16, ElementType::Float32), "{bf16:?}: {case:?}");
                let rounded = sums.into_iter().map(to_bf16);
                assert!(rounded.eq(on(1, bf16, ElementType::BFloat16)), "{bf16:?}: {case:?}");
            }
        }
    }
}
