//! Starting weights from `torch.save`.
//!
//! An input is a byte of settings, and then a whole file, or a pickle that is given a sound container.

#![no_main]

mod containers;
mod seeds;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use trainer_fuzz::{SCRATCH, mutate, weights};

use crate::containers::Container;

fuzz_target!(init: trainer_fuzz::write_seeds(seeds()), |bytes: &[u8]| {
    load(bytes);
});

fuzz_mutator!(|bytes: &mut [u8], length: usize, most: usize, seed: u32| {
    mutate::with_edges(bytes, length, most, seed)
});

fn load(bytes: &[u8]) -> bool {
    let Some((&bits, rest)) = bytes.split_first() else { return false };
    let container = Container::ALL.get(usize::from(bits >> 4) % 5);
    let path = SCRATCH.join("weights");
    trainer_fuzz::write(&path, &container.map_or(rest.to_vec(), |it| it.around(rest)));
    weights::load(&path, bits)
}

fn seeds() -> Vec<Vec<u8>> {
    let mut all = Vec::new();
    for (has_key, pickle) in seeds::pickles() {
        for (nth, container) in (0..).zip(Container::ALL) {
            all.push([&[nth << 4 | u8::from(has_key)], &pickle[..]].concat());
            all.push([vec![4 << 4 | u8::from(has_key)], container.around(&pickle)].concat());
        }
    }
    assert!(all.iter().all(|seed| load(seed)), "a seed is refused");
    all
}
