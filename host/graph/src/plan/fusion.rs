//! Turns groups of entries into tasks. A chain stores only what something else reads.

use std::collections::HashMap;

use super::record::Recording;
use super::saved::{self, Fate, MOST_LINKS};
use super::{grouping, order};
use crate::tape::{Entry, Phase, Program, Value, Work};
use crate::{Chain, ElementType, Function, Fusion, Kernel, Link, Operand, PlanOptions, View};

/// An instruction whose values have no places yet.
#[derive(Clone)]
pub(super) struct Task {
    pub kernel: Kernel,
    /// If the kernel updates its output, the last is what that holds at first.
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    pub phase: Phase,
    pub is_epilogue: bool,
    /// An epilogue that must not store over its product. A GPU may round differently where one does.
    pub keeps_product: bool,
}

pub(super) fn tasks(recording: &mut Recording, options: &PlanOptions) -> Vec<Task> {
    let (order, fuses) = (order::needed_in_order(recording), options.allows(Fusion::Elementwise));
    let (program, mut tasks) = (&recording.program, Vec::new());
    let fates = saved::decide(program, if fuses { &order } else { &[] });
    let mut is_read = vec![false; program.values.len()];
    recording.results().for_each(|value| is_read[value.0] = true);
    for members in grouping::groups(program, &order, fuses).into_iter().rev() {
        let Entry { work, inputs, outputs, phase } = &program.entries[members[0]];
        let made = members.iter().flat_map(|&at| &program.entries[at].outputs);
        let wanted = Vec::from_iter(made.copied().filter(|value| is_read[value.0]));
        if wanted.is_empty() {
            continue;
        }
        let (kernel, inputs, outputs) = match work {
            Work::Kernel(kernel) => {
                (kernel.clone(), inputs.iter().map(|it| it.0).collect(), outputs.clone())
            }
            _ => ChainWriter::write(program, &members, &fates, &wanted),
        };
        inputs.iter().for_each(|value| is_read[value.0] = true);
        tasks.push(Task {
            kernel,
            inputs,
            outputs,
            phase: *phase,
            is_epilogue: false,
            keeps_product: false,
        });
    }
    tasks.reverse();
    for at in (1..tasks.len()).filter(|_| options.allows(Fusion::Epilogue)) {
        tasks[at].is_epilogue = is_epilogue(program, &tasks[at - 1], &tasks[at]);
    }
    tasks
}

fn is_epilogue(program: &Program, product: &Task, next: &Task) -> bool {
    let (Kernel::Matmul(_) | Kernel::Conv(_), Kernel::Chain(chain)) =
        (&product.kernel, &next.kernel)
    else {
        return false;
    };
    let result = product.outputs[0];
    let mut reads =
        next.inputs.iter().zip(&chain.loads).filter(|(input, _)| **input == result).peekable();
    product.phase == next.phase
        && chain.folds.is_empty()
        && reads.peek().is_some()
        && reads.all(|(_, view)| view.is_whole(program[result].count))
}

struct ChainWriter<'a> {
    program: &'a Program,
    members: &'a [usize],
    fates: &'a [Fate],
    wanted: &'a [Value],
    chain: Chain,
    inputs: Vec<Value>,
    /// Before any rounding.
    computed: HashMap<Value, Operand>,
    rounded: HashMap<Value, Operand>,
    /// How many more values may be recomputed.
    budget: usize,
}

impl<'a> ChainWriter<'a> {
    /// The chain that makes the `wanted` values of a group, with its inputs and outputs.
    fn write(
        program: &'a Program,
        members: &'a [usize],
        fates: &'a [Fate],
        wanted: &'a [Value],
    ) -> (Kernel, Vec<Value>, Vec<Value>) {
        let (chain, inputs, computed, rounded) = Default::default();
        let budget =
            if program.entries[members[0]].phase == Phase::Backward { MOST_LINKS } else { 0 };
        let mut this =
            Self { program, members, fates, wanted, chain, inputs, computed, rounded, budget };
        let (mut stored, mut folded) = (Vec::new(), Vec::new());
        for &value in wanted {
            let maker = program.maker(value);
            if let (&Work::Fold(fold, lines), [(input, view)]) = (&maker.work, &maker.inputs[..]) {
                let operand = this.read(*input, view);
                this.chain.folds.push((fold, operand));
                (this.chain.lines, this.chain.count) = (Some(lines), view.count());
                folded.push(value);
            } else {
                let operand = this.compute(value);
                this.chain.stores.push(operand);
                this.chain.count = program[value].count;
                stored.push(value);
            }
        }
        (Kernel::Chain(this.chain), this.inputs, [stored, folded].concat())
    }

    fn read(&mut self, value: Value, view: &View) -> Operand {
        let (info, fate) = (self.program[value], self.fates[value.0]);
        let is_member = self.members.contains(&info.entry);
        let is_known = is_member || self.computed.contains_key(&value);
        if !view.is_whole(info.count) || !(is_known || fate.is_recomputed && self.budget > 0) {
            return self.load(value, view);
        }
        self.budget -= usize::from(!is_known);
        let operand = self.compute(value);
        // What is stored is the same number to all who read it.
        let is_stored = if is_member { self.wanted.contains(&value) } else { fate.is_kept };
        if !is_stored || info.element != ElementType::BFloat16 {
            return operand;
        }
        let rounded = self.rounded.get(&value).copied();
        let rounded = rounded.unwrap_or_else(|| self.link(Function::Round, vec![operand], value));
        self.rounded.insert(value, rounded);
        rounded
    }

    fn load(&mut self, value: Value, view: &View) -> Operand {
        let known =
            self.inputs.iter().zip(&self.chain.loads).position(|load| load == (&value, view));
        Operand::Load(known.unwrap_or_else(|| {
            self.inputs.push(value);
            self.chain.loads.push(view.clone());
            self.inputs.len() - 1
        }))
    }

    fn compute(&mut self, value: Value) -> Operand {
        if let Some(&known) = self.computed.get(&value) {
            return known;
        }
        let Entry { work: Work::Map(function), inputs, .. } = self.program.maker(value) else {
            unreachable!("only elementwise values are computed within a chain");
        };
        let operands = Vec::from_iter(inputs.iter().map(|(input, view)| self.read(*input, view)));
        let dtype = |value: Value| self.program[value].element.dtype();
        let is_copy = *function == Function::Cast && dtype(inputs[0].0) == dtype(value);
        let operand = if is_copy { operands[0] } else { self.link(*function, operands, value) };
        self.computed.insert(value, operand);
        operand
    }

    fn link(&mut self, function: Function, operands: Vec<Operand>, result: Value) -> Operand {
        let dtype = self.program[result].element.dtype();
        self.chain.links.push(Link { function, operands, dtype });
        Operand::Link(self.chain.links.len() - 1)
    }
}
