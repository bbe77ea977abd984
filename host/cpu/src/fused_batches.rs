//! Runs several micro-batches of one plan fused, with the same bits as one by one.
//!
//! Small micro-batches make small kernels, and each writes a whole gradient. Here every buffer
//! holds all the micro-batches end to end, so most kernels take them in one call, and a dense
//! layer's gradients are added up in the tree before they leave the registers.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use trainer_graph::{
    Axis, Buffer, Chain, ElementType, Function, Instruction, Kernel, Lines, Lookup, Matmul,
    Operand, Place, Plan, View,
};

use crate::aligned::LINE;
use crate::gemm::{DEPTH, MOST_LEAVES};

/// Past this much working memory kernels are large already, and fusing must cost no more.
const CACHED_BYTES: usize = 8 << 20;

#[expect(clippy::large_enum_variant, reason = "most are of the largest kind")]
pub(crate) enum FusedTask {
    /// For all the micro-batches, or for the one whose key it takes.
    Task { task: Instruction, leaf: usize },
    /// A matmul whose depth runs over all the micro-batches, with the tree's sum for its result.
    Matmul { product: Matmul, factors: [Buffer; 2], output: Buffer },
    /// The tree's sum of the gradients of an embedding, from the rows that each micro-batch has read.
    Embedding { lookup: Lookup, gradient: Buffer, indices: Buffer, output: Buffer },
    /// The tree's sum of a summand from each micro-batch.
    Sum { summands: Buffer, output: Buffer },
}

/// A plan for `leaves` micro-batches, which are a whole subtree.
pub(crate) struct FusedBatches {
    pub leaves: usize,
    pub arena_bytes: usize,
    /// The forward part and the backward part.
    pub parts: [Vec<FusedTask>; 2],
    /// By a summand's place in the gradient buffer: where the micro-batches' own wait in the arena.
    summands: HashMap<usize, usize>,
}

impl FusedBatches {
    /// The most micro-batches for which it pays.
    pub fn most(plan: &Plan, grad_len: usize) -> usize {
        let pays = |&levels: &usize| {
            // One by one, a gradient would wait at each level of the tree.
            let one_by_one = plan.arena_bytes() + levels * grad_len * size_of::<f32>();
            let budget = CACHED_BYTES.max(one_by_one);
            plan.arena_bytes() << levels <= budget
                && Self::new(plan, 1 << levels).arena_bytes <= budget
        };
        1 << (1..=MOST_LEAVES.ilog2() as usize).rev().find(pays).unwrap_or(0)
    }

    pub fn new(plan: &Plan, leaves: usize) -> Self {
        let (parts, summands) = Default::default();
        let mut this = Self { leaves, arena_bytes: leaves * plan.arena_bytes(), parts, summands };
        let [prologue, forward, backward] = plan.parts();
        let updated =
            backward.iter().filter(|it| it.kernel.updates_output()).map(|it| &it.outputs[0]);
        let read: HashSet<_> =
            backward.iter().flat_map(|it| &it.inputs).chain(updated).map(|it| it.place).collect();
        let (mut grads, embeddings) = (Vec::new(), embeddings(plan));
        for (part, tasks) in [(0, prologue), (0, forward), (1, backward)] {
            for task in tasks {
                if embeddings.contains(&task.outputs[0].place) {
                    if let Kernel::ScatterAdd(lookup) = task.kernel {
                        let [gradient, indices] = [0, 1].map(|nth| this.all(task.inputs[nth]));
                        let output = task.outputs[0];
                        this.parts[part].push(FusedTask::Embedding {
                            lookup,
                            gradient,
                            indices,
                            output,
                        });
                    }
                    continue;
                }
                if let Some(product) = this.summed_product(task, &read) {
                    this.parts[part].push(product);
                    continue;
                }
                grads.extend(task.outputs.iter().filter_map(|&output| this.reserve(output)));
                let strides = match this.widened(task) {
                    Some(kernel) => {
                        vec![FusedTask::Task {
                            task: Instruction { kernel, ..task.moved(|it| this.all(it)) },
                            leaf: 0,
                        }]
                    }
                    None => (0..leaves).map(|leaf| this.alone(task, leaf)).collect(),
                };
                this.parts[part].extend(strides);
            }
        }
        this.parts[1].extend(grads);
        this
    }

    /// All the micro-batches' values of a buffer. They share the variables and constants.
    pub fn all(&self, buffer: Buffer) -> Buffer {
        let start = match buffer.place {
            Place::Arena(start) => start * self.leaves,
            // One that is empty was never written.
            Place::GradBuffer(offset) => self.summands.get(&offset).copied().unwrap_or(0),
            Place::State(_) | Place::Frozen(_) | Place::Constant(_) => return buffer,
        };
        Buffer { place: Place::Arena(start), count: buffer.count * self.leaves, ..buffer }
    }

    fn alone(&self, task: &Instruction, leaf: usize) -> FusedTask {
        let own = |buffer: Buffer| match self.all(buffer).place {
            Place::Arena(start) => {
                Buffer { place: Place::Arena(start + leaf * buffer.bytes()), ..buffer }
            }
            _ => buffer,
        };
        FusedTask::Task { task: task.moved(own), leaf }
    }

