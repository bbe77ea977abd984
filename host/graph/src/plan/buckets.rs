//! A sharded run's backward pass, which has no gradient buffer. It makes the gradient a bucket at a
//! time in the arena, and pauses after each so that it can be sent to its owners.

use std::collections::HashMap;
use std::ops::Range;

use super::arena::Arena;
use super::fusion::Task;
use super::record::Recording;
use crate::layout::ALIGNED_FLOATS;
use crate::tape::{Phase, Value};
use crate::{Buffer, Instruction, Kernel, Place};

const FLOAT: usize = size_of::<f32>();

/// One of the layout's [`buckets`](crate::Layout::buckets).
#[derive(Clone, Debug)]
pub struct Bucket {
    /// Of the backward part.
    pub instructions: Range<usize>,
    /// Where it lies after those, until the next run.
    pub buffer: Buffer,
}

fn bucket_of(buckets: &[Range<usize>], place: Place) -> Option<usize> {
    let Place::GradBuffer(offset) = place else { return None };
    buckets.iter().position(|bucket| bucket.contains(&offset))
}

/// Finishes each bucket as soon as it lacks only elementwise work. Copies of gradients, and the zeros of
/// an unused parameter, are recorded last, and would hold up every bucket behind theirs.
pub(super) fn finish_early(
    recording: &Recording,
    mut tasks: Vec<Task>,
    buckets: &[Range<usize>],
) -> Vec<Task> {
    let backward = tasks.split_off(tasks.partition_point(|task| task.phase != Phase::Backward));
    let launches = Vec::from_iter(backward.chunk_by(|_, next| next.is_epilogue));
    let mut makers = HashMap::<Value, usize>::new();
    // By launch: those that it reads from, and the last that it needs which is not elementwise.
    let (mut sources, mut needs) = (Vec::<Vec<usize>>::new(), Vec::new());
    for (at, launch) in launches.iter().enumerate() {
        let inputs = launch.iter().flat_map(|task| &task.inputs);
        let from = sources.push_mut(inputs.filter_map(|it| makers.get(it).copied()).collect());
        needs.push(match launch[0].kernel {
            Kernel::Chain(_) => from.iter().map(|&it| needs[it]).max().unwrap_or(0),
            _ => at,
        });
        makers.extend(launch.iter().flat_map(|task| &task.outputs).map(|&it| (it, at)));
    }
    let stores = recording.stores.iter();
    let stores =
        stores.filter_map(|(value, place)| bucket_of(buckets, *place).zip(makers.get(value)));
    let mut stores = Vec::from_iter(stores);
    stores.sort_unstable();
    let (mut turns, mut due) = (Vec::from_iter((0..launches.len()).map(|at| (at, 0))), 0);
    for bucket in stores.chunk_by(|one, next| one.0 == next.0) {
        due = bucket.iter().map(|&(_, &at)| needs[at]).fold(due, usize::max);
        bucket.iter().for_each(|&(nth, &at)| turns[at] = turns[at].min((due, nth)));
    }
    for (at, sources) in sources.iter().enumerate().rev() {
        sources.iter().for_each(|&source| turns[source] = turns[source].min(turns[at]));
    }
    let mut launches = Vec::from_iter(turns.into_iter().zip(launches));
    launches.sort_by_key(|(turn, _)| *turn);
    tasks.extend(launches.into_iter().flat_map(|(_, launch)| launch).cloned());
    tasks
}

/// Cuts a backward part so that, once the `n`th piece has run, nothing touches the `n`th bucket again.
/// Reading counts too, since an all-reduce adds into a bucket where it lies.
pub fn cut_at_buckets(backward: &[Instruction], buckets: &[Range<usize>]) -> Vec<Range<usize>> {
    let mut start = 0;
    let pieces = buckets.iter().enumerate().map(|(nth, bucket)| {
        let end = backward.iter().rposition(|it| touches(it, bucket)).map_or(0, |last| last + 1);
        let end = end + usize::from(backward.get(end).is_some_and(|next| next.is_epilogue));
        let end = if nth + 1 == buckets.len() { backward.len() } else { end.max(start) };
        std::mem::replace(&mut start, end)..end
    });
    pieces.collect()
}

fn touches(instruction: &Instruction, bucket: &Range<usize>) -> bool {
    instruction.buffers().any(|buffer| {
        matches!(buffer.place, Place::GradBuffer(at) if at < bucket.end && bucket.start < at + buffer.count)
    })
}

/// Gives each bucket a place past `arena_bytes` for as long as it is being made, and adds that room.
pub(super) fn move_to_arena(
    backward: &mut [Instruction],
    buckets: &[Range<usize>],
    arena_bytes: &mut usize,
) -> Vec<Bucket> {
    let (mut window, mut starts) = (Arena::default(), vec![None; buckets.len()]);
    let margin = |nth: usize| buckets[nth].start % ALIGNED_FLOATS;
    let bytes = |nth: usize| (margin(nth) + buckets[nth].len()) * FLOAT;
    let mut placed = Vec::new();
    for (nth, instructions) in cut_at_buckets(backward, buckets).into_iter().enumerate() {
        let piece = &mut backward[instructions.clone()];
        let buffers = piece.iter().flat_map(Instruction::buffers).filter(|it| it.count > 0);
        // The tail is there from the start, for the totals of a loss in sandbox form.
        let needed = [buckets.len() - 1, nth].into_iter();
        for other in needed.chain(buffers.filter_map(|it| bucket_of(buckets, it.place))) {
            starts[other].get_or_insert_with(|| window.take(bytes(other)));
        }
        let moved = |buffer: Buffer| {
            let Place::GradBuffer(offset) = buffer.place else { return buffer };
            let start = bucket_of(buckets, buffer.place).and_then(|of| {
                Some(starts[of]? + (margin(of) + offset - buckets[of].start) * FLOAT)
            });
            // Only an empty buffer has none.
            Buffer { place: Place::Arena(*arena_bytes + start.unwrap_or(0)), ..buffer }
        };
        piece.iter_mut().for_each(|instruction| *instruction = instruction.moved(moved));
        let buffer =
            moved(Buffer::floats(Place::GradBuffer(buckets[nth].start), buckets[nth].len()));
        placed.push(Bucket { instructions, buffer });
        window.give_back(starts[nth].expect("it was placed above"), bytes(nth));
    }
    *arena_bytes += window.size();
    placed
}
