//! The error for bad input, found before training. Its exit status is 2.

use std::fmt::Display;

use crate::text::printable;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl ConfigError {
    pub fn new(place: impl Display, cause: impl Display) -> Self {
        Self(printable(&format!("{place}: {cause}")))
    }

    #[must_use]
    pub fn with_lines(self, lines: impl IntoIterator<Item = String>) -> Self {
        Self(lines.into_iter().fold(self.0, |text, line| text + "\n  " + &printable(&line)))
    }
}
