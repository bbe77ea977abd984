//! A run's limits: the `[limits]` settings, then the fixed ones. A limit of one file format, such
//! as the length of a header, is defined beside its reader.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{
    Deserializer, {self},
};
use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Time that a plugin may compute or sleep without starting a sample or reporting progress.
    /// Waiting for a CPU does not count.
    pub plugin_call: Time,
    /// Total time of one plugin call, including file reads, regardless of progress.
    pub plugin_total: Time,
    /// Memory of one plugin instance.
    pub plugin_memory: Size,
    /// Native stack for one plugin call's nested functions, up to 1GiB.
    pub plugin_stack: Size,
    /// Size of one call's result, and of one padded field of a micro-batch.
    pub plugin_result: Size,
    /// Time that a rank or machine may send nothing.
    pub silence: Time,
    /// Time that a responsive rank may make no progress.
    pub stall: Time,
    /// Time that a read or write may make no progress.
    pub io: Time,
    /// Time to wait for ranks and machines to join, for a required machine to return, and for a GPU
    /// library to load.
    pub startup: Time,
    /// Time to keep retrying a write to the run folder, as when the disk is full.
    pub save: Time,
    /// Fraction of each dataset that may be skipped, and at least one sample; 0 stops at the first.
    pub bad_samples: f64,
    /// Non-finite steps that may be skipped.
    pub bad_steps: usize,
    /// Size of a dataset's index, which is held in memory.
    pub index_size: Size,
    /// Pixels in an image that the host decodes or resizes.
    pub image_pixels: u64,
    /// Nodes in a model's or loss's graph.
    pub graph_nodes: usize,
    /// Memory for a model's variables and one micro-batch's activations. By default what fits the
    /// machine or the GPU.
    pub plan_memory: Option<Size>,
    /// Memory for micro-batches that a rank has loaded and not yet used.
    pub prefetch: Size,
    /// Memory for what a sampler observes in an epoch, and for the records kept to retry a metric.
    pub observed: Size,
    /// Total size of the files that plugins keep in the run folder.
    pub kept_files: Size,
    /// Size of the trace that `--profile` writes. Later spans are dropped.
    pub trace_size: Size,
}

impl Default for Limits {
    fn default() -> Self {
        let seconds = |count| Time(Duration::from_secs(count));
        Self {
            plugin_call: seconds(10),
            plugin_total: seconds(3600),
            plugin_memory: Size(1 << 30),
            plugin_stack: Size(512 << 10),
            plugin_result: Size(1 << 30),
            silence: seconds(5),
            stall: seconds(60),
            io: seconds(30),
            startup: seconds(300),
            save: seconds(300),
            bad_samples: 0.001,
            bad_steps: 100,
            index_size: Size(16 << 30),
            image_pixels: 1 << 27,
            graph_nodes: 1_000_000,
            plan_memory: None,
            prefetch: Size(256 << 20),
            observed: Size(4 << 30),
            kept_files: Size(1 << 30),
            trace_size: Size(256 << 20),
        }
    }
}

impl Limits {
    /// `plan_memory`, which on a GPU has been given its default by now.
    pub fn plan_bytes(&self) -> usize {
        self.plan_memory.unwrap_or_else(|| Size(crate::memory::of_machine())).bytes()
    }
}

