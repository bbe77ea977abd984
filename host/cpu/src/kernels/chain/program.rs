//! A chain with a place for each of its values, and one block's way through it.

use std::ops::Range;
use std::slice;

use bytemuck::Pod;
use pulp::Arch;
use trainer_core::{DType, Key};
use trainer_graph::{Buffer, Chain, ElementType, Instruction, Operand, View};

use crate::aligned::LINE;
use crate::bf16;
use crate::dispatcher::{prefetch_lines, vectorised};
use crate::gemm::Finished;
use crate::kernels::elementwise::Block;
use crate::kernels::movement::{Runs, contiguous_start};
use crate::kernels::reduce;
use crate::memory::{typed, typed_mut};

pub(super) const BLOCK: usize = 512;
/// The floats that hold a block of any type. The odd line keeps registers out of one cache set.
const REGISTER: usize = 2 * BLOCK + LINE;
const MOST: usize = Chain::MOST_OPERANDS;
const MOST_STREAMS: usize = 6;

pub(in crate::kernels) struct Program<'a> {
    instruction: &'a Instruction,
    chain: &'a Chain,
    key: Key,
    /// Of the inputs, and then of what is stored.
    addresses: [*mut u8; MOST],
    /// Of each load, and then of each link. Those of the folds come first.
    registers: [u8; MOST],
    register_count: usize,
    /// The first few buffers of floats that are read or written in full, and the bytes of their elements.
    streams: [(*const u8, usize); MOST_STREAMS],
    stream_count: usize,
}

// SAFETY: through its addresses, each thread writes only its own elements.
unsafe impl Sync for Program<'_> {}

impl<'a> Program<'a> {
    pub fn new(
        instruction: &'a Instruction,
        chain: &'a Chain,
        key: Key,
        address: impl Fn(&Buffer) -> *mut u8,
    ) -> Self {
        let (addresses, streams) =
            ([std::ptr::null_mut(); MOST], [(std::ptr::null(), 0); MOST_STREAMS]);
        let mut this = Self {
            instruction,
            chain,
            key,
            addresses,
            registers: [0; MOST],
            register_count: 0,
            streams,
            stream_count: 0,
        };
        let (loads, folds) = (chain.loads.len(), chain.folds.len());
        for (nth, buffer) in instruction.buffers().take(loads + chain.stores.len()).enumerate() {
            this.addresses[nth] = address(buffer);
            let is_whole = chain.loads.get(nth).is_none_or(|view| view.is_whole(buffer.count));
            let stream = (this.addresses[nth].cast_const(), buffer.element.bytes());
            let is_new = this.stream_count < MOST_STREAMS && !this.streams.contains(&stream);
            if is_whole && is_new && buffer.element.dtype() == DType::Float32 {
                this.streams[this.stream_count] = stream;
                this.stream_count += 1;
            }
        }

        // A link's register is free again once its last reader has run.
        let (mut last_reads, mut free_from) = ([0; MOST], [0; MOST]);
        let reads = chain
            .links
            .iter()
            .enumerate()
            .flat_map(|(nth, link)| link.operands.iter().map(move |&it| (nth, it)));
        for (reader, operand) in reads.chain(chain.results().map(|it| (MOST, it))) {
            last_reads[this.slot(operand)] = reader;
        }
        this.register_count = folds + loads;
        (0..loads).for_each(|nth| this.registers[nth] = (folds + nth) as u8);
        for nth in 0..chain.links.len() {
            let free = free_from.iter().take_while(|&&from| from > nth).count();
            free_from[free] = last_reads[loads + nth] + 1;
            this.registers[loads + nth] = (folds + loads + free) as u8;
            this.register_count = this.register_count.max(folds + loads + free + 1);
        }
        this
    }

    /// What a thread needs for its registers.
    pub fn floats(&self) -> usize {
        self.register_count * REGISTER
    }

    pub(super) fn pass<'p>(&'p self, registers: &'p mut [f32]) -> Pass<'p> {
        let (registers, mut blocks) =
            (registers[..self.floats()].as_mut_ptr(), [std::ptr::null_mut(); MOST]);
        let used = self.registers.iter().take(self.chain.loads.len() + self.chain.links.len());
        for (block, &nth) in blocks.iter_mut().zip(used) {
            *block = registers.wrapping_add(usize::from(nth) * REGISTER).cast();
        }
        Pass { program: self, registers, blocks, held: [(0, 0); MOST] }
    }

