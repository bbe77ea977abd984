//! Packs documents into samples.

use std::collections::BTreeSet;

use trainer_sdk::host;

/// Each document goes into the fullest sample that has room for it. None is split.
pub fn pack(lengths: &[usize], room: usize) -> Vec<Vec<u64>> {
    let (mut packs, mut by_room) = (Vec::<Vec<u64>>::new(), BTreeSet::new());
    for (nth, &length) in (0..).zip(lengths) {
        let fullest = by_room.range((length, 0)..).next().copied();
        let (left, pack) = fullest.unwrap_or_else(|| {
            host::progress();
            packs.push(Vec::new());
            (room, packs.len() - 1)
        });
        by_room.remove(&(left, pack));
        by_room.insert((left - length, pack));
        packs[pack].push(nth);
    }
    packs
}