    /// Makes room for a summand, and gives what adds it up.
    fn reserve(&mut self, output: Buffer) -> Option<FusedTask> {
        let Place::GradBuffer(offset) = output.place else { return None };
        let Entry::Vacant(place) = self.summands.entry(offset) else { return None };
        place.insert(self.arena_bytes);
        self.arena_bytes += (self.leaves * output.count).next_multiple_of(LINE) * size_of::<f32>();
        Some(FusedTask::Sum { summands: self.all(output), output })
    }

    /// A weight's gradient, if no later instruction reads a micro-batch's own.
    fn summed_product(&self, task: &Instruction, read: &HashSet<Place>) -> Option<FusedTask> {
        let (Instruction { kernel, inputs, .. }, output) = (task, &task.outputs[0]);
        let (&Kernel::Matmul(one), &[left, right]) = (kernel, &inputs[..]) else { return None };
        let product = Matmul { depth: one.depth * self.leaves, ..one };
        let fits = (product.batch, product.transposed) == (1, [true, false])
            && (1..=DEPTH).contains(&product.depth)
            && inputs.iter().all(|it| is_own(it) && it.element == ElementType::Float32)
            && matches!(output.place, Place::GradBuffer(_))
            && !read.contains(&output.place);
        let factors = [left, right].map(|factor| self.all(factor));
        fits.then_some(FusedTask::Matmul { product, factors, output: *output })
    }

    /// The kernel for all the micro-batches at once, if that changes the order of no sum.
    fn widened(&self, Instruction { kernel, inputs, .. }: &Instruction) -> Option<Kernel> {
        let leaves = self.leaves;
        let more = |lines: Lines| Lines { outer: lines.outer * leaves, ..lines };
        let each = |it: Lookup| (!it.shared).then(|| Lookup { lines: more(it.lines), ..it });
        let own = inputs.iter().take_while(|input| is_own(input)).count();
        let is_layer = own == 1 && !inputs[1..].iter().any(is_own);
        Some(match *kernel {
            Kernel::Matmul(it) if is_layer && it.batch == 1 && !it.transposed[0] => {
                Kernel::Matmul(Matmul { rows: it.rows * leaves, ..it })
            }
            Kernel::Chain(ref chain)
                if !chain.links.iter().any(|it| matches!(it.function, Function::Random { .. })) =>
            {
                let loads = chain.loads.iter().zip(inputs).map(|(view, input)| {
                    let outer = Axis::new(leaves, if is_own(input) { input.count } else { 0 });
                    View::new(view.offset(), [outer].into_iter().chain(view.axes().iter().copied()))
                });
                let (count, loads, lines) =
                    (chain.count * leaves, loads.collect(), chain.lines.map(more));
                Kernel::Chain(Chain { count, loads, lines, ..chain.clone() })
            }
            Kernel::LayerNorm(mut rows) if is_layer => {
                rows.count *= leaves;
                Kernel::LayerNorm(rows)
            }
            _ if own < inputs.len() => return None,
            Kernel::Matmul(it) => Kernel::Matmul(Matmul { batch: it.batch * leaves, ..it }),
            Kernel::Concat { rows } => Kernel::Concat { rows: rows * leaves },
            Kernel::Argmax(lines) => Kernel::Argmax(more(lines)),
            Kernel::Softmax { log, lines } => Kernel::Softmax { log, lines: more(lines) },
            Kernel::Gather(lookup) => Kernel::Gather(each(lookup)?),
            Kernel::ScatterAdd(lookup) => Kernel::ScatterAdd(each(lookup)?),
            _ => return None,
        })
    }
}

/// The gradients that are only cleared, and then given the rows of one lookup.
fn embeddings(plan: &Plan) -> HashSet<Place> {
    let is_zero = |buffer: Buffer| matches!(buffer.place, Place::Constant(nth) if plan.constants()[nth].values::<f32>() == Ok(&[0.0]));
    let mut users = HashMap::<Place, Vec<&Instruction>>::new();
    for task in plan.parts()[2] {
        let places = task.buffers().map(|it| it.place);
        for place in places.filter(|it| matches!(it, Place::GradBuffer(_))) {
            users.entry(place).or_default().push(task);
        }
    }
    let is_embedding = |users: &[&Instruction]| match users {
        [Instruction { kernel: Kernel::Chain(clear), inputs, .. }, scatter] => {
            matches!(scatter.kernel, Kernel::ScatterAdd(it) if it.shared && it.lines.outer == 1)
                && scatter.inputs.iter().all(is_own)
                && clear.stores == [Operand::Load(0)]
                && clear.folds.is_empty()
                && is_zero(inputs[0])
        }
        _ => false,
    };
    users.into_iter().filter(|(_, users)| is_embedding(users)).map(|(place, _)| place).collect()
}

/// Whether each micro-batch has its own.
fn is_own(buffer: &Buffer) -> bool {
    matches!(buffer.place, Place::Arena(_) | Place::GradBuffer(_))
}
