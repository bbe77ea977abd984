//! A transform that is written as for any other program: with `rand`, recursion and large arrays.

use std::hint::black_box;

use rand::Rng;
use trainer_sdk::prelude::*;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Ordinary {
    depth: u64,
    has_large_array: bool,
}

fn recurse(depth: u64) -> u64 {
    let deeper: fn(u64) -> u64 = black_box(recurse);
    if depth == 0 { 0 } else { deeper(depth - 1) ^ depth }
}

#[inline(never)]
fn fill_large_array() {
    black_box(&mut [1u8; 2 << 20]);
}

impl Transform for Ordinary {
    type Config = Self;

    fn open(config: Self, _data: &mut Description) -> Result<Self> {
        Ok(config)
    }

    fn map_sample(&self, sample: &mut Sample, _key: Key) -> Result<()> {
        black_box(recurse(self.depth));
        self.has_large_array.then(fill_large_array);
        for value in sample.tensor_mut("input")?.make_float() {
            *value += rand::rng().random_range(-0.1..0.1);
        }
        Ok(())
    }
}

transform!(Ordinary);

#[test]
fn the_other_crates_of_the_sdk_are_there() {
    use trainer_vision as _;
    assert!(trainer_data::folders::is_litter(".DS_Store"));
}
