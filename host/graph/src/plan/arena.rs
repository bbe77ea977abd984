//! Hands out ranges of an arena that does not exist yet, and takes them back.

use std::collections::{BTreeMap, BTreeSet};

/// A cache line, and the widest vector.
const ALIGNMENT: usize = 64;

/// A best-fit allocator of offsets.
#[derive(Default)]
pub(super) struct Arena {
    size: usize,
    /// The size of the hole at each offset. No two holes touch.
    holes: BTreeMap<usize, usize>,
    /// The same holes, as size and offset.
    holes_by_size: BTreeSet<(usize, usize)>,
}

impl Arena {
    /// The bytes that hold everything that was ever taken.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn take(&mut self, bytes: usize) -> usize {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        if bytes == 0 {
            return 0;
        }
        if let Some(&(size, offset)) = self.holes_by_size.range((bytes, 0)..).next() {
            self.remove_hole(offset);
            if size > bytes {
                self.insert_hole(offset + bytes, size - bytes);
            }
            return offset;
        }
        let offset = self.remove_hole_ending_at(self.size);
        self.size = offset + bytes;
        offset
    }

    pub fn give_back(&mut self, offset: usize, bytes: usize) {
        if bytes > 0 {
            let end = offset + bytes.next_multiple_of(ALIGNMENT);
            let (start, end) = (self.remove_hole_ending_at(offset), end + self.remove_hole(end));
            self.insert_hole(start, end - start);
        }
    }

    fn insert_hole(&mut self, offset: usize, size: usize) {
        self.holes.insert(offset, size);
        self.holes_by_size.insert((size, offset));
    }

    /// Returns its size, which is 0 if no hole starts there.
    fn remove_hole(&mut self, offset: usize) -> usize {
        let size = self.holes.remove(&offset).unwrap_or(0);
        self.holes_by_size.remove(&(size, offset));
        size
    }

    /// Returns its start, which is `end` if no hole ends there.
    fn remove_hole_ending_at(&mut self, end: usize) -> usize {
        match self.holes.range(..end).next_back() {
            Some((&offset, &size)) if offset + size == end => end - self.remove_hole(offset),
            _ => end,
        }
    }
}

#[cfg(test)]
mod tests {
    use trainer_core::Key;

    use super::*;

    #[test]
    fn live_ranges_never_overlap_and_holes_merge_again() {
        let (mut arena, mut random) = (Arena::default(), Key(1).stream());
        let mut live: Vec<(usize, usize)> = Vec::new();
        for _ in 0..5000 {
            if live.is_empty() || random.chance(0.5) {
                let bytes = 1 + random.below(1000) as usize;
                let offset = arena.take(bytes);
                assert!(offset.is_multiple_of(ALIGNMENT) && offset + bytes <= arena.size());
                assert!(live.iter().all(|&(at, len)| at + len <= offset || offset + bytes <= at));
                live.push((offset, bytes));
            } else {
                let (offset, bytes) = live.swap_remove(random.below(live.len() as u64) as usize);
                arena.give_back(offset, bytes);
            }
        }
        live.into_iter().for_each(|(offset, bytes)| arena.give_back(offset, bytes));
        assert_eq!(arena.holes, BTreeMap::from([(0, arena.size())]));
    }
}
