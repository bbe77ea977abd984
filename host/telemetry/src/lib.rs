//! One typed event, and its readers: the log, the terminal, the summary, the report, TensorBoard
//! and the trace.

mod confusion;
mod console;

pub mod event;
mod event_writer;
mod progress;
mod report;
mod report_writer;
pub mod status;
mod summary;
mod tensorboard;
#[cfg(test)]
mod test_events;
mod throughput;
mod trace;
mod usage;

pub use confusion::confusion_matrix;
pub use console::Console;
pub use event::{Event, Record};
pub use event_writer::EventWriter;
pub use progress::format_metric;
pub use report::{RunCurves, comparison_page};
pub use report_writer::{ReportOptions, Reporter, SamplePreview};
pub use summary::SummaryBuilder;
pub use tensorboard::image_grid;
pub use usage::UsageTracker;
