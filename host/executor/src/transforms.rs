//! The last transforms of the training set, as graphs at the head of a plan. Images then reach the
//! device as bytes.

use trainer_base::Fault;
use trainer_core::graph::CheckedGraph;
use trainer_core::{Description, Named, TensorType};
use trainer_sandbox::{Restartable, Transform};

use crate::library::Library;
use crate::run_spec::GraphTransform;

#[derive(Default)]
pub(crate) struct Transforms {
    plugins: Vec<Restartable<Transform>>,
    /// The samples before the first.
    takes: Description,
}

impl Transforms {
    pub fn new(library: &Library, specs: &[GraphTransform]) -> Self {
        let plugins = specs.iter().map(|GraphTransform { plugin, takes }| {
            let (binding, takes) = (library.bind(plugin), takes.clone());
            Restartable::new(None, move || Ok(Transform::open(&binding, &takes)?.0))
        });
        let takes = specs.first().map(|first| first.takes.clone()).unwrap_or_default();
        Self { plugins: plugins.collect(), takes }
    }

    /// The graphs that a training micro-batch has yet to go through, and its types after them. They make
    /// samples larger, so its types say whether the loader has applied them.
    pub fn graphs(
        &mut self,
        inputs: &Named<TensorType>,
    ) -> Result<(Vec<CheckedGraph>, Named<TensorType>), Fault> {
        let (mut graphs, mut inputs) = (Vec::new(), inputs.clone());
        let size = inputs.first().and_then(|(_, first)| first.shape.first().copied());
        let is_raw = size.is_some_and(|size| {
            let raw = self.takes.batch_types(size);
            raw.len() == inputs.len() && raw.iter().all(|field| inputs.contains(field))
        });
        for plugin in self.plugins.iter_mut().filter(|_| is_raw) {
            let graph = plugin.call(|it| {
                it.build(inputs.clone())?.ok_or_else(|| it.broke_contract("its graph is gone"))
            })?;
            inputs = Transform::types_after(&graph);
            graphs.push(graph);
        }
        Ok((graphs, inputs))
    }
}
