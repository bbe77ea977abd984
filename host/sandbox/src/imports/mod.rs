//! The host's side of `wit/host.wit`, and the state of one instance that it works on.

mod attributes;
pub(crate) mod wasi;

use std::io;
use std::sync::Arc;

use trainer_base::limits::{LOG_LINES, TABLE_ELEMENTS};
use trainer_base::memory::Holding;
use trainer_base::text::{clipped, printable};
use trainer_base::watch::{Reader, note_progress};
use trainer_base::{Fault, FaultKind, Limits, panics, thread_status};
use trainer_core::op::Op;
use trainer_core::wire::{Wire, from_latin1};
use trainer_core::{Key, Tensor, TensorType};
use trainer_images::Filter;

pub use self::attributes::FieldsAttributes;
use crate::bindings::trainer::plugin::{batching, files, host, images, index, shapes, types};
use crate::deadline::{CallClock, Ticker};
use crate::files::{FileKind, Files, Found, Purpose};
use crate::imports::attributes::Attributes;
use crate::imports::wasi::Wasi;
use crate::index::{Draft, part};
use crate::{Digests, Grants, IndexBytes, Kind, Profiler};

/// What the host learns in the course of one call.
pub(crate) struct CallNotes {
    pub clock: CallClock,
    pub current_sample: Option<usize>,
    pub panic_message: Option<String>,
    /// How the latest file call failed, if it did.
    pub file_error: Option<io::ErrorKind>,
    /// The path that WASI last failed to open, and why.
    pub unopened: Option<String>,
}

impl CallNotes {
    fn new(ticker: &Ticker) -> Self {
        let clock = CallClock::start(ticker);
        Self { clock, current_sample: None, panic_message: None, file_error: None, unopened: None }
    }
}

pub(crate) struct Context {
    pub title: Arc<str>,
    pub plugin: String,
    pub kind: Kind,
    pub limits: Limits,
    pub call: CallNotes,
    /// A dataset has `index` while it is open, and `draft` while it builds that.
    pub index: Option<IndexBytes>,
    pub draft: Option<Draft>,
    pub files: Files,
    pub attributes: Attributes,
    pub micro_batches: Arc<[usize]>,
    pub wasi: Wasi,
    keeper: Keeper,
    ticker: Ticker,
    pub memory: usize,
    holding: Holding,
    table_elements: usize,
    lines_logged: usize,
}

/// What all the instances of one plugin have in common.
#[derive(Clone)]
pub(crate) struct Environment {
    pub limits: Limits,
    pub keeper: Keeper,
    pub ticker: Ticker,
    pub is_muted: bool,
    pub profiler: Option<Profiler>,
}

impl Context {
    pub fn new(
        (name, kind): (&str, Kind),
        environment: &Environment,
        (grants, digests): (Grants, Option<Arc<Digests>>),
        fields: FieldsAttributes,
    ) -> Self {
        let title = kind.title(name);
        let reader = Reader { plugin: name.into(), title: title.clone() };
        Self {
            files: Files::new(grants, digests, environment.limits.io, reader),
            attributes: Attributes { fields, ..Attributes::default() },
            wasi: Wasi::default(),
            micro_batches: Arc::default(),
            holding: Holding::new(&title),
            title: title.into(),
            kind,
            plugin: name.into(),
            limits: environment.limits,
            call: CallNotes::new(&environment.ticker),
            ticker: environment.ticker.clone(),
            index: None,
            draft: None,
            keeper: environment.keeper.clone(),
            memory: 0,
            table_elements: 0,
            lines_logged: if environment.is_muted { LOG_LINES + 1 } else { 0 },
        }
    }

    /// `rng_keys` seed WASI's randomness: a number for each sample, or one for the whole call.
    pub fn begin_call(&mut self, rng_keys: &[u64]) {
        self.call = CallNotes::new(&self.ticker);
        self.wasi.entropy.begin_call(rng_keys);
        (self.files.changed, self.files.misses_part) = (None, false);
    }

    pub fn file_call<T>(
        &mut self,
        call: impl FnOnce(&mut Files) -> io::Result<T>,
    ) -> io::Result<T> {
        let result = self.call.clock.excluding(|| call(&mut self.files));
        self.call.file_error = result.as_ref().err().map(io::Error::kind);
        result
    }

    pub fn has_logged_enough(&self) -> bool {
        self.lines_logged > LOG_LINES
    }

