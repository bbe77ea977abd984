//! Randomness that follows from the key of the current call or sample, not from earlier calls.

use trainer_base::{Fault, FaultKind};
use trainer_core::{Key, Random};
use wasmtime::Result;

use super::Interface;
use crate::imports::Context;

pub(crate) struct Entropy {
    /// What every key of the instance derives from.
    pub base: Key,
    /// What distinguishes the call: a number for each sample, or one for all of it.
    rng_keys: Vec<u64>,
    stream: Random,
}

impl Default for Entropy {
    fn default() -> Self {
        Self { base: Key::default(), rng_keys: Vec::new(), stream: Key::default().stream() }
    }
}

impl Entropy {
    pub fn begin_call(&mut self, rng_keys: &[u64]) {
        rng_keys.clone_into(&mut self.rng_keys);
        self.begin_sample(0);
    }

    pub fn begin_sample(&mut self, place: usize) {
        // Not the stream of the key itself, which the guest may be drawing on too.
        let own = self.base.at(u64::MAX);
        self.stream = self.rng_keys.get(place).map_or(own, |&key| own.at(key)).stream();
    }
}

pub(super) fn all(it: &mut Interface) -> Result<()> {
    for name in ["get-random-bytes", "get-insecure-random-bytes"] {
        it.define(name, |it, (length,)| bytes(it, length))?;
    }
    for name in ["get-random-u64", "get-insecure-random-u64"] {
        it.define(name, |it, ()| Ok(it.wasi.entropy.stream.bits()))?;
    }
    // It seeds hash tables, whose order must not depend on the call that first made one.
    it.define("insecure-seed", |_, ()| Ok((Key(0).bits(0), Key(0).bits(1))))
}

fn bytes(context: &mut Context, length: u64) -> Result<Vec<u8>> {
    let length = context.fitting(length).map_err(|why| {
        Fault::new(FaultKind::PluginMemory, format_args!("asked for random bytes, but {why}"))
    })?;
    let stream = &mut context.wasi.entropy.stream;
    Ok(std::iter::repeat_with(|| stream.bits().to_le_bytes()).flatten().take(length).collect())
}
