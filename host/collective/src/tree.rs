//! The order of the sum.
//!
//! Leaves `2i` and `2i + 1` are added, then pairs of those sums, and so on; an odd one out moves up
//! unchanged. That depends on the number of leaves alone. Going through leaves from left to right,
//! the sums not yet paired form a stack, like the digits of a binary counter.

use std::ops::Range;

/// The sum of leaves `first..first + size`, where `size` is a power of two that divides `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subtree {
    pub first: usize,
    size: usize,
}

impl Subtree {
    pub fn leaf(index: usize) -> Self {
        Self { first: index, size: 1 }
    }

    pub fn size(self) -> usize {
        self.size
    }
}

/// The largest whole subtrees that make up a range of leaves: the stack that its holder ends with.
pub fn subtrees(mut leaves: Range<usize>) -> impl Iterator<Item = Subtree> {
    std::iter::from_fn(move || {
        let size = 1 << leaves.len().checked_ilog2()?.min(leaves.start.trailing_zeros());
        let subtree = Subtree { first: leaves.start, size };
        leaves.start += size;
        Some(subtree)
    })
}

/// The most sums on a stack, for any range of that many leaves or fewer.
pub(crate) fn deepest_stack(leaves: usize) -> usize {
    2 * leaves.max(1).ilog2() as usize + 2
}

/// Sums that wait for their right-hand neighbour, each with the place `P` where it is kept.
pub struct Stack<P>(Vec<(Subtree, P)>);

impl<P> Default for Stack<P> {
    fn default() -> Self {
        Self(Vec::with_capacity(deepest_stack(usize::MAX)))
    }
}

impl<P: Copy> Stack<P> {
    pub fn depth(&self) -> usize {
        self.0.len()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Where each sum is, from the first leaf's on.
    pub fn places(&self) -> impl Iterator<Item = P> {
        self.0.iter().map(|(_, place)| *place)
    }

    pub fn push(&mut self, subtree: Subtree, place: P) {
        self.0.push((subtree, place));
    }

    /// If the top two are siblings, joins them: the caller adds the second place into the first.
    pub fn join_siblings(&mut self) -> Option<(P, P)> {
        let [.., (left, _), (right, _)] = self.0[..] else { return None };
        let are_siblings = left.size == right.size && left.first % (2 * left.size) == 0;
        if are_siblings { self.join_top() } else { None }
    }

    /// Joins the top two whatever their sizes, which is right once the last leaf is in.
    pub fn join_top(&mut self) -> Option<(P, P)> {
        let [.., (left, into), (right, from)] = &mut self.0[..] else { return None };
        left.size += right.size;
        let places = (*into, *from);
        self.0.pop();
        Some(places)
    }
}

/// The additions, as (into, from), that join what can be joined once rank `r` holds the subtrees of
/// `edges[r]..edges[r + 1]`. `place(rank, nth)` says where each is. The stack is left with the
/// subtrees of the whole range.
pub fn sibling_joins<P: Copy>(
    edges: &[usize],
    place: impl Fn(usize, usize) -> P,
    joins: &mut Vec<(P, P)>,
    stack: &mut Stack<P>,
) {
    stack.clear();
    joins.clear();
    for (rank, pair) in edges.windows(2).enumerate() {
        for (nth, subtree) in subtrees(pair[0]..pair[1]).enumerate() {
            stack.push(subtree, place(rank, nth));
            joins.extend(std::iter::from_fn(|| stack.join_siblings()));
        }
    }
}

/// As [`sibling_joins`], for ranks that hold every leaf. The sum ends in the first place of all.
pub fn finishing_joins<P: Copy>(
    edges: &[usize],
    place: impl Fn(usize, usize) -> P,
    joins: &mut Vec<(P, P)>,
    stack: &mut Stack<P>,
) {
    sibling_joins(edges, place, joins, stack);
    joins.extend(std::iter::from_fn(|| stack.join_top()));
    stack.clear();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_range_ends_as_its_subtrees_within_the_stated_depth() {
        for (start, end) in (0..70).flat_map(|start| (start..70).map(move |end| (start, end))) {
            let mut stack = Stack::default();
            for leaf in start..end {
                stack.push(Subtree::leaf(leaf), ());
                assert!(stack.depth() <= deepest_stack(end - start));
                while stack.join_siblings().is_some() {}
            }
            assert!(stack.0.iter().map(|(subtree, ())| *subtree).eq(subtrees(start..end)));
        }
    }
}
