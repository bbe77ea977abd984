//! One piece of work for a stream. It is plain data, which can be counted where there is no GPU.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;

use bytemuck::Pod;
use trainer_core::{DType, Result};

use crate::api::call;
use crate::api::driver::cuLaunchKernel;
use crate::compile::cudnn::ConvolutionCall;
use crate::compile::product::Gemm;
use crate::context::Context;
use crate::driver::{Address, Stream};
use crate::modules::{KernelName, Modules};

/// As in common.cu.
pub(crate) const BLOCK: usize = 256;
pub(crate) const WARP: usize = 32;
/// Kernels loop over their grid, so more blocks than this would only be queued.
const MOST_BLOCKS: usize = 1 << 16;

/// The memories whose addresses are not known when a plan is compiled.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Bases {
    pub arena: Address,
    pub scratch: Address,
    pub grads: Address,
    /// Changes whenever one of the three may have been freed, though its address may come again.
    pub era: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Base {
    Zero,
    Arena,
    Scratch,
    GradBuffer,
}

/// Device memory that an operation uses: where it starts, and how much of it is touched.
#[derive(Clone, Copy)]
pub(crate) struct Slice {
    base: Base,
    offset: u64,
    pub bytes: usize,
}

impl Slice {
    pub fn new(base: Base, offset: usize, bytes: usize) -> Self {
        Self { base, offset: offset as u64, bytes }
    }

    pub fn at(address: Address, bytes: usize) -> Self {
        Self { base: Base::Zero, offset: address, bytes }
    }

    pub fn address(self, bases: &Bases) -> Address {
        self.offset
            + match self.base {
                Base::Zero => 0,
                Base::Arena => bases.arena,
                Base::Scratch => bases.scratch,
                Base::GradBuffer => bases.grads,
            }
    }

    pub fn pointer(self, bases: &Bases) -> *mut c_void {
        self.address(bases) as *mut c_void
    }

    /// Every base is aligned to [`ALIGNMENT`](crate::compile::ALIGNMENT).
    pub fn is_aligned_to(self, bytes: u64) -> bool {
        self.offset.is_multiple_of(bytes)
    }

    pub fn part(self, start: usize, bytes: usize) -> Self {
        Self { offset: self.offset + start as u64, bytes, ..self }
    }

    /// For a kernel that touches no more than this much of it.
    pub fn at_most(self, bytes: usize) -> Self {
        self.part(0, bytes.min(self.bytes))
    }
}

pub(crate) enum Call {
    Launch(Launch),
    Zero(Slice),
    Copy { to: Slice, from: Slice },
    Gemm(Gemm),
    Convolution(ConvolutionCall),
}

pub(crate) struct Operation {
    pub call: Call,
    /// The task that it is a part of, with its shapes.
    pub task: Rc<str>,
}

/// What an operation asks of the card.
#[derive(Clone, Debug, Default)]
pub struct Cost {
    /// The kernel, or the library's call.
    pub kind: String,
    /// The task that it is a part of, with its shapes.
    pub task: String,
    /// The library's, where it lets us choose one.
    pub algorithm: Option<String>,
    /// Each operand counts once, as if nothing were read again.
    pub read: usize,
    pub written: usize,
    /// Of matmuls and convolutions alone.
    pub flops: usize,
}

impl Cost {
    pub(crate) fn new(kind: &str, read: usize, written: usize) -> Self {
        Self { kind: kind.into(), read, written, ..Self::default() }
    }
}

impl Operation {
    /// Compiles and loads its kernel, which must not wait for a capture or a reduction to begin.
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
            Call::Zero(at) => stream.zero(at.address(bases), at.bytes),
            Call::Copy { to, from } => {
                stream.copy(to.address(bases), from.address(bases), to.bytes)
            }
            Call::Gemm(gemm) => gemm.enqueue(&context.blas, bases),
            Call::Convolution(call) => {
                context.cudnn.as_ref().expect("it chose the algorithm").enqueue(call, bases)
            }
        };
        enqueued.map_err(|error| error.at(&self.task))
    }

    pub fn cost(&self) -> Cost {
        let cost = match &self.call {
            Call::Launch(launch) => Cost::new(launch.kernel.kind(), launch.read, launch.written),
            Call::Zero(at) => Cost::new("memset", 0, at.bytes),
            Call::Copy { to, .. } => Cost::new("memcpy", to.bytes, to.bytes),
            Call::Gemm(gemm) => gemm.cost(),
            Call::Convolution(call) => call.cost(),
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

    pub fn value(mut self, value: impl Pod) -> Self {
        let (bytes, start) = (bytemuck::bytes_of(&value), self.words.len());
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

/// The name of a kernel that only moves elements, and so goes by their width.
pub(crate) fn for_width(name: &str, dtype: DType) -> String {
    format!("{name}_{}", dtype.bytes())
}
