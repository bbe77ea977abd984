//! Writes all that a plan has to compute onto one tape.

use std::collections::HashMap;

use trainer_core::graph::{Average, CheckedGraph, Rule, VariableKind};
use trainer_core::op::Binary;
use trainer_core::{DType, Named, Result, Tensor, TensorType, bail, ensure, find};

use super::{LossSource, PlanRequest};
use crate::gradients::Gradients;
use crate::lower::{Leaf, Order, Shaped, lower};
use crate::tape::{Source, Tape, Value};
use crate::{BufferRule, Kernel, Layout, Slot};

/// The loss draws from other random streams than the model.
const LOSS_STREAMS: u64 = 1 << 32;

/// For each gradient sum, the values that backward starts from, each with its gradient.
type Seeds = Vec<Vec<(Value, Value)>>;

#[derive(Default)]
pub(super) struct Recording {
    pub tape: Tape,
    /// The entries before this one make the forward part.
    pub pause: usize,
    /// The batch's tensors that the graphs name.
    pub fields: HashMap<String, TensorType>,
    pub fetches: Vec<(String, Vec<usize>, Value)>,
    pub totals: Option<Value>,
    /// What goes into the gradient buffer, each with its offset there.
    pub summands: Vec<(Value, usize)>,
    pub unreached: Vec<String>,
}

impl Recording {
    pub fn new(request: &PlanRequest) -> Result<Self> {
        let PlanRequest { layout, model, .. } = *request;
        let mut recording = Self::default();
        let nodes = recording.model(request).map_err(|error| error.at("the model"))?;
        let outputs = outputs_of(model, &nodes);

        let (mut visible, mut totals) = (Vec::new(), Vec::new());
        if let LossSource::Graph(loss) = request.loss {
            visible = recording.loss(loss, &outputs).map_err(|error| error.at("the loss"))?;
            totals = recording.gather_totals(layout, &visible)?;
        }
        visible.extend(outputs.iter().cloned());
        for name in request.fetch {
            let output = find(&visible, name).map_err(|error| error.at("the outputs"))?;
            let value = output.row_major(&mut recording.tape);
            recording.fetches.push((name.clone(), output.shape.clone(), value));
        }
        recording.pause = recording.tape.len();

        if request.backward {
            let seeds = match request.loss {
                LossSource::None => bail!("a backward pass needs a loss"),
                LossSource::Graph(_) => recording.term_seeds(layout, &totals)?,
                LossSource::Sandbox => recording.sandbox_seeds(layout, &outputs),
            };
            recording.statistics(layout, model, &nodes);
            recording.gradients(layout, &seeds, request.frozen);
            recording.summands.extend(recording.totals.map(|all| (all, layout.totals().start)));
        }
        Ok(recording)
    }

    fn model(&mut self, request: &PlanRequest) -> Result<Vec<Shaped>> {
        let PlanRequest { layout, model, backward, frozen, .. } = *request;
        lower(&mut self.tape, model, 0, &mut |tape, leaf| match leaf {
            Leaf::Input(name, wanted) => field(tape, &mut self.fields, name, wanted),
            Leaf::Variable(declared) => {
                let value = variable(tape, layout.slot_of(declared, backward)?, frozen);
                Ok(Shaped::new(value, &declared.shape, Order::RowMajor))
            }
        })
    }

    /// Returns the loss's outputs.
    fn loss(&mut self, loss: &CheckedGraph, model: &Named<Shaped>) -> Result<Named<Shaped>> {
        let nodes = lower(&mut self.tape, loss, LOSS_STREAMS, &mut |tape, leaf| match leaf {
            Leaf::Input(name, wanted) => {
                let Some((_, output)) = model.iter().find(|(other, _)| other == name) else {
                    return field(tape, &mut self.fields, name, wanted);
                };
                let found = type_of(tape, output);
                ensure!(found == *wanted, "it reads `{name}` as {wanted}; the model gives {found}");
                Ok(output.clone())
            }
            Leaf::Variable(variable) => {
                bail!("it declares the variable `{}`, and only a model can", variable.name)
            }
        })?;
        Ok(outputs_of(loss, &nodes))
    }

    /// Joins the totals in one buffer, and returns each by itself.
    fn gather_totals(&mut self, layout: &Layout, loss: &Named<Shaped>) -> Result<Named<Value>> {
        let mut totals = Vec::new();
        for name in layout.total_names() {
            let total = find(loss, name).map_err(|error| error.at("the loss's outputs"))?;
            let found = type_of(&self.tape, total);
            ensure!(
                found == TensorType::float([]),
                "the loss's total `{name}` must be a float32 scalar, not {found}"
            );
            totals.push((name.clone(), total.value));
        }
        let values: Vec<_> = totals.iter().map(|(_, value)| *value).collect();
        self.totals = Some(self.tape.run(Kernel::Concat { rows: 1 }, &values, values.len()));
        Ok(totals)
    }

