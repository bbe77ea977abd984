//! The opened plugins of this instance, and what surrounds every call to them.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Once;

use trainer_core::wire::Wire;

use super::worlds::imports::trainer::plugin::{host, types};
use crate::{Key, Result, bail};

pub type Reply<T> = Result<T, types::Error>;

thread_local! {
    /// One for each kind, told apart by type.
    static OPENED: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// Runs a call that needs no opened plugin, and puts its result in the contract's form.
pub fn reply<W, T: Wire<W>>(call: impl FnOnce() -> Result<T>) -> Reply<W> {
    static PANIC_HOOK: Once = Once::new();
    PANIC_HOOK.call_once(|| std::panic::set_hook(Box::new(report_panic)));
    super::entropy::follow(Key(0));
    call().map(T::lower).map_err(Wire::lower)
}

/// Runs a call on the plugin that [`keep`] was given.
pub fn call<P: 'static, W, T: Wire<W>>(call: impl FnOnce(&mut P) -> Result<T>) -> Reply<W> {
    reply(|| {
        OPENED.with_borrow_mut(|opened| {
            match opened.iter_mut().find_map(|plugin| plugin.downcast_mut()) {
                Some(plugin) => call(plugin),
                None => bail!("the plugin was called before `open`"),
            }
        })
    })
}

pub fn keep<P: 'static>(plugin: P) {
    OPENED.with_borrow_mut(|opened| {
        opened.retain(|other| !other.is::<P>());
        opened.push(Box::new(plugin));
    });
}

/// This target has no standard error, so a panic would otherwise be a bare trap.
fn report_panic(panic: &std::panic::PanicHookInfo<'_>) {
    let message = panic.payload_as_str().unwrap_or("no message");
    host::last_words(&match panic.location() {
        Some(place) => format!("panicked at {}:{}: {message}", place.file(), place.line()),
        None => format!("panicked: {message}"),
    });
}
