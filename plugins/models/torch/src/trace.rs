//! Turns a trace into the graph of one micro-batch.

use trainer_sdk::prelude::*;
use trainer_sdk::with_dtype;

use crate::file::{Capture, Input, Node, Trace, Update};
use crate::sizes::{Size, Sizes};

/// Builds the first that fits. If none does, the first says why.
pub fn build_first<'a>(
    capture: &Capture,
    traces: impl Iterator<Item = &'a Trace>,
    graph: &Graph,
) -> Result<()> {
    let mut misfit = None;
    for trace in traces {
        let sizes = trace.sizes(graph)?;
        match trace.misfit(&sizes, graph)? {
            None => return trace.build(capture, &sizes, graph),
            found => misfit = misfit.or(found),
        }
    }
    match misfit {
        Some(Misfit::Input(how)) => bail!("{how}"),
        Some(Misfit::Guard(nth, shapes)) => {
            let guard = capture.describe_guard(nth)?;
            bail!("a micro-batch has {shapes}, and the model was captured only for {guard}")
        }
        None => bail!("it needs the model that it was captured with"),
    }
}

enum Misfit {
    Input(String),
    /// With the inputs' shapes.
    Guard(usize, String),
}

impl Trace {
    pub fn has_all_inputs(&self, graph: &Graph) -> bool {
        self.inputs.iter().all(|input| graph.has_input(&input.name))
    }

    /// A prediction has no labels, so those may be missing.
    fn present<'a>(&'a self, graph: &Graph) -> Result<Vec<(&'a Input, Vec<usize>)>> {
        let inputs = self.inputs.iter().filter(|input| graph.has_input(&input.name));
        inputs.map(|input| Ok((input, graph.input(&input.name)?.shape()))).collect()
    }

    fn sizes(&self, graph: &Graph) -> Result<Sizes> {
        let mut sizes = Sizes::default();
        for (input, shape) in self.present(graph)? {
            input.shape.iter().zip(shape).for_each(|(formula, size)| sizes.bind(formula, size));
        }
        Ok(sizes)
    }

    fn misfit(&self, sizes: &Sizes, graph: &Graph) -> Result<Option<Misfit>> {
        let present = self.present(graph)?;
        for (Input { name, shape, .. }, found) in &present {
            let wanted = shape.iter().map(|it| sizes.count(it)).collect::<Result<Vec<_>>>();
            if wanted.as_ref() != Ok(found) {
                let wanted =
                    wanted.map_or(format!("{} dimensions", shape.len()), |it| format!("{it:?}"));
                let how = format!("`{name}` has shape {found:?}, and the model takes {wanted}");
                return Ok(Some(Misfit::Input(how)));
            }
        }
        // One that has a size of a missing field is for nodes that are left out.
        let broken = self.guards.iter().find(|(guard, _)| sizes.value(guard) == Ok(0.0));
        Ok(broken.map(|&(_, nth)| {
            let shapes =
                present.iter().map(|(input, shape)| format!("`{}` of {shape:?}", input.name));
            Misfit::Guard(nth, Vec::from_iter(shapes).join(", "))
        }))
    }

    fn build(&self, capture: &Capture, sizes: &Sizes, graph: &Graph) -> Result<()> {
        // A node that fails matters only if a result needs it.
        let mut values = Vec::<Result<Value>>::new();
        for node in &self.nodes {
            values.push(self.add(node, capture, (sizes, &values), graph));
        }
        for (nth, (name, node)) in self.outputs.iter().enumerate() {
            match earlier(&values, *node) {
                _ if graph.mode() == Mode::Predict && name.starts_with("loss.") => {}
                Err(_) if graph.mode() == Mode::Predict && nth > 0 => {}
                value => graph.output(name, value?)?,
            }
        }
        self.updates.iter().try_for_each(|(name, update)| match update {
            Update::Count => graph.update_count(name),
            Update::Average { value, weight, momentum } => {
                let weight = sizes.value(weight)? as f32;
                graph.update_average(name, earlier(&values, *value)?, weight, *momentum)
            }
        })
    }

    fn add<'g>(
        &self,
        node: &Node,
        capture: &Capture,
        (sizes, values): (&Sizes, &[Result<Value<'g>>]),
        graph: &'g Graph,
    ) -> Result<Value<'g>> {
        match node {
            Node::Input(nth) => {
                let Some(Input { name, dtype, .. }) = self.inputs.get(*nth) else {
                    bail!("it has no input {nth}")
                };
                let value = graph.input(name)?;
                let found = value.dtype();
                ensure!(found == *dtype, "`{name}` is {found}, and the model takes {dtype}");
                Ok(value)
            }
            Node::Variable(name) => graph.tied(name),
            Node::Constant(dtype, shape, offset) => {
                graph.constant(capture.constant(*dtype, shape, *offset)?)
            }
            // It may have more digits than a float.
            &Node::Scalar(DType::Int64, Size::Whole(number)) => graph.scalar(number),
            Node::Scalar(dtype, formula) => {
                with_dtype!(*dtype, T => graph.scalar(T::from_f64(sizes.value(formula)?)))
            }
            Node::Arange(count) => {
                graph.constant(Tensor::vector((0..sizes.count(count)? as i64).collect()))
            }
            Node::Operation(json, inputs) => {
                let inputs =
                    inputs.iter().map(|&it| earlier(values, it)).collect::<Result<Vec<_>>>()?;
                let mut json = json.clone();
                sizes.fill_in(&mut json)?;
                graph.apply(serde_json::from_value(json)?, &inputs)
            }
        }
    }
}

fn earlier<'g>(values: &[Result<Value<'g>>], node: usize) -> Result<Value<'g>> {
    values.get(node).cloned().unwrap_or_else(|| bail!("node {node} does not come before"))
}
