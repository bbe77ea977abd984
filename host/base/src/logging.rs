//! Sends each `tracing` event, as one line, wherever this process's lines go.

use std::io;

use serde::{Deserialize, Serialize};
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

#[derive(Debug, Serialize, Deserialize)]
pub struct Line {
    pub is_warning: bool,
    pub text: String,
}

/// Debug lines are shown when `TRAINER_DEBUG` is set.
pub fn start(sink: impl Fn(Line) + Send + Sync + 'static) {
    let level = std::env::var_os("TRAINER_DEBUG").map_or(Level::INFO, |_| Level::DEBUG);
    let bare = tracing_subscriber::fmt().without_time().with_target(false).with_level(false);
    bare.with_max_level(level).with_writer(Sink(sink)).init();
}

struct Sink<F>(F);

struct LineWriter<'a, F> {
    sink: &'a F,
    is_warning: bool,
}

impl<'a, F: Fn(Line) + 'a> MakeWriter<'a> for Sink<F> {
    type Writer = LineWriter<'a, F>;

    fn make_writer(&'a self) -> Self::Writer {
        LineWriter { sink: &self.0, is_warning: false }
    }

    fn make_writer_for(&'a self, event: &Metadata<'_>) -> Self::Writer {
        LineWriter { sink: &self.0, is_warning: *event.level() <= Level::WARN }
    }
}

/// The formatter writes an event in one call.
impl<F: Fn(Line)> io::Write for LineWriter<'_, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes).trim_end().to_owned();
        (self.sink)(Line { is_warning: self.is_warning, text });
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
