//! A compiled plan on the device, launched as CUDA graphs.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use trainer_base::Limits;
use trainer_base::watch::loading;
use trainer_core::Result;

use crate::context::Context;
use crate::driver::{Address, Graph, Memory};
use crate::operation::Operation;
use crate::slice::Bases;

pub(crate) struct Program {
    pub prologue: Sequence,
    pub forward: Sequence,
    /// One for each bucket.
    pub backward: Vec<Sequence>,
    pub scratch_bytes: usize,
    pub constants: Vec<Address>,
    pub _memory: Memory,
}

#[derive(Clone, Copy)]
enum Launching {
    /// A shape that comes once is not worth a graph, and the libraries may allocate on first use.
    FirstRun,
    AsGraphs,
    KernelByKernel,
}

/// Operations that run one after another.
pub(crate) struct Sequence {
    pub operations: Vec<Operation>,
    launching: Cell<Launching>,
    /// A graph holds its addresses, so there is one for each gradient buffer that it writes.
    graphs: RefCell<HashMap<Bases, Graph>>,
}

impl Sequence {
    pub fn new(operations: Vec<Operation>) -> Self {
        Self { operations, launching: Cell::new(Launching::FirstRun), graphs: RefCell::default() }
    }

    pub fn run(&self, context: &Context, bases: Bases, limits: &Limits) -> Result<()> {
        let enqueue = || self.operations.iter().try_for_each(|it| it.enqueue(context, &bases));
        match self.launching.get() {
            _ if self.operations.is_empty() => return Ok(()),
            Launching::FirstRun => {
                self.launching.set(Launching::AsGraphs);
                return loading("loading the kernels of cuBLAS and cuDNN", limits, enqueue);
            }
            Launching::KernelByKernel => return enqueue(),
            Launching::AsGraphs => {}
        }
        let mut graphs = self.graphs.borrow_mut();
        graphs.retain(|held, _| held.era == bases.era);
        if let Some(graph) = graphs.get(&bases) {
            return context.stream.launch(graph);
        }
        match context.stream.capture(enqueue) {
            Ok(graph) => context.stream.launch(graphs.entry(bases).or_insert(graph)),
            // Nothing has run. If the capture was not the cause, the same error comes again.
            Err(error) => {
                enqueue()?;
                self.launching.set(Launching::KernelByKernel);
                tracing::info!(
                    "launching kernel by kernel, as no CUDA graph can be captured: {error}"
                );
                Ok(())
            }
        }
    }
}
