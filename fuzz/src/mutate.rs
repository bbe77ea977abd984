//! libFuzzer's mutations, and the extreme numbers that it seldom spells.

use trainer_core::{Key, Random};

pub const EDGES: [u64; 12] = [
    0,
    1,
    4096,
    i32::MAX as u64,
    u32::MAX as u64,
    1 << 32,
    1 << 40,
    1 << 61,
    i64::MAX as u64,
    1 << 63,
    u64::MAX - 1,
    u64::MAX,
];

pub fn pick<T: Copy>(random: &mut Random, among: &[T]) -> T {
    among[random.below(among.len() as u64) as usize]
}

/// Gives the new length, if there is room.
pub fn replace(room: &mut [u8], new: &[u8]) -> Option<usize> {
    room.get_mut(..new.len()).map(|start| start.copy_from_slice(new)).map(|()| new.len())
}

/// Now and then it puts an extreme in place of a number in JSON, postcard or a pickle.
pub fn with_edges(bytes: &mut [u8], length: usize, most: usize, seed: u32) -> usize {
    let mut random = Key(seed.into()).stream();
    if length < 2 || random.chance(0.8) {
        return libfuzzer_sys::fuzzer_mutate(bytes, length, most);
    }
    let (mut old, edge) = (bytes[..length].to_vec(), pick(&mut random, &EDGES));
    let from = 1 + random.below(length as u64 - 1) as usize;
    let find =
        |is_wanted: fn(&u8) -> bool| old[from..].iter().position(is_wanted).map(|it| from + it);
    let (place, new) = match (random.below(3), find(u8::is_ascii_digit), find(|&it| it == b'K')) {
        (0, Some(at), _) => {
            let digits = old[at..].iter().take_while(|it| it.is_ascii_digit()).count();
            (at..at + digits, edge.to_string().into_bytes())
        }
        (1, _, Some(at)) => {
            (at..length.min(at + 2), [&[0x8a, 8], &edge.to_le_bytes()[..]].concat())
        }
        _ => (from..from + 1, postcard::to_stdvec(&edge).unwrap()),
    };
    old.splice(place, new);
    replace(&mut bytes[..most], &old).unwrap_or(length.min(most))
}