    fn draft(&mut self) -> Result<&mut Draft, String> {
        self.draft.as_mut().ok_or_else(|| "the index can be written only while it is built".into())
    }

    fn earlier_index(&self) -> Option<&IndexBytes> {
        self.draft.as_ref()?.earlier.as_ref()
    }

    /// The host makes nothing for a guest that could not fit in its memory.
    pub fn fitting(&self, bytes: impl Into<u64>) -> Result<usize, String> {
        let (bytes, most) = (bytes.into(), self.limits.plugin_memory);
        let fits = bytes <= most.0;
        fits.then_some(bytes as usize)
            .ok_or_else(|| format!("{bytes} bytes do not fit in {most} (limits.plugin_memory)"))
    }
}

/// Counts all of an instance's memories together, and likewise its tables.
impl wasmtime::ResourceLimiter for Context {
    fn memory_growing(
        &mut self,
        from: usize,
        to: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.memory = self.memory.saturating_add(to - from);
        let most = self.limits.plugin_memory;
        if self.memory > most.bytes() {
            let message = format!("needs more than {most} of memory (limits.plugin_memory)");
            return Err(Fault::new(FaultKind::PluginMemory, message).into());
        }
        self.holding.set(self.memory);
        Ok(true)
    }

    fn table_growing(
        &mut self,
        from: usize,
        to: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.table_elements = self.table_elements.saturating_add(to - from);
        Ok(self.table_elements <= TABLE_ELEMENTS)
    }
}

impl types::Host for Context {}

impl host::Host for Context {
    fn log(&mut self, level: host::Level, message: String) {
        if level == host::Level::Debug && !tracing::enabled!(tracing::Level::DEBUG) {
            return;
        }
        self.lines_logged += 1;
        let title = &self.title;
        if self.lines_logged == LOG_LINES + 1 {
            tracing::warn!("{title} has logged {LOG_LINES} lines; the rest are dropped");
        } else if self.lines_logged <= LOG_LINES {
            let message = printable(&clipped(message));
            // A rank's lines wait while its supervisor is busy, which is not the plugin's time.
            self.call.clock.excluding(|| match level {
                host::Level::Debug => tracing::debug!("{title}: {message}"),
                host::Level::Info => tracing::info!("{title}: {message}"),
                host::Level::Warn => tracing::warn!("{title}: {message}"),
            });
        }
    }

    fn progress(&mut self) {
        self.call.clock.report_progress();
        note_progress();
    }

    fn begin_sample(&mut self, place: u32) {
        self.call.current_sample = Some(place as usize);
        self.wasi.entropy.begin_sample(place as usize);
        if let Purpose::Samples { in_hand } = &mut self.files.purpose {
            *in_hand = self.call.current_sample;
        }
        thread_status::work_on(place as usize);
        self.call.clock.report_progress();
    }

    fn last_words(&mut self, message: String) {
        self.call.panic_message = Some(clipped(message));
    }

    fn random(&mut self, key: u64, first: u64, count: u32) -> Vec<u64> {
        // A list this long cannot be received, so the guest traps on its memory limit.
        let count = u64::from(count).min(self.limits.plugin_memory.0 / 8 + 1);
        (0..count).map(|nth| Key(key).bits(first.wrapping_add(nth))).collect()
    }

    fn keep(&mut self, name: String, contents: Vec<u8>) -> Result<(), String> {
        let plain = |c: char| c.is_alphanumeric() || "._- ".contains(c);
        if !(1..=200).contains(&name.len()) || name.starts_with('.') || !name.chars().all(plain) {
            return Err(format!("{name:?} is not a plain file name"));
        }
        self.call.clock.excluding(|| (self.keeper)(&self.plugin, &name, contents))
    }
}

impl files::Host for Context {
    fn stat(&mut self, path: String) -> Result<files::Metadata, String> {
        let Found { kind, size, stamp } =
            self.file_call(|files| files.stat(&path)).map_err(naming(&path))?;
        Ok(files::Metadata { is_folder: kind == FileKind::Folder, size, stamp })
    }

    fn read(&mut self, path: String, offset: u64, length: u32) -> Result<Vec<u8>, String> {
        let length = self.fitting(length)?;
        self.file_call(|files| files.read(&path, offset, length)).map_err(naming(&path))
    }

