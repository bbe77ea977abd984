//! Why trying a plugin came to nothing.

use trainer_base::{ConfigError, Fault, FaultKind};

pub enum Failure {
    /// A call failed.
    Fault(Fault),
    /// The config cannot serve.
    BadInput(ConfigError),
    /// An answer is wrong.
    Wrong(String),
    /// There is nothing to try.
    Skip(&'static str),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<trainer_core::Error> for Failure {
    fn from(error: trainer_core::Error) -> Self {
        Self::Wrong(error.message)
    }
}

impl Failure {
    /// Says what was being tried, as in "without labels". A call that has failed in such a case
    /// alone need not stop later checks.
    #[must_use]
    pub fn when(self, case: impl std::fmt::Display) -> Self {
        match self {
            Self::Fault(fault) => {
                let place = fault.backtrace.first().map(|frame| format!(", at {frame}"));
                Self::Wrong(format!("{case}, {}{}", fault.message, place.unwrap_or_default()))
            }
            Self::Wrong(message) => Self::Wrong(format!("{case}, {message}")),
            other => other,
        }
    }
}

/// `None` for the plugin's own error, where it has a right to refuse what it is given.
pub fn unless_refused<T>(result: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match result {
        Err(fault) if fault.kind == FaultKind::PluginError => Ok(None),
        other => other.map(Some),
    }
}

/// Returns [`Failure::Wrong`] with a formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::failure::Failure::Wrong(format!($($message)+)));
        }
    };
}
pub(crate) use require;
