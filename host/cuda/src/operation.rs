//! One piece of work for a stream. It is plain data, which can be counted where there is no GPU.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;

use bytemuck::Pod;
use trainer_core::Result;

use crate::api::call;
use crate::api::driver::cuLaunchKernel;
use crate::blas::Gemm;
use crate::context::Context;
use crate::cost::Cost;
use crate::cudnn::GraphCall;
use crate::driver::Stream;
use crate::modules::{KernelName, Modules};
use crate::slice::{Bases, Slice};

/// As in common.cu.
pub(crate) const BLOCK: usize = 256;
pub(crate) const WARP: usize = 32;
/// Kernels loop over their grid, so more blocks than this would only be queued.
const MOST_BLOCKS: usize = 1 << 16;

pub(crate) enum Call {
    Launch(Launch),
    Copy { to: Slice, from: Slice },
    Gemm(Gemm),
    Cudnn(GraphCall),
}

pub(crate) struct Operation {
    pub call: Call,
    /// The task that it is a part of, with its shapes.
    pub task: Rc<str>,
}

impl Operation {
    /// Compiles and loads its kernel, which must not wait for a capture or an all-reduce to begin.
    pub fn prepare(&self, modules: &Modules) -> Result<()> {
        match &self.call {
            Call::Launch(launch) => modules.function(&launch.kernel).map(drop),
            _ => Ok(()),
        }
    }

    pub fn enqueue(&self, context: &Context, bases: &Bases) -> Result<()> {
        let stream = &context.stream;
        let enqueued = match &self.call {
            Call::Launch(launch) => launch.enqueue(&context.modules, stream, bases),
            Call::Copy { to, from } => {
                stream.copy(to.address(bases), from.address(bases), to.bytes)
            }
            Call::Gemm(gemm) => context.blas.enqueue(gemm, stream, bases),
            Call::Cudnn(call) => {
                context.cudnn.as_ref().expect("it chose the engine").enqueue(call, bases)
            }
        };
        enqueued.map_err(|error| error.at(&self.task))
    }

    pub fn cost(&self) -> Cost {
        let cost = match &self.call {
            Call::Launch(launch) => Cost::new(&launch.kernel.kind(), launch.read, launch.written),
            Call::Copy { to, .. } => Cost::new("memcpy", to.bytes, to.bytes),
            Call::Gemm(gemm) => gemm.cost(),
            Call::Cudnn(call) => call.cost(),
        };
        Cost { task: self.task.to_string(), ..cost }
    }
}

/// A kernel with its arguments, which must be of the types and in the order that it declares.
pub(crate) struct Launch {
    kernel: KernelName,
    blocks: usize,
    /// Each argument starts a word.
    words: Vec<u64>,
    starts: Vec<usize>,
    pointers: Vec<(usize, Slice)>,
    read: usize,
    written: usize,
}

impl Launch {
    /// For a kernel that loops over its grid, with work for that many threads.
    pub fn over(kernel: KernelName, threads: usize) -> Self {
        Self::of_blocks(kernel, threads.div_ceil(BLOCK).min(MOST_BLOCKS))
    }

    pub fn of_blocks(kernel: KernelName, blocks: usize) -> Self {
        let (words, starts, pointers) = Default::default();
        Self { kernel, blocks, words, starts, pointers, read: 0, written: 0 }
    }

    /// Of its kernel's module.
    pub fn source(&self) -> String {
        self.kernel.source().0
    }

    pub fn is_empty(&self) -> bool {
        self.blocks == 0
    }

    pub fn reads(mut self, slice: Slice) -> Self {
        self.read += slice.bytes;
        self.pointer(slice)
    }

    pub fn writes(mut self, slice: Slice) -> Self {
        self.written += slice.bytes;
        self.pointer(slice)
    }

    pub fn updates(mut self, slice: Slice) -> Self {
        self.read += slice.bytes;
        self.writes(slice)
    }

    fn pointer(mut self, slice: Slice) -> Self {
        self.pointers.push((self.words.len(), slice));
        self.value(0u64)
    }

    pub fn value(self, value: impl Pod) -> Self {
        self.values(&[value])
    }

    /// One argument, whose size is known only at run time.
    pub fn values(mut self, values: &[impl Pod]) -> Self {
        let (bytes, start): (&[u8], _) = (bytemuck::cast_slice(values), self.words.len());
        self.starts.push(start);
        self.words.resize(start + bytes.len().div_ceil(size_of::<u64>()), 0);
        bytemuck::cast_slice_mut(&mut self.words[start..])[..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// A `u32`. No buffer has more elements than that holds.
    pub fn count(self, count: usize) -> Self {
        self.value(count as u32)
    }

    pub fn enqueue(&self, modules: &Modules, stream: &Stream, bases: &Bases) -> Result<()> {
        let (function, mut words) = (modules.function(&self.kernel)?, self.words.clone());
        self.pointers.iter().for_each(|&(word, at)| words[word] = at.address(bases));
        let first = words.as_mut_ptr();
        let mut arguments: Vec<*mut c_void> =
            self.starts.iter().map(|&start| first.wrapping_add(start).cast()).collect();
        let (blocks, threads) = (self.blocks as u32, BLOCK as u32);
        // SAFETY: the driver copies the arguments, which are as the kernel declares them.
        unsafe {
            call!(cuLaunchKernel(
                function.0,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream.0,
                arguments.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}
