//! Streams that read granted files, and standard output and error, which go to the log.

use trainer_base::limits::TEXT_CHARS;
use wasmtime::Result;
use wasmtime::component::{ComponentType, Lower};

use super::{Handle, Held, Interface, wrong_sort};
use crate::bindings::trainer::plugin::host::{Host, Level};
use crate::imports::Context;

/// The most that one call moves. A guest asks again for the rest.
pub(super) const PIECE: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum Output {
    Out,
    Err,
}

/// For each output, the start of a line whose end has not come.
pub(super) type Unfinished = [Vec<u8>; 2];

#[derive(ComponentType, Lower)]
#[component(variant)]
enum StreamError {
    #[component(name = "last-operation-failed")]
    Failed(Held),
    #[component(name = "closed")]
    Closed,
}

type Streamed<T> = Result<Result<T, StreamError>>;

impl Context {
    fn read_stream(&mut self, stream: &Held, length: u64) -> Streamed<Vec<u8>> {
        let (path, offset) = match self.held(stream)? {
            Handle::Input { path, offset } => (path.clone(), *offset),
            Handle::EmptyInput => return Ok(Err(StreamError::Closed)),
            _ => return wrong_sort(),
        };
        let read = self.file_call(|files| files.read(&path, offset, length.min(PIECE) as usize));
        Ok(match read {
            Ok(bytes) if bytes.is_empty() && length > 0 => Err(StreamError::Closed),
            Ok(bytes) => {
                *self.held(stream)? = Handle::Input { path, offset: offset + bytes.len() as u64 };
                Ok(bytes)
            }
            Err(why) => Err(StreamError::Failed(self.hand_out(Handle::Error(why.to_string()))?)),
        })
    }

    fn write_stream(&mut self, stream: &Held, bytes: &[u8]) -> Streamed<()> {
        let &mut Handle::Output(output) = self.held(stream)? else { return wrong_sort() };
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.has_logged_enough() {
                break;
            }
            // The log clips a line anyway.
            let line = &mut self.wasi.unfinished[output as usize];
            line.extend(part.iter().take((4 * TEXT_CHARS + 4).saturating_sub(line.len())));
            if part.ends_with(b"\n") {
                self.log_line(output);
            }
        }
        Ok(Ok(()))
    }

    fn log_line(&mut self, output: Output) {
        let bytes = std::mem::take(&mut self.wasi.unfinished[output as usize]);
        let level = match output {
            Output::Out => Level::Info,
            Output::Err => Level::Warn,
        };
        if !bytes.trim_ascii().is_empty() {
            self.log(level, String::from_utf8_lossy(bytes.trim_ascii_end()).into_owned());
        }
    }

    /// Logs what a call printed without ending the line.
    pub fn flush_output(&mut self) {
        self.log_line(Output::Out);
        self.log_line(Output::Err);
    }
}

pub(super) fn error(it: &mut Interface) -> Result<()> {
    it.define("[method]error.to-debug-string", |it, (error,)| match it.held(&error)? {
        Handle::Error(text) => Ok(text.clone()),
        _ => wrong_sort(),
    })
}

pub(super) fn streams(it: &mut Interface) -> Result<()> {
    // Nothing here is ever pending, so the blocking calls are the others.
    for blocking in ["", "blocking-"] {
        it.define(&format!("[method]input-stream.{blocking}read"), |it, (stream, length)| {
            it.read_stream(&stream, length)
        })?;
        it.define(&format!("[method]input-stream.{blocking}skip"), |it, (stream, length)| {
            Ok(it.read_stream(&stream, length)?.map(|bytes| bytes.len() as u64))
        })?;
        it.define(&format!("[method]output-stream.{blocking}flush"), |_, _: (Held,)| {
            Streamed::Ok(Ok(()))
        })?;
    }
    for name in ["write", "blocking-write-and-flush"] {
        it.define(
            &format!("[method]output-stream.{name}"),
            |it, (stream, bytes): (_, Vec<u8>)| it.write_stream(&stream, &bytes),
        )?;
    }
    for stream in ["input-stream", "output-stream"] {
        it.define(&format!("[method]{stream}.subscribe"), |it, _: (Held,)| {
            it.hand_out(Handle::Pollable(0))
        })?;
    }
    it.define("[method]output-stream.check-write", |_, _: (Held,)| Streamed::Ok(Ok(PIECE)))
}
