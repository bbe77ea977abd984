//! Joins a model and its loss in one graph.

use std::collections::HashMap;

use trainer_core::graph::{Average, CheckedGraph, Rule, VariableKind};
use trainer_core::{Named, Result, TensorType, Term, bail, ensure, find};

use super::{LossSource, PlanRequest};
use crate::ir::{Id, Ir, Node, Op, Origin};
use crate::tape::Source;
use crate::{ElementType, Layout, Role};

/// What is wanted of the graph is named by its place among the roots, which passes keep.
#[derive(Default)]
pub(super) struct Joined {
    pub ir: Ir,
    pub fields: HashMap<String, TensorType>,
    /// Fields that a transform has replaced.
    transformed: HashMap<String, Id>,
    pub fetches: Vec<usize>,
    pub totals: Named<usize>,
    /// The model's, for a loss in sandbox form.
    pub outputs: Vec<usize>,
    /// For each averaged buffer that has a value in this graph: that, and its weight.
    pub averages: HashMap<String, (usize, f32)>,
}

impl Joined {
    pub fn new(request: &PlanRequest) -> Result<Self> {
        let (PlanRequest { layout, model, backward, .. }, mut this) = (*request, Self::default());
        request.transforms.iter().try_for_each(|graph| this.transform(graph))?;
        let nodes = this.model(request).map_err(|error| error.at("the model"))?;
        let (outputs, mut visible) = (outputs_of(model, &nodes), Vec::new());
        match request.loss {
            LossSource::Graph(loss) => {
                visible = this.loss(loss, &outputs).map_err(|error| error.at("the loss"))?;
                this.add_totals(layout, &visible)?;
            }
            LossSource::Sandbox => {
                this.outputs = outputs.iter().map(|it| this.root(it.1)).collect()
            }
            LossSource::None if backward => bail!("a backward pass needs a loss"),
            LossSource::None => {}
        }
        visible.extend(outputs);
        for name in request.fetch {
            let root = this.root(*find(&visible, name).map_err(|error| error.at("the outputs"))?);
            this.fetches.push(root);
        }
        for (name, rule) in model.graph().updates.iter().filter(|_| backward) {
            if let Rule::Average(Average { value, weight, .. }) = *rule
                && weight > 0.0
            {
                let root = this.root(nodes[value]);
                this.averages.insert(name.clone(), (root, weight));
            }
        }
        Ok(this)
    }

    fn root(&mut self, id: Id) -> usize {
        self.ir.roots.push(id);
        self.ir.roots.len() - 1
    }

    fn transform(&mut self, graph: &CheckedGraph) -> Result<()> {
        let input = |ir: &mut Ir, name: &str, wanted: &TensorType| {
            field(ir, (&mut self.fields, &self.transformed), name, wanted)
        };
        let nodes =
            self.ir.import(graph, false, input, |_, _| bail!("a transform has a variable"))?;
        self.transformed.extend(outputs_of(graph, &nodes));
        Ok(())
    }

    fn model(&mut self, request: &PlanRequest) -> Result<Vec<Id>> {
        let PlanRequest { layout, model, backward, frozen, .. } = *request;
        let input = |ir: &mut Ir, name: &str, wanted: &TensorType| {
            field(ir, (&mut self.fields, &self.transformed), name, wanted)
        };
        self.ir.import(model, false, input, |ir, declared| {
            let slot = layout.slot_of(declared, backward)?;
            let is_trained = declared.kind == VariableKind::Parameter
                && slot.role == Role::Trained
                && !frozen.contains(&slot.group);
            Ok(ir.insert(Node {
                op: Op::Source(Source::Stored(slot.operand().place, slot.operand().element)),
                inputs: Vec::new(),
                shape: declared.shape.clone(),
                element: ElementType::Float32,
                origin: Origin {
                    is_learned: declared.kind != VariableKind::Frozen || slot.role == Role::Buffer,
                    ..Origin::default()
                },
                is_differentiable: backward && is_trained,
            }))
        })
    }

    /// Returns the loss's outputs.
    fn loss(&mut self, loss: &CheckedGraph, model: &Named<Id>) -> Result<Named<Id>> {
        let input = |ir: &mut Ir, name: &str, wanted: &TensorType| {
            let Some(&(_, output)) = model.iter().find(|(other, _)| other == name) else {
                return field(ir, (&mut self.fields, &self.transformed), name, wanted);
            };
            let found = ir.tensor_type(output);
            ensure!(found == *wanted, "it reads `{name}` as {wanted}; the model gives {found}");
            Ok(output)
        };
        let nodes = self.ir.import(loss, true, input, |_, variable| {
            bail!("it declares the variable `{}`, and only a model can", variable.name)
        })?;
        Ok(outputs_of(loss, &nodes))
    }

    fn add_totals(&mut self, layout: &Layout, loss: &Named<Id>) -> Result<()> {
        for name in layout.total_names() {
            let total = match Term::is_supplied(name) {
                true => self.ir.number(1.0),
                false => *find(loss, name).map_err(|error| error.at("the loss's outputs"))?,
            };
            let found = self.ir.tensor_type(total);
            ensure!(
                found == TensorType::float([]),
                "the loss's total `{name}` must be a float32 scalar, not {found}"
            );
            let root = self.root(total);
            self.totals.push((name.clone(), root));
        }
        Ok(())
    }
}

fn outputs_of(graph: &CheckedGraph, nodes: &[Id]) -> Named<Id> {
    graph.graph().outputs.iter().map(|(name, node)| (name.clone(), nodes[*node])).collect()
}

fn field(
    ir: &mut Ir,
    (fields, transformed): (&mut HashMap<String, TensorType>, &HashMap<String, Id>),
    name: &str,
    wanted: &TensorType,
) -> Result<Id> {
    if let Some(&id) = transformed.get(name) {
        return Ok(id);
    }
    let first = fields.entry(name.to_owned()).or_insert_with(|| wanted.clone());
    ensure!(first == wanted, "it reads `{name}` as {wanted}; the model reads it as {first}");
    Ok(ir.push(Op::Source(Source::Field(name.to_owned())), &[], wanted.dtype.into(), &wanted.shape))
}
