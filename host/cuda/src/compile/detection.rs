//! Top-k, non-maximum suppression and RoIAlign.

use trainer_graph::{Ranking, Regions, Suppression};

use super::{Compiler, variant};
use crate::modules::Family;
use crate::operation::Launch;
use crate::slice::Typed;

/// Up to this length, a row's quadratic cost is less than that of a block's barriers.
pub const SHORT_RANKING: usize = 1024;

impl Compiler<'_> {
    pub(super) fn top_k(&mut self, ranking: Ranking, from: &[Typed], to: &[Typed]) {
        let Ranking { rows, length, count, largest } = ranking;
        let launch = match length <= SHORT_RANKING {
            true => Launch::over(Family::Selection.kernel("top_k_by_thread"), rows * length),
            false => Launch::of_blocks(Family::Selection.kernel("top_k_by_block"), rows),
        };
        self.launch(
            launch.on(to, from).value([rows, length, count, largest.into()].map(|it| it as u32)),
        );
    }

    pub(super) fn nms(&mut self, suppression: Suppression, from: &[Typed], to: &[Typed]) {
        let launch = Launch::of_blocks(Family::Selection.kernel("nms"), suppression.rows);
        self.launch(
            launch.on(to, from).count(suppression.boxes).value(suppression.threshold.get()),
        );
    }

    /// `name` is that of the kernel, or of its gradient.
    pub(super) fn roi_align(&mut self, name: &str, regions: Regions, from: &[Typed], to: Typed) {
        let Regions { batch, channels, image, boxes, size, scale, sampling_ratio, aligned } =
            regions;
        let (kernel, lanes) = variant(Family::RoiAlign, name, channels, &[to, from[0]]);
        let scale = scale.get().to_bits() as usize;
        let argument = [
            &[batch, channels][..],
            &image,
            &[boxes],
            &size,
            &[scale, sampling_ratio, aligned.into()],
        ];
        let argument = Vec::from_iter(argument.concat().into_iter().map(|it| it as u32));
        self.launch(Launch::over(kernel, to.count() / lanes).on(&[to], from).values(&argument));
    }
}
