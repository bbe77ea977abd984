//! Non-maximum suppression.

use trainer_core::Result;
use trainer_graph::Suppression;

use crate::aligned::Aligned;
use crate::dispatcher::{Disjoint, Dispatcher, vectorised};

/// So many boxes are taken between two notes of progress, since a row's cost is quadratic.
const BETWEEN_NOTES: usize = 1024;

pub(super) fn nms(
    dispatcher: &Dispatcher,
    scratch: &mut Aligned,
    Suppression { rows, boxes: count, threshold }: Suppression,
    (boxes, mask): (&[[f32; 4]], &[u8]),
    output: &mut [u8],
) -> Result<()> {
    let output = Disjoint::new(output);
    dispatcher.with_scratch(rows, (scratch, 4 * count), &|row, _, scratch| {
        let range = row * count..(row + 1) * count;
        // SAFETY: each row is one task.
        let verdicts = unsafe { output.part(range.clone()) };
        let mut kept = Kept { sides: scratch, count: 0 };
        let candidates = boxes[range.clone()].iter().zip(&mask[range]);
        for (nth, (verdict, (&corners, &is_in))) in verdicts.iter_mut().zip(candidates).enumerate()
        {
            vectorised(
                dispatcher.arch,
                #[inline(always)]
                || *verdict = u8::from(is_in != 0 && !kept.suppresses(corners, threshold.get())),
            );
            if *verdict != 0 {
                kept.push(corners);
            }
            if nth % BETWEEN_NOTES == 0 {
                dispatcher.pool.note_progress();
            }
        }
    })
}

/// The boxes kept so far, with each side in a quarter of its own, so that tests take whole vectors.
struct Kept<'a> {
    sides: &'a mut [f32],
    count: usize,
}

impl Kept<'_> {
    fn push(&mut self, corners: [f32; 4]) {
        let room = self.sides.len() / 4;
        (0..4).for_each(|side| self.sides[side * room + self.count] = corners[side]);
        self.count += 1;
    }

    #[inline(always)]
    fn suppresses(&self, [left, top, right, bottom]: [f32; 4], threshold: f32) -> bool {
        let (room, area) = (self.sides.len() / 4, (right - left) * (bottom - top));
        let [lefts, tops, rights, bottoms] =
            [0, 1, 2, 3].map(|side| &self.sides[side * room..][..self.count]);
        let mut is_suppressed = false;
        for at in 0..self.count {
            let across = (rights[at].min(right) - lefts[at].max(left)).max(0.0);
            let down = (bottoms[at].min(bottom) - tops[at].max(top)).max(0.0);
            let other = (rights[at] - lefts[at]) * (bottoms[at] - tops[at]);
            is_suppressed |= across * down / (other + area - across * down) > threshold;
        }
        is_suppressed
    }
}
