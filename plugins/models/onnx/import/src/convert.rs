//! Walks a file's nodes, and adds to the graph those that cannot be computed at once.

use std::collections::HashMap;

use trainer_sdk::prelude::*;

use crate::call::{Call, Item};
use crate::fold;
use crate::nodes::{Attribute, Node};
use crate::operators::Rule;

/// A call of a batch norm that uses its input's own statistics.
pub struct Norm<'g> {
    pub input: Value<'g>,
    pub running: Running,
}

pub struct Running {
    /// The names of the mean and the variance.
    pub buffers: [String; 2],
    pub momentum: f32,
}

pub struct Conversion<'g> {
    graph: &'g Graph,
    opset: i64,
    pub items: HashMap<&'g str, Item<'g>>,
    /// The nodes so far, by the names of their results.
    producers: HashMap<&'g str, &'g Node>,
    pub norms: Vec<Norm<'g>>,
}

impl<'g> Conversion<'g> {
    pub fn new(graph: &'g Graph, opset: i64) -> Self {
        Self { graph, opset, items: HashMap::new(), producers: HashMap::new(), norms: Vec::new() }
    }

    pub fn item(&self, name: &str) -> Result<Item<'g>> {
        let item = self.items.get(name).cloned();
        item.ok_or_else(|| Error::new(format!("`{name}` is read before any node produces it")))
    }

    pub fn run(&mut self, nodes: &'g [Node]) -> Result<()> {
        nodes.iter().try_for_each(|node| self.add(node).map_err(|error| node.locate(error)))
    }

    fn add(&mut self, node: &'g Node) -> Result<()> {
        let inputs = node.inputs.iter().map(|name| (!name.is_empty()).then(|| self.item(name)));
        let inputs = inputs.map(Option::transpose).collect::<Result<_>>()?;
        let call = Call { graph: self.graph, node, inputs, opset: self.opset };
        let eval_value = node.in_evaluation.filter(|_| !self.graph.is_training());
        let results = match node.rule {
            None => self.branch(&call)?,
            Some(rule) if let Some(value) = eval_value => {
                let drawn = rule.apply(&call)?.into_iter().map(|it| it.tensor_type());
                let filled = drawn.map(|it| self.graph.full(&it?.shape, value).map(Item::Live));
                filled.collect::<Result<_>>()?
            }
            Some(_) if let Some(value) = self.stable_log(node)? => vec![Item::Live(value)],
            Some(rule) => folded(&call, rule).map_or_else(|| rule.apply(&call), Ok)?,
        };
        for (nth, name) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let Some(result) = results.get(nth) else {
                ensure!(node.operator != "MaxPool", "`return_indices=True` is not supported");
                bail!("output {nth} is not supported")
            };
            self.items.insert(name, result.clone().placed(self.graph)?);
            self.producers.insert(name, node);
        }
        if node.uses_batch_stats && self.graph.is_training() {
            let momentum = 1.0 - call.float_or("momentum", 0.9)?;
            let buffers = [3, 4].map(|nth| node.input(nth).to_owned());
            self.norms.push(Norm { input: call.input(0)?, running: Running { buffers, momentum } });
        }
        Ok(())
    }

    /// `logsigmoid` and `logaddexp` are exported as their definitions, which overflow.
    fn stable_log(&self, node: &Node) -> Result<Option<Value<'g>>> {
        let producer = |of: &Node, nth, operator| {
            self.producers.get(of.input(nth)).copied().filter(|it| it.operator == operator)
        };
        let argument = |of: &Node| self.item(of.input(0))?.value(self.graph);
        if node.operator != "Log" {
            return Ok(None);
        }
        if let Some(sigmoid) = producer(node, 0, "Sigmoid") {
            return Ok(Some(((argument(sigmoid)? * -1.0)?.softplus()? * -1.0)?));
        }
        let terms = producer(node, 0, "Add")
            .and_then(|sum| producer(sum, 0, "Exp").zip(producer(sum, 1, "Exp")));
        let Some((a, b)) = terms else { return Ok(None) };
        let (a, b) = (argument(a)?, argument(b)?);
        let (high, low) = (a.gt(b)?.select(a, b)?, a.gt(b)?.select(b, a)?);
        (high + (low - high)?.softplus()).map(Some)
    }

    fn branch(&mut self, call: &Call<'g>) -> Result<Vec<Item<'g>>> {
        let name = if call.known_number(0)? == Some(0.0) { "else_branch" } else { "then_branch" };
        let Some(Attribute::Branch(branch)) = call.node.attribute(name) else {
            bail!("it has no `{name}`")
        };
        self.run(&branch.nodes)?;
        branch.outputs.iter().map(|name| self.item(name)).collect()
    }
}

/// If the inputs are known, tries the rule on a graph of its own, and computes that.
fn folded<'g>(call: &Call, rule: Rule) -> Option<Vec<Item<'g>>> {
    let graph = Graph::new(call.graph.mode(), Vec::new());
    let inputs = call.inputs.iter().enumerate().map(|(nth, input)| match input {
        None => Some(None),
        Some(Item::Known(tensor)) => Some(Some(Item::Known(tensor.clone()))),
        // Only its type is read.
        Some(Item::Live(like)) if nth == 1 && call.node.operator == "CastLike" => Some(Some(
            trainer_sdk::with_dtype!(like.dtype(), T => Tensor::scalar(T::default())).into(),
        )),
        Some(_) => None,
    });
    let inputs = inputs.collect::<Option<_>>()?;
    let apart = Call { graph: &graph, node: call.node, inputs, opset: call.opset };
    for (nth, result) in rule.apply(&apart).ok()?.into_iter().enumerate() {
        let Item::Live(value) = result else { return None };
        graph.output(&nth.to_string(), value).ok()?;
    }
    Some(fold::outputs(&graph.finish())?.into_iter().map(Item::from).collect())
}
