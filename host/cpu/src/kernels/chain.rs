//! Runs a chain of elementwise kernels a block at a time, so that what passes between them stays
//! in the first-level cache.

use std::slice;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use trainer_core::{DType, Key, Result, with_dtype};
use trainer_graph::{Buffer, Chain, LONGEST_CHAIN, Operand};

use super::elementwise::Block;
use crate::aligned::{Aligned, LINE};
use crate::dispatcher::{Dispatcher, TASK, prefetch_lines, vectorised};
use crate::memory::Memory;

const BLOCK: usize = 512;
/// The floats that hold a block of any type. The odd line keeps registers out of one cache set.
const REGISTER: usize = 2 * BLOCK + LINE;
const MOST_LOADS: usize = 3 * LONGEST_CHAIN;

/// Where an operand's current block is.
#[derive(Clone, Copy)]
enum Home {
    Memory(*mut u8),
    Register(usize),
    /// A broadcast from that memory, which is spelled out in that register.
    Spelled(*const u8, usize),
}

struct Homes {
    loads: [Home; MOST_LOADS],
    links: [Home; LONGEST_CHAIN],
    registers: usize,
    /// The first few buffers of floats that are read or written in full.
    streams: [*const f32; 6],
    stream_count: usize,
    /// The floats of a block, over the links.
    share: usize,
}

// SAFETY: through its addresses, each task writes only its own elements.
unsafe impl Sync for Homes {}

impl Homes {
    fn new(chain: &Chain, address: impl Fn(&Buffer) -> *mut u8) -> Self {
        let nowhere = Home::Register(0);
        let mut homes = Self {
            loads: [nowhere; MOST_LOADS],
            links: [nowhere; LONGEST_CHAIN],
            registers: 0,
            streams: [std::ptr::null(); 6],
            stream_count: 0,
            share: BLOCK.div_ceil(chain.links.len()).next_multiple_of(LINE),
        };
        let is_stream = |it: &Buffer| it.count == chain.count && it.dtype == DType::Float32;
        let streams = chain.loads.iter().copied().chain(chain.stores()).filter(is_stream);
        for (place, stream) in
            homes.streams.iter_mut().zip(streams).filter(|_| chain.links.len() > 2)
        {
            (*place, homes.stream_count) = (address(&stream).cast(), homes.stream_count + 1);
        }
        let mut last_reads = [0; LONGEST_CHAIN];
        for (reader, link) in chain.links.iter().enumerate() {
            for operand in &link.operands {
                if let Operand::Link(maker) = *operand {
                    last_reads[maker] = reader;
                }
            }
        }
        let mut free_from = [0; LONGEST_CHAIN];
        for (nth, link) in chain.links.iter().enumerate() {
            homes.links[nth] = if link.is_stored {
                Home::Memory(address(&link.instruction.output))
            } else {
                let free = free_from.iter().take_while(|&&from| from > nth).count();
                free_from[free] = last_reads[nth] + 1;
                homes.registers = homes.registers.max(free + 1);
                Home::Register(free)
            };
        }
        for (home, load) in homes.loads.iter_mut().zip(&chain.loads) {
            *home = Home::Memory(address(load));
            if load.count != chain.count {
                *home = Home::Spelled(address(load), homes.registers);
                homes.registers += 1;
            }
        }
        homes
    }
}

pub(super) fn run(
    dispatcher: &Dispatcher,
    scratch: &mut Aligned,
    memory: &mut Memory,
    chain: &Chain,
    key: Key,
) -> Result<()> {
    let homes = Homes::new(chain, memory.addresses());
    let scratch = (scratch, homes.registers * REGISTER);
    dispatcher.with_scratch(chain.count.div_ceil(TASK), scratch, &|task, _, registers| {
        let (registers, mut phases) = (registers.as_mut_ptr(), [None; MOST_LOADS]);
        let end = chain.count.min((task + 1) * TASK);
        vectorised(
            dispatcher.arch,
            #[inline(always)]
            || {
                for start in (task * TASK..end).step_by(BLOCK) {
                    let len = BLOCK.min(end - start);
                    // SAFETY: the homes are this chain's, and no other task has these elements.
                    unsafe {
                        Pass { chain, homes: &homes, registers, start, len }.run(&mut phases, key)
                    };
                }
            },
        );
    })
}

