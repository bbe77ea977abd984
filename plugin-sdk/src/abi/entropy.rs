//! Randomness for crates that ask the system for it. It follows from the key of the sample or call
//! in hand, whatever the instance was asked before.

use crate::Key;

#[cfg(not(feature = "getrandom"))]
#[inline(always)]
pub fn follow(key: Key) -> Key {
    key
}

#[cfg(feature = "getrandom")]
pub fn follow(key: Key) -> Key {
    // `rand::rng()` keeps a generator, and its first use draws a seed. So that comes first.
    #[cfg(feature = "rand-0-9")]
    let mut rand_0_9 = rand_0_9::rng();
    #[cfg(feature = "rand-0-10")]
    let mut rand_0_10 = rand_0_10::rng();
    // Not the key's own stream, which the plugin may be drawing on too.
    backend::STREAM.set(key.at(u64::MAX).stream());
    #[cfg(feature = "rand-0-9")]
    rand_0_9.reseed().expect("the backend cannot fail");
    #[cfg(feature = "rand-0-10")]
    rand_0_10.reseed().expect("the backend cannot fail");
    key
}

#[cfg(feature = "getrandom")]
mod backend {
    use std::cell::RefCell;

    use crate::{Key, Random};

    thread_local! {
        pub static STREAM: RefCell<Random> = RefCell::new(Key(0).stream());
    }

    fn fill(bytes: &mut [u8]) {
        STREAM.with_borrow_mut(|stream| {
            for chunk in bytes.chunks_mut(8) {
                chunk.copy_from_slice(&stream.bits().to_le_bytes()[..chunk.len()]);
            }
        });
    }

    /// Version 0.4 calls it too.
    #[unsafe(no_mangle)]
    unsafe extern "Rust" fn __getrandom_v03_custom(
        into: *mut u8,
        length: usize,
    ) -> Result<(), getrandom::Error> {
        // SAFETY: getrandom passes a buffer of that length, which is initialised before it is read.
        fill(unsafe {
            into.write_bytes(0, length);
            std::slice::from_raw_parts_mut(into, length)
        });
        Ok(())
    }

    #[cfg(feature = "getrandom-0-2")]
    fn fill_0_2(bytes: &mut [u8]) -> Result<(), getrandom_0_2::Error> {
        fill(bytes);
        Ok(())
    }

    #[cfg(feature = "getrandom-0-2")]
    getrandom_0_2::register_custom_getrandom!(fill_0_2);
}
