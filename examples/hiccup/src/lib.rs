//! A transform that changes no sample, but hangs or panics now and then.
//!
//! It counts the samples that one instance has seen, which no real transform should do. A fresh
//! instance starts from 0, so the host's retry succeeds if `every` is more than a micro-batch.

use std::cell::Cell;

use trainer_sdk::prelude::*;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    /// What a hiccup is: an endless loop, or a panic.
    does: Fault,
    /// The number of samples from one hiccup to the next. By default, there is none.
    every: Option<u64>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Fault {
    #[default]
    Hang,
    Panic,
}

struct Hiccup {
    config: Config,
    seen: Cell<u64>,
}

impl Transform for Hiccup {
    type Config = Config;

    fn open(config: Config, _: &mut Description) -> Result<Self> {
        Ok(Self { config, seen: Cell::new(0) })
    }

    fn map_sample(&self, _: &mut Sample, _: Key) -> Result<()> {
        let seen = self.seen.get() + 1;
        self.seen.set(seen);
        if Some(seen) != self.config.every {
            return Ok(());
        }
        match self.config.does {
            Fault::Hang => {
                host::warn("about to hang");
                loop {
                    std::hint::spin_loop();
                }
            }
            Fault::Panic => {
                host::warn("about to panic");
                panic!("a hiccup after {seen} samples")
            }
        }
    }
}

transform!(Hiccup);