    fn entries(&mut self, path: String) -> Result<Vec<String>, String> {
        self.file_call(|files| files.entries(&path)).map_err(naming(&path))
    }
}

fn naming(path: &str) -> impl Fn(io::Error) -> String {
    move |error| format!("{path}: {error}")
}

impl index::Host for Context {
    fn append(&mut self, bytes: Vec<u8>) -> Result<(), String> {
        self.draft()?.append(&bytes)
    }

    fn append_stamps(&mut self, bytes: Vec<u8>) -> Result<(), String> {
        self.draft()?.append_stamps(&bytes)
    }

    fn reserve(&mut self, bytes: u64) -> Result<(), String> {
        self.draft()?.reserve(bytes)
    }

    fn size(&mut self) -> u64 {
        self.draft.as_ref().map_or_else(|| size_of_index(self.index.as_ref()), |draft| draft.size)
    }

    fn read(&mut self, offset: u64, length: u32) -> Result<Vec<u8>, String> {
        let index = self.index.as_ref().ok_or("only an open dataset can read its index")?;
        part(index, offset, self.fitting(length)?)
    }

    fn earlier_size(&mut self) -> u64 {
        size_of_index(self.earlier_index())
    }

    fn read_earlier(&mut self, offset: u64, length: u32) -> Result<Vec<u8>, String> {
        let index = self.earlier_index().ok_or("only a rescan has an earlier index")?;
        part(index, offset, self.fitting(length)?)
    }
}

fn size_of_index(index: Option<&IndexBytes>) -> u64 {
    index.map_or(0, |bytes| (**bytes).as_ref().len() as u64)
}

impl images::Host for Context {
    fn decode(&mut self, bytes: Vec<u8>, channels: u32) -> Result<types::Tensor, String> {
        image_call(|| trainer_images::decode(&bytes, channels, self.limits.image_pixels))
    }

    fn decode_exact(&mut self, bytes: Vec<u8>, channels: u32) -> Result<types::Tensor, String> {
        image_call(|| trainer_images::decode_exact(&bytes, channels, self.limits.image_pixels))
    }

    fn decode_latin1(&mut self, bytes: String, channels: u32) -> Result<types::Tensor, String> {
        self.decode(from_latin1(&bytes).map_err(|error| error.message)?, channels)
    }

    fn warp(
        &mut self,
        image: types::Tensor,
        matrix: Vec<f64>,
        is_bilinear: bool,
        fill: f32,
    ) -> Result<types::Tensor, String> {
        image_call(|| trainer_core::warp::warp(&Tensor::lift(image)?, &matrix, is_bilinear, fill))
    }

    fn resize(
        &mut self,
        image: types::Tensor,
        height: u32,
        width: u32,
        filter: images::Filter,
    ) -> Result<types::Tensor, String> {
        let filter = match filter {
            images::Filter::Nearest => Filter::Nearest,
            images::Filter::Bilinear => Filter::Bilinear,
            images::Filter::Bicubic => Filter::Bicubic,
        };
        let most = self.limits.image_pixels;
        image_call(|| trainer_images::resize(&Tensor::lift(image)?, [height, width], filter, most))
    }
}

/// A decoder that panics on a damaged file costs the sample, not the rank.
fn image_call(
    call: impl FnOnce() -> trainer_core::Result<Tensor>,
) -> Result<types::Tensor, String> {
    let result = panics::contain(call).ok_or("the image is damaged")?;
    result.map(Wire::lower).map_err(|error| error.message)
}

impl batching::Host for Context {
    fn micro_batches(&mut self) -> Vec<u32> {
        self.micro_batches.iter().map(|&size| size as u32).collect()
    }
}

impl shapes::Host for Context {
    fn infer(
        &mut self,
        json: String,
        inputs: Vec<types::TensorType>,
    ) -> Result<types::TensorType, String> {
        let infer = || {
            let (op, inputs): (Op, Vec<TensorType>) = (Wire::lift(json)?, Wire::lift(inputs)?);
            // The rules take their inputs to be of a size that a graph can hold.
            inputs.iter().try_for_each(TensorType::check)?;
            op.infer(&inputs.iter().collect::<Vec<_>>())
        };
        infer().map(Wire::lower).map_err(|error| error.message)
    }
}

/// Stores a file for a plugin: its name, the file's name, and the contents.
pub type Keeper = Arc<dyn Fn(&str, &str, Vec<u8>) -> Result<(), String> + Send + Sync>;
