//! Active learning: reveals the labels that the model is least sure of, a round at a time.

mod config;
mod following;
mod objects;
mod samples;
mod strategy;

use trainer_sdk::prelude::*;

use crate::config::{Config, Unit};
use crate::objects::ByObject;
use crate::samples::BySample;

enum Active {
    BySample(BySample),
    ByObject(ByObject),
}

macro_rules! either {
    ($active:expr, $sampler:ident => $call:expr) => {
        match $active {
            Active::BySample($sampler) => $call,
            Active::ByObject($sampler) => $call,
        }
    };
}

impl Sampler for Active {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        config.check()?;
        match config.by {
            Unit::Sample => BySample::open(config, data).map(Self::BySample),
            Unit::Object => ByObject::open(config, data).map(Self::ByObject),
        }
    }

    fn prepare(&mut self, epoch: &Epoch) -> Result<Request> {
        either!(self, sampler => sampler.prepare(epoch))
    }

    fn index(&self, epoch: &Epoch, position: u64) -> Result<u64> {
        either!(self, sampler => sampler.index(epoch, position))
    }

    fn observe(&mut self, seen: Observation) -> Result<()> {
        either!(self, sampler => sampler.observe(seen))
    }

    fn save(&self) -> Result<Vec<u8>> {
        either!(self, sampler => sampler.save())
    }

    fn restore(&mut self, state: &[u8]) -> Result<()> {
        let restored = either!(self, sampler => sampler.restore(state));
        restored
            .map_err(|error| Error::config("by", format!("{error}; a run cannot change this key")))
    }
}

sampler!(Active);
