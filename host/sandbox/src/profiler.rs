//! Samples where a plugin spends its time, through wasmtime's guest profiler.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use trainer_base::lock;
use wasmtime::component::Component;
use wasmtime::{AsContext, GuestProfiler};

const INTERVAL: Duration = Duration::from_micros(500);

/// It is shared by all instances of the binding that it is attached to.
#[derive(Clone)]
pub struct Profiler {
    name: String,
    component: Component,
    /// While it runs.
    guest: Arc<Mutex<Option<GuestProfiler>>>,
}

impl Profiler {
    pub(crate) fn new(name: String, component: Component) -> Self {
        Self { name, component, guest: Arc::default() }
    }

    pub fn start(&self) -> wasmtime::Result<()> {
        let (engine, component) = (self.component.engine().clone(), self.component.clone());
        let guest = GuestProfiler::new_component(&engine, &self.name, INTERVAL, component, []);
        *lock(&self.guest) = Some(guest?);
        // A guest stops to be sampled at each epoch, and those of the deadlines are too far apart.
        let guest = Arc::downgrade(&self.guest);
        let tick = move || {
            while guest.upgrade().is_some_and(|it| lock(&it).is_some()) {
                thread::sleep(INTERVAL);
                engine.increment_epoch();
            }
        };
        Ok(thread::Builder::new().name("profiler".into()).spawn(tick).map(drop)?)
    }

    pub(crate) fn sample(&self, store: impl AsContext) {
        if let Some(guest) = &mut *lock(&self.guest) {
            guest.sample(store, INTERVAL);
        }
    }

    /// The samples so far, in the JSON of the Firefox Profiler. It takes no more.
    pub fn finish(self) -> wasmtime::Result<Vec<u8>> {
        let (guest, mut json) = (lock(&self.guest).take(), Vec::new());
        guest.ok_or_else(|| wasmtime::Error::msg("it was not running"))?.finish(&mut json)?;
        Ok(json)
    }
}