    fn term_seeds(&mut self, layout: &Layout, totals: &Named<Value>) -> Result<Seeds> {
        let each_sum = layout.gradients().iter().map(|sum| {
            let terms = layout.terms_of(sum);
            terms
                .map(|term| Ok((*find(totals, &term.name)?, self.tape.filled(term.weight, 1))))
                .collect()
        });
        each_sum.collect()
    }

    fn sandbox_seeds(&mut self, layout: &Layout, outputs: &Named<Shaped>) -> Seeds {
        let mut seeds = vec![Vec::new(); layout.gradients().len()];
        for (output, (_, shaped)) in outputs.iter().enumerate() {
            if !self.tape.is_differentiable(shaped.value) {
                continue;
            }
            let value = shaped.row_major(&mut self.tape);
            for (gradient, seeds) in seeds.iter_mut().enumerate() {
                let (source, count) = (Source::Seed { output, gradient }, self.tape[value].count);
                seeds.push((value, self.tape.push(source, &[], DType::Float32, count)));
            }
        }
        seeds
    }

    /// This micro-batch's share of each averaged buffer: nothing, if its graph gives no value.
    fn statistics(&mut self, layout: &Layout, model: &CheckedGraph, nodes: &[Shaped]) {
        let rules: HashMap<_, _> =
            model.graph().updates.iter().map(|(name, rule)| (name, rule)).collect();
        for update in layout.updates() {
            let BufferRule::Average { offset, .. } = update.rule else { continue };
            let slot = &layout.slots()[update.slot];
            let count = slot.range().len();
            let (weighted, weight) = match rules.get(&slot.variable.name) {
                Some(&&Rule::Average(Average { value, weight, .. })) if weight > 0.0 => {
                    let value = nodes[value].row_major(&mut self.tape);
                    (self.tape.binary_with(Binary::Mul, value, weight), weight)
                }
                _ => (self.tape.filled(0.0, count), 0.0),
            };
            let weight = self.tape.filled(weight, 1);
            self.summands.extend([(weighted, offset), (weight, offset + count)]);
        }
    }

    /// One backward pass for each gradient sum, and the flags of the parameters that they reach.
    fn gradients(&mut self, layout: &Layout, seeds: &Seeds, frozen: &[usize]) {
        let parameters = layout.parameters();
        let mut flags = vec![0.0f32; parameters.len()];
        for (sum, seeds) in layout.gradients().iter().zip(seeds) {
            let gradients = Gradients::new(&mut self.tape, seeds);
            for (parameter, flag) in parameters.iter().zip(&mut flags) {
                let slot = &layout.slots()[parameter.slot];
                let gradient = gradients.of(variable(&mut self.tape, slot, frozen));
                if gradient.is_some() {
                    *flag = 1.0;
                }
                let value = gradient.unwrap_or_else(|| self.tape.filled(0.0, slot.range().len()));
                self.summands.push((value, sum.offset + parameter.gradient));
            }
        }
        let unreached = parameters.iter().zip(&flags).filter(|(_, flag)| **flag == 0.0);
        self.unreached =
            unreached.map(|(each, _)| layout.slots()[each.slot].variable.name.clone()).collect();
        if let Some(first) = parameters.first() {
            self.summands.push((self.tape.constant(Tensor::vector(flags)), first.flag));
        }
    }
}

fn outputs_of(graph: &CheckedGraph, nodes: &[Shaped]) -> Named<Shaped> {
    graph.graph().outputs.iter().map(|(name, node)| (name.clone(), nodes[*node].clone())).collect()
}

fn type_of(tape: &Tape, x: &Shaped) -> TensorType {
    TensorType::new(tape[x.value].dtype, x.shape.clone())
}

fn variable(tape: &mut Tape, slot: &Slot, frozen: &[usize]) -> Value {
    let trainable = slot.variable.kind == VariableKind::Parameter && !frozen.contains(&slot.group);
    let source = Source::State { offset: slot.offset, trainable };
    tape.push(source, &[], DType::Float32, slot.range().len())
}

fn field(
    tape: &mut Tape,
    fields: &mut HashMap<String, TensorType>,
    name: &str,
    wanted: &TensorType,
) -> Result<Shaped> {
    let first = fields.entry(name.to_owned()).or_insert_with(|| wanted.clone());
    ensure!(first == wanted, "it reads `{name}` as {wanted}; the model reads it as {first}");
    let value = tape.push(Source::Field(name.to_owned()), &[], wanted.dtype, wanted.count());
    Ok(Shaped::new(value, &wanted.shape, Order::RowMajor))
}