/// One block's way through the chain.
struct Pass<'a> {
    chain: &'a Chain,
    homes: &'a Homes,
    registers: *mut f32,
    start: usize,
    len: usize,
}

impl Pass<'_> {
    #[inline(always)]
    fn bytes(&self, home: Home, buffer: &Buffer) -> (*mut u8, usize) {
        let width = buffer.dtype.bytes();
        let start = match home {
            Home::Memory(all) => all.wrapping_add(self.start * width),
            Home::Register(nth) | Home::Spelled(_, nth) => {
                self.registers.wrapping_add(nth * REGISTER).cast()
            }
        };
        (start, self.len * width)
    }

    /// Asks for a link's share of the next block, so that memory is busy while the links compute.
    #[inline(always)]
    fn fetch_ahead(&self, link: usize) {
        let Homes { streams, stream_count, share, .. } = *self.homes;
        for stream in &streams[..stream_count] {
            prefetch_lines(stream.wrapping_add(self.start + BLOCK + link * share), share);
        }
    }

    /// `phases` says where in its period each broadcast's register starts.
    ///
    /// # Safety
    ///
    /// The homes must be the chain's, and the registers and the block this thread's alone.
    #[inline(always)]
    unsafe fn run(&self, phases: &mut [Option<usize>], key: Key) {
        let Self { chain, homes, .. } = *self;
        for ((load, home), held) in chain.loads.iter().zip(&homes.loads).zip(phases) {
            let Home::Spelled(values, _) = *home else { continue };
            let phase = if load.count == 1 { 0 } else { self.start % (load.count * load.run) };
            // A task's first block is its longest.
            if held.replace(phase) != Some(phase) {
                let (start, len) = self.bytes(*home, load);
                // SAFETY: the chain stores nothing over a broadcast, and this register is its own.
                let (values, block) = unsafe {
                    (
                        slice::from_raw_parts(values, load.bytes()),
                        slice::from_raw_parts_mut(start, len),
                    )
                };
                with_dtype!(load.dtype, T => {
                    spell::<T>(cast_slice(values), load.run, phase, cast_slice_mut(block));
                });
            }
        }
        for (nth, (link, &home)) in chain.links.iter().zip(&homes.links).enumerate() {
            self.fetch_ahead(nth);
            let (instruction, mut inputs) = (&link.instruction, [&[][..]; 3]);
            for ((input, operand), buffer) in
                inputs.iter_mut().zip(&link.operands).zip(&instruction.inputs)
            {
                let (start, len) = match *operand {
                    Operand::Load(nth) => self.bytes(homes.loads[nth], buffer),
                    Operand::Link(nth) => self.bytes(homes.links[nth], buffer),
                };
                // SAFETY: the block lies within its home, and is written by now.
                *input = unsafe { slice::from_raw_parts(start, len) };
            }
            let (start, len) = self.bytes(home, &instruction.output);
            // SAFETY: an instruction's output overlaps none of its inputs, in memory or in registers.
            let output = unsafe { slice::from_raw_parts_mut(start, len) };
            Block { inputs, output }.compute(instruction, self.start, key);
        }
    }
}

/// Element `i` of the block is `values[(phase + i) / run % len]`.
#[inline(always)]
fn spell<T: Pod>(values: &[T], run: usize, phase: usize, mut block: &mut [T]) {
    if let [value] = *values {
        return block.fill(value);
    }
    let (mut index, mut done) = (phase / run, phase % run);
    while !block.is_empty() {
        let alike = if run == 1 { values.len() - index } else { run - done };
        let (part, after) = block.split_at_mut(alike.min(block.len()));
        if run == 1 {
            part.copy_from_slice(&values[index..][..part.len()]);
            index = 0;
        } else {
            part.fill(values[index]);
            (index, done) = (if index + 1 == values.len() { 0 } else { index + 1 }, 0);
        }
        block = after;
    }
}
