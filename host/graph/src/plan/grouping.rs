//! Gathers elementwise entries and reductions into groups, each of which becomes one chain.
//!
//! A group runs where its last member stood. It takes in no more members once anything outside it
//! has read one of its values, so that move is always safe.

use std::collections::HashMap;

use crate::tape::{Entry, Program, Value, Work};
use crate::{Chain, Lines};

/// The rest of a chain is room for what is recomputed.
const MOST_OPERANDS: usize = Chain::MOST_OPERANDS / 2;
/// A group that waits for later members keeps what it reads alive, which must not be much.
const MOST_WAITING_LOADS: usize = 2;

#[derive(Default)]
struct Group {
    members: Vec<usize>,
    is_closed: bool,
    lines: Option<Lines>,
    /// At most this many loads and links.
    operands: usize,
    /// The values that it reads in full.
    loads: Vec<Value>,
    /// How many kernels had run when its last member joined.
    kernels: usize,
}

struct Grouping<'a> {
    program: &'a Program,
    /// By the place of their last member in the order.
    groups: Vec<Group>,
    /// By entry.
    homes: HashMap<usize, usize>,
    /// The latest entry to read each value in full.
    readers: HashMap<Value, usize>,
    kernels: usize,
}

/// The entries of each group, in the order in which they run. A kernel is a group of its own.
pub(super) fn groups(program: &Program, order: &[usize], fuses: bool) -> Vec<Vec<usize>> {
    let (groups, homes, readers) = Default::default();
    let mut all = Grouping { program, groups, homes, readers, kernels: 0 };
    for &at in order {
        all.add(at, fuses);
    }
    all.groups.into_iter().map(|it| it.members).filter(|it| !it.is_empty()).collect()
}

impl Grouping<'_> {
    fn home_of(&self, value: Value) -> Option<usize> {
        self.homes.get(&self.program[value].entry).copied()
    }

    fn add(&mut self, at: usize, fuses: bool) {
        let (program, entry) = (self.program, &self.program.entries[at]);
        let is_kernel = matches!(entry.work, Work::Kernel(_));
        self.kernels += usize::from(is_kernel);
        let (mut whole, mut makers) = (Vec::new(), Vec::new());
        for (value, view) in &entry.inputs {
            let is_whole = !is_kernel && view.is_whole(program[*value].count);
            whole.extend(is_whole.then_some(*value));
            match self.home_of(*value) {
                Some(home) if is_whole && matches!(program.maker(*value).work, Work::Map(_)) => {
                    makers.push(home)
                }
                Some(home) => self.groups[home].is_closed = true,
                None => {}
            }
        }
        let mut group = Group {
            members: vec![at],
            is_closed: is_kernel || !fuses,
            lines: if let Work::Fold(_, lines) = entry.work { Some(lines) } else { None },
            operands: entry.inputs.len() + 2,
            loads: Vec::new(),
            kernels: self.kernels,
        };
        for home in makers {
            if !self.absorb(&mut group, home, entry) {
                self.groups[home].is_closed = true;
            }
        }
        // Sums of the same values share a pass over them.
        for value in &whole {
            let sibling =
                self.readers.insert(*value, at).and_then(|reader| self.homes.get(&reader).copied());
            if let Some(home) = sibling.filter(|&home| self.groups[home].kernels == self.kernels)
                && group.lines.is_some()
            {
                self.absorb(&mut group, home, entry);
            }
        }
        group.members.sort_unstable();
        group.loads.extend(whole);
        group.loads.retain(|value| !group.members.contains(&program[*value].entry));
        group.loads.sort_unstable();
        group.loads.dedup();
        self.homes.extend(group.members.iter().map(|&member| (member, self.groups.len())));
        self.groups.push(group);
    }

    /// Moves the group at `home` into `into`, if it may. One that has moved already counts.
    fn absorb(&mut self, into: &mut Group, home: usize, entry: &Entry) -> bool {
        let other = &mut self.groups[home];
        let Some(&member) = other.members.first() else { return true };
        let fits = !other.is_closed
            && self.program.entries[member].phase == entry.phase
            && into.operands + other.operands <= MOST_OPERANDS
            && into.lines.zip(other.lines).is_none_or(|(a, b)| a == b)
            && (other.kernels == self.kernels || other.loads.len() <= MOST_WAITING_LOADS);
        if fits {
            into.members.append(&mut other.members);
            into.loads.append(&mut other.loads);
            into.operands += other.operands;
            into.lines = into.lines.or(other.lines);
        }
        fits
    }
}