pub const RANKS: usize = 1024;
pub const THREADS: usize = 1024;
pub const BATCH: usize = 1 << 24;
/// The paths that a pattern in a config may match.
pub const PATTERN_MATCHES: usize = 1 << 20;
pub const CONFIG_BYTES: u64 = 16 << 20;
pub const PLUGIN_FILE_BYTES: u64 = 512 << 20;
pub const PLUGIN_STACK: Size = Size(1 << 30);
/// A `torch.save` file: its zip directory, its pickle, and the dictionary that has the weights.
pub const ZIP_DIRECTORY_BYTES: u64 = 32 << 20;
pub const PICKLE_BYTES: u64 = 256 << 20;
pub const PICKLE_OPERATIONS: usize = 5_000_000;
pub const WEIGHT_NAMES: usize = 100_000;
pub const WEIGHT_NAME_BYTES: usize = 1000;
pub const WEIGHT_AXES: usize = 64;
pub const COMPILE_CACHE_BYTES: u64 = 1 << 30;
/// Orders in flight, which bounds how far loaders can prefetch.
pub const ORDERS_AHEAD: usize = 8;
/// Attempts at one piece of work, or at starting one rank.
pub const TRIES: usize = 3;
/// Recoveries, from any faults, without the run getting any further.
pub const FRUITLESS_RECOVERIES: usize = 30;
/// This many non-finite steps, among twice as many, mean that the run has diverged.
pub const BAD_STEPS_TOGETHER: usize = 10;
/// The latest faults that can be replayed, and the size of the call kept for each.
pub const REPLAYS: u64 = 100;
pub const REPLAY_BYTES: usize = 64 << 20;
/// Copies of a state of this many bytes or more are files on disk, and a lost rank's peers do not
/// wait for one.
pub const LARGE_STATE: usize = 64 << 20;
/// Checkpoints waiting for a slow disk, and their bytes. Past either, older ones are dropped.
pub const WAITING_SAVES: usize = 64;
pub const WAITING_SAVE_BYTES: usize = 1 << 30;
/// Events waiting for a slow or full disk; more are dropped.
pub const WAITING_EVENT_BYTES: usize = 64 << 20;
/// Spans of a trace that wait in one process; more are dropped.
pub const WAITING_SPANS: usize = 1 << 17;
/// How many of the commonest classes a confusion matrix shows.
pub const CONFUSED_CLASSES: usize = 100;
/// Columns of predictions in CSV.
pub const PREDICTION_COLUMNS: usize = 1 << 16;
/// Indices asked of a sampler at once.
pub const SAMPLER_PAGE: usize = 4096;
/// Scoring passes and revisions that a sampler may ask for before one epoch.
pub const SAMPLER_REQUESTS: usize = 1000;
pub const CACHED_PLANS: usize = 64;
pub const MESSAGE_BYTES: usize = 1 << 30;
/// A rescanned index goes to each rank in one message.
pub const RESCANNED_INDEX_BYTES: usize = MESSAGE_BYTES / 2;
/// So that a failed sample can be repaired, the run folder keeps each of its reads from a shared
/// file up to the first size, or else its dataset's index up to the second; and the third in all.
pub const PATCH_BYTES: u64 = 16 << 20;
pub const KEPT_INDEX_BYTES: usize = 512 << 20;
pub const REPAIR_BYTES: usize = 1 << 30;
/// Files or facts that an error lists.
pub const DIFFERENCES_SHOWN: usize = 5;
pub const TABLE_ELEMENTS: usize = 1 << 20;
pub const OPEN_FILES: usize = 16;
/// Files, streams and timers that one instance holds through WASI.
pub const WASI_HANDLES: usize = 4096;
/// As the kernel has it.
pub const PATH_BYTES: usize = 4096;
pub const FOLDER_ENTRIES: usize = 1 << 24;
pub const KEPT_FILES: usize = 10_000;
/// Lines that one plugin instance may log.
pub const LOG_LINES: usize = 1000;
/// Characters of a plugin's text that reach a log or a report.
pub const TEXT_CHARS: usize = 4000;
/// In `report.html`: points of a curve, past which neighbours are merged.
pub const REPORT_POINTS: usize = 400;
/// Its training metrics, evaluation metrics, parameter groups, plugins and ranks, each.
pub const REPORT_SERIES: usize = 32;
/// Its timeline's entries, and its warnings. The earliest and the latest stay.
pub const REPORT_ENTRIES: usize = 80;
/// Its lines of one backtrace, and the bytes of such a line or of a name.
pub const REPORT_LINES: usize = 24;
pub const REPORT_LINE_BYTES: usize = 400;
/// Its confusion matrix's classes, and its hyperparameters.
pub const REPORT_CLASSES: usize = 128;
pub const REPORT_SETTINGS: usize = 500;
/// Lines waiting for a slow terminal; more are dropped.
pub const LOG_QUEUE: usize = 4096;
/// Time to connect to another machine, and again to authenticate.
pub const HANDSHAKE: Duration = Duration::from_secs(5);
/// Unauthenticated connections to one port.
pub const CALLERS: usize = 128;
/// The minimum length of a job's secret.
pub const SECRET_BYTES: usize = 16;
/// How long an exiting process waits for its ranks, and for its last lines to be written.
pub const SHUTDOWN: Duration = Duration::from_secs(2);

/// A length of time, written as `"10s"` or `"5m"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Time(pub Duration);

/// A number of bytes, written as `"512MiB"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub u64);

impl Size {
    pub fn bytes(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl fmt::Display for Size {
    /// In the largest unit that loses nothing.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.trailing_zeros() / 10).min(4);
        write!(f, "{}{}", self.0 >> (10 * power), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
    }
}

impl std::str::FromStr for Time {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse_time(text).ok_or("give a time above zero with its unit, such as 10s")
    }
}

fn parse_time(text: &str) -> Option<Time> {
    let century = Duration::from_secs(100 * 365 * 86_400);
    humantime::parse_duration(text).ok().filter(|t| !t.is_zero()).map(|t| Time(t.min(century)))
}

fn parse_size(text: &str) -> Option<Size> {
    text.parse::<bytesize::ByteSize>().ok().map(|size| Size(size.0)).filter(|size| size.0 > 0)
}

/// Parses a number with a unit, and shows an example when it cannot.
struct Quantity<T> {
    expected: &'static str,
    parse: fn(&str) -> Option<T>,
}

impl<T> de::Visitor<'_> for Quantity<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expected)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        (self.parse)(text).ok_or_else(|| E::invalid_value(de::Unexpected::Str(text), &self))
    }
}

macro_rules! as_text {
    ($type:ty, $parse:ident, $expected:literal) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl JsonSchema for $type {
            fn schema_name() -> Cow<'static, str> {
                stringify!($type).to_lowercase().into()
            }

            fn json_schema(_: &mut SchemaGenerator) -> Schema {
                json_schema!({ "title": Self::schema_name(), "type": "string" })
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_str(Quantity { expected: $expected, parse: $parse })
            }
        }
    };
}
as_text!(Time, parse_time, "a time above zero with its unit, such as \"10s\" or \"500ms\"");
as_text!(Size, parse_size, "a size above zero with its unit, such as \"512MiB\"");
