//! Writes all that a plan has to compute onto one tape.

use std::collections::{HashMap, HashSet};

use trainer_core::{DType, Result, TensorType, find};

use super::PlanRequest;
use super::join::Joined;
use crate::autodiff::{Gradients, Lowered};
use crate::ir::{Id, Op};
use crate::strided::row_major;
use crate::tape::{Program, Source, Tape, Tensor, Value};
use crate::{BufferRule, ElementType, Layout, Place, ops, passes};

pub(super) struct Recording {
    pub program: Program,
    /// The batch's tensors that the graphs name.
    pub fields: HashMap<String, TensorType>,
    pub fetches: Vec<(String, Vec<usize>, Value)>,
    pub totals: Option<Value>,
    /// What goes into the gradient buffer or the state, each with its place there.
    pub stores: Vec<(Value, Place)>,
    pub unreached: Vec<String>,
}

impl Recording {
    /// All that the plan is run for.
    pub fn results(&self) -> impl Iterator<Item = Value> {
        let fetched = self.fetches.iter().map(|it| it.2);
        fetched.chain(self.totals).chain(self.stores.iter().map(|it| it.0))
    }

    pub fn new(request: &PlanRequest) -> Result<Self> {
        let mut joined = Joined::new(request)?;
        passes::run(&mut joined.ir, request.options)?;
        let tape = Tape::new(std::mem::take(&mut joined.ir.constants));
        let nodes = ops::lower(&tape, &joined.ir, request.options);
        let writer = Writer { tape: &tape, joined: &joined, nodes: &nodes, layout: request.layout };

        let fetches = request.fetch.iter().zip(&joined.fetches).map(|(name, &root)| {
            let output = plain(writer.root(root));
            (name.clone(), output.shape(), output.value)
        });
        let fetches = fetches.collect();
        let totals = Vec::from_iter(joined.totals.iter().map(|it| writer.root(it.1).reshape(&[1])));
        let totals =
            (!totals.is_empty()).then(|| plain(Tensor::concat(&totals, 0, ElementType::Float32)));
        let (mut summands, mut unreached) = (Vec::new(), Vec::new());
        if request.backward {
            tape.begin_backward();
            writer.statistics(&mut summands);
            unreached = writer.gradients(&mut summands)?;
            summands.extend(totals.map(|all| (all, request.layout.totals().start)));
        }
        let summands = summands.into_iter().map(|(it, offset)| (it, Place::GradBuffer(offset)));
        let (stores, totals) = (stores(summands), totals.map(|all| all.value));
        drop(nodes);
        Ok(Self {
            program: tape.into_program(),
            fields: joined.fields,
            fetches,
            totals,
            stores,
            unreached,
        })
    }
}

/// Each is written where it belongs. A copy costs nothing where it fuses with what makes it.
pub(super) fn stores<'t>(all: impl Iterator<Item = (Tensor<'t>, Place)>) -> Vec<(Value, Place)> {
    let mut placed = HashSet::new();
    let stores = all.map(|(x, place)| {
        let x = plain(x);
        let is_own = x.tape.is_made_in_backward(x.value) && placed.insert(x.value);
        let copy = || x.copy(&row_major(x.rank()), x.element());
        (if is_own { x } else { x.tape.afresh(copy) }.value, place)
    });
    stores.collect()
}

struct Writer<'a, 't> {
    tape: &'t Tape,
    joined: &'t Joined,
    nodes: &'a [Lowered<'t>],
    layout: &'a Layout,
}

impl<'t> Writer<'_, 't> {
    fn root(&self, nth: usize) -> Tensor<'t> {
        self.nodes[self.joined.ir.roots[nth].0].result
    }

    /// This micro-batch's share of each averaged buffer: nothing, if its graph gives no value.
    fn statistics(&self, summands: &mut Vec<(Tensor<'t>, usize)>) {
        for update in self.layout.updates() {
            let BufferRule::Average { offset, .. } = update.rule else { continue };
            let slot = &self.layout.slots()[update.slot];
            let count = slot.buffer.count;
            // A parameter's moving average has taken its name.
            let named = slot.average.map_or(slot, |average| &self.layout.slots()[average]);
            let (weighted, weight) = match self.joined.averages.get(&named.variable.name) {
                Some(&(root, weight)) => {
                    (self.root(root).to(ElementType::Float32) * weight, weight)
                }
                None => (self.tape.full(&[count], 0.0), 0.0),
            };
            summands.extend([(weighted, offset), (self.tape.full(&[], weight), offset + count)]);
        }
    }

    /// Where the backward pass of one gradient sum starts from.
    fn seeds(&self, nth: usize) -> Result<Vec<(Id, Tensor<'t>)>> {
        let Joined { ir, totals, outputs, .. } = self.joined;
        let given = outputs.iter().enumerate().map(|(output, &root)| {
            let (id, seed) = (ir.roots[root], Source::Seed { output, gradient: nth });
            Ok((id, self.tape.source(seed, DType::Float32, &ir[id].shape)))
        });
        let terms =
            self.layout.terms_of(&self.layout.gradients()[nth]).filter(|_| !totals.is_empty());
        let terms = terms.map(|term| {
            Ok((ir.roots[*find(totals, &term.name)?], self.tape.full(&[], term.weight)))
        });
        given.chain(terms).collect()
    }

    /// One backward pass for each gradient sum, and the flags of the parameters that they reach.
    /// Returns the names of the others.
    fn gradients(&self, summands: &mut Vec<(Tensor<'t>, usize)>) -> Result<Vec<String>> {
        let (ir, parameters) = (&self.joined.ir, self.layout.parameters());
        let variables = ir.ids().filter_map(|id| match ir[id].op {
            Op::Source(Source::Stored(place, _)) if ir[id].is_differentiable => {
                Some(((place, &ir[id].shape), id))
            }
            _ => None,
        });
        let (variables, mut flags) =
            (HashMap::<_, _>::from_iter(variables), vec![0f32; parameters.len()]);
        for (nth, sum) in self.layout.gradients().iter().enumerate() {
            let gradients = Gradients::new(ir, self.nodes, &self.seeds(nth)?);
            for (parameter, flag) in parameters.iter().zip(&mut flags) {
                let slot = &self.layout.slots()[parameter.slot];
                let gradient = variables
                    .get(&(slot.operand().place, &slot.variable.shape))
                    .and_then(|&id| gradients.of(id));
                *flag = flag.max(gradient.is_some().into());
                let gradient =
                    gradient.unwrap_or_else(|| self.tape.full(&slot.variable.shape, 0.0));
                summands.push((gradient, sum.offset + parameter.gradient));
            }
        }
        let unreached = parameters.iter().zip(&flags).filter(|(_, flag)| **flag == 0.0);
        let unreached =
            unreached.map(|(it, _)| self.layout.slots()[it.slot].variable.name.clone()).collect();
        if let Some(first) = parameters.first() {
            summands.push((self.tape.constant(trainer_core::Tensor::vector(flags)), first.flag));
        }
        Ok(unreached)
    }
}

/// As the contract has a tensor: row-major, and never bfloat16.
fn plain(x: Tensor<'_>) -> Tensor<'_> {
    x.stored(&row_major(x.rank()), x.element().dtype().into())
}
