//! Clocks that tell nothing of the machine, and sleeps that count against the deadline.

use std::thread;
use std::time::Duration;

use trainer_base::watch::SLICE;
use wasmtime::component::{ComponentType, Lower};
use wasmtime::{Result, bail};

use super::{Handle, Held, Interface, wrong_sort};
use crate::imports::Context;

/// Each reading moves the clock on by this many nanoseconds, so that a loop which waits on it ends.
const TICK: u64 = 1000;
/// The wall clock starts at 2000-01-01.
const WALL_START: Duration = Duration::from_secs(946_684_800);

#[derive(ComponentType, Lower)]
#[component(record)]
pub(super) struct Datetime {
    seconds: u64,
    nanoseconds: u32,
}

impl From<Duration> for Datetime {
    fn from(time: Duration) -> Self {
        Self { seconds: time.as_secs(), nanoseconds: time.subsec_nanos() }
    }
}

impl Context {
    fn read_clock(&mut self) -> u64 {
        self.wasi.now = self.wasi.now.saturating_add(TICK);
        self.wasi.now
    }

    fn ready_at(&mut self, pollable: &Held) -> Result<u64> {
        match self.held(pollable)? {
            Handle::Pollable(time) => Ok(*time),
            _ => wrong_sort(),
        }
    }

    /// Really sleeps, and then the guest's clock shows exactly `time`.
    fn sleep_until(&mut self, time: u64) -> Result<()> {
        let mut rest = Duration::from_nanos(time.saturating_sub(self.wasi.now));
        while !rest.is_zero() {
            let slice = rest.min(SLICE);
            thread::sleep(slice);
            rest -= slice;
            self.call.clock.count(slice);
            self.call.clock.check(&self.limits)?;
        }
        self.wasi.now = self.wasi.now.max(time);
        Ok(())
    }
}

pub(super) fn monotonic(it: &mut Interface) -> Result<()> {
    it.define("now", |it, ()| Ok(it.read_clock()))?;
    it.define("resolution", |_, ()| Ok(TICK))?;
    it.define("subscribe-instant", |it, (time,)| it.hand_out(Handle::Pollable(time)))?;
    it.define("subscribe-duration", |it, (length,): (u64,)| {
        it.hand_out(Handle::Pollable(it.wasi.now.saturating_add(length)))
    })
}

pub(super) fn wall(it: &mut Interface) -> Result<()> {
    it.define("now", |it, ()| {
        Ok(Datetime::from(WALL_START + Duration::from_nanos(it.read_clock())))
    })?;
    it.define("resolution", |_, ()| Ok(Datetime::from(Duration::from_nanos(TICK))))
}

pub(super) fn poll(it: &mut Interface) -> Result<()> {
    it.define("[method]pollable.ready", |it, (pollable,)| {
        Ok(it.ready_at(&pollable)? <= it.read_clock())
    })?;
    it.0.func_wrap("[method]pollable.block", |mut store, (pollable,): (Held,)| {
        let time = store.data_mut().ready_at(&pollable)?;
        store.data_mut().sleep_until(time)
    })?;
    it.define("poll", |it, (pollables,): (Vec<Held>,)| {
        let times = pollables.iter().map(|each| it.ready_at(each)).collect::<Result<Vec<_>>>()?;
        let Some(&first) = times.iter().min() else { bail!("it polled nothing") };
        it.sleep_until(first)?;
        let ready = (0u32..).zip(times).filter(|&(_, time)| time <= it.wasi.now);
        Ok(ready.map(|(place, _)| place).collect::<Vec<_>>())
    })
}
