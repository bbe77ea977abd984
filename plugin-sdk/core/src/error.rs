use std::fmt;

/// Why a plugin's call failed. Any standard error converts to it with `?`.
#[derive(Clone, Debug, PartialEq)]
pub struct Error {
    /// What the user reads. Say what is wrong and where; the host names the plugin.
    pub message: String,
    /// The dotted config key at fault, so that the host can point at its line.
    pub key: Option<String>,
}

/// A result whose error is by default an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error that blames no config key.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), key: None }
    }

    /// An error in the value of config key `key`.
    pub fn config(key: &str, message: impl Into<String>) -> Self {
        Self { message: message.into(), key: Some(key.to_owned()) }
    }

    /// Puts a place in front of the message.
    #[must_use]
    pub fn at(mut self, place: impl fmt::Display) -> Self {
        self.message = format!("{place}: {}", self.message);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<E: std::error::Error> From<E> for Error {
    fn from(error: E) -> Self {
        Self::new(error.to_string())
    }
}

/// Returns an [`Error`] with a formatted message; `bail!(key = "k", ...)` blames a config key.
#[macro_export]
macro_rules! bail {
    (key = $key:expr, $($message:tt)+) => {
        return Err($crate::Error::config($key, format!($($message)+)))
    };
    ($($message:tt)+) => {
        return Err($crate::Error::new(format!($($message)+)))
    };
}

/// Calls [`bail!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($message)+);
        }
    };
}
