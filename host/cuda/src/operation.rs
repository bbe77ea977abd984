//! One piece of work for a stream, with every address and size settled.

use std::ffi::c_void;
use std::ptr::null_mut;

use bytemuck::Pod;
use trainer_core::{DType, Result};

use crate::api::call;
use crate::api::driver::cuLaunchKernel;
use crate::compile::cudnn::Convolution;
use crate::compile::product::Gemm;
use crate::context::Context;
use crate::driver::{Address, Stream};
use crate::modules::Function;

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
    pub sums: Address,
    /// Changes whenever one of the three may have been freed, though its address may come again.
    pub era: u64,
}

/// An address, or so many bytes past one of the [`Bases`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum At {
    Fixed(Address),
    Arena(usize),
    Scratch(usize),
    Sums(usize),
}

impl At {
    pub fn address(self, bases: &Bases) -> Address {
        match self {
            Self::Fixed(address) => address,
            Self::Arena(offset) => bases.arena + offset as u64,
            Self::Scratch(offset) => bases.scratch + offset as u64,
            Self::Sums(offset) => bases.sums + offset as u64,
        }
    }

    pub fn plus(self, bytes: usize) -> Self {
        match self {
            Self::Fixed(address) => Self::Fixed(address + bytes as u64),
            Self::Arena(offset) => Self::Arena(offset + bytes),
            Self::Scratch(offset) => Self::Scratch(offset + bytes),
            Self::Sums(offset) => Self::Sums(offset + bytes),
        }
    }

    pub fn pointer(self, bases: &Bases) -> *mut c_void {
        self.address(bases) as *mut c_void
    }
}

pub(crate) enum Operation {
    Launch(Launch),
    Zero { at: At, bytes: usize },
    Copy { to: At, from: At, bytes: usize },
    Gemm(Gemm),
    Convolution(Box<Convolution>),
}

impl Operation {
    pub fn enqueue(&self, context: &Context, bases: &Bases) -> Result<()> {
        let stream = &context.stream;
        match self {
            Self::Launch(launch) => launch.enqueue(stream, bases),
            Self::Zero { at, bytes } => stream.zero(at.address(bases), *bytes),
            Self::Copy { to, from, bytes } => {
                stream.copy(to.address(bases), from.address(bases), *bytes)
            }
            Self::Gemm(gemm) => gemm.enqueue(&context.blas, bases),
            Self::Convolution(convolution) => convolution.enqueue(bases),
        }
    }
}

/// A kernel with its arguments, which must be of the types and in the order that it declares.
pub(crate) struct Launch {
    function: Function,
    blocks: usize,
    /// Each argument starts a word.
    words: Vec<u64>,
    starts: Vec<usize>,
    pointers: Vec<(usize, At)>,
}

impl Launch {
    /// For a kernel that loops over its grid, with work for that many threads.
    pub fn over(function: Function, threads: usize) -> Self {
        Self::of_blocks(function, threads.div_ceil(BLOCK).min(MOST_BLOCKS))
    }

    pub fn of_blocks(function: Function, blocks: usize) -> Self {
        Self { function, blocks, words: Vec::new(), starts: Vec::new(), pointers: Vec::new() }
    }

    pub fn pointer(mut self, at: At) -> Self {
        self.pointers.push((self.words.len(), at));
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

    pub fn enqueue(&self, stream: &Stream, bases: &Bases) -> Result<()> {
        if self.blocks == 0 {
            return Ok(());
        }
        let mut words = self.words.clone();
        self.pointers.iter().for_each(|&(word, at)| words[word] = at.address(bases));
        let first = words.as_mut_ptr();
        let mut arguments: Vec<*mut c_void> =
            self.starts.iter().map(|&start| first.wrapping_add(start).cast()).collect();
        let (blocks, threads) = (self.blocks as u32, BLOCK as u32);
        // SAFETY: the driver copies the arguments, which are as the kernel declares them.
        unsafe {
            call!(cuLaunchKernel(
                self.function.0,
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
