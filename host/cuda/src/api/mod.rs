//! The vendors' functions that this crate calls, and no others.
//!
//! cudarc lends its types, and its declarations to check ours against. Its loader is not used: it
//! takes no path, and panics on a library or a symbol that is missing.

pub mod cublas;
pub mod cudnn;
pub mod driver;
pub mod nccl;
pub mod nvrtc;

use std::ffi::{CStr, c_char};
use std::ops::Deref;
use std::sync::OnceLock;

use trainer_core::{Error, Result};

/// A function, which may be called once its module's `bind` has succeeded.
pub(crate) struct Symbol<F>(OnceLock<F>);

impl<F> Deref for Symbol<F> {
    type Target = F;

    fn deref(&self) -> &F {
        self.0.get().expect("a library is bound before it is called")
    }
}

/// Declares a library's functions. The arguments of those `like` a module of cudarc's must be as it
/// has them. A status is a plain number here, since a later release may return one that no enum has.
macro_rules! functions {
    (
        $(like $sys:ident { $($checked:ident $arguments:tt $(-> $returns:ty)?;)* })?
        own { $($own:ident $own_arguments:tt $(-> $own_returns:ty)?;)* }
    ) => {
        $(const _: () = { $(let _: unsafe fn $arguments -> _ = $sys::$checked;)* };)?
        super::functions! {
            @all $($($checked $arguments $(-> $returns)?;)*)? $($own $own_arguments $(-> $own_returns)?;)*
        }
    };
    (@all $($name:ident($($argument:ty),*) $(-> $returns:ty)?;)*) => {
        pub const SYMBOLS: &[&str] = &[$(stringify!($name)),*];

        $(
            #[allow(non_upper_case_globals)]
            pub(crate) static $name: super::Symbol<unsafe extern "C" fn($($argument),*) $(-> $returns)?> =
                super::Symbol(std::sync::OnceLock::new());
        )*

        /// Finds all of the functions, or none. The first library to be bound stays.
        pub(crate) fn bind(library: &'static libloading::Library) -> trainer_core::Result<()> {
            super::find_all(library, SYMBOLS)?;
            // SAFETY: the library is never unloaded, and the types are those of its header.
            $(_ = $name.0.set(*unsafe { library.get(stringify!($name)) }?);)*
            Ok(())
        }
    };
}
use functions;

fn find_all(library: &libloading::Library, symbols: &[&str]) -> Result<()> {
    // SAFETY: the addresses are not used.
    let is_missing = |name: &&&str| unsafe { library.get::<*const ()>(**name) }.is_err();
    let missing: Vec<_> = symbols.iter().filter(is_missing).copied().collect();
    match missing[..] {
        [] => Ok(()),
        [first, ..] => {
            Err(Error::new(format!("it is too old, or another library: it lacks {first}")))
        }
    }
}

/// Loads a shared object for good.
pub(crate) fn open(path: &std::path::Path) -> Result<&'static libloading::Library> {
    // SAFETY: loading a vendor's library runs only its initialisers.
    let library = unsafe { libloading::Library::new(path) }.map_err(|error| {
        // The loader's own words are in the source.
        let cause = std::error::Error::source(&error).map(ToString::to_string);
        Error::new(cause.unwrap_or_else(|| error.to_string()))
    })?;
    Ok(Box::leak(Box::new(library)))
}

/// What a vendor's function returns.
pub(crate) trait Outcome: Copy {
    /// The library's words for it, unless it is a success.
    fn failure(self) -> Option<String>;

    fn check(self, call: &str) -> Result<()> {
        self.failure().map_or(Ok(()), |why| Err(Error::new(format!("{call} failed: {why}"))))
    }
}

/// # Safety
/// It is null, or points at a string.
unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return "an unknown error".into();
    }
    // SAFETY: the caller says so.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// Calls a vendor's function, and names it if it fails. It must stand in an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::api::Outcome::check($function($($argument),*), stringify!($function))
    };
}
pub(crate) use call;

/// A size as the libraries take it.
pub(crate) fn int(size: usize) -> Result<i32> {
    i32::try_from(size)
        .map_err(|_| Error::new(format!("a size of {size} is too large for the GPU")))
}
