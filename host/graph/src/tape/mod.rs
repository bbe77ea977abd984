//! A straight-line program over flat buffers, in which nothing is computed twice. Operations write
//! it by computing with [`Tensor`]s.

mod arithmetic;
mod tensor;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use trainer_core::{Element, with_dtype};

pub(crate) use self::tensor::Tensor;
use crate::strided::Strided;
use crate::{Buffer, ElementType, Float, Fold, Function, Kernel, Lines, Place, View};

/// A flat buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Value(pub usize);

/// Where a value comes from that nothing computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Source {
    /// The batch's tensor of this name.
    Field(String),
    /// It lies outside the arena, in this type.
    Stored(Place, ElementType),
    Constant(usize),
    /// The gradient that a loss in sandbox form gives a model output, for one gradient sum.
    Seed {
        output: usize,
        gradient: usize,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[expect(clippy::large_enum_variant, reason = "a tape lasts only while a plan is made")]
pub(crate) enum Work {
    Source(Source),
    Map(Function),
    Fold(Fold, Lines),
    /// It reads whole buffers. If it updates its output, the last input is what that holds at first.
    Kernel(Kernel),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    /// It depends on the state alone, so it runs once for all of a step's micro-batches.
    Prologue,
    #[default]
    Forward,
    Backward,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub work: Work,
    pub inputs: Vec<(Value, View)>,
    pub outputs: Vec<Value>,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ValueInfo {
    pub element: ElementType,
    pub count: usize,
    /// The entry that makes it.
    pub entry: usize,
    /// Whether it follows from the state and constants alone.
    pub is_static: bool,
    /// Whether it follows from the frozen tensors and constants alone. Holding such a value would
    /// cost each rank what the ranks share, so it is made where it is read.
    pub is_frozen: bool,
}

#[derive(Default)]
pub(crate) struct Program {
    pub entries: Vec<Entry>,
    pub values: Vec<ValueInfo>,
    pub constants: Vec<trainer_core::Tensor>,
    /// Values of the forward pass, each with an equal one that the backward pass makes anyway.
    pub remade: Vec<(Value, Value)>,
}

impl std::ops::Index<Value> for Program {
    type Output = ValueInfo;

    fn index(&self, value: Value) -> &ValueInfo {
        &self.values[value.0]
    }
}

impl Program {
    pub fn maker(&self, value: Value) -> &Entry {
        &self.entries[self[value].entry]
    }
}

/// An element type and a count.
pub(crate) type OutputType = (ElementType, usize);
type Signature = (Work, Vec<(Value, View)>, Vec<OutputType>);

#[derive(Default)]
pub(crate) struct Tape {
    program: RefCell<Program>,
    known: RefCell<HashMap<Signature, Vec<Value>>>,
    scalars: RefCell<HashMap<(ElementType, Float), Value>>,
    phase: Cell<Phase>,
    is_afresh: Cell<bool>,
}

impl Tape {
    /// The graph's constants come first among the tape's.
    pub fn new(constants: Vec<trainer_core::Tensor>) -> Self {
        Self { program: Program { constants, ..Program::default() }.into(), ..Self::default() }
    }

    pub fn into_program(self) -> Program {
        self.program.into_inner()
    }

    pub fn begin_backward(&self) {
        self.phase.set(Phase::Backward);
    }

    /// What `write` computes is computed there, even if it is elsewhere on the tape too.
    pub fn afresh<T>(&self, write: impl FnOnce() -> T) -> T {
        let before = self.is_afresh.replace(true);
        let result = write();
        self.is_afresh.set(before);
        result
    }

    /// Says that `again` equals `first`, which need not be computed if nothing needs it sooner.
    pub fn note_remade(&self, first: Value, again: Value) {
        self.program.borrow_mut().remade.push((first, again));
    }

    pub fn is_made_in_backward(&self, value: Value) -> bool {
        let program = self.program.borrow();
        let Entry { work, phase, .. } = program.maker(value);
        *phase == Phase::Backward && !matches!(work, Work::Source(_))
    }

    fn info(&self, value: Value) -> ValueInfo {
        self.program.borrow()[value]
    }

    fn push(&self, work: Work, inputs: Vec<(Value, View)>, types: &[OutputType]) -> Vec<Value> {
        let signature = (work, inputs, types.to_vec());
        if let Some(known) = self.known.borrow().get(&signature).filter(|_| !self.is_afresh.get()) {
            return known.clone();
        }
        let (program, (work, inputs, _)) = (&mut *self.program.borrow_mut(), signature.clone());
        let is_static = match &work {
            Work::Source(source) => matches!(source, Source::Stored(..) | Source::Constant(_)),
            Work::Map(Function::Random { .. }) => false,
            Work::Kernel(Kernel::Attention(it)) if it.dropout.is_some() => false,
            _ => inputs.iter().all(|(input, _)| program[*input].is_static),
        };
        let is_frozen = match &work {
            Work::Source(source) => matches!(source, Source::Stored(Place::Frozen(_), _)),
            _ => {
                let is_constant =
                    |value| matches!(program.maker(value).work, Work::Source(Source::Constant(_)));
                let mut variable = inputs.iter().filter(|it| !is_constant(it.0)).peekable();
                is_static && variable.peek().is_some() && variable.all(|it| program[it.0].is_frozen)
            }
        };
        let (entry, first) = (program.entries.len(), program.values.len());
        let infos = types.iter().map(|&(element, count)| ValueInfo {
            element,
            count,
            entry,
            is_static,
            is_frozen,
        });
        program.values.extend(infos);
        let outputs = Vec::from_iter((first..program.values.len()).map(Value));
        program.entries.push(Entry {
            work,
            inputs,
            outputs: outputs.clone(),
            phase: self.phase.get(),
        });
        if !self.is_afresh.get() {
            self.known.borrow_mut().insert(signature, outputs.clone());
        }
        outputs
    }

    pub fn tensor(&self, value: Value, layout: Strided) -> Tensor<'_> {
        Tensor { tape: self, value, layout }
    }

    pub fn source(
        &self,
        source: Source,
        element: impl Into<ElementType>,
        shape: &[usize],
    ) -> Tensor<'_> {
        let layout = Strided::row_major(shape);
        let made = self.push(Work::Source(source), Vec::new(), &[(element.into(), layout.count())]);
        self.tensor(made[0], layout)
    }

    pub fn stored(&self, Buffer { place, element, .. }: Buffer, shape: &[usize]) -> Tensor<'_> {
        self.source(Source::Stored(place, element), element, shape)
    }

    pub fn constant(&self, tensor: trainer_core::Tensor) -> Tensor<'_> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape.clone());
        let nth = self.program.borrow().constants.len();
        self.program.borrow_mut().constants.push(tensor);
        self.source(Source::Constant(nth), dtype, &shape)
    }

    pub fn scalar(&self, element: ElementType, number: f32) -> Tensor<'_> {
        let key = (element, number.into());
        let known = self.scalars.borrow().get(&key).copied();
        let value = known.unwrap_or_else(|| {
            let scalar = with_dtype!(element.dtype(), T => {
                trainer_core::Tensor::scalar(T::from_f64(number.into()))
            });
            self.constant(scalar).to(element).value
        });
        self.scalars.borrow_mut().insert(key, value);
        self.tensor(value, Strided::row_major(&[]))
    }

    pub fn full(&self, shape: &[usize], number: f32) -> Tensor<'_> {
        self.scalar(ElementType::Float32, number).broadcast(shape)
    }

    /// Runs a kernel on the buffers that its inputs lie in.
    pub fn run(&self, kernel: Kernel, inputs: &[Tensor], types: &[OutputType]) -> Vec<Value> {
        let moves = matches!(kernel, Kernel::Place(_) | Kernel::Concat { .. });
        if moves || inputs.iter().all(|input| input.count() > 0) {
            let whole = |x: &Tensor| (x.value, View::whole(self.info(x.value).count));
            return self.push(Work::Kernel(kernel), inputs.iter().map(whole).collect(), types);
        }
        // Anything else that is made out of an empty input is a sum of nothing.
        let zeros = types.iter().map(|&(element, count)| {
            self.scalar(element, 0.0).broadcast(&[count]).copy(&[0], element).value
        });
        let mut outputs: Vec<_> = zeros.collect();
        if kernel.updates_output() {
            outputs[0] = inputs[inputs.len() - 1].value;
        }
        outputs
    }

    /// As [`run`](Self::run), for a kernel of one output, which has this layout.
    pub fn run_into(
        &self,
        kernel: Kernel,
        inputs: &[Tensor],
        element: ElementType,
        layout: Strided,
    ) -> Tensor<'_> {
        self.tensor(self.run(kernel, inputs, &[(element, layout.count())])[0], layout)
    }

    /// Moves the making of a value into the prologue, if it depends on the state alone.
    fn hoist(&self, value: Value) {
        let (program, mut pending) = (&mut *self.program.borrow_mut(), vec![value]);
        pending.retain(|&value| !program[value].is_frozen);
        while let Some(value) = pending.pop() {
            let ValueInfo { entry, is_static, .. } = program[value];
            let entry = &mut program.entries[entry];
            if is_static && std::mem::replace(&mut entry.phase, Phase::Prologue) != Phase::Prologue
            {
                pending.extend(entry.inputs.iter().map(|(input, _)| *input));
            }
        }
    }
}
