//! Matrices whose elements lie at an offset for the row plus an offset for the column.

const LEVELS: usize = 3;

/// The offsets along one side of a matrix: nested loops, each with a count and a stride.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Walk {
    /// The innermost first. Loops that continue each other are merged.
    levels: [(usize, isize); LEVELS],
}

impl Walk {
    /// From the outermost loop to the innermost. No count may be zero.
    pub fn new<const N: usize>(given: [(usize, isize); N]) -> Self {
        const { assert!(N <= LEVELS) };
        let (mut levels, mut used) = ([(1, 1); LEVELS], 0);
        for (count, stride) in given.into_iter().rev().filter(|(count, _)| *count != 1) {
            assert!(count > 0, "a matrix is empty");
            match levels[..used].last_mut() {
                Some(inner) if stride == inner.0 as isize * inner.1 => inner.0 *= count,
                _ => (levels[used], used) = ((count, stride), used + 1),
            }
        }
        Self { levels }
    }

    pub fn len(&self) -> usize {
        self.levels.iter().map(|(count, _)| count).product()
    }

    /// The distance between neighbours, if it is the same throughout.
    pub fn stride(&self) -> Option<isize> {
        (self.levels[1].0 == 1).then_some(self.levels[0].1)
    }

    /// The distance between the first two.
    pub fn step(&self) -> isize {
        self.levels[0].1
    }

    pub fn is_contiguous(&self) -> bool {
        self.stride() == Some(1)
    }

    /// The first `len` places of `table`, filled with the offsets from number `start` on.
    pub fn offsets<'a>(&self, start: usize, len: usize, table: &'a mut [isize]) -> &'a [isize] {
        let [(count, stride), (middle_count, middle_stride), (_, outer_stride)] = self.levels;
        let (mut inner, mut middle, mut outer) = (start, 0, 0);
        if start >= count {
            let rounds = start / count;
            (inner, middle, outer) = (start % count, rounds % middle_count, rounds / middle_count);
        }
        let mut rest = &mut table[..len];
        while !rest.is_empty() {
            let (run, after) = rest.split_at_mut(rest.len().min(count - inner));
            let mut offset = inner as isize * stride
                + middle as isize * middle_stride
                + outer as isize * outer_stride;
            for place in run {
                (*place, offset) = (offset, offset + stride);
            }
            (rest, inner, middle) = (after, 0, middle + 1);
            if middle == middle_count {
                (middle, outer) = (0, outer + 1);
            }
        }
        &table[..len]
    }
}

/// Where a batch of matrices lies in a buffer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub offset: usize,
    pub batch_stride: usize,
    pub rows: Walk,
    pub columns: Walk,
}

impl Grid {
    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self }
    }

    /// The offset of a matrix's first element.
    pub fn origin(&self, nth: usize) -> usize {
        self.offset + nth * self.batch_stride
    }

    fn levels(&self, batch: usize) -> [(usize, isize); 2 * LEVELS + 1] {
        let ([a, b, c], [d, e, f]) = (self.rows.levels, self.columns.levels);
        [a, b, c, d, e, f, (batch, self.batch_stride as isize)]
    }

    /// Whether every element lies in a buffer of `len`.
    pub fn fits(&self, batch: usize, len: usize) -> bool {
        let reaches =
            self.levels(batch).map(|(count, stride)| (count as i128 - 1) * stride as i128);
        let lowest: i128 = reaches.iter().filter(|&&reach| reach < 0).sum();
        let highest: i128 = reaches.iter().filter(|&&reach| reach > 0).sum();
        self.offset as i128 + lowest >= 0 && self.offset as i128 + highest < len as i128
    }

    /// Whether each loop steps over all that the shorter ones reach, so that no two elements meet.
    pub fn is_nested(&self, batch: usize) -> bool {
        let mut levels = self.levels(batch).map(|(count, stride)| (stride.unsigned_abs(), count));
        levels.sort_unstable();
        let mut moving = levels.into_iter().filter(|(_, count)| *count > 1);
        moving
            .try_fold(0, |reach, (stride, count)| {
                (stride > reach).then(|| reach + (count - 1) * stride)
            })
            .is_some()
    }
}