    /// Runs a chain without folds on a block of a matmul's result.
    ///
    /// # Safety
    ///
    /// No other thread may touch those elements of what the chain stores.
    pub unsafe fn run_on(
        &self,
        arch: Arch,
        registers: &mut [f32],
        Finished { first, count, stride }: Finished,
    ) {
        let mut pass = self.pass(registers);
        vectorised(
            arch,
            #[inline(always)]
            || {
                for run in
                    (0..count).map(|nth| first.start + nth * stride..first.end + nth * stride)
                {
                    for start in run.clone().step_by(BLOCK) {
                        let next = if start + BLOCK < run.end {
                            start + BLOCK
                        } else {
                            run.start + stride
                        };
                        // SAFETY: the caller vouches for these elements.
                        unsafe { pass.run(start..run.end.min(start + BLOCK), next, true) };
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn slot(&self, operand: Operand) -> usize {
        match operand {
            Operand::Load(nth) => nth,
            Operand::Link(nth) => self.chain.loads.len() + nth,
        }
    }

    #[inline(always)]
    fn dtype(&self, operand: Operand) -> DType {
        match operand {
            Operand::Load(nth) => self.instruction.inputs[nth].element.dtype(),
            Operand::Link(nth) => self.chain.links[nth].dtype,
        }
    }
}

/// One thread's run of a program.
pub(super) struct Pass<'a> {
    program: &'a Program<'a>,
    registers: *mut f32,
    /// Where the current block of each load and link is.
    blocks: [*mut u8; MOST],
    /// Which elements of its view each load's register holds: the first, and how many.
    held: [(u32, u32); MOST],
}

impl Pass<'_> {
    /// For each place in a block, the fold of that place in all blocks since the first.
    #[inline(always)]
    pub fn folded(&mut self, nth: usize, len: usize) -> &mut [f32] {
        assert!(nth < self.program.chain.folds.len() && len <= BLOCK);
        // SAFETY: it is that fold's register.
        unsafe { slice::from_raw_parts_mut(self.registers.add(nth * REGISTER), len) }
    }

    /// `next` is where the block after this one starts.
    ///
    /// # Safety
    ///
    /// No other thread may touch these elements of what the chain stores.
    #[inline(always)]
    pub unsafe fn run(&mut self, block: Range<usize>, next: usize, is_first: bool) {
        let (program @ &Program { chain, instruction, key, .. }, len) = (self.program, block.len());
        assert!(len <= BLOCK && block.end <= chain.count);
        for (nth, view) in chain.loads.iter().enumerate() {
            self.load(nth, view, &block);
        }
        let blocks = &self.blocks;
        // SAFETY: each is read only once it is written, and while no link writes it.
        let read = |it: Operand| unsafe {
            slice::from_raw_parts(blocks[program.slot(it)], len * program.dtype(it).bytes())
        };
        // Each link asks for its share of the next block, so that memory is busy while they compute.
        let share = len.div_ceil(chain.links.len().max(1)).next_multiple_of(LINE);
        for (nth, link) in chain.links.iter().enumerate() {
            let (first, count) = (next + nth * share, share.min(len.saturating_sub(nth * share)));
            for &(stream, bytes) in &program.streams[..program.stream_count] {
                prefetch_lines(
                    stream.wrapping_add(first * bytes).cast(),
                    count * bytes / size_of::<f32>(),
                );
            }
            let mut inputs = [&[][..]; 3];
            inputs
                .iter_mut()
                .zip(&link.operands)
                .for_each(|(input, &operand)| *input = read(operand));
            let from = link.operands.first().map_or(link.dtype, |&operand| program.dtype(operand));
            // SAFETY: a link's register is none of its operands'.
            let output = unsafe {
                slice::from_raw_parts_mut(blocks[chain.loads.len() + nth], len * link.dtype.bytes())
            };
            Block { inputs, output }.compute(link, from, block.start, key);
        }
        // The stores come last, since they may overwrite what was loaded.
        for (nth, &(fold, operand)) in chain.folds.iter().enumerate() {
            // SAFETY: it is that fold's register.
            let folded =
                unsafe { slice::from_raw_parts_mut(self.registers.add(nth * REGISTER), len) };
            if is_first {
                folded.copy_from_slice(typed(read(operand)))
            } else {
                reduce::join(fold, folded, typed(read(operand)))
            }
        }
        for (nth, (&operand, buffer)) in chain.stores.iter().zip(&instruction.outputs).enumerate() {
            let (all, width) = (program.addresses[chain.loads.len() + nth], buffer.element.bytes());
            // SAFETY: the caller vouches for the block, and no load is stored over itself.
            let to =
                unsafe { slice::from_raw_parts_mut(all.add(block.start * width), len * width) };
            match buffer.element {
                ElementType::BFloat16 => {
                    bf16::convert(typed(read(operand)), typed_mut(to), bf16::narrow)
                }
                ElementType::Float16 => bf16::convert(typed(read(operand)), typed_mut(to), |x| {
                    half::f16::from_f32(x).to_bits()
                }),
                _ => to.copy_from_slice(read(operand)),
            }
        }
    }

    /// Finds a block of a load in memory, or else gathers it in the load's register.
    #[inline(always)]
    fn load(&mut self, nth: usize, view: &View, block: &Range<usize>) {
        let (Buffer { element, count, .. }, all) =
            (self.program.instruction.inputs[nth], self.program.addresses[nth]);
        let first = match *view.axes() {
            [only] if only.stride == 0 => 0,
            [outer, inner] if outer.stride == 0 => block.start % inner.count,
            _ => block.start,
        };
        let register =
            self.registers.wrapping_add(usize::from(self.program.registers[nth]) * REGISTER).cast();
        self.blocks[nth] = register;
        if self.held[nth].0 as usize == first && self.held[nth].1 as usize >= block.len() {
            return;
        }
        let start = contiguous_start(view, block);
        if let Some(start) = start.filter(|_| !element.is_half()) {
            self.blocks[nth] = all.wrapping_add(start * element.bytes());
            return;
        }
        self.held[nth] = (first as u32, block.len() as u32);
        let from = (all, count, view.innermost().stride);
        if let (Some(start), ElementType::BFloat16) = (start, element) {
            // SAFETY: as below.
            return unsafe { gather([(0..block.len(), start)], from, register, bf16::widen) };
        }
        let runs = Runs::new(view, block.start, block.len());
        // SAFETY: the register is this load's own, and holds a block of any type.
        unsafe {
            match element {
                ElementType::Float32 => gather(runs, from, register, |x: f32| x),
                ElementType::BFloat16 => gather(runs, from, register, bf16::widen),
                ElementType::Float16 => gather(runs, from, register, bf16::widen_f16),
                ElementType::Int64 => gather(runs, from, register, |x: i64| x),
                ElementType::Uint8 => gather(runs, from, register, |x: u8| x),
            }
        }
    }
}

/// # Safety
///
/// `count` elements must be readable at `all`, none of those in the runs may be written meanwhile,
/// and `register` must have room for the runs.
#[inline(always)]
unsafe fn gather<T: Pod, U: Pod>(
    runs: impl IntoIterator<Item = (Range<usize>, usize)>,
    (all, count, stride): (*mut u8, usize, isize),
    register: *mut u8,
    convert: impl Fn(T) -> U,
) {
    for (run, at) in runs {
        assert!(at < count && at.wrapping_add_signed((run.len() - 1) as isize * stride) < count);
        // SAFETY: both ends of the run lie in the buffer, and the caller vouches for the rest.
        unsafe {
            let (from, to) = (
                all.cast::<T>().add(at),
                slice::from_raw_parts_mut(register.cast::<U>().add(run.start), run.len()),
            );
            match stride {
                0 => to.fill(convert(*from)),
                1 => bf16::convert(slice::from_raw_parts(from, to.len()), to, &convert),
                _ => to
                    .iter_mut()
                    .zip(0..)
                    .for_each(|(to, nth)| *to = convert(*from.offset(nth * stride))),
            }
        }
    }
}
