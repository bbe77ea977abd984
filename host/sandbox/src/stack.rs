//! A guest's two stacks: the native one that its calls nest on, and the one in its own memory that
//! holds their larger variables.

use trainer_base::Limits;
use wasmtime::{Mutability, Store, Trap, WasmCoreDump};

use crate::imports::Context;

/// For the host's own calls, on top of a guest that has used all of its share.
const HOST_FRAMES: usize = 512 << 10;
/// A function that calls no other may use this much without moving the stack pointer.
const RED_ZONE: usize = 128;

/// Runs guest code, on another stack if this thread's is too small: overflowing that would abort.
pub(crate) fn with_room<T>(limits: &Limits, run: impl FnOnce() -> T) -> T {
    let needed = limits.plugin_stack.bytes() + HOST_FRAMES;
    stacker::maybe_grow(needed, needed, run)
}

/// What to tell the author, if the error is an overflow of either.
pub(crate) fn overflow(store: &mut Store<Context>, error: &wasmtime::Error) -> Option<String> {
    let advice = match error.downcast_ref::<Trap>()? {
        Trap::StackOverflow => format!(
            "its calls nest deeper than {} allows; if the recursion does end, raise \
             limits.plugin_stack",
            store.data().limits.plugin_stack
        ),
        Trap::MemoryOutOfBounds if has_run_off(store, error.downcast_ref()?)? => {
            "its local variables need more room than it was built with; recurse less, move large \
             ones to the heap, or set `stack = \"16MiB\"` in plugin.toml and build it again"
                .into()
        }
        _ => return None,
    };
    Some(format!("stack overflow: {advice}"))
}

/// Linkers make the stack pointer the first global, and the stack grows down to address 0.
fn has_run_off(store: &mut Store<Context>, dump: &WasmCoreDump) -> Option<bool> {
    let global = dump.globals().iter().find(|it| it.ty(&*store).mutability() == Mutability::Var)?;
    let pointer = global.get(&mut *store).i32()?.cast_unsigned() as usize;
    Some(!(RED_ZONE..=store.data().memory).contains(&pointer))
}
